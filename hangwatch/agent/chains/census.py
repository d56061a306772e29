"""Lists the threads, tasks and children of this process, each as one `Party`."""

from __future__ import annotations

import gc
import os
import sys
import time

from .. import origins, places
from ..objects import field, is_a, items, local_values, traceback_frames, unwrap
from ..safety import thread_ident
from . import loops
from .parties import Party, is_machinery, work_item
from .reach import Reach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MAX_AWAITS = 100
_NO_FAILURE = (None, 0, -15)  # A pool or a loader ends its workers with SIGTERM.
_SEARCH_S = 0.1  # of CPU time


class Census:
    """The parties of one moment. It holds the job's objects, so it must be dropped after use."""

    def __init__(self, main_thread: int) -> None:
        frames = places.current_frames()
        del frames[thread_ident()]
        self.is_user = places.current_code_map().is_user
        self._deadline = time.thread_time() + _SEARCH_S
        self.jobs: dict[int, Party] = {}  # The thread that works on each future, by its id.
        self._made: dict[object, Party] = {}
        self._zombie = _unreaped(os.P_ALL, 0)
        self._reaches: dict[Party, Reach] = {}
        running = dict(field(sys.modules.get("threading"), "_active") or {})
        self.threads = {i: self._thread(i, running.get(i), top) for i, top in frames.items()}
        self.main = self.threads.get(main_thread)
        # The children, and the threads and jobs that have ended. The newest is first.
        self.remembered = [self._of_origin(origin) for origin in origins.remembered()]
        self.loops = loops.running(list(self.threads.values()))

    def is_out_of_time(self) -> bool:
        """Return whether searching must stop, so that the stacks still reach the relay in time."""
        return time.thread_time() > self._deadline

    def _thread(self, ident: int, thread: object, frame: FrameType | None) -> Party:
        party = Party("thread", field(thread, "_name") or str(ident), thread)
        party.origin = origins.of(thread)
        while frame is not None:
            party.frames.append(frame)
            frame = frame.f_back
        party.frames.reverse()
        target, arguments = origins.call_of(thread)
        for frame in party.frames[:6]:
            if (item := work_item(frame)) is not None:
                self.jobs[id(field(item, "future"))] = party
                target, arguments = _call_of_job(item)
                break
        party.values = [*unwrap(target)[1], *arguments]
        party.codes = [(f.f_code, f.f_globals) for f in party.frames if not is_machinery(f)]
        return party

    def of_thread(self, thread: object) -> list[Party]:
        """Return the party of a Thread that runs, or nothing."""
        return [party for party in self.threads.values() if party.subject is thread]

    def reach(self, party: Party) -> Reach:
        """Return the objects and names that a party uses."""
        if party not in self._reaches:
            self._reaches[party] = Reach(party.codes, party.values, self.is_user)
        return self._reaches[party]

    def _of_origin(self, origin: origins.Origin) -> Party:
        if origin.child:
            party = self.child(origin.child.get("pid"), origin.child.get("returncode"))
        else:
            party = Party(origin.kind, origin.name)
            party.ended, party.error = True, origin.error
        party.origin, party.name, party.values = origin, origin.name, origin.values()
        if origin.code is not None:
            module = sys.modules.get(origin.module or "")
            party.codes = [(origin.code, field(module, "__dict__") or {})]
        return party

    def child(self, pid: Any, status: int | None) -> Party:
        """Return the party of a child. `status` is known to the job once it has reaped it."""
        if ("process", pid) not in self._made:
            if status is None and self._zombie is not None:
                status = (_unreaped(os.P_PID, pid) or (pid, None))[1]
            party = self._made["process", pid] = Party("process", "")
            party.pid, party.status, party.ended = pid, status, status is not None
        return self._made["process", pid]

    def failed_children(self) -> list[Party]:
        """Return the failed children of `multiprocessing`, and any other that is not yet reaped."""
        children = [*self.remembered, *([self.child(*self._zombie)] if self._zombie else ())]
        return [child for child in dict.fromkeys(children) if child.status not in _NO_FAILURE]

    def task(self, task: Any) -> Party:
        """Return the party of an asyncio Task."""
        if id(task) not in self._made:
            coroutine = field(task, "_coro")
            party = Party("task", field(coroutine, "__name__"), task)
            self._made[id(task)] = party
            party.ended = field(task, "_state") != "PENDING"
            if (error := field(task, "_exception")) is not None:
                party.error = origins.describe_quietly(error)
                party.frames = [f for f in traceback_frames(error) if not is_machinery(f)]
                party.values = local_values(*party.frames)
            else:
                party.frames, party.values = _awaiting_frames(coroutine)
            party.codes = [(f.f_code, f.f_globals) for f in party.frames if not is_machinery(f)]
        return self._made[id(task)]


def _awaiting_frames(awaitable: Any) -> tuple[list[FrameType], list[Any]]:
    """Return the frames of a coroutine and of those that it awaits, and their local values."""
    frames, values = [], []
    for _ in range(_MAX_AWAITS):
        if is_a(awaitable, "async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        for own, inner in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if (frame := field(awaitable, f"{own}_frame")) is not None:
                frames.append(frame)
                values += [] if is_machinery(frame) else local_values(awaitable, frame)
                awaitable = field(awaitable, inner)
                break
        else:
            break
    return frames, values


def _call_of_job(item: object) -> tuple[object, list[Any]]:
    """Return what a work item of a ThreadPoolExecutor calls, and with what."""
    parts = items(field(item, "task")) or [field(item, name) for name in ("fn", "args", "kwargs")]
    return parts[0], [value for part in parts[1:] for value in items(part)]


def _unreaped(which: int, pid: int) -> tuple[int, int] | None:
    """Return the pid and status of a child that has ended. It is left for the job to reap."""
    try:
        found = os.waitid(which, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except OSError:
        return None
    if found is None:
        return None
    return found.si_pid, found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
