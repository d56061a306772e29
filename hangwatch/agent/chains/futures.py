"""Finds who works on a future, of `concurrent.futures` or of `asyncio`."""

from __future__ import annotations

import gc
import sys

from ..objects import closure, field, is_a, items
from .parties import Wait

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .census import Census
    from .parties import Party

MAX_FUTURES = 256  # of those that one party waits for
_MAX_NESTING = 8
# asyncio's callbacks on a future that only mirrors another, and their variable for that other one.
_MIRRORS = {"_call_check_cancel": "source", "_outer_done_callback": "inner"}


def callbacks(future: object) -> list[Any]:
    """Return the functions that a future will call when it is done."""
    pairs = items(field(future, "_callbacks"))
    return items(field(future, "_done_callbacks")) + [f for pair in pairs for f in items(pair, 1)]


def wait_for(census: Census, futures: list[Any]) -> Wait:
    """Return the wait for those of the futures that are not done."""
    pending = _sources(futures, _MAX_NESTING)
    parties: list[Party] = []
    for future in pending[:MAX_FUTURES]:
        if field(future, "_coro") is not None:
            parties.append(census.task(future))
        elif id(future) in census.jobs:
            parties.append(census.jobs[id(future)])
    if parties:
        wait = Wait("result", parties)
        wait.count = len(pending)
        return wait
    first = pending[0] if pending else None
    return _queued(census, first) or Wait("future", subject=first)


def _sources(futures: list[Any], depth: int) -> list[Any]:
    """Replace each future that stands for others, as that of `gather` does, by the pending ones."""
    found = []
    for future in futures:
        if field(future, "_state") not in ("PENDING", "RUNNING"):
            continue
        inner = items(field(future, "_children")) if is_a(future, "_GatheringFuture") else []
        for callback in callbacks(future):
            if variable := _MIRRORS.get(field(callback, "__name__")):
                inner.append(closure(callback).get(variable))
        found += _sources(inner, depth - 1) if inner and depth else [future]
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
