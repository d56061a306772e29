"""Measures from /proc whether a rank or its children are working."""

from pathlib import Path
from typing import NamedTuple

from hangwatch.agent import debuggers
from hangwatch.agent.stands import SYNCHRONISING
from hangwatch.node import spinning
from hangwatch.node.threads import ThreadReader
from hangwatch.probes import families, procfs, records

# These thresholds lie above mere polling: a hung `datasets.map` takes 1% of a core, and a
# rendezvous moves 3 KB/s.
BUSY_CPU_SHARE = 0.1
BUSY_BYTES_PER_S = 64 * 1024
FLOWING_BYTES_PER_S = 8 * 1024
_RUNNABLE_SHARE = 0.8  # On an overloaded node, real work may get very little of a core.
# A process's CPU time may exceed its threads' by this share of the spinning, as they are not read
# at one instant. Any more belongs to threads that were not read, or have ended meanwhile.
_SPIN_ERROR = 0.2
INTERVAL_S = 0.9


class Activity(NamedTuple):
    """What a rank and its children did between two readings."""

    busy: bool = False  # One of them used the CPU, the disk or the network in earnest.
    bytes_flow: bool = False  # Enough bytes moved for a checkpoint to be advancing.
    child_progressed: bool = False
    held_in: records.StandRecord | None = None  # the call in which the GPU or NCCL held it up
    measured: bool = False  # Without two readings, nothing is known.


class ActivityMeter:
    """Compares successive readings of the kernel's counters for one rank and its children."""

    def __init__(self, run_dir: Path, pid: int) -> None:
        self._run_dir = run_dir
        self._pid = pid
        self._read_at: float | None = None
        self._totals: dict[int, tuple[float, int, int, float]] = {}
        self._threads = ThreadReader(pid)
        self._stand: records.StandRecord | None = None
        self.child_debugger: str | None = None  # the one that a person was at, in a worker

    def reset(self) -> None:
        """Discard the last reading, so that earlier work, such as a stack dump, is ignored."""
        self._read_at = self.child_debugger = None

    def read(
        self, now: float, other_ranks: frozenset[int], sample: records.SampleRecord | None = None
    ) -> Activity:
        """Return the activity since the last reading, or none if that was under `INTERVAL_S` ago.

        Descendants in `other_ranks` are left out, because they have meters of their own. Given the
        `sample` of a rank that uses a GPU, so are its threads that only spin.
        """
        if self._read_at is not None and now - self._read_at < INTERVAL_S:
            return Activity()
        totals, self.child_debugger = {}, None
        for pid in (*families.descendants(self._pid, other_ranks), self._pid):
            if found := procfs.stat(pid):
                endpoint = records.read_endpoint(self._run_dir, pid)
                progress = endpoint.progress if endpoint and pid != self._pid else 0
                stop = debuggers.find(endpoint.place) if endpoint else None
                if stop and debuggers.is_attended(stop[1], pid, ()):
                    self.child_debugger = stop[0]
                totals[pid] = (
                    found.cpu_s,
                    procfs.bytes_moved(pid),
                    progress,
                    procfs.runnable_s(pid),
                )
        before, self._totals = self._totals, totals
        then, self._read_at = self._read_at, now
        if then is None:
            self._split(sample, None, 0.0)
            return Activity()
        gains = {
            pid: [new - old for new, old in zip(total, before.get(pid, (0, 0, 0, 0)), strict=True)]
            for pid, total in totals.items()
        }
        own = gains.get(self._pid, [0.0] * 4)
        if split := self._split(sample, own[0], now - then):
            own[0] = max(split.work_s, own[0] - (1 + _SPIN_ERROR) * split.spin_s)
            own[3] = split.runnable_s
        # Take the maximum and not the sum, because many idle workers that poll are not working.
        cpu_s, moved, advance, runnable_s = (
            max((g[i] for g in gains.values()), default=0) for i in range(4)
        )
        share, rate = cpu_s / (now - then), moved / (now - then)
        starved = runnable_s / (now - then) >= _RUNNABLE_SHARE
        busy = share >= BUSY_CPU_SHARE or rate >= BUSY_BYTES_PER_S or starved
        # Beside other work, a thread that runs in an unknown call may be doing its share of that.
        held = split and split.held and self._stand and (self._stand.on_gpu or not busy)
        held_in = self._stand if held else None
        return Activity(busy, rate >= FLOWING_BYTES_PER_S, advance > 0, held_in, measured=True)

    def _split(
        self, sample: records.SampleRecord | None, cpu_s: float | None, elapsed_s: float
    ) -> spinning.Split | None:
        """Read the threads of a GPU rank, and divide their time if they were read last time too.

        `cpu_s` is what the process has used since then, or None if there is no last time.
        """
        before, stood = self._threads.latest, self._stand
        self._stand = stand = sample.stand if sample else None
        if sample is None or not sample.uses_gpu:
            self._threads.latest = {}
            return None
        self._threads.read(cpu_s if before else None)
        if cpu_s is None or not before:
            return None
        wait = None
        if stand and stood and stand.since == stood.since:
            wait = spinning.Wait(stand, calls_pending(sample), SYNCHRONISING in sample.flags)
        return spinning.split(before, self._threads.latest, self._pid, elapsed_s, wait)


def calls_pending(sample: records.SampleRecord) -> bool:
    """Return whether the rank is known to have an NCCL call that has not finished."""
    queues = sample.queues
    return queues is not None and (
        queues.blocked_in is not None
        or any(row.finished is not None and row.finished < row.issued for row in queues.rows)
    )
