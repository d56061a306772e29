"""Finds the mismatches that hang nothing, and only yield wrong data.

Heartbeats carry digests of each group's calls. Where two ranks' digests differ at the same call,
the journals are fetched, and the diagnosis decides.
"""

from hangwatch.coordinator.core.incidents import Case
from hangwatch.coordinator.output import Output
from hangwatch.diagnosis import wrong_data
from hangwatch.model import RankHeartbeat, Snapshot, Verdict

_KEPT_MARKS = 64  # of each channel
_MAX_CHANNELS = 2**16
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 600.0
_MAX_INCIDENTS = 5
_LOOKS = 6  # A call of another size only counts once the job has gone well past it.


class Audit:
    def __init__(self) -> None:
        self._digests: dict[str, dict[int, int]] = {}  # by channel and call
        self._last: dict[str, tuple[int, ...]] = {}
        self._gaps: dict[str, set[int]] = {}  # A gap stays the same until the next mismatch.
        self._looks = 0
        self._not_before, self._pause_s = 0.0, _FIRST_PAUSE_S
        self._cases: dict[frozenset[object], Case] = {}

    def note(self, beat: RankHeartbeat) -> None:
        for count in beat.counts:
            key = count.channel.key
            if not count.marks or self._last.get(key) == count.marks:
                continue  # Most ranks are heard at the same call as the one before.
            if key not in self._last and len(self._last) >= _MAX_CHANNELS:
                self._last, self._digests, self._gaps = {}, {}, {}
            self._last[key] = count.marks
            digests = self._digests.setdefault(key, {})
            for seq, digest in (divmod(mark, 2**32) for mark in count.marks):
                first = digests.pop(seq, digest)
                digests[seq] = first  # as the newest
                if first != digest:
                    self._suspect(key, abs(first - digest))
            while len(digests) > _KEPT_MARKS:
                del digests[next(iter(digests))]

    def _suspect(self, channel: str, gap: int) -> None:
        gaps = self._gaps.setdefault(channel, set())
        gap = min(gap, 2**32 - gap)
        if gap not in gaps and len(self._cases) < _MAX_INCIDENTS:
            if len(gaps) >= _KEPT_MARKS:
                gaps.clear()
            gaps.add(gap)
            self._looks = _LOOKS

    def due(self, now: float, closing: bool) -> bool:
        return self._looks > 0 and (closing or now >= self._not_before)

    def examine(self, snapshot: Snapshot, output: Output, now: float, closing: bool) -> None:
        self._looks = 0 if closing else self._looks - 1
        self._not_before = now + self._pause_s
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        for verdict in wrong_data(snapshot):
            if _places(verdict) not in self._cases and len(self._cases) < _MAX_INCIDENTS:
                case = self._cases[_places(verdict)] = Case(output)
                case.record(verdict, snapshot, now)

    def case_of(self, verdict: Verdict) -> Case | None:
        """The incident of wrong data that this hang or crash has grown out of."""
        ranks = {suspect.rank for suspect in verdict.suspects}
        for places, case in self._cases.items():
            suspects = case.incident.suspects if case.incident else []
            same = verdict.kind == "collective_mismatch" and ranks == {s.rank for s in suspects}
            if same and (verdict.parting or _places(verdict) == places):
                return self._cases.pop(places)
        return None


def _places(verdict: Verdict) -> frozenset[object]:
    return frozenset((suspect.file, suspect.line) for suspect in verdict.suspects)
