"""Judges the GPUs and the RDMA ports of a node on which no job runs yet.

There is no baseline, so what is wrong now counts, and errors that were counted once do not.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from statistics import multimode

from hangwatch.doctor import CheckResult, Level
from hangwatch.model import Gpu
from hangwatch.model.evidence import GpuCounter
from hangwatch.probes import nvml, rdma_files
from hangwatch.probes.ports import PortHistory
from hangwatch.runtime import words

_LINK_DOWNED_CEILING = 255

_Counts = Mapping[GpuCounter, int]


def gpus(poller: nvml.GpuPoller, asked_at: float, wait_s: float) -> Iterator[CheckResult]:
    """Yield a result for each thing that is wrong with a GPU, or else one for all."""
    if poller.read(asked_at, wait_s)[1] == nvml.NO_ANSWER:
        poller.await_call()
    found, problem = poller.read(asked_at, wait_s)
    standing = poller.standing()
    most_links = max((counts.get("nvlinks_up", 0) for counts in standing.values()), default=0)
    results = [
        CheckResult(one.level, f"GPU {gpu.index} {one.text}")
        for gpu in found
        for one in _gpu(gpu, standing.get(gpu.index, {}), most_links, fresh=problem is None)
    ]
    yield from results
    if problem == nvml.NO_DRIVER:
        yield CheckResult("absent", problem)
    elif problem == nvml.NO_ANSWER:
        remedy = "a driver without persistence mode starts slowly, so try --wait 30"
        if not any(gpu.unanswered_s for gpu in found):
            yield CheckResult("unknown", f"{problem} in {words.duration(wait_s)}; {remedy}")
    elif problem is not None:
        # NCCL needs NVML too. Other errors may only mean that this user has no access.
        fatal = "version mismatch" in problem or "is lost" in problem
        yield CheckResult("broken" if fatal else "unknown", f"{problem}; try nvidia-smi")
    elif not found:
        yield CheckResult("absent", "the driver shows no GPU; check what this shell was allotted")
    elif not results:
        yield CheckResult("ok", f"{_counted(len(found), 'GPU')} without a fault")


def _gpu(gpu: Gpu, counts: _Counts, most_links: int, fresh: bool) -> Iterator[CheckResult]:
    faults = _errors(gpu, counts) if gpu.faulty or counts.get("remap_failed") else []
    faults += ["leaves a call to the driver hanging"] if gpu.unanswered_s else []
    faults += [f"runs at half speed for {' and '.join(gpu.throttled)}"] if gpu.braked else []
    if faults:
        yield CheckResult("broken", f"{', '.join(faults)}; see dmesg and nvidia-bug-report.sh")
        return
    if fresh and gpu.utilisation is None and gpu.memory_total is None:
        yield CheckResult("unknown", "cannot be read; try nvidia-smi")
    if counts.get("remap_pending"):
        yield CheckResult("limited", "awaits a reset to remap a row, but works until then")
    if lanes := counts.get("pcie_lanes_lost"):
        yield CheckResult("limited", f"lacks {lanes} PCIe lanes; see if it regains them under load")
    # A card without a bridge rightly has none.
    if 0 < (links := counts.get("nvlinks_up", 0)) < most_links:
        text = f"has {links} NVLinks up, and another has {most_links}; see nvidia-smi nvlink -s"
        yield CheckResult("limited", text)
    if gpu.throttled:
        yield CheckResult("limited", f"is slowed by {' and '.join(gpu.throttled)}")


def _errors(gpu: Gpu, counts: _Counts) -> list[str]:
    from hangwatch.report.wording import hardware  # It would take a third of the command's start.

    unmapped = [hardware.gpu_change("remap_failed", 1)] if counts.get("remap_failed") else []
    return [*hardware.gpu_faults(gpu), *unmapped]


def ports(histories: Sequence[PortHistory]) -> Iterator[CheckResult]:
    """Yield a result for each thing that is wrong with a port, and one for the rest."""
    if not histories:
        yield CheckResult("absent", "no RDMA adapter")
        return
    results = {one: _port(one, histories) for one in histories}
    for history, result in results.items():
        if result is not None:
            yield CheckResult(result.level, f"port {history.port.name} {result.text}")
    rest = [history for history, result in results.items() if result is None]
    active = [history for history in rest if history.latest.active]
    facts = [f"{_counted(len(active), 'port')} active"]
    if down := len(rest) - len(active):
        facts.append(f"{down} down, as without a cable")
    stuck = (h for h in active if h.latest.counters.get("link_downed") == _LINK_DOWNED_CEILING)
    if names := [history.port.name for history in stuck]:
        facts.append(f"link_downed is at its ceiling on {words.node_names(names)}, and hides flaps")
    if rest:
        yield CheckResult("ok" if active else "absent", "; ".join(facts))


def _port(history: PortHistory, everyone: Sequence[PortHistory]) -> CheckResult | None:
    port, sample = history.port, history.latest
    chosen = rdma_files.chosen_by_nccl(port, os.environ)
    troubles = {one.trouble for one in history.troubles("")}
    if troubles & {"down", "flapped"}:
        level: Level = "limited" if chosen is False else "broken"
        return CheckResult(level, "went down during this check; have its cable checked")
    if history.unread:
        return CheckResult("unknown", f"has {history.unread} that cannot be read")
    if not sample.active and chosen:
        return CheckResult("broken", f"is {sample.state}, but NCCL_IB_HCA names it; see ibstat")
    if not sample.active:
        text = f"has a link but is {sample.state}; see whether a subnet manager runs"
        return CheckResult("limited", text) if sample.has_signal else None
    if "errors" in troubles:
        return CheckResult("limited", "is counting link errors now; see mlxlink")
    alike = (one.latest for one in everyone if one.port.link_layer == port.link_layer)
    rates = [one.rate_gbps for one in alike if one.active and one.rate_gbps]
    if sample.rate_gbps and sample.rate_gbps < (usual := max(multimode(rates))):
        text = f"runs at {sample.rate_gbps:g} Gb/s, and others at {usual:g}"
        return None if chosen is False else CheckResult("limited", text)
    return None


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
