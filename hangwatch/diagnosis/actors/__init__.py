"""Follows the waits between the processes of a Ray job.

`graph` says who waits for whom, `holds` decides what a wait ends at, and `verdict` makes a verdict
of that. The first two need only heartbeats, so the coordinator also sets its deadlines by them.
"""
