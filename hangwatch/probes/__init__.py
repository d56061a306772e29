"""Readers of the processes and devices on one node, shared by the relay and by `attach`.

`procfs`, `stacks` and their helpers describe processes. A `Probe` adds evidence about anything
else, such as a GPU. See `base.py` for how to write one, and `runner.py` for the list of them.
"""
