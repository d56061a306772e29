"""Words hardware faults, and the GPU readings that accompany any verdict."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from hangwatch.model import Gpu, GpuReading, Snapshot, from_runs
from hangwatch.model.evidence import CONTAINED_XID, NVLINK_5_XIDS, GpuCounter
from hangwatch.model.findings import Finding, GpuOverview, HardwareFault, Verdict
from hangwatch.model.incident import OddReading
from hangwatch.model.reasons import GpuFault
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.runtime import words

_XID_MEANINGS = {
    **dict.fromkeys((48, 64, 95, 140), "a memory error"),
    **dict.fromkeys((74, 136, 155, *NVLINK_5_XIDS), "an NVLink error"),
    **dict.fromkeys((62, 119, 120), "a firmware error"),
    **dict.fromkeys((46, 158), "it has stopped working"),
    54: "a power cable is not connected",
    79: "it has fallen off the bus",
    CONTAINED_XID: "a contained memory error",
    109: "a context switch timed out",
}
_CHANGES: dict[GpuCounter, str] = {
    "corrected_rows": "has remapped rows of its memory after corrected errors ({})",
    "bad_rows": "has remapped rows of its memory after uncorrected errors ({})",
    "remap_pending": "awaits a reset to remap a row",
    "remap_failed": "has failed to remap a row of its memory",
    "pcie_replays": "has repeated PCIe packets ({})",
    "pcie_lanes_lost": "has lost PCIe lanes ({})",
    "nvlinks_down": "has lost NVLinks ({})",
    "nvlink_errors": "has corrected NVLink errors ({})",
    "nvlink_failures": "has had NVLink failures ({})",
}
_BUSY_PERCENT = 90
_OLD_FAULT_S = 60.0
_MAX_FAULTS = 4
_MAX_ODD_READINGS = 256


def describe_faults(verdict: Verdict, snapshot: Snapshot) -> Passage:
    """Word all hardware faults of a verdict. The headline is empty if none explains it.

    Each fault but the leading one is a line of evidence, which is its own passage's headline.
    """
    causes = verdict.findings[:-1]
    # `gpu_lines` has the GPUs' faults.
    rest = [f for f in (*causes[1:], *verdict.asides) if not isinstance(f.reason, GpuFault)]
    lines = []
    for finding in rest[:_MAX_FAULTS]:
        label = "Not shown to be the cause" if finding in verdict.asides else "Likewise"
        lines.append(f"{label}: {describe(finding.reason, finding, snapshot).headline}.")
    if more := len(rest[_MAX_FAULTS:]):
        lines.append(f"The nodes have {more} more odd reading{'s' * (more > 1)}.")
    if not causes:
        return Passage("", lines)
    first = replace(causes[0], bad_nodes=tuple(verdict.bad_nodes))
    passage = describe(first.reason, first, snapshot)
    return passage._replace(evidence=[*passage.evidence, *lines])


def odd_readings(verdict: Verdict, snapshot: Snapshot) -> list[OddReading]:
    """Return the verdict's hardware faults by node, those that explain it first."""

    def each() -> Iterator[OddReading]:
        causes = verdict.findings[:-1]
        for place, finding in enumerate((*causes, *verdict.asides)):
            assert isinstance(finding.reason, HardwareFault)
            text = describe(finding.reason, finding, snapshot).headline
            yield from (
                OddReading(host, text, place < len(causes)) for host in finding.reason.hosts
            )

    return list(islice(each(), _MAX_ODD_READINGS))


@describe.register
def _gpu_fault(reason: GpuFault, finding: Finding, snapshot: Snapshot) -> Passage:
    gpu, host = reason.first.gpu, snapshot.ranks[reason.first.rank].beat.host
    troubles = gpu_faults(gpu) or [gpu_change(one.counter, one.by) for one in gpu.slowing]
    advice = "NVLinks of several nodes have failed, so have the switches between them checked."
    if finding.bad_nodes:
        advice = (
            "This is the hardware or its driver, not the code. Run elsewhere, and have "
            f"{words.nodes(finding.bad_nodes)} checked: dmesg, nvidia-bug-report.sh."
        )
    return Passage(f"GPU {gpu.index} of {host} {troubles[0]}", advice=[advice])


