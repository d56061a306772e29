"""Finds mismatched calls that do not hang the job, and only produce wrong data.

Heartbeats carry digests of each group's calls. Where two ranks' digests differ at the same call,
the journals are fetched, and the diagnosis decides.
"""

from hangwatch.coordinator.core.incidents import Incidents, OpenIncident
from hangwatch.diagnosis import wrong_data
from hangwatch.model import RankHeartbeat, Snapshot
from hangwatch.model.findings import Verdict

_KEPT_DIGESTS = 64  # of each channel
_MAX_CHANNELS = 2**16
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 600.0
_MAX_INCIDENTS = 5
_TRIES = 6  # A call of another size only counts once the job has gone well past it.


class AuditMonitor:
    """Compares the digests of one world's calls, and opens one incident per place in the code."""

    def __init__(self) -> None:
        self._digests: dict[str, dict[int, int]] = {}  # by channel and call
        self._last_marks: dict[str, tuple[int, ...]] = {}
        # Digests accumulate, so the difference between two ranks' stays the same until their next
        # mismatch. Only a new difference is worth an audit.
        self._differences: dict[str, set[int]] = {}
        self._tries_left = 0
        self._not_before, self._pause_s = 0.0, _FIRST_PAUSE_S
        self._incidents: dict[frozenset[object], OpenIncident] = {}  # by the suspects' places

    def note(self, beat: RankHeartbeat) -> None:
        """Compare a rank's digests with those that other ranks sent for the same calls."""
        for count in beat.counts:
            key = count.channel.key
            if not count.marks or self._last_marks.get(key) == count.marks:
                continue  # Most ranks are at the same call as the one before them.
            if key not in self._last_marks and len(self._last_marks) >= _MAX_CHANNELS:
                self._last_marks, self._digests, self._differences = {}, {}, {}
            self._last_marks[key] = count.marks
            digests = self._digests.setdefault(key, {})
            for seq, digest in (divmod(mark, 2**32) for mark in count.marks):
                first = digests.pop(seq, digest)
                digests[seq] = first  # This makes it the newest entry.
                if first != digest:
                    self._note_difference(key, abs(first - digest))
            while len(digests) > _KEPT_DIGESTS:
                del digests[next(iter(digests))]

    def _note_difference(self, channel: str, difference: int) -> None:
        known = self._differences.setdefault(channel, set())
        difference = min(difference, 2**32 - difference)
        if difference not in known and len(self._incidents) < _MAX_INCIDENTS:
            if len(known) >= _KEPT_DIGESTS:
                known.clear()
            known.add(difference)
            self._tries_left = _TRIES

    def is_due(self, now: float, closing: bool) -> bool:
        return self._tries_left > 0 and (closing or now >= self._not_before)

    def examine(self, snapshot: Snapshot, incidents: Incidents, now: float, closing: bool) -> None:
        """Report the wrong data that the snapshot shows, and put off the next audit."""
        self._tries_left = 0 if closing else self._tries_left - 1
        self._not_before = now + self._pause_s
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        for verdict in wrong_data(snapshot):
            if _places(verdict) not in self._incidents and len(self._incidents) < _MAX_INCIDENTS:
                self._incidents[_places(verdict)] = incidents.report(None, verdict, snapshot, now)

    def take_incident(self, verdict: Verdict) -> OpenIncident | None:
        """Hand over the incident of wrong data that this hang or crash has grown out of, if any."""
        if verdict.kind != "collective_mismatch":
            return None
        ranks = {suspect.rank for suspect in verdict.suspects}
        for places, incident in self._incidents.items():
            same_ranks = ranks == {suspect.rank for suspect in incident.verdict.suspects}
            if same_ranks and (verdict.divergence or _places(verdict) == places):
                return self._incidents.pop(places)
        return None


def _places(verdict: Verdict) -> frozenset[object]:
    return frozenset((suspect.file, suspect.line) for suspect in verdict.suspects)
