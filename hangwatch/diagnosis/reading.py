"""Reads one rank's stack and journal: where it is, and whether it is blocked."""

import re

from hangwatch.agent import frameworks
from hangwatch.model import Call, Frame, RankState, Stack
from hangwatch.model.stacks import passes_through

_C10D = frameworks.waiting_paths()
_PLUMBING = frameworks.plumbing_paths()
# Their waits are for threads and processes, not for other ranks.
_LOCAL_WAITS = (
    "/threading.py",
    "/subprocess.py",
    "/multiprocessing/",
    "/multiprocess/",
    "/asyncio/",
)
_WAIT_CALL = re.compile(r"(?<!\bos)\.wait\(")
_RENDEZVOUS = ("init_process_group", "new_group")


def place(stack: Stack) -> Frame | None:
    """Return the innermost frame of the user's code."""
    return next((frame for frame in reversed(stack) if frame.user), None)


def call_at(state: RankState, channel: str, seq: int) -> Call | None:
    """Return a rank's call with this number, if its journal still holds it."""
    return next((c for c in reversed(state.calls) if (c.channel, c.seq) == (channel, seq)), None)


def is_finished(state: RankState, call: Call) -> bool | None:
    """Return whether a call has finished, by Flight Recorder's status. None is unknown."""
    outstanding = state.outstanding.get(call.channel)
    if outstanding is None:
        return True if state.in_flight is False and call.op in ("send", "recv") else None
    issued = next((c.issued for c in state.beat.counts if c.channel.key == call.channel), 0)
    return call.seq <= issued - outstanding


def enqueues(state: RankState) -> bool:
    """Return whether the rank uses a backend whose calls return before they have run."""
    return any(count.channel.traits.enqueues for count in state.beat.counts)


def is_unasked(state: RankState) -> bool:
    """Return whether the rank was left out of the request, as most are in a large world."""
    return state.abridged and state.process.source is None and not state.calls


def is_unread(state: RankState) -> bool:
    """Return whether a rank has made collectives of which the snapshot holds none.

    Without the hook on collectives, only the agent can list them, and it may not have answered.
    """
    groups = {count.channel.key for count in state.beat.counts if count.channel.kind == "group"}
    return bool(groups) and not any(call.op not in _RENDEZVOUS for call in state.calls)


def is_blocked(state: RankState) -> bool:
    """Return whether the rank is known to be held up by communication. False may be unknown."""
    if state.process.state in ("stopped", "dead"):
        return False
    if state.in_flight:
        return True
    main = state.process.main
    if main is None or not main.stack:
        return False
    top = main.stack[-1]
    if passes_through((top,), *_C10D) or (top.function == "_create_c10d_store" and not top.user):
        return not top.function.startswith(("_object_to", "_tensor_to"))
    if state.process.state == "running":
        return False
    if _WAIT_CALL.search(top.code or "") and not passes_through((top,), *_LOCAL_WAITS):
        return True
    return in_last_call(state)


def in_last_call(state: RankState) -> bool:
    """Return whether the main thread is still where it made its last call, as in DDP's backward."""
    main = state.process.main
    if main is None or not state.calls or not state.calls[-1].site:
        return False
    stack = list(main.stack)
    while stack and passes_through(
        (stack[-1],), *_C10D, *_PLUMBING, "/torch/distributed/rendezvous.py"
    ):
        stack.pop()
    site = state.calls[-1].site
    return bool(stack) and stack[-1] == site[-1] and place(tuple(stack)) == place(site)
