"""The sources of a snapshot: a watched job, `attach`, and Flight Recorder dumps."""
