"""Finds a running job, and asks its coordinator."""
