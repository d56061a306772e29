"""Shortens Python's switch interval during backward passes, so that hooking does not slow DDP.

The kernel in `collectives` takes the GIL twice for each of DDP's buckets. If another thread is
busy, it waits a whole switch interval each time, 5 ms by default. The interval is shortened only if
the job has another thread and its backward passes have made collectives.
"""

from __future__ import annotations

import _thread
import sys

from .. import layout, process

_SHORT_US = 47  # An unusual value, so that it can be told from one that the job has set.


def _interval_us() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_interval(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.5) / 1e6)  # Python rounds the value down.


class SwitchIntervalTuner:
    """Shortens the switch interval when a backward pass begins, and restores it at the end.

    Passes may nest or overlap. The first to end restores the interval, so it is never left short.
    """

    def __init__(self) -> None:
        self._wanted = False  # Whether a backward pass has made a collective.
        self._calls = 0
        self._usual_us = 0  # The job's own interval.

    def backward_begins(self) -> None:
        self._calls = process.tracker.counters[layout.CALLS]
        # The count includes the agent's thread, but not the main thread.
        if self._wanted and _thread._count() > 1 and (usual_us := _interval_us()) > _SHORT_US:
            self._usual_us = usual_us
            _set_interval(_SHORT_US)

    def backward_ends(self) -> None:
        self.restore()
        rank = process.rank
        if rank is not None and rank.poller is None:
            self._wanted |= rank.tracker.counters[layout.CALLS] != self._calls

    def restore(self) -> None:
        """Restore the job's interval, unless the job has set a new one meanwhile."""
        if self._usual_us and _interval_us() == _SHORT_US:
            _set_interval(self._usual_us)
