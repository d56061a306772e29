"""Samples what takes a rank's time apart from its work: compiling, garbage and rival threads.

A *rival* is another thread of the job that holds the GIL. The main thread needs the GIL back after
every operator, so it pays for a rival on whichever line it happens to be.
"""

from __future__ import annotations

import os
import sys
from time import clock_gettime, monotonic, sleep

from . import phases, places
from .safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .places import CodeMap, FrameRow
    from .progress import StepClock

    # The kind, its seconds, the place, and a detail. The relay reads it as an `OverheadRow`.
    Row = tuple[str, float, list[FrameRow], str]

_LEAST_COLLECTION_S = 0.001
_JUST_NOW_S = 0.01  # The agent's thread gets the GIL within this time after a collection.
_MAX_THREADS = 256
_LEAST_RIVAL_CPU = 0.05  # of a core
_NAP_S, _OVERSLEPT_S = 0.001, 0.001
_MAX_DETAIL = 200
_RUSAGE_THREAD, _RUSAGE_NUMBERS, _VOLUNTARY_SWITCHES = 1, 18, 16


class OverheadSampler:
    """Accounts for the time between two samples of a rank."""

    def __init__(self, clock: StepClock, main_thread: int) -> None:
        self._clock = clock
        self.main_thread = main_thread
        self._at = monotonic()
        self._cpu_s: dict[int, float] = {}  # by thread
        self._getrusage: Any = None

    def sample(
        self,
        stack: list[FrameRow],
        others: dict[int, FrameType],
        code: CodeMap,
        compiling: bool,
        on_gpu: bool,
    ) -> tuple[float, list[Row]]:
        """Return the time since the last sample, and what it was lost to.

        `stack` is the main thread's. `others` has the other threads' innermost frames, and is
        emptied, since they must not be kept while this thread sleeps. `on_gpu` says that the main
        thread waits for the GPU, and so spins without the GIL.
        """
        now, main = monotonic(), self.main_thread
        elapsed_s, self._at = now - self._at, now
        active = module_attribute("threading", "_active") or {}
        threads = dict(active) if len(active) <= _MAX_THREADS else {}
        used = self._cpu_used({t: one for t, one in threads.items() if t in others or t == main})
        own_s = used.pop(main, 0.0)
        busiest = max(used, key=used.__getitem__, default=main)
        stacks = {busiest: places.rows(others.get(busiest)), main: stack}
        others.clear()
        found = []
        if compiling:
            self._clock.compile_s += elapsed_s
            found.append(("compile", elapsed_s, _caller(stacks[main]), _recompile_reason()))
        ended_at, length_s = self._clock.collector.latest()
        if length_s >= _LEAST_COLLECTION_S and now - ended_at <= _JUST_NOW_S:
            # It has kept this thread waiting, so its own thread is still at the line that began it.
            elsewhere = used.get(busiest, 0.0) > max(own_s, length_s / 2)
            found.append(("gc", length_s, stacks[busiest if elsewhere else main], ""))
        if sum(used.values()) > _LEAST_RIVAL_CPU * elapsed_s and not _awaits_thread(stacks[main]):
            # Rivals have held the GIL whenever it was taken and the main thread did not run. One
            # sample is a rough estimate of that, and may be negative. Only their sum counts.
            held_s = elapsed_s * self._gil_is_taken() - (0.0 if on_gpu else own_s)
            name = vars(threads[busiest]).get("_name")
            found.append(("gil", held_s, stacks[busiest], name if type(name) is str else ""))
        return elapsed_s, [
            (kind, seconds, places.brief(rows, code), detail[:_MAX_DETAIL])
            for kind, seconds, rows, detail in found
        ]

    def _cpu_used(self, threads: dict[int, object]) -> dict[int, float]:
        """Return each thread's CPU time since the last sample, unless there is only one thread."""
        before, measured = self._cpu_s, len(threads) > 1
        self._cpu_s = {t: _cpu_s(thread) for t, thread in threads.items()} if measured else {}
        return {t: max(0.0, cpu_s - before.get(t, cpu_s)) for t, cpu_s in self._cpu_s.items()}

    def _gil_is_taken(self) -> bool:
        """Let go of the GIL for a moment, and return whether it took a while to get it back."""
        switches, began = self._switches(), monotonic()
        sleep(_NAP_S)
        # A thread that has gone to sleep only once has been waiting for a core instead.
        return monotonic() - began > _NAP_S + _OVERSLEPT_S and self._switches() - switches != 1

    def _switches(self) -> int:
        """Return how often this thread has gone to sleep, or 0 if the job has not loaded ctypes."""
        ctypes: Any = sys.modules.get("ctypes")
        if not hasattr(ctypes, "pythonapi"):
            return 0
        if self._getrusage is None:
            self._getrusage = ctypes.PyDLL(None).getrusage  # It keeps the GIL.
        usage = (ctypes.c_long * (2 * _RUSAGE_NUMBERS))()  # Some C libraries pad the struct.
        self._getrusage(_RUSAGE_THREAD, usage)
        return int(usage[_VOLUNTARY_SWITCHES])


def _caller(stack: list[FrameRow]) -> list[FrameRow]:
    """Cut a stack off where the compiler begins, since that may call the user's code in turn."""
    inside = (i for i, row in enumerate(stack) if phases.COMPILING in phases.read([row])[1])
    return stack[: next(inside, len(stack))]


def _awaits_thread(stack: list[FrameRow]) -> bool:
    """Return whether a thread waits for another's result, which is no wait for the GIL."""
    return bool(stack) and stack[-1][0].endswith("/threading.py")


def _cpu_s(thread: object) -> float:
    """Return a thread's CPU time, or 0 if it has ended.

    This uses the kernel's number for the clock, as `pthread_getcpuclockid` crashes on an ended
    thread.
    """
    is_first = thread is module_attribute("threading", "_main_thread")
    number = os.getpid() if is_first else vars(thread).get("_native_id")  # Stale after a fork.
    try:
        return clock_gettime(~number << 3 | 6) if type(number) is int else 0.0
    except OSError:
        return 0.0


def _recompile_reason() -> str:
    """Return why Dynamo has last compiled a function again, or nothing if that is unknown."""
    metrics = module_attribute("torch._dynamo.utils", "_compilation_metrics")
    # A backward pass has a record too, without a reason.
    reasons = (getattr(one, "recompile_reason", None) for one in list(metrics or ())[:-5:-1])
    return next((text.partition("\n")[0] for text in reasons if type(text) is str), "")
