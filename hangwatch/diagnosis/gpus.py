"""Adds what NVML says to a finding. A GPU is only blamed for a fault that it has reported."""

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.finding import Finding
from hangwatch.model import Gpu, GpuReading, RankState, Snapshot, Unavailable
from hangwatch.runtime import words

_HARDWARE_XIDS = {
    **dict.fromkeys((46, 54, 62, 110, 136, 142, 143, 151, 156, 158), ""),
    **dict.fromkeys((48, 64, 94, 95, 140), "a memory error"),
    **dict.fromkeys((74, 155), "an NVLink error"),
    **dict.fromkeys((119, 120), "a firmware error"),
    79: "it has fallen off the bus",
}
_PROGRAM_XIDS = (13, 31, 43)
_MAX_LINES = 4


def faults(gpu: Gpu) -> list[str]:
    found = ["is lost to the driver"] if gpu.lost else []
    for xid in gpu.xids:
        if xid in _HARDWARE_XIDS:
            found.append(f"reports Xid {xid}" + (f" ({m})" if (m := _HARDWARE_XIDS[xid]) else ""))
    if gpu.ecc_errors:
        found.append(f"has had uncorrected ECC errors ({gpu.ecc_errors})")
    return found


def by_rank(snapshot: Snapshot) -> dict[int, Gpu]:
    """Return the GPU of each rank in the snapshot that has a reading."""
    return {e.rank: e.gpu for e in snapshot.evidence_of(GpuReading) if e.rank in snapshot.ranks}


def explain(snapshot: Snapshot, finding: Finding) -> None:
    seen = dict(sorted(by_rank(snapshot).items()))
    sick = {rank: snapshot.ranks[rank] for rank, gpu in seen.items() if faults(gpu)}
    if sick and finding.kind == "communication_stall":
        _blame(finding, sick, seen)
    blamed = {suspect.rank for suspect in finding.suspects}
    noted = [r for r, gpu in seen.items() if r in sick or r in blamed or gpu.xids]
    noted.sort(key=lambda rank: rank not in sick)
    finding.evidence += [_describe(snapshot.ranks[rank], seen[rank]) for rank in noted[:_MAX_LINES]]
    finding.evidence += _summary({rank: gpu for rank, gpu in seen.items() if rank not in noted})
    at_fault = [s for r, s in sick.items() if r in blamed or finding.kind == "communication_stall"]
    if at_fault and finding.kind not in ("collective_mismatch", "deadlock"):
        hosts = list(dict.fromkeys(state.beat.host for state in at_fault))
        finding.bad_nodes = list(dict.fromkeys((*finding.bad_nodes, *hosts)))
        finding.advice = [
            f"This is the hardware or its driver, not the code. Run elsewhere, and have "
            f"{words.nodes(hosts)} checked: dmesg, nvidia-bug-report.sh."
        ]
    elif any(xid in _PROGRAM_XIDS for gpu in seen.values() for xid in gpu.xids):
        finding.advice.append("That Xid is most often a faulty kernel: try CUDA_LAUNCH_BLOCKING=1.")


def unknown(snapshot: Snapshot) -> list[str]:
    causes: dict[str, list[str]] = {}
    failed = (item for item in snapshot.evidence_of(Unavailable) if item.probe == "gpu")
    whys = {rank: item.why for item in failed for rank in item.ranks}
    for rank, state in snapshot.ranks.items():
        if rank in whys:
            causes.setdefault(whys[rank], []).append(state.beat.host)
    return [
        f"GPU state ({why} on {words.nodes(on).partition(' ')[2]})" for why, on in causes.items()
    ]


def _blame(finding: Finding, sick: dict[int, RankState], seen: dict[int, Gpu]) -> None:
    sure = [state for rank, state in sick.items() if not seen[rank].guessed]
    first = (sure or list(sick.values()))[0]
    gpu = seen[first.beat.rank]
    finding.headline += f"; GPU {gpu.index} of {first.beat.host} {faults(gpu)[0]}"
    finding.unknown = [] if sure else ["which rank uses that GPU: none has told its UUID"]
    if sure:
        finding.suspects = [suspects.stuck(state)[0] for state in sure]
        finding.waiting -= {state.beat.rank for state in sure}


def _describe(state: RankState, gpu: Gpu) -> str:
    facts = faults(gpu) + [f"reports Xid {xid}" for xid in gpu.xids if xid not in _HARDWARE_XIDS]
    facts += [] if gpu.utilisation is None else [f"{gpu.utilisation}% busy"]
    facts += [] if gpu.power_w is None else [f"{gpu.power_w:.0f} W"]
    if gpu.memory_used is not None and gpu.memory_total:
        facts.append(f"{gpu.memory_used / 2**30:.0f} of {gpu.memory_total / 2**30:.0f} GiB")
    facts += [f"slowed by {' and '.join(gpu.throttled)}"] if gpu.throttled else []
    whose = f"{'probably ' if gpu.guessed else ''}rank {state.beat.rank}'s"
    return f"GPU {gpu.index} of {state.beat.host}, {whose}: {', '.join(facts) or 'no reading'}."


def _summary(gpus: dict[int, Gpu]) -> list[str]:
    read = {rank: gpu for rank, gpu in gpus.items() if gpu.utilisation is not None}
    if not read:
        return []
    uses = [gpu.utilisation or 0 for gpu in read.values()]
    span = "-".join(map(str, dict.fromkeys((min(uses), max(uses)))))
    lines = [f"GPU use of {words.ranks(read)}: {span}%."]
    if min(uses) >= 90:
        lines[0] += " A GPU that waits in NCCL looks busy."
    elif max(uses) >= 90 and (idle := [rank for rank, gpu in read.items() if not gpu.utilisation]):
        lines[0] += f" Idle: {words.ranks(idle)}."
    if throttled := [rank for rank, gpu in read.items() if gpu.throttled]:
        lines.append(f"Throttled: {words.ranks(throttled)}.")
    return lines
