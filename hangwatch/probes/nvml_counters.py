"""Reads the counters of one GPU's memory and links. These take about a hundred calls to NVML."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from hangwatch.model.evidence import GpuChange, GpuCounter
from hangwatch.probes.rises import RiseLog, Tolerance

_MAX_LINKS = 36
_ROWS: tuple[GpuCounter, ...] = ("corrected_rows", "bad_rows", "remap_pending", "remap_failed")
# What each counter of an NVLink counts: by its number up to Hopper, and by its field from
# Blackwell. The fields that total all links are not used, since on Hopper they always read 0.
_LINK_COUNTERS: dict[int, GpuCounter] = {
    0: "nvlink_errors",
    1: "nvlink_failures",
    2: "nvlink_errors",
    3: "nvlink_errors",
}
_LINK_FIELDS: dict[int, GpuCounter] = {
    208: "nvlink_errors",
    213: "nvlink_errors",
    214: "nvlink_failures",
}
# A sound link corrects an error now and then. Any rise of the other counters is reported.
_TOLERANCES: dict[GpuCounter, Tolerance] = {
    "nvlink_errors": Tolerance(100, 60),
    "pcie_replays": Tolerance(8, 60),
}
_STATE_FIELD, _ASLEEP = 165, 2  # An idle link may sleep to save power.
# The member of NVML's union that holds each type of value. The others are not counts.
_MEMBERS = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}

Query = Callable[..., Any]  # calls `nvmlDevice<name>` on the GPU, and returns None if that fails


class Source(NamedTuple):
    """One counter of the driver. They are kept apart, so that a failed read changes no sum."""

    counter: GpuCounter
    link: int = 0
    number: int = 0


def field_values(query: Query, wanted: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Read fields by their id and link. The call succeeds even if some of them fail."""
    fields = (query("GetFieldValues", wanted) if wanted else None) or ()
    return {
        key: getattr(field.value, _MEMBERS[field.valueType])
        for key, field in zip(wanted, fields, strict=False)
        if field.nvmlReturn == 0 and field.valueType in _MEMBERS
    }


class GpuCounters:
    """Follows the counters of one GPU. The first update finds out which of them it has."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._links: list[int] = []  # those that were up at first
        self._fields: list[tuple[int, int]] = []
        self._numbers: list[int] = []
        self._widest: int | None = None
        self._log = RiseLog[Source](lambda source: _TOLERANCES.get(source.counter, Tolerance()))
        self._lanes_lost = 0
        self.first = Counter[GpuCounter]()  # as they stood at the first update
        self.read_at = 0.0

    def update(self) -> None:
        if not self.read_at:
            self._find_sources()
        counts = {source: count for source, count in self._counts() if count is not None}
        if not self.read_at:
            self.first["nvlinks_up"] = len(self._links)
            for source, count in counts.items():
                self.first[source.counter] += count
        self._lanes_lost = counts.get(Source("pcie_lanes_lost"), self._lanes_lost)
        self._log.update(counts)
        self.read_at = time.monotonic()

    def changes(self) -> list[GpuChange]:
        """Return the counters that have risen abnormally since the first update."""
        found: dict[GpuCounter, GpuChange] = {}
        for (counter, *_), rise in self._log.abnormal().items():
            change = GpuChange(counter, *rise)
            other = found.get(counter, replace(change, by=0))
            newer = min(change, other, key=lambda one: one.age_s)
            found[counter] = replace(newer, by=change.by + other.by)
        # An idle GPU may narrow its link to save power, so only the present width counts.
        lanes = self._lanes_lost - self.first["pcie_lanes_lost"]
        if (narrowed := found.pop("pcie_lanes_lost", None)) and lanes > 0:
            found[narrowed.counter] = replace(narrowed, by=lanes)
        return list(found.values())

    def _find_sources(self) -> None:
        query = self._query
        self._links = [link for link in range(_MAX_LINKS) if self._is_up(link)]
        for link in self._links[:1]:
            fields = field_values(query, [(field, link) for field in _LINK_FIELDS])
            self._fields = [(field, one) for field, _ in fields for one in self._links]
            read = {n: query("GetNvLinkErrorCounter", link, n) for n in _LINK_COUNTERS}
            self._numbers = [number for number, count in read.items() if count is not None]
        self._widest = query("GetMaxPcieLinkWidth")

    def _counts(self) -> Iterator[tuple[Source, int | None]]:
        query = self._query
        yield from zip(map(Source, _ROWS), query("GetRemappedRows") or (), strict=False)
        yield Source("pcie_replays"), query("GetPcieReplayCounter")
        if self._widest and (width := query("GetCurrPcieLinkWidth")):
            yield Source("pcie_lanes_lost"), max(0, self._widest - width)
        for link in self._links:
            up = self._is_up(link)
            yield Source("nvlinks_down", link), None if up is None else int(not up)
            for number in self._numbers:
                count = query("GetNvLinkErrorCounter", link, number)
                yield Source(_LINK_COUNTERS[number], link, number), count
        for (field, link), count in field_values(query, self._fields).items():
            yield Source(_LINK_FIELDS[field], link, field), count

    def _is_up(self, link: int) -> bool | None:
        state = self._query("GetNvLinkState", link)
        if state == 0:
            return _ASLEEP in field_values(self._query, [(_STATE_FIELD, link)]).values()
        return None if state is None else True
