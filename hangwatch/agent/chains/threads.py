"""Reads what a thread waits for, from the frames of the standard library that it is blocked in."""

from __future__ import annotations

from ..objects import field, is_a, items
from . import futures, locks, polls, tasks
from .parties import Wait, local, where

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from .census import Census
    from .parties import Party

# The methods that wait on their `self`, which does not know who will answer.
_ON_SELF = {
    ("queue", "get"): "item",
    ("queue", "put"): "room",
    ("queue", "join"): "drain",
    ("threading", "acquire"): "semaphore",
    ("multiprocessing.queues", "get"): "item",
    ("multiprocessing.queues", "put"): "room",
    ("multiprocessing.queues", "join"): "drain",
    ("multiprocessing.connection", "recv"): "pipe",
    ("multiprocessing.connection", "recv_bytes"): "pipe",
    ("multiprocessing.connection", "poll"): "pipe",
}


def wait_of(census: Census, thread: Party) -> Wait | None:
    """Return a thread's wait. The outermost call counts, as `Queue.get` does over its condition."""
    for frame in thread.waiting_frames():
        if wait := _in_frame(census, frame):
            wait.endless = local(frame, "timeout") is None
            return wait
    return (
        tasks.wait_of_loop(census, thread)
        or locks.wait_of(census, thread)
        or polls.wait_of(census, thread)
    )


def _in_frame(census: Census, frame: FrameType) -> Wait | None:
    place = where(frame)
    if place in _ON_SELF:
        return Wait(_ON_SELF[place], subject=local(frame, "self"))
    return _READERS[place](census, frame) if place in _READERS else None


def _event(census: Census, frame: FrameType) -> Wait | None:
    subject = local(frame, "self")
    if is_a(subject, "Event", "Condition"):
        return Wait("event" if is_a(subject, "Event") else "condition", subject=subject)
    return Wait("barrier")


def _join(census: Census, frame: FrameType) -> Wait:
    return Wait("end", census.of_thread(local(frame, "self")))


def _exit(census: Census, frame: FrameType) -> Wait | None:
    """At exit, Python waits for every thread that is no daemon."""
    if any(where(inner)[1] == "join" for inner in (census.main.frames if census.main else ())):
        return None  # An executor is joining one of its threads.
    others = [t for t in census.threads.values() if t is not census.main]
    return Wait("end", [t for t in others if field(t.subject, "_daemonic") is False])


def _future(census: Census, frame: FrameType) -> Wait:
    return futures.wait_for(census, [local(frame, "self")])


def _futures(census: Census, frame: FrameType) -> Wait:
    return futures.wait_for(census, items(local(frame, "pending")) or items(local(frame, "fs")))


def _child(census: Census, frame: FrameType) -> Wait:
    popen = local(frame, "self")
    return Wait("end", [census.child(field(popen, "pid"), field(popen, "returncode"))])


def _pool(census: Census, frame: FrameType) -> Wait | None:
    """A pool replaces a worker that dies, so its workers are all that were given its queue."""
    pool = field(local(frame, "self"), "_pool")
    if (results := field(pool, "_outqueue")) is None:
        return None
    everyone = [*census.remembered, *census.threads.values()]
    workers = [
        party
        for party in everyone
        if any(value is results for value in party.values)
        if party.kind == "process" or is_a(party.subject, "DummyProcess")
    ]
    retires = field(pool, "_maxtasksperchild") is not None
    return Wait("pool", [party for party in workers if not (retires and party.status == 0)])


_READERS: dict[tuple[str, str], Callable[[Census, FrameType], Wait | None]] = {
    ("threading", "wait"): _event,
    ("threading", "join"): _join,
    ("threading", "_shutdown"): _exit,
    ("concurrent.futures._base", "result"): _future,
    ("concurrent.futures._base", "exception"): _future,
    ("concurrent.futures._base", "wait"): _futures,
    ("concurrent.futures._base", "as_completed"): _futures,
    ("multiprocessing.synchronize", "wait"): _event,
    ("multiprocessing.popen_fork", "wait"): _child,
    ("multiprocessing.pool", "wait"): _pool,
    ("multiprocessing.pool", "next"): _pool,
    ("subprocess", "wait"): _child,
    ("subprocess", "communicate"): _child,
}
