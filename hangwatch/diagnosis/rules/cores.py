"""Rules that put slow steps down to a CPU quota, or to crowded cores."""

from collections.abc import Iterator, Mapping
from statistics import median

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.rules.hardware import accusing
from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.host import CoreWaits, Throttling
from hangwatch.model.host_reasons import CrowdedCores, OverQuota

_ENOUGH = 0.4  # the part of the lost time that a cause must account for
_MORE_WORK = 1.5  # A rank that runs this much longer than its peers has more to do.
_NOTABLE_SHARE = 0.5


def over_quota(context: RuleContext) -> Iterator[Finding]:
    """Find quotas that bite. One is a cause if it spares the other ranks, or the earlier steps."""
    snapshot, trend = context.snapshot, context.snapshot.trend
    readings = sorted(snapshot.evidence_of(Throttling), key=lambda reading: reading.share)
    usual = _usual(snapshot, {rank: one.share for one in readings for rank in one.ranks})
    for reading in reversed(readings):
        if trend is None and reading.share < _NOTABLE_SHARE:
            continue
        baseline = usual if trend and trend.lag else reading.earlier_share
        enough = trend and baseline is not None and reading.share - baseline >= _ENOUGH * trend.cost
        fault = OverQuota(
            hosts=(reading.host,),
            ranks=reading.ranks,
            effects=("slows",) if enough else (),
            blames_node=False,
            reading=reading,
        )
        yield accusing(context, fault)


def crowded_cores(context: RuleContext) -> Iterator[Finding]:
    """Find late ranks that wait for a core much longer than their peers, and run no longer."""
    snapshot, trend = context.snapshot, context.snapshot.trend
    if trend is None or trend.lag is None or not trend.lag.fixed:
        return
    readings = snapshot.evidence_of(CoreWaits)
    loads = {load.rank: load for reading in readings for load in reading.loads}
    least = _usual(snapshot, {r: load.waiting for r, load in loads.items()}) + _ENOUGH * trend.cost
    peers = [load.running for rank, load in loads.items() if rank not in trend.lag.ranks]
    most_running = _MORE_WORK * median(peers) + 0.02 if peers else 1.0
    # The kernel counts the time under a quota as a wait for a core.
    late = set(trend.lag.ranks).difference(*(one.ranks for one in snapshot.evidence_of(Throttling)))
    for reading in readings:
        crowded = [
            load
            for load in reading.loads
            if load.rank in late and load.waiting >= least and load.running <= most_running
        ]
        if crowded:
            fault = CrowdedCores(
                hosts=(reading.host,),
                ranks=tuple(load.rank for load in crowded),
                effects=("slows",),
                blames_node=False,
                worst=max(crowded, key=lambda load: load.waiting),
            )
            yield accusing(context, fault)


def _usual(snapshot: Snapshot, shares: Mapping[int, float]) -> float:
    """Return the median share among the ranks that are on time. One without a reading has none."""
    late = set(snapshot.trend.ranks if snapshot.trend else ())
    return median([shares.get(rank, 0.0) for rank in snapshot.ranks if rank not in late] or [0.0])
