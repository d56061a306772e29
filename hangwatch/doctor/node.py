"""`hangwatch doctor --node`: runs the relay's probes, to see whether a node is fit for a job.

The probes of connections and of cores are left out, since they measure a running job's ranks.
"""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pynvml  # noqa: F401  Importing it here keeps that time from counting as the driver's.

from hangwatch.agent.discovery import node_name
from hangwatch.doctor import CheckResult, devices, network
from hangwatch.model import Evidence, Unavailable
from hangwatch.model.host import LowSpace, MountWait, OomKill, Pressure
from hangwatch.probes import procfs
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.memory import MemoryProbe, PressureProbe
from hangwatch.probes.mount_waits import MountProbe
from hangwatch.probes.nvml import GpuPoller
from hangwatch.probes.ports import PortProbe
from hangwatch.probes.runner import ProbeRunner
from hangwatch.probes.space import SpaceProbe

_WATCH_S = 0.3  # between a probe's two readings
_LATE_S = 0.25  # what a runner adds to a probe's time
# Each check of the host, with its probe and what it says when that finds nothing.
_HOST_CHECKS: dict[str, tuple[type[Probe], str]] = {
    "memory": (MemoryProbe, "no out-of-memory kill during this check"),
    "pressure": (PressureProbe, "no severe wait for memory or I/O"),
    "space": (SpaceProbe, "/dev/shm, the temporary folder and this folder's disk are not full"),
}


def run_checks(wait_s: float) -> Iterator[tuple[str, CheckResult]]:
    """Yield the name of a check with each of its results. No check takes longer than `wait_s`."""
    poller = GpuPoller()
    asked_at = poller.refresh()
    checks: dict[str, Iterator[CheckResult]] = {
        "GPUs": devices.gpus(poller, asked_at, wait_s),
        "RDMA": _ports(wait_s),
        "network": network.check(os.environ),
        **{name: _host(probe, well, wait_s) for name, (probe, well) in _HOST_CHECKS.items()},
        "mounts": _mounts(wait_s),
    }
    with ThreadPoolExecutor(len(checks)) as pool:
        pending = {name: pool.submit(tuple[CheckResult, ...], one) for name, one in checks.items()}
        yield from ((name, result) for name, call in pending.items() for result in call.result())


def _watch(probe: type[Probe], wait_s: float) -> tuple[ProbeRunner, list[Evidence]]:
    """Let the probe watch this process for a moment, as if it were a rank."""
    runner, targets = ProbeRunner(node_name(), [probe]), [ProbeTarget(0, os.getpid(), os.environ)]
    runner.watch(targets)
    time.sleep(_WATCH_S)
    return runner, runner.collect(targets, wait_s - _WATCH_S - _LATE_S)


def _ports(wait_s: float) -> Iterator[CheckResult]:
    runner, found = _watch(PortProbe, wait_s)
    # A failure of the whole probe names the ranks. The ports' own results tell of any other.
    failed = [one for one in found if isinstance(one, Unavailable) and one.ranks]
    yield from map(_judged, failed) if failed else devices.ports(runner.get(PortProbe).histories)


def _host(probe: type[Probe], well: str, wait_s: float) -> Iterator[CheckResult]:
    yield from [_judged(one) for one in _watch(probe, wait_s)[1]] or [CheckResult("ok", well)]


def _mounts(wait_s: float) -> Iterator[CheckResult]:
    """Look twice for processes that sleep on a mount. Trying the mounts could hang this one."""
    runner, timeout_s = ProbeRunner(node_name(), [MountProbe]), wait_s / 2 - _LATE_S
    others = filter(_is_in_sight, procfs.all_pids())
    found = runner.collect([ProbeTarget(pid, pid, {}) for pid in others], timeout_s)
    if asleep := {one.pid for one in found if isinstance(one, MountWait)}:
        time.sleep(_WATCH_S)
        found = runner.collect([ProbeTarget(pid, pid, {}) for pid in asleep], timeout_s)
    well = CheckResult("ok", "no process in sight waits for a network or FUSE mount")
    yield from dict.fromkeys(map(_judged, found)) or [well]


def _is_in_sight(pid: int) -> bool:
    """Return whether this user may look into the process, and it is no thread of the kernel."""
    try:
        return bool(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False


def _judged(found: Evidence) -> CheckResult:
    match found:
        case LowSpace(seen_full=True):
            return CheckResult("broken", f"{found.mount} is full; remove what was left there")
        case LowSpace():
            size = f"{found.size / 2**20:,.0f} MiB"
            return CheckResult("limited", f"{found.mount} holds only {size}; raise --shm-size")
        case OomKill():
            return CheckResult("limited", "the out-of-memory killer has just ended a process")
        case Pressure():
            what = "I/O" if found.resource == "io" else found.resource
            return CheckResult("limited", f"tasks wait for {what} {found.share:.0%} of the time")
        case MountWait():
            mount = found.mount or "a mount"
            return CheckResult("limited", f"a process waits for {mount} ({found.file_system})")
        case Unavailable():
            return CheckResult("unknown", found.why)
    raise TypeError(f"no check is known for {type(found).__name__}")
