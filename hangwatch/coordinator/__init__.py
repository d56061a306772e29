"""The coordinator: one process per job that follows all ranks, detects stalls and acts on them.

`core/` makes every decision and does no I/O. `server.py` connects it to sockets, files and a clock.
"""
