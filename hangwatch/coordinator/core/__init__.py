"""The decisions of the coordinator, with no socket, file, thread or clock."""
