"""Measures the work of a rank and its children from outside."""

from pathlib import Path
from typing import NamedTuple

from hangwatch.probes import procfs, records

# Above the level of polling: a hung `datasets.map` takes 1% of a core, a rendezvous 3 KB/s.
BUSY_CPU_SHARE = 0.1
BUSY_BYTES_PER_S = 64 * 1024
FLOWING_BYTES_PER_S = 8 * 1024
_RUNNABLE_SHARE = 0.8  # On an overloaded node, real work may get very little of a core.
INTERVAL_S = 0.9


class Activity(NamedTuple):
    busy: bool = False
    bytes_flow: bool = False
    child_progressed: bool = False


class ActivityMeter:
    def __init__(self, run_dir: Path, pid: int) -> None:
        self._run_dir = run_dir
        self._pid = pid
        self._read_at: float | None = None
        self._totals: dict[int, tuple[float, int, int, float]] = {}

    def reset(self) -> None:
        """Start afresh, as after a dump of stacks, whose own work must not count."""
        self._read_at = None

    def read(self, now: float, other_ranks: frozenset[int]) -> Activity:
        if self._read_at is not None and now - self._read_at < INTERVAL_S:
            return Activity()
        totals = {}
        for pid in (self._pid, *procfs.descendants(self._pid, other_ranks)):
            if found := procfs.stat(pid):
                card = records.read_endpoint(self._run_dir, pid)
                progress = card.progress if card and pid != self._pid else 0
                totals[pid] = (
                    found.cpu_s,
                    procfs.bytes_moved(pid),
                    progress,
                    procfs.runnable_s(pid),
                )
        before, self._totals = self._totals, totals
        then, self._read_at = self._read_at, now
        if then is None:
            return Activity()
        gains = [
            [new - old for new, old in zip(total, before.get(pid, (0, 0, 0, 0)), strict=True)]
            for pid, total in totals.items()
        ]
        # The most of any one process: many idle workers that poll do not add up to work.
        cpu_s, moved, advance, wanted_s = (max((g[i] for g in gains), default=0) for i in range(4))
        share, rate = cpu_s / (now - then), moved / (now - then)
        starved = wanted_s / (now - then) >= _RUNNABLE_SHARE
        busy = share >= BUSY_CPU_SHARE or rate >= BUSY_BYTES_PER_S or starved
        return Activity(busy, rate >= FLOWING_BYTES_PER_S, advance > 0)
