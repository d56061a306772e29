"""Finds who works on a future, of `concurrent.futures` or of `asyncio`."""

from __future__ import annotations

import gc
import sys
from types import CoroutineType

from ..objects import closure, field, is_a, items
from ..safety import module_attribute
from .parties import Wait

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .census import Census
    from .parties import Party

MAX_TASKS = 32  # that are examined, of those that one party waits for
MAX_FUTURES = 20_000
_MAX_NESTING = 8
# asyncio's callbacks on a future that only mirrors another, and their variable for that other one.
_MIRRORS = {"_call_check_cancel": "source", "_outer_done_callback": "inner"}


def callbacks(future: object) -> list[Any]:
    """Return the functions that a future will call when it is done."""
    pairs = items(field(future, "_callbacks"))
    return items(field(future, "_done_callbacks")) + [f for pair in pairs for f in items(pair, 1)]


def wait_for(census: Census, futures: list[Any]) -> Wait:
    """Return the wait for those of the futures that are not done."""
    pending = sources(futures)
    native = _native_task()
    tasks = [one for one in pending if type(one) is native or field(one, "_coro") is not None]
    parties = [census.jobs[id(future)] for future in pending if id(future) in census.jobs]
    parties += map(census.task, _unlike(tasks))
    if parties:
        wait = Wait("result", parties)
        wait.count = len(pending)
        return wait
    first = pending[0] if pending else None
    return _queued(census, first) or Wait("future", subject=first)


def _native_task() -> Any:
    """Return asyncio's Task class. Its attributes can be read directly, which is much quicker."""
    return module_attribute("_asyncio", "Task")


def _unlike(tasks: list[Any]) -> list[Any]:
    """Return some of the tasks, beginning with those at the rarest places."""
    alike: dict[object, list[Any]] = {}
    native = _native_task()
    for task in tasks:
        place, coroutine = [], task._coro if type(task) is native else None
        while type(coroutine) is CoroutineType and not coroutine.cr_running:
            place += [id(coroutine.cr_code), getattr(coroutine.cr_frame, "f_lasti", 0)]
            coroutine = coroutine.cr_await
        alike.setdefault(tuple(place), []).append(task)
    return [task for group in sorted(alike.values(), key=len) for task in group][:MAX_TASKS]


def sources(futures: list[Any], depth: int = _MAX_NESTING) -> list[Any]:
    """Replace each future that stands for others, as that of `gather` does, by the pending ones."""
    found, native = [], _native_task()
    for future in futures:
        if type(future) is native:
            found += [] if future.done() else [future]
            continue
        if field(future, "_state") not in ("PENDING", "RUNNING"):
            continue
        inner = (
            items(field(future, "_children"), MAX_FUTURES)
            if is_a(future, "_GatheringFuture")
            else []
        )
        for callback in callbacks(future):
            if variable := _MIRRORS.get(field(callback, "__name__")):
                inner.append(closure(callback).get(variable))
        found += sources(inner, depth - 1) if inner and depth else [future]
    return found


def _queued(census: Census, future: object) -> Wait | None:
    """Return the wait for a future that lies in the queue of an executor or of an event loop."""
    if future is None:
        return None
    queues = field(sys.modules.get("concurrent.futures.thread"), "_threads_queues", "data") or {}
    workers: dict[int, tuple[object, list[Party]]] = {}
    for weak, queue in list(queues.items()):
        workers.setdefault(id(queue), (queue, []))[1].extend(census.of_thread(weak()))
    for queue, threads in workers.values():
        held = gc.get_referents(queue)
        held += [item for inner in held for item in items(inner)]
        if any(field(item, "future") is future for item in held):
            return Wait("turn", threads)
    for thread in census.threads.values():
        jobs = items(field(thread.subject, "pending_work_items"))
        if any(field(job, "future") is future for job in jobs):
            popens = [field(p, "_popen") for p in items(field(thread.subject, "processes"))]
            children = [census.child(field(p, "pid"), field(p, "returncode")) for p in popens if p]
            return Wait("pool", children)
    for thread, (loop, _) in census.loops.items():
        for handle in items(field(loop, "_ready")):
            if closure(field(handle, "_callback")).get("future") is future:
                return Wait("loop", [thread])
    return None
