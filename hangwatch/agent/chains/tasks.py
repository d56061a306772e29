"""Reads what an event loop and each of its tasks wait for."""

from __future__ import annotations

from ..objects import closure, field, is_a, items
from . import futures
from .parties import Wait, local, where

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .census import Census
    from .parties import Party

_ON_SELF = {
    ("asyncio.queues", "get"): "item",
    ("asyncio.queues", "put"): "room",
    ("asyncio.queues", "join"): "drain",
}
# The coroutines that wait for futures, and the path from their local variables to those.
_ON_FUTURES = {
    ("asyncio.tasks", "_wait"): [("fs",)],
    ("asyncio.tasks", "wait_for"): [("fut",)],
    ("asyncio.tasks", "_cancel_and_wait"): [("fut",)],
    ("asyncio.tasks", "_wait_for_one"): [("self", "_todo"), ("done",)],
    ("asyncio.taskgroups", "__aexit__"): [("self", "_tasks")],
    ("anyio._backends._asyncio", "__aexit__"): [("self", "_tasks")],
}


def wait_of_loop(census: Census, thread: Party) -> Wait | None:
    """Return the wait of a thread whose event loop has nothing to do."""
    loop, busy = census.loops.get(thread, (None, True))
    if busy:
        return None
    tasks = [task for task in census.tasks if field(task, "_loop") is loop]
    # `gather` returns a future that is no task, and only its tasks' callbacks lead to it.
    outer = [closure(f).get("outer") for task in tasks for f in futures.callbacks(task)]
    for future in (*tasks, *outer):
        names = (_qualified_name(callback) for callback in futures.callbacks(future))
        if any("run_until_complete" in name for name in names):
            return futures.wait_for(census, [future])
    return Wait("work", [p for p in map(census.task, tasks) if not p.ended], inferred=True)


def _qualified_name(function: Any) -> str:
    # uvloop's functions are compiled by Cython, whose getters are not the interpreter's own.
    compiled = is_a(function, "cython_function_or_method")
    name = function.__qualname__ if compiled else field(function, "__qualname__")
    return name if type(name) is str else ""


def wait_of(census: Census, task: Party) -> Wait | None:
    """Return a task's wait. While something blocks its loop's thread, it waits for that."""
    for thread, (loop, busy) in census.loops.items():
        if busy and loop is field(task.subject, "_loop"):
            return Wait("loop", [thread])
    for frame in task.waiting_frames():
        if wait := _in_frame(census, frame):
            return wait
    awaited = field(task.subject, "_fut_waiter")
    return None if awaited is None else futures.wait_for(census, [awaited])


def _in_frame(census: Census, frame: FrameType) -> Wait | None:
    place = where(frame)
    if place in _ON_SELF:
        return Wait(_ON_SELF[place], subject=local(frame, "self"))
    if place == ("asyncio.tasks", "sleep"):
        return Wait("time")
    if place[0] == "asyncio.locks":
        subject = local(frame, "self")
        on = "event" if is_a(subject, "Event") else "lock" if place[1] != "wait" else "condition"
        return Wait(on, subject=subject)
    if place[0] == "asyncio.subprocess" and place[1] in ("wait", "communicate"):
        transport = field(local(frame, "self"), "_transport")
        if pid := field(local(frame, "self"), "pid"):
            return Wait("end", [census.child(pid, field(transport, "_returncode"))])
    for variable, *path in _ON_FUTURES.get(place, ()):
        awaited = field(local(frame, variable), *path)
        if variable == "done" and awaited is not None:
            awaited = _filling(census, awaited)
        if pending := [f for f in items(awaited) or [awaited] if field(f, "_state") == "PENDING"]:
            return futures.wait_for(census, pending)
    return None


def _filling(census: Census, queue: object) -> list[Any]:
    """Return the tasks that `as_completed` will put in its queue, before Python 3.13."""
    return [
        task
        for task in census.tasks
        if any(closure(callback).get("done") is queue for callback in futures.callbacks(task))
    ]
