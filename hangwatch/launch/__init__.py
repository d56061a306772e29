"""Starts a job under watch, and keeps hangwatch's own processes running beside it.

The process that does this on a node is called the owner: it is the wrapper, or a node daemon where
no wrapper runs. The processes that it keeps running are called helpers: the relay and the
coordinator.
"""
