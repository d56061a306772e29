"""Time as spent watching."""

import time
from datetime import datetime

INTERRUPT_LASTS_S = 60.0  # after a signal to stop, a job that fails has only obeyed
_LONGEST_GAP_S = 2.0


def timestamp() -> str:
    return datetime.now().astimezone().isoformat("T", "seconds")


class WatchClock:
    """Seconds, less those in which the reader did not run.

    A job that was suspended together with its watchers has not been stalled for that long.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._worked_s = time.process_time()
        self._now = self._gap_s = 0.0

    def now(self, paused: bool = False) -> float:
        read_at, worked_s = time.monotonic(), time.process_time()
        gap_s = read_at - self._read_at
        if not paused:
            # One long gap is a suspension, unless it was spent working. Several are a slow reader.
            slow_s = max(min(self._gap_s, _LONGEST_GAP_S), min(worked_s - self._worked_s, gap_s))
            self._now += gap_s if gap_s <= _LONGEST_GAP_S else slow_s
        self._read_at, self._gap_s, self._worked_s = read_at, gap_s, worked_s
        return self._now
