"""The probe of a host's cores: the time that ranks lose to a CPU quota, or wait for a core."""

import os
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from hangwatch.model import Evidence, Unavailable
from hangwatch.model.host import CoreLoad, CoreWaits, Throttling
from hangwatch.probes import cgroups, procfs
from hangwatch.probes.base import Probe, ProbeTarget

_READINGS = 30  # how many are kept of each counter
_SHORTEST_S = 3.0  # Over less time, a share is mostly chance.
_LEAST_SHARE = 0.1

_Reading = tuple[float, float, float]  # the time, and the seconds lost and used so far


class _Losses:
    """The recent readings of a counter of lost time."""

    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque(maxlen=_READINGS)
        self._first: _Reading | None = None

    def add(self, lost_s: float, used_s: float = 0.0) -> None:
        self._readings.append((time.monotonic(), lost_s, used_s))
        self._first = self._first or self._readings[0]

    def recent(self) -> tuple[float, float]:
        """Return the shares lost and used in the last few seconds."""
        starts = self._starts()
        return _shares(starts[-1], self._readings[-1]) if starts else (0.0, 0.0)

    def earlier(self) -> float | None:
        """Return the share lost before the worst of the spans that end now, if there was time."""
        start = max(self._starts(), key=lambda one: _shares(one, self._readings[-1])[0])
        if self._first is None or start[0] - self._first[0] < _SHORTEST_S:
            return None
        return _shares(self._first, start)[0]

    def _starts(self) -> list[_Reading]:
        return [one for one in self._readings if self._readings[-1][0] - one[0] >= _SHORTEST_S]


def _shares(start: _Reading, end: _Reading) -> tuple[float, float]:
    span_s = end[0] - start[0]
    # A cgroup adds up the time that each of its cores was throttled.
    return min((end[1] - start[1]) / span_s, 1.0), (end[2] - start[2]) / span_s


class CoreProbe(Probe):
    """Returns `Throttling` for each quota that bites, and `CoreWaits` if the cores are crowded."""

    name = "cores"
    interval_s = 2.0

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._files: dict[int, list[Path]] = {}  # by pid, the cpu.stat of its cgroups
        self._waits: dict[int, _Losses] = {}  # by pid
        self._throttled: dict[Path, _Losses] = {}

    def poll(self, targets: Sequence[ProbeTarget]) -> None:
        self._files = {t.pid: self._files.get(t.pid) or _stat_files(t.pid) for t in targets}
        self._waits = {pid: self._waits.get(pid) or _Losses() for pid in self._files}
        self._read()

    def _read(self) -> None:
        for pid, waits in self._waits.items():
            if len(times_ns := procfs.read(pid, "schedstat").split()) > 1:
                waits.add(int(times_ns[1]) / 1e9, int(times_ns[0]) / 1e9)
        for path in {path for paths in self._files.values() for path in paths}:
            if counts := cgroups.counters(path):
                lost_s = (
                    counts.get("throttled_usec", 0) / 1e6 + counts.get("throttled_time", 0) / 1e9
                )
                self._throttled.setdefault(path, _Losses()).add(lost_s)

    def collect(self, targets: Sequence[ProbeTarget], timeout_s: float) -> list[Evidence]:
        self._read()
        alive = [t for t in targets if t.pid in self._files and procfs.alive(t.pid)]
        found: list[Evidence] = []
        for path, losses in self._throttled.items():
            share, _ = losses.recent()
            ranks = tuple(t.rank for t in alive if path in self._files[t.pid])
            if ranks and share >= _LEAST_SHARE:
                found.append(
                    Throttling(
                        host=self.host,
                        ranks=ranks,
                        quota_cores=_quota_cores(path.parent),
                        share=share,
                        earlier_share=losses.earlier(),
                    )
                )
        loads = tuple(filter(None, map(self._load, alive)))
        if any(load.waiting >= _LEAST_SHARE for load in loads):
            found.append(CoreWaits(host=self.host, loads=loads))
        if alive and not procfs.read(os.getpid(), "schedstat"):
            found.append(Unavailable(self.name, self.host, "the kernel does not count them"))
        return found

    def _load(self, target: ProbeTarget) -> CoreLoad | None:
        waiting, running = self._waits[target.pid].recent()
        try:
            return CoreLoad(target.rank, running, waiting, len(os.sched_getaffinity(target.pid)))
        except ProcessLookupError:
            return None


def _stat_files(pid: int) -> list[Path]:
    return cgroups.files(cgroups.folders(pid, "cpu"), "cpu.stat")


def _quota_cores(folder: Path) -> float | None:
    first_version = (folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
    words = cgroups.read(folder / "cpu.max") or [w for p in first_version for w in cgroups.read(p)]
    if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
        return int(words[0]) / int(words[1])
    return None
