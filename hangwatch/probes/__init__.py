"""Readers of the processes and devices on one node. They observe, and change nothing."""
