"""Measures from /proc whether a rank or its children are working."""

from pathlib import Path
from typing import NamedTuple

from hangwatch.probes import procfs, records

# These thresholds lie above mere polling: a hung `datasets.map` takes 1% of a core, and a
# rendezvous moves 3 KB/s.
BUSY_CPU_SHARE = 0.1
BUSY_BYTES_PER_S = 64 * 1024
FLOWING_BYTES_PER_S = 8 * 1024
_RUNNABLE_SHARE = 0.8  # On an overloaded node, real work may get very little of a core.
INTERVAL_S = 0.9


class Activity(NamedTuple):
    """What a rank and its children did between two readings."""

    busy: bool = False  # One of them used the CPU, the disk or the network in earnest.
    bytes_flow: bool = False  # Enough bytes moved for a checkpoint to be advancing.
    child_progressed: bool = False


class ActivityMeter:
    """Compares successive readings of the kernel's counters for one rank and its children."""

    def __init__(self, run_dir: Path, pid: int) -> None:
        self._run_dir = run_dir
        self._pid = pid
        self._read_at: float | None = None
        self._totals: dict[int, tuple[float, int, int, float]] = {}

    def reset(self) -> None:
        """Discard the last reading, so that earlier work, such as a stack dump, is ignored."""
        self._read_at = None

    def read(self, now: float, other_ranks: frozenset[int]) -> Activity:
        """Return the activity since the last reading, or none if that was under `INTERVAL_S` ago.

        Descendants in `other_ranks` are left out, because they have meters of their own.
        """
        if self._read_at is not None and now - self._read_at < INTERVAL_S:
            return Activity()
        totals = {}
        for pid in (self._pid, *procfs.descendants(self._pid, other_ranks)):
            if found := procfs.stat(pid):
                endpoint = records.read_endpoint(self._run_dir, pid)
                progress = endpoint.progress if endpoint and pid != self._pid else 0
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
        # Take the maximum and not the sum, because many idle workers that poll are not working.
        cpu_s, moved, advance, runnable_s = (
            max((g[i] for g in gains), default=0) for i in range(4)
        )
        share, rate = cpu_s / (now - then), moved / (now - then)
        starved = runnable_s / (now - then) >= _RUNNABLE_SHARE
        busy = share >= BUSY_CPU_SHARE or rate >= BUSY_BYTES_PER_S or starved
        return Activity(busy, rate >= FLOWING_BYTES_PER_S, advance > 0)
