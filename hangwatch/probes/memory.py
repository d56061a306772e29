"""The probes of a host's memory: kills by the out-of-memory killer, and pressure."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hangwatch.model import Evidence, Unavailable
from hangwatch.model.host import NearLimit, OomKill, Pressure
from hangwatch.probes import cgroups, procfs
from hangwatch.probes.base import Probe, ProbeTarget

_NO_LIMIT = 2**60  # Version 1 shows a number near 2**63.
_LIMITS = {"memory.max": "memory.current", "memory.limit_in_bytes": "memory.usage_in_bytes"}
_NEAR_LIMIT = 0.9
_LEAST_PRESSURE = 0.2
_RESOURCES: tuple[Literal["memory", "io"], ...] = ("memory", "io")


class _Cgroup(NamedTuple):
    """The files that tell of one process's memory."""

    counters: tuple[Path, ...]  # of kills: its own, then those that outlive it
    limits: tuple[Path, ...]


class MemoryProbe(Probe):
    """Returns an `OomKill` if a count of kills has risen.

    It remembers the ranks' memory and cgroups, since neither can be read once a rank is dead. A
    kill may end the relay too, so it tells ahead when the job comes near its limit.
    """

    name = "oom"
    interval_s = 1.0

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._cgroups: dict[int, _Cgroup] = {}  # by rank
        self._pids: dict[int, int] = {}
        self._counts: dict[Path, int] = {}
        self._resident: dict[int, int] = {}
        self._used: dict[Path, int] = {}  # by the file of the limit
        self._limits: dict[Path, int] = {}
        self._kill: OomKill | None = None
        self._killed_at = self._first_at = 0.0
        self._told = (0, False)  # the kills, and whether the limit was near, as last sent ahead

    def poll(self, targets: Sequence[ProbeTarget]) -> None:
        for target in targets:
            if self._pids.get(target.rank) != target.pid:
                self._pids[target.rank] = target.pid
                self._cgroups[target.rank] = _cgroup_of(target.pid)
        groups = set(self._cgroups.values())
        self._note_kills(groups)
        for target in targets:
            if resident := procfs.resident_bytes(target.pid):
                self._resident[target.rank] = resident
        for path in {path for group in groups for path in group.limits}:
            if (limit := cgroups.number(path)) and limit < _NO_LIMIT:
                self._limits[path] = limit
                self._used[path] = cgroups.number(path.with_name(_LIMITS[path.name])) or 0
        near = next(filter(None, map(self._near_limit, self._limits)), None)
        if (facts := (self._kill.kills if self._kill else 0, near is not None)) != self._told:
            self._told = facts
            self.send_ahead([*self._kills(), *([near] if near else [])])

    def collect(
        self, targets: Sequence[ProbeTarget], timeout_s: float
    ) -> list[Evidence] | Unavailable:
        self.poll(targets)
        if targets and not self._counts:
            return Unavailable(self.name, self.host, "the kernel's count cannot be read")
        return self._kills()

    def _kills(self) -> list[Evidence]:
        if self._kill is None:
            return []
        now = time.monotonic()
        return [replace(self._kill, age_s=now - self._killed_at, first_age_s=now - self._first_at)]

    def _near_limit(self, path: Path) -> NearLimit | None:
        """Return how full the cgroup of this limit is, if it is nearly full without its cache."""
        limit, used = self._limits[path], self._used[path]
        if used < _NEAR_LIMIT * limit:
            return None
        stat = cgroups.counters(path.with_name("memory.stat"))
        # Version 1 counts the folders below only in the lines that begin with "total".
        cached = (stat.get(f"total_{n}", stat.get(n, 0)) for n in ("active_file", "inactive_file"))
        used -= sum(cached)
        near = stat and used >= _NEAR_LIMIT * limit
        return NearLimit(host=self.host, limit=limit, used=used) if near else None

    def _note_kills(self, groups: set[_Cgroup]) -> None:
        """Go by the nearest count that still exists. Those above it include other jobs' kills."""
        paths = {path for group in groups for path in group.counters}
        counts = {p: n for p in paths if (n := cgroups.counters(p).get("oom_kill")) is not None}
        risen: dict[Path, _Cgroup] = {}
        for group in groups:
            path = next((path for path in group.counters if path in counts), None)
            if path is not None and counts[path] > self._counts.get(path, counts[path]):
                risen[path] = group
        if risen:
            limits = {p for group in risen.values() for p in group.limits if p in self._limits}
            tightest = min(limits, key=self._limits.__getitem__, default=None)
            earlier = self._kill.kills if self._kill else 0
            self._killed_at = time.monotonic()
            self._first_at = self._first_at if earlier else self._killed_at
            self._kill = OomKill(
                host=self.host,
                kills=earlier + sum(counts[path] - self._counts[path] for path in risen),
                in_job=any(path == one.counters[0] != _vmstat() for path, one in risen.items()),
                limit=self._limits[tightest] if tightest else None,
                used=(self._used[tightest] or None) if tightest else None,
                resident=tuple(sorted(self._resident.items())),
            )
        self._counts |= counts


def _vmstat() -> Path:
    return cgroups.PROC / "vmstat"


def _cgroup_of(pid: int) -> _Cgroup:
    """Return the process's cgroup, or else the relay's, if the process has gone already."""
    folders = cgroups.folders(pid, "memory") or cgroups.folders(os.getpid(), "memory")
    # Version 1 counts a kill only in the victim's own folder.
    own = cgroups.files(folders, "memory.oom_control")[:1]
    counters = (*cgroups.files(folders, "memory.events"), *own, _vmstat())
    return _Cgroup(counters, tuple(cgroups.files(folders, *_LIMITS)))


class PressureProbe(Probe):
    """Returns the `Pressure` that has risen. The kernel keeps the averages, so it need not poll."""

    name = "pressure"

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._baseline: dict[str, float] = {}

    def start(self) -> None:
        self._baseline = {name: _pressure(name, [os.getpid()]) or 0.0 for name in _RESOURCES}

    def collect(
        self, targets: Sequence[ProbeTarget], timeout_s: float
    ) -> list[Evidence] | Unavailable:
        found: list[Evidence] = []
        for resource in _RESOURCES:
            share = _pressure(resource, [target.pid for target in targets])
            if share is None:
                return Unavailable(self.name, self.host, "the kernel does not report it")
            if share >= max(_LEAST_PRESSURE, 2 * min(self._baseline[resource], 0.4)):
                found.append(Pressure(host=self.host, resource=resource, share=share))
        return found


def _pressure(resource: str, pids: list[int]) -> float | None:
    """Return the highest pressure among the node and these processes' own cgroups."""
    paths = {cgroups.PROC / "pressure" / resource}
    for pid in pids:
        paths.update(cgroups.files(cgroups.folders(pid, resource), f"{resource}.pressure")[:1])
    lines = (re.match(r"some avg10=(\d+\.?\d*)", " ".join(cgroups.read(path))) for path in paths)
    return max((min(float(line[1]) / 100, 1.0) for line in lines if line), default=None)
