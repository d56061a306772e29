"""Tells a task that is stuck by itself from one that is parked.

A parked task waits for something that another call to its actor may bring about: it is in an
event, a queue or a future, or it polls with short sleeps.
"""

from __future__ import annotations

import time

from ..safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_PARKING = ("/threading.py", "/queue.py", "/selectors.py", "/asyncio/", "/concurrent/futures/")
LONGEST_POLL_S = 10.0  # A longer sleep is taken as a standstill.
_LOOP_THREAD = "AsyncIO Thread"  # Ray gives this name to the threads of an actor's event loops.


def is_in_a_wait(frame: FrameType | None) -> bool:
    """Return whether a thread's innermost frame waits for another thread or a coroutine."""
    return frame is not None and any(part in frame.f_code.co_filename for part in _PARKING)


class PollWatch:
    """Finds out from a thread's CPU time whether it wakes up now and then, and does little."""

    def __init__(self, native_id: int) -> None:
        # This is Linux's clock for one thread. Unlike pthread_getcpuclockid, it is safe for a
        # thread that has ended.
        self._clock = ~native_id << 3 | 6
        self._last: tuple[float, float] | None = None
        self._woke_at = -LONGEST_POLL_S

    def polls(self) -> bool:
        try:
            now, used_s = time.monotonic(), time.clock_gettime(self._clock)
        except OSError:
            return False
        last, self._last = self._last, (now, used_s)
        if last is not None and 0 < used_s - last[1] < (now - last[0]) / 20:
            self._woke_at = now
        return now - self._woke_at < LONGEST_POLL_S


def loop_threads() -> list[int]:
    """Return the threads that run this actor's event loops."""
    known = dict(module_attribute("threading", "_active") or {})
    return [ident for ident, one in known.items() if str(one.name).startswith(_LOOP_THREAD)]


def running_callback(frame: FrameType | None) -> tuple[int, object] | None:
    """Return something that identifies what a loop's thread is running, or None if it is idle."""
    found = None
    while frame is not None:
        if not is_in_a_wait(frame) and frame.f_code.co_name != "<lambda>":
            found = (id(frame), frame.f_code)
        frame = frame.f_back
    return found