def gpu_faults(gpu: Gpu) -> list[str]:
    """Return each hardware fault of a GPU, as it follows `GPU 3` in a sentence."""
    found = ["is lost to the driver"] if gpu.lost else []
    found += map(_xid, gpu.hardware_xids)
    if gpu.uncontained_errors:
        found.append(f"has had uncorrected ECC errors ({gpu.uncontained_errors})")
    found += (gpu_change(change.counter, change.by) for change in gpu.failures)
    if gpu.needs:
        found.append(f"needs a {gpu.needs}, says its driver")
    return found


def gpu_change(counter: GpuCounter, count: int) -> str:
    """Word a count of errors, as it follows `GPU 3` in a sentence."""
    return _CHANGES[counter].format(f"{count:,}")


def _xid(xid: int) -> str:
    return f"reports Xid {xid}" + (f" ({_XID_MEANINGS[xid]})" if xid in _XID_MEANINGS else "")


def gpu_lines(gpus: GpuOverview, snapshot: Snapshot) -> list[str]:
    """Return a sentence for each notable GPU, and a summary of the others."""
    lines = [_reading(reading, snapshot) for reading in gpus.notable]
    if (odd := gpus.outlier) and any(one.rank == odd.rank for one in gpus.notable):
        what, unit = ("use", "%") if odd.measure == "utilisation" else ("power", " W")
        span = "-".join(dict.fromkeys(f"{value:.0f}" for value in odd.peers))
        lines.append(f"Only rank {odd.rank}'s GPU differs in {what}: the others show {span}{unit}.")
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
    """Return the advice for the GPU errors that do not condemn the hardware."""
    xids = {xid for reading in gpus.notable if not reading.gpu.faulty for xid in reading.gpu.xids}
    advice = []
    if gpus.program_error:
        advice.append("That Xid is most often a faulty kernel: try CUDA_LAUNCH_BLOCKING=1.")
    if CONTAINED_XID in xids:
        advice.append("Xid 94 ends one process and leaves the GPU usable: restart the job.")
    if xids & NVLINK_5_XIDS:
        advice.append("That NVLink error may be harmless: see whether dmesg calls it Fatal.")
    return advice


def _reading(reading: GpuReading, snapshot: Snapshot) -> str:
    gpu, host = reading.gpu, snapshot.ranks[reading.rank].beat.host
    facts = gpu_faults(gpu) + [_xid(xid) for xid in gpu.xids if xid not in gpu.hardware_xids]
    if gpu.fault_age_s is not None and gpu.fault_age_s >= _OLD_FAULT_S:
        facts.append(f"last showed a fault {words.duration(gpu.fault_age_s)} ago")
    facts += (
        f"{gpu_change(change.counter, change.by)} {words.duration(change.age_s)} ago"
        for change in gpu.changes
        if change not in gpu.failures
    )
    if gpu.unanswered_s:
        facts.append(
            f"has left a call to the driver hanging for {words.duration(gpu.unanswered_s)}"
        )
    facts += [] if gpu.utilisation is None else [f"{gpu.utilisation}% busy"]
    facts += [] if gpu.power_w is None else [f"{gpu.power_w:.0f} W"]
    if gpu.memory_used is not None and gpu.memory_total:
        facts.append(f"{gpu.memory_used / 2**30:.0f} of {gpu.memory_total / 2**30:.0f} GiB")
    facts += [f"slowed by {' and '.join(gpu.throttled)}"] if gpu.throttled else []
    whose = f"{'probably ' if gpu.guessed else ''}rank {reading.rank}'s"
    return f"GPU {gpu.index} of {host}, {whose}: {', '.join(facts) or 'no reading'}."
