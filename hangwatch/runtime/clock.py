"""The clock by which stalls are measured, and the timestamps in reports."""

import time
from datetime import datetime

INTERRUPT_LASTS_S = 60.0  # A failure this soon after a signal to stop is not a crash.
_LONGEST_GAP_S = 2.0


def timestamp() -> str:
    return datetime.now().astimezone().isoformat("T", "seconds")


class WatchClock:
    """Counts seconds, leaving out the time for which this process was suspended.

    If a job is suspended together with hangwatch, that time must not count as a stall. Read the
    clock at least every two seconds, since a longer gap is taken for a suspension.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._worked_s = time.process_time()
        self._now = self._gap_s = 0.0

    def now(self, paused: bool = False) -> float:
        """Return the time. With `paused`, the time since the last call does not count."""
        read_at, worked_s = time.monotonic(), time.process_time()
        gap_s = read_at - self._read_at
        if not paused:
            # Part of a long gap still counts if this process was using the CPU, or if the gap
            # before it was long too. The process is then slow, and not suspended.
            slow_s = max(min(self._gap_s, _LONGEST_GAP_S), min(worked_s - self._worked_s, gap_s))
            self._now += gap_s if gap_s <= _LONGEST_GAP_S else slow_s
        self._read_at, self._gap_s, self._worked_s = read_at, gap_s, worked_s
        return self._now
