"""Rules that blame hardware. A device is only blamed for a fault that it has reported itself."""

from hangwatch.diagnosis import gpus, suspects
from hangwatch.diagnosis.context import RuleContext
from hangwatch.model import Gpu, GpuReading, gaps
from hangwatch.model.evidence import NVLINK_5_XIDS
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import GpuFault

_LINK_XIDS = NVLINK_5_XIDS | {74}


def gpu_fault(context: RuleContext) -> Finding | None:
    """Find the ranks whose GPU is lost, needs a reset, or reports a hardware Xid or ECC errors."""
    states, readings = context.snapshot.ranks, gpus.by_rank(context.snapshot)
    faulty = sorted(rank for rank, gpu in readings.items() if gpu.faulty)
    # When a GPU fails, those at the other ends of its links report errors too.
    faulty = [rank for rank in faulty if not _only_a_link_fails(readings[rank])] or faulty
    if not faulty:
        return None
    # A guessed GPU is certainly on the rank's node, but another rank there may be its user.
    certain = [rank for rank in faulty if not readings[rank].guessed]
    first = (certain or faulty)[0]
    return Finding(
        "communication_stall",
        GpuFault(tuple(faulty), GpuReading(first, readings[first])),
        tuple(suspects.stuck(states[rank])[0] for rank in certain),
        gaps=() if certain else (gaps.GuessedGpu(),),
        bad_nodes=tuple(dict.fromkeys(states[rank].beat.host for rank in faulty)),
    )


def _only_a_link_fails(gpu: Gpu) -> bool:
    xids = set(gpu.hardware_xids)
    return bool(xids) and xids <= _LINK_XIDS and not (gpu.lost or gpu.uncontained_errors)
