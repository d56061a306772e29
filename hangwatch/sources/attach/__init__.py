"""Reads a job that runs without hangwatch, from outside its processes."""
