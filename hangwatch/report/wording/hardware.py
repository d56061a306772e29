"""Words hardware faults, and the GPU readings that accompany any verdict."""

from hangwatch.model import Gpu, GpuReading, Snapshot, from_runs
from hangwatch.model.evidence import HARDWARE_XIDS
from hangwatch.model.findings import Finding, GpuOverview
from hangwatch.model.reasons import GpuFault
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.runtime import words

_XID_MEANINGS = {
    **dict.fromkeys((48, 64, 94, 95, 140), "a memory error"),
    **dict.fromkeys((74, 155), "an NVLink error"),
    **dict.fromkeys((119, 120), "a firmware error"),
    79: "it has fallen off the bus",
}
_BUSY_PERCENT = 90


@describe.register
def _gpu_fault(reason: GpuFault, finding: Finding, snapshot: Snapshot) -> Passage:
    gpu, host = reason.first.gpu, snapshot.ranks[reason.first.rank].beat.host
    return Passage(
        f"GPU {gpu.index} of {host} {gpu_faults(gpu)[0]}",
        advice=[
            "This is the hardware or its driver, not the code. Run elsewhere, and have "
            f"{words.nodes(finding.bad_nodes)} checked: dmesg, nvidia-bug-report.sh."
        ],
    )


def gpu_faults(gpu: Gpu) -> list[str]:
    """Return each hardware fault of a GPU, as it follows `GPU 3` in a sentence."""
    found = ["is lost to the driver"] if gpu.lost else []
    for xid in gpu.xids:
        if xid in HARDWARE_XIDS:
            meaning = f" ({_XID_MEANINGS[xid]})" if xid in _XID_MEANINGS else ""
            found.append(f"reports Xid {xid}{meaning}")
    if gpu.ecc_errors:
        found.append(f"has had uncorrected ECC errors ({gpu.ecc_errors})")
    return found


def gpu_lines(gpus: GpuOverview, snapshot: Snapshot) -> list[str]:
    """Return a sentence for each notable GPU, and a summary of the others."""
    lines = [_reading(reading, snapshot) for reading in gpus.notable]
    if gpus.others:
        least, most = gpus.utilisation
        span = f"{least}" if least == most else f"{least}-{most}"
        summary = f"GPU use of {words.ranks(from_runs(gpus.others))}: {span}%."
        if least >= _BUSY_PERCENT:
            summary += " A GPU that waits in NCCL looks busy."
        elif most >= _BUSY_PERCENT and gpus.idle:
            summary += f" Idle: {words.ranks(from_runs(gpus.idle))}."
        lines.append(summary)
    if gpus.throttled:
        lines.append(f"Throttled: {words.ranks(from_runs(gpus.throttled))}.")
    return lines


def gpu_advice(gpus: GpuOverview) -> list[str]:
    """Return the advice for a GPU error that the job's own code has probably caused."""
    hint = "That Xid is most often a faulty kernel: try CUDA_LAUNCH_BLOCKING=1."
    return [hint] if gpus.program_error else []


def _reading(reading: GpuReading, snapshot: Snapshot) -> str:
    gpu, host = reading.gpu, snapshot.ranks[reading.rank].beat.host
    facts = gpu_faults(gpu) + [f"reports Xid {xid}" for xid in gpu.xids if xid not in HARDWARE_XIDS]
    facts += [] if gpu.utilisation is None else [f"{gpu.utilisation}% busy"]
    facts += [] if gpu.power_w is None else [f"{gpu.power_w:.0f} W"]
    if gpu.memory_used is not None and gpu.memory_total:
        facts.append(f"{gpu.memory_used / 2**30:.0f} of {gpu.memory_total / 2**30:.0f} GiB")
    facts += [f"slowed by {' and '.join(gpu.throttled)}"] if gpu.throttled else []
    whose = f"{'probably ' if gpu.guessed else ''}rank {reading.rank}'s"
    return f"GPU {gpu.index} of {host}, {whose}: {', '.join(facts) or 'no reading'}."
