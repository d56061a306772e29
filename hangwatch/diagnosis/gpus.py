"""Interprets the GPU readings in a snapshot."""

from collections.abc import Mapping, Set
from statistics import median

from hangwatch.model import Gpu, GpuReading, Snapshot, as_runs
from hangwatch.model.findings import GpuOutlier, GpuOverview

_PROGRAM_XIDS = frozenset((13, 31, 43))  # These usually mean a bug in a kernel.
_MAX_NOTABLE = 4
_LOW_CLOCK = 0.8  # as a share of the usual clock
# How far one GPU must lie from all others: in points of utilisation, and as a share of their power.
_ODD_UTILISATION, _ODD_POWER = 40, 0.3


def by_rank(snapshot: Snapshot) -> dict[int, Gpu]:
    """Return the GPU of each rank in the snapshot that has a reading."""
    return {e.rank: e.gpu for e in snapshot.evidence_of(GpuReading) if e.rank in snapshot.ranks}


def held_back(snapshot: Snapshot) -> set[int]:
    """Return the ranks whose GPU is throttled, and runs well below its usual clock.

    A reason alone is too little, since a warm GPU gives one when it loses a few percent. The usual
    clock is the higher of its own in earlier steps and that of the GPUs that are not throttled.
    """
    gpus = by_rank(snapshot)
    free = [gpu.clock_mhz for gpu in gpus.values() if gpu.clock_mhz and not gpu.throttled]
    of_peers = median(free) if free else 0.0

    def is_low(rank: int, gpu: Gpu) -> bool:
        clocks = [period.vitals.get("clock", 0.0) for period in snapshot.ranks[rank].periods]
        before, now = clocks if len(clocks) == 2 else (0.0, 0.0)
        return 0 < (now or gpu.clock_mhz or 0) < _LOW_CLOCK * max(before, of_peers)

    return {rank for rank, gpu in gpus.items() if gpu.throttled and is_low(rank, gpu)}


def outlier(gpus: Mapping[int, Gpu]) -> GpuOutlier | None:
    """Find the one GPU that stands apart from two or more others, which are alike.

    This blames nobody: a rank that is stuck in its own code leaves its GPU idle too.
    """
    for measure in ("utilisation", "power_w"):
        read = ((getattr(gpu, measure), rank) for rank, gpu in gpus.items())
        values = sorted(pair for pair in read if pair[0] is not None)
        if len(values) < 3:
            continue
        for (value, rank), peers in ((values[0], values[1:]), (values[-1], values[:-1])):
            least, most = peers[0][0], peers[-1][0]
            gap = max(least - value, value - most)
            needed = _ODD_UTILISATION if measure == "utilisation" else _ODD_POWER * most
            if gap >= needed and gap > most - least:
                return GpuOutlier(rank, measure, (least, most))
    return None


def overview(snapshot: Snapshot, blamed: Set[int]) -> GpuOverview:
    """Pick the readings to show in full, the faulty GPUs first, and summarise the rest."""
    gpus = by_rank(snapshot)
    odd = outlier(gpus)
    telling = {rank for rank, gpu in gpus.items() if gpu.is_abnormal or (odd and odd.rank == rank)}
    notable = telling | {rank for rank, gpu in gpus.items() if rank in blamed or gpu.xids}
    order = sorted(notable, key=lambda rank: (not gpus[rank].faulty, rank not in telling, rank))
    shown = order[:_MAX_NOTABLE]
    uses = {
        rank: gpu.utilisation
        for rank, gpu in gpus.items()
        if gpu.utilisation is not None and rank not in notable
    }
    return GpuOverview(
        notable=tuple(GpuReading(rank, gpus[rank]) for rank in shown),
        others=as_runs(uses),
        utilisation=(min(uses.values(), default=0), max(uses.values(), default=0)),
        idle=as_runs(rank for rank, use in uses.items() if not use),
        throttled=as_runs(rank for rank in uses if gpus[rank].throttled),
        outlier=odd,
        program_error=any(not _PROGRAM_XIDS.isdisjoint(gpus[rank].xids) for rank in notable),
    )
