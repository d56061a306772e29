"""Rules that blame hardware. A device is only blamed for a fault that it has reported itself."""

from collections.abc import Iterator
from signal import SIGABRT, SIGBUS, SIGSEGV

from msgspec.structs import replace

from hangwatch.diagnosis import gpus, suspects
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.reading import reads_from_gpu, sleeps_in_host_code
from hangwatch.model import Gpu, GpuReading, RankState, gaps
from hangwatch.model.evidence import NVLINK_5_XIDS
from hangwatch.model.findings import Effect, Finding, HardwareFault
from hangwatch.model.reasons import GpuFault, GpuLinkSlow
from hangwatch.model.stacks import passes_through

_LINK_ERRORS = {*NVLINK_5_XIDS, 74, "nvlinks_down", "nvlink_failures"}
_GPU_ERRORS = ("cuda", "cublas", "cudnn", "nccl", "ecc error", "acceleratorerror")


def accusing(context: RuleContext, fault: HardwareFault) -> Finding:
    """Return the finding of a hardware rule. Its suspects are the users on the fault's hosts.

    They become the verdict's suspects only in a stall of communication that the fault explains.
    """
    states = context.snapshot.ranks
    users = (states[rank] for rank in sorted(fault.ranks) if rank in states)
    return Finding(
        "communication_stall",
        fault,
        tuple(suspects.stuck(state)[0] for state in users if state.beat.host in fault.hosts),
        bad_nodes=fault.hosts if fault.blames_node else (),
    )


def gpu_fault(context: RuleContext) -> Iterator[Finding]:
    """Find the ranks whose GPU is lost, needs a reset, or reports a hardware Xid or ECC errors."""
    states, readings = context.snapshot.ranks, gpus.by_rank(context.snapshot)
    faulty = sorted(rank for rank, gpu in readings.items() if gpu.faulty)
    # When a GPU fails, those at the other ends of its links report errors too.
    graver = [rank for rank in faulty if not _only_a_link_fails(readings[rank])]
    # Links that fail on several nodes lead to a common switch, or from one node to the other.
    placed = bool(graver) or len({states[rank].beat.host for rank in faulty}) == 1
    faulty = graver or faulty
    for rank in sorted(faulty, key=lambda rank: readings[rank].guessed):
        fault = GpuFault(
            hosts=(states[rank].beat.host,),
            ranks=(rank,),
            effects=_gpu_effects(context, states[rank]),
            blames_node=placed,
            # The job cannot have run on without a GPU, however long ago that was lost.
            age_s=None if readings[rank].lost else readings[rank].fault_age_s,
            first=GpuReading(rank, readings[rank]),
        )
        finding = accusing(context, fault)
        # A guessed GPU is certainly on the rank's node, but another rank there may be its user.
        guessed = readings[rank].guessed
        yield replace(finding, suspects=(), gaps=(gaps.GuessedGpu(),)) if guessed else finding


def slow_gpu_link(context: RuleContext) -> Iterator[Finding]:
    """Find the sound GPUs whose links have narrowed under load, or still repeat packets."""
    for rank, gpu in sorted(gpus.by_rank(context.snapshot).items()):
        if gpu.slowing and not (gpu.faulty or gpu.guessed):
            fault = GpuLinkSlow(
                hosts=(context.snapshot.ranks[rank].beat.host,),
                ranks=(rank,),
                effects=("delays",),
                blames_node=True,
                first_age_s=min(change.first_age_s for change in gpu.slowing),
                first=GpuReading(rank, gpu),
            )
            yield accusing(context, fault)


def _gpu_effects(context: RuleContext, state: RankState) -> tuple[Effect, ...]:
    """Return what a faulty GPU may have done to its rank. It never excuses the rank's code."""
    # A GPU cannot silence a node, and its links do report errors when a peer's node fails.
    effects: list[Effect] = [] if context.snapshot.lost else ["cuts"]
    lag = context.snapshot.trend.lag if context.snapshot.trend else None
    waits = (share.share for p in state.periods[-1:] for share in p.own if share.awaits_gpu)
    if sum(waits) >= 0.5 or (lag and lag.gpu and not lag.gpu.hosts_late):
        effects.append("slows")
    process, ending = state.process, state.ending
    in_torch = passes_through(process.stack[-1:], "/torch/") or reads_from_gpu(state)
    unseen = process.main is None or process.holds_gil or not context.snapshot.coverage.timing
    may_wait = state.beat.awaits_gpu or in_torch or unseen or process.state == "disk"
    if may_wait and process.state != "stopped" and not sleeps_in_host_code(state):
        effects.append("stops")
    error = ending.error.text.lower() if ending and ending.error else ""
    crashed = ending is not None and ending.signal in (SIGABRT, SIGSEGV, SIGBUS)
    if crashed or any(word in error for word in _GPU_ERRORS):
        effects.append("kills")
    return tuple(effects)


def _only_a_link_fails(gpu: Gpu) -> bool:
    errors = {*gpu.hardware_xids, *(change.counter for change in gpu.failures)}
    return bool(errors) and errors <= _LINK_ERRORS and not (gpu.lost or gpu.uncontained_errors)
