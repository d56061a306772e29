"""Reads jobs that ran or run without hangwatch: their processes, or their Flight Recorder dumps.

Each source only reads, and returns a Snapshot whose coverage says what it holds. The diagnosis and
the report are the same as for a watched job, whose snapshots the coordinator gathers.
"""
