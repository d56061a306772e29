"""Reads the logs of a job. Start at `inputs.py`; the lines that count are in `patterns.py`."""
