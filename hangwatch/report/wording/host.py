"""Words the faults of a host's memory, cores, disks and mounts."""

from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.host import SHARED_MEMORY, NearLimit, OomKill
from hangwatch.model.host_reasons import (
    CrowdedCores,
    MountStalled,
    OutOfMemory,
    OutOfSpace,
    OverQuota,
    UnderPressure,
)
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.runtime import words

MEMORY_ADVICE = (
    "Ask for more memory (Slurm's --mem, or the container's limit), or use less: fewer loader "
    "workers, less prefetching, and no cache that grows with each step."
)
_MAX_RANKS = 8
_FILE_SYSTEMS = {"nfs": "NFS", "nfs4": "NFS", "lustre": "Lustre", "gpfs": "GPFS", "fuse": "FUSE"}


@describe.register
def _out_of_memory(reason: OutOfMemory, finding: Finding, snapshot: Snapshot) -> Passage:
    kill = reason.reading
    victim = _counted(kill.kills, "process", "processes")
    if reason.ranks and len(reason.ranks) <= kill.kills:
        victim = ("a child of " if reason.of_children else "") + words.ranks(reason.ranks)
    elif reason.age_s is not None:
        victim += f" {words.duration(reason.age_s)} ago"
    limit = f" (the limit is {_size(kill.limit)})" if kill.limit else ""
    evidence = []
    if largest := sorted(kill.resident, key=lambda pair: -pair[1])[:_MAX_RANKS]:
        sizes = ", ".join(f"rank {rank} {_size(size)}" for rank, size in largest)
        evidence.append(f"Memory at the last reading before the kill, without children: {sizes}.")
    if kill.limit and kill.used:
        used = f"{_size(kill.used)} of the limit of {_size(kill.limit)} was in use"
        evidence.append(f"Then {used}, counting children, /dev/shm and cached files.")
    elif not kill.limit:
        evidence.append("No memory limit is in sight, so the whole node may have run out.")
    if not kill.in_job:
        evidence.append("The count of kills that was read is not the job's alone.")
    return Passage(
        f"on {kill.host}, the out-of-memory killer ended {victim}{limit}", evidence, [MEMORY_ADVICE]
    )


def lost_for_memory(reading: NearLimit | OomKill) -> str:
    """Return a sentence on why a node that has stopped answering may be sound."""
    seen = "the out-of-memory killer had just struck"
    if isinstance(reading, NearLimit):
        seen = f"the job had used {_size(reading.used)} of its limit of {_size(reading.limit)}"
    return f"On {reading.host} {seen}, so its container or step was probably ended for memory."


@describe.register
def _over_quota(reason: OverQuota, finding: Finding, snapshot: Snapshot) -> Passage:
    reading = reason.reading
    cores = f" of {_counted(reading.quota_cores, 'core', 'cores')}" if reading.quota_cores else ""
    return Passage(
        f"on {reading.host}, a CPU quota{cores} throttles {words.ranks(reason.ranks)} for up to "
        f"{reading.share:.0%} of the time",
        advice=[
            "Raise the CPU limit of the container or the cgroup, or use fewer threads and loader "
            "workers (OMP_NUM_THREADS, num_workers)."
        ],
    )


@describe.register
def _crowded_cores(reason: CrowdedCores, finding: Finding, snapshot: Snapshot) -> Passage:
    load = reason.worst
    return Passage(
        f"the cores of {reason.hosts[0]} are crowded: {words.ranks(reason.ranks, 'waits', 'wait')} "
        f"for a CPU {load.waiting:.0%} of the time",
        [
            f"Rank {load.rank} may use {_counted(load.cores, 'core', 'cores')}, and its main "
            f"thread runs {load.running:.0%} of the time."
        ],
        [
            "See with top what else runs on those cores. Check the ranks' binding "
            "(--cpus-per-task, --cpu-bind, taskset), OMP_NUM_THREADS and num_workers."
        ],
    )


@describe.register
def _under_pressure(reason: UnderPressure, finding: Finding, snapshot: Snapshot) -> Passage:
    reading = reason.reading
    what, advice = {
        "memory": ("memory", "The node reclaims or swaps: use less memory, or ask for more."),
        "io": ("I/O", "See with iostat what keeps that node's disks busy, and look in dmesg."),
    }[reading.resource]
    waits = f"tasks wait for it {reading.share:.0%} of the time"
    return Passage(f"{reading.host} is under {what} pressure ({waits})", advice=[advice])


@describe.register
def _out_of_space(reason: OutOfSpace, finding: Finding, snapshot: Snapshot) -> Passage:
    reading = reason.reading
    name, advice = f"the disk at {reading.mount}", "Free some space there, or write elsewhere."
    if reading.mount == SHARED_MEMORY:
        name = SHARED_MEMORY
        advice = (
            "Enlarge /dev/shm (Docker's --shm-size, or an emptyDir with medium: Memory in "
            "Kubernetes), remove what earlier jobs left there, or use fewer loader workers."
        )
    state = "is full" if reading.age_s is None else f"was full {words.duration(reading.age_s)} ago"
    size = f"its size is {_size(reading.size)}"
    if not reading.seen_full:
        state, size = (
            "is probably too small",
            f"{_size(reading.free)} of {_size(reading.size)} free",
        )
    return Passage(f"on {reading.host}, {name} {state} ({size})", advice=[advice])


@describe.register
def _mount_stalled(reason: MountStalled, finding: Finding, snapshot: Snapshot) -> Passage:
    wait = reason.first
    family, _, subtype = wait.file_system.partition(".")
    kind = _FILE_SYSTEMS.get(family, family) + (f" ({subtype})" if subtype else "")
    mount = f"the {kind} mount {wait.mount}" if wait.mount else f"a mount of type {kind}"
    if wait.mount and wait.guessed:
        mount = f"a mount of type {kind}, probably {wait.mount},"
    who = (
        f"rank {wait.rank}"
        if wait.main
        else f"a thread or child of rank {wait.rank} (pid {wait.pid})"
    )
    where = f", in {wait.function}" if wait.function else ""
    file = f", on {wait.path}" if wait.path else ""
    check = "the mount's own process and what that reads from" if family == "fuse" else "its server"
    advice = f"Check {check}, and dmesg. Do not list the mount: that would hang too."
    if finding.bad_nodes:
        advice += (
            f" Only {words.nodes(finding.bad_nodes)} is seen to wait for it, so run elsewhere."
        )
    return Passage(
        f"on {words.node_names(reason.hosts)}, {mount} does not answer {words.ranks(reason.ranks)}",
        [words.sentence(f"{who} sleeps in the kernel{where}{file}")],
        [advice],
    )


def _counted(number: float, one: str, many: str) -> str:
    return f"{number:.3g} {one if number == 1 else many}"


def _size(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
