"""Decides when to read how far a rank's NCCL calls have come, and keeps the latest reading.

A reading holds the GIL while torch writes out the members of every group, which takes long in a
large job. So a rank is read only when the answer matters, and within a fixed share of a core.
"""

from __future__ import annotations

from time import monotonic, thread_time

from . import flight
from .layout import CALLS, PROGRESS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .journal import Journal
    from .queues import Row

QUIET_S = 0.4  # A rank is quiet after this long without a call or progress.
CORE_SHARE = 0.0025
_MAX_ROWS = 160  # More would not fit in the journal's sample.


class QueueWatch:
    """Reads the queues of a rank's NCCL groups from the agent's thread."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._rows: list[Row] = []
        self._blocked_in: tuple[int, int] | None = None
        self._at = self._since = 0.0  # When the reading was made, and when it last changed.
        self._calls = -1  # The rank's calls when the reading was made.
        self._counters = (0, 0)  # Its calls and progress at the last sample.
        self._quiet_since = self._allowed_at = 0.0
        self._cost_s = 0.0  # The CPU time of the last reading.
        # The rank's calls when its GPU began to work through a queue, and its progress since.
        self._queue_end, self._progress = -1, -1

    @property
    def waiting(self) -> bool:
        """Whether the reading shows an unfinished call, and the rank has made no call since."""
        return self._has_open_calls() and self._calls == self._journal.counters[CALLS]

    def _has_open_calls(self) -> bool:
        return self._blocked_in is not None or any(map(_is_unfinished, self._rows))

    def sample(self) -> dict[str, object] | None:
        """Make a reading if one is due. Return the latest, as a `QueuesRecord`, if there is one."""
        now, counters = monotonic(), self._journal.counters
        if not flight.nccl_groups:
            self._rows, self._blocked_in = [], None
        elif now >= self._allowed_at and self._is_due(now):
            began = thread_time()
            self._read()
            # One dear reading may just have met a garbage collection, and must not stop the next
            # for minutes.
            previous_s, self._cost_s = self._cost_s, thread_time() - began
            self._allowed_at = now + min(previous_s, self._cost_s) / CORE_SHARE
        if self._counters != (counters[CALLS], counters[PROGRESS]):
            self._counters, self._quiet_since = (counters[CALLS], counters[PROGRESS]), now
        rows = self._rows
        if len(rows) > _MAX_ROWS:
            rows = sorted(rows, key=_is_unfinished)[-_MAX_ROWS:]
        return self._record(rows)

    def answer(self) -> dict[str, object] | None:
        """Return a new reading, for the relay's request."""
        self._read()
        return self._record(self._rows)

    def _record(self, rows: list[Row]) -> dict[str, object] | None:
        record = {"at": self._at, "since": self._since, "blocked_in": self._blocked_in}
        return {**record, "rows": rows} if rows else None

    def _is_due(self, now: float) -> bool:
        """Return whether the rank may have open calls, and waits, is quiet or has start events."""
        counters = self._journal.counters
        idle = (row[2] == self._journal.issued(row[0]) for row in self._rows)
        if self._calls == counters[CALLS] and all(idle):
            self._at = now  # Everything has finished, so the reading still holds.
            return False
        if self.waiting or any(group.options.timed for group in [*flight.nccl_groups.values()]):
            return True
        still = self._counters == (counters[CALLS], counters[PROGRESS])
        return still and now - self._quiet_since >= QUIET_S

    def _read(self) -> None:
        """Replace the reading, unless the job makes a call meanwhile."""
        calls = self._journal.counters[CALLS]
        try:
            rows, blocked_in = flight.read()
        except RuntimeError:
            return
        # What had finished stays so, although torch's status may now speak of other calls.
        idle = {row[:2] for row in self._rows if row[1] == row[2]}
        rows = [(*row[:2], row[1], row[3]) if row[:2] in idle else row for row in rows]
        self._at = monotonic()
        # Further calls do not change how far the GPU has come.
        if _positions(rows) != _positions(self._rows):
            self._since = self._at
            if calls == self._calls and _finished(rows) > _finished(self._rows):
                self._count_progress(calls, any(map(_is_unfinished, rows)))
        elif not self._has_open_calls():
            self._since = self._at
        self._rows, self._blocked_in, self._calls = rows, blocked_in, calls

    def _count_progress(self, calls: int, more_to_come: bool) -> None:
        """Count it as progress that the GPU works through a queue of calls while the host waits.

        Only one queue counts after each other sign of progress, so an endless loop stays one.
        """
        counters = self._journal.counters
        if more_to_come and counters[PROGRESS] != self._progress:
            self._queue_end = calls
        if calls == self._queue_end:
            self._progress = counters[PROGRESS] = counters[PROGRESS] + 1


def _is_unfinished(row: Row) -> bool:
    return row[2] is not None and row[2] < row[1]


def _positions(rows: list[Row]) -> list[tuple[int, int | None, int | None]]:
    return [(channel, finished, started) for channel, _, finished, started in rows]


def _finished(rows: list[Row]) -> int:
    return sum(row[2] or 0 for row in rows)
