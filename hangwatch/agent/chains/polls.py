"""Reads what the main thread waits for when it sleeps in a loop that polls.

The local variables of a running frame are never read. So the method that the loop names only tells
what kind of party it waits for, and each one of that kind is a candidate.
"""

from __future__ import annotations

from types import CodeType

from ..instructions import current_call
from ..safety import module_attribute
from .parties import Wait, where

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .census import Census
    from .parties import Party

_MAX_LOOP = 100  # instructions; a longer loop does other work than to poll
_POOLS = ("multiprocessing.pool", "multiprocess.pool")


def wait_of(census: Census, thread: Party) -> Wait | None:
    """Return the wait of a main thread that polls for a pool's result or for a future."""
    if thread is not census.main or not thread.frames:
        return None
    frame = thread.frames[-1]
    if current_call(frame) != "sleep":
        return None
    names = _names_in_loop(frame)
    if "ready" in names or where(frame) == ("joblib.parallel", "_retrieve"):
        failed = census.failed_children()
        workers = [p for p in census.remembered if _is_worker(p) and (not p.ended or p in failed)]
        return Wait("pool", workers, inferred=True) if workers else None
    if "done" in names and census.jobs:
        return Wait("result", list(census.jobs.values()), inferred=True)
    return None


def _is_worker(party: Party) -> bool:
    """Return whether a party was started by a pool whose queues still exist."""
    origin = party.origin
    by_pool = origin is not None and origin.kind == "process" and origin.module in _POOLS
    return by_pool and bool(party.values)


def _names_in_loop(frame: FrameType) -> set[str]:
    """Return the names in the innermost loop around a frame's place, if it is a short `while`."""
    instructions = module_attribute("dis", "get_instructions")
    steps = list(instructions(frame.f_code)) if instructions else []
    for last in steps:
        if "JUMP" in last.opname and last.argval <= frame.f_lasti < last.offset:
            loop = [step for step in steps if last.argval <= step.offset <= last.offset]
            if len(loop) > _MAX_LOOP or any(step.opname == "FOR_ITER" for step in loop[:2]):
                break
            inner = (step.argval for step in loop if type(step.argval) is CodeType)
            names = {step.argval for step in loop if type(step.argval) is str}
            return names.union(*(code.co_names for code in inner))
    return set()
