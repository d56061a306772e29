"""The coordinator's decisions, as a state machine with no socket, file, thread or clock.

Start with `coordinator.py`. Its `Coordinator.handle` takes one of the events in `events.py` and the
time, and returns effects from `effects.py` for the caller to perform. The same events at the same
times always give the same decisions, so tests need no real job and no waiting.
"""
