"""`hangwatch attach`: a verdict on a job that runs without an agent, from outside it."""
