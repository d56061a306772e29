"""Tells whether the CUDA driver answers, from the watchdog threads of torch's NCCL groups.

A dump of Flight Recorder asks the driver about each unfinished call, and holds the GIL meanwhile.
That can block for as long as another thread is stuck in the driver, and would then stop every
Python thread of the job. A watchdog asks the same question every 100 ms and sleeps in between. So
the driver answers if each watchdog keeps going to sleep again.
"""

from __future__ import annotations

import os

_TASKS = "/proc/self/task"
_NAME = b"pt_nccl_watchdg\n"
_SLEEPS = b"\nvoluntary_ctxt_switches:"
_LOOK_EVERY_S = 0.25


class Watchdogs:
    """Follows the watchdogs during one standstill at a time."""

    def __init__(self) -> None:
        self.running = False  # Whether none was found stuck between the last two looks.
        self._is_watchdog: dict[str, bool] = {}  # By thread id.
        self._sleeps: dict[str, int] | None = None
        self._due_at = 0.0

    def forget(self) -> None:
        """Discard what was seen, since it says nothing about a later standstill."""
        self.running, self._sleeps, self._due_at = False, None, 0.0

    def look(self, now: float) -> None:
        """Update `running`, if every watchdog has had time to wake since the last look."""
        if now < self._due_at:
            return
        known = self._is_watchdog
        self._is_watchdog = {
            thread: known[thread] if thread in known else _read(thread, "comm") == _NAME
            for thread in os.listdir(_TASKS)
        }
        before = self._sleeps
        self._sleeps = {t: _count_sleeps(t) for t, found in self._is_watchdog.items() if found}
        # Some kernels, such as gVisor, always give 0.
        self.running = before is not None and not any(
            0 < count == before.get(thread) for thread, count in self._sleeps.items()
        )
        self._due_at = now + _LOOK_EVERY_S


def _count_sleeps(thread: str) -> int:
    words = _read(thread, "status").partition(_SLEEPS)[2].split()
    return int(words[0]) if words else 0


def _read(thread: str, name: str) -> bytes:
    try:
        with open(f"{_TASKS}/{thread}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""  # The thread has ended.
