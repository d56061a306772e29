"""Finds a running job and queries its coordinator, for `hangwatch status` and `hangwatch dump`."""
