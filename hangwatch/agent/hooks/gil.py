"""Lets a backward pass get the GIL soon, since the kernel needs it twice for each of DDP's buckets.

Beside a busy thread each taking waits for the interpreter's switch interval, 5 ms by default. So
that interval is shortened, but only during a backward pass, in a job whose backward passes have
made collectives and which has another thread.
"""

from __future__ import annotations

import _thread
import sys

from .. import layout, process

_SHORT_US = 47  # no round number, so that it is told from one that the job has set


def _interval_us() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_interval(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.5) / 1e6)  # It rounds down.


class SwitchIntervalTuner:
    """Passes may nest or overlap. The first to end restores the interval, so none can leave it."""

    def __init__(self) -> None:
        self._wanted = False
        self._calls = 0
        self._usual_us = 0  # the job's own interval

    def backward_begins(self) -> None:
        self._calls = process.tracker.counters[layout.CALLS]
        # The count has the agent's thread, and not the main one.
        if self._wanted and _thread._count() > 1 and (usual_us := _interval_us()) > _SHORT_US:
            self._usual_us = usual_us
            _set_interval(_SHORT_US)

    def backward_ends(self) -> None:
        self.restore()
        rank = process.rank
        if rank is not None and rank.poller is None:
            self._wanted |= rank.tracker.counters[layout.CALLS] != self._calls

    def restore(self) -> None:
        if self._usual_us and _interval_us() == _SHORT_US:
            _set_interval(self._usual_us)
