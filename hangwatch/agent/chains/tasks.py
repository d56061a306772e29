"""Reads what an event loop and each of its tasks wait for."""

from __future__ import annotations

from itertools import chain

from ..objects import closure, field, is_a, items
from . import futures, loops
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
_ON_FUTURES: dict[tuple[str, str], list[tuple[str, ...]]] = {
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
    for frame in thread.waiting_frames():
        if where(frame) == ("asyncio.base_events", "run_until_complete"):
            return futures.wait_for(census, [local(frame, "future")])
    tasks = [task for task in loops.all_tasks() if field(task, "_loop") is loop]
    if is_a(loop, "uvloop.Loop") and (future := _run_by_uvloop(tasks)) is not None:
        return futures.wait_for(census, [future])
    wait = futures.wait_for(census, tasks)
    wait.on, wait.inferred = "work", True
    return wait


def _run_by_uvloop(tasks: list[Any]) -> Any:
    """Return the future that uvloop's `run_until_complete` has given its callback to."""
    # The future of `gather` is no task, and only the callbacks of its tasks lead to it.
    gathers = (closure(f).get("outer") for task in tasks for f in futures.callbacks(task))
    for future in chain(tasks, gathers):
        for function in futures.callbacks(future):
            compiled = is_a(function, "cython_function_or_method")
            if compiled and "run_until_complete" in function.__qualname__:
                return future
    return None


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
        kinds = (kind for kind in ("Event", "Condition", "Semaphore") if is_a(subject, kind))
        return Wait(next(kinds, "lock").lower(), subject=subject)
    if place[0] == "asyncio.subprocess" and place[1] in ("wait", "communicate"):
        transport = field(local(frame, "self"), "_transport")
        if pid := field(local(frame, "self"), "pid"):
            return Wait("end", [census.child(pid, field(transport, "_returncode"))])
    for variable, *path in _ON_FUTURES.get(place, ()):
        awaited = field(local(frame, variable), *path)
        if variable == "done" and awaited is not None:
            awaited = _filling(awaited)
        wait = futures.wait_for(census, items(awaited, futures.MAX_FUTURES) or [awaited])
        if wait.parties or wait.subject is not None:
            return wait
    return None


def _filling(queue: object) -> list[Any]:
    """Return the tasks that `as_completed` will put in its queue, before Python 3.13."""
    return [
        task
        for task in loops.all_tasks()
        if any(closure(callback).get("done") is queue for callback in futures.callbacks(task))
    ]
