"""Adds up the overheads in a rank's samples, by kind and by place."""

from typing import get_args

from hangwatch.model.steps import Overhead, OverheadKind
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder

_MAX_PLACES = 24

_Key = tuple[OverheadKind, records.FrameRow | None]  # The row is the user's, if there is one.


class OverheadTally:
    """The overheads of a stretch of time."""

    def __init__(self) -> None:
        self._elapsed_s = 0.0
        self._by_kind: dict[OverheadKind, float] = dict.fromkeys(get_args(OverheadKind), 0.0)
        self._by_place: dict[_Key, tuple[float, records.OverheadRow]] = {}  # with the latest row

    def note(self, sample: records.SampleRecord) -> None:
        self._elapsed_s += sample.elapsed_s
        for row in sample.overheads:
            self._by_kind[row.kind] += row.seconds
            self._add((row.kind, row.place[0] if row.place else None), max(row.seconds, 0.0), row)

    def merge(self, later: "OverheadTally") -> None:
        self._elapsed_s += later._elapsed_s
        for kind, seconds in later._by_kind.items():
            self._by_kind[kind] += seconds
        for key, (seconds, row) in list(later._by_place.items()):
            self._add(key, seconds, row)

    def _add(self, key: _Key, seconds: float, row: records.OverheadRow) -> None:
        places = self._by_place
        places[key] = (seconds + places.get(key, (0.0, row))[0], row)
        if len(places) > _MAX_PLACES:
            del places[min(places, key=lambda key: places[key][0])]

    def summary(self, frames: FrameBuilder) -> dict[OverheadKind, Overhead]:
        """Return each kind that was seen, at the place that has had most of it."""
        found = {}
        for _, row in sorted(self._by_place.values(), key=lambda entry: entry[0]):
            share = min(max(self._by_kind[row.kind] / max(self._elapsed_s, 1e-6), 0.0), 1.0)
            found[row.kind] = Overhead(share, frames.stack(row.place), row.detail)
        return found
