"""The relay: one process on each node, which reports on that node's ranks.

It runs outside the ranks, so it still works when a rank holds the GIL, is stopped or has crashed.
Start reading at `relay.py`.
"""
