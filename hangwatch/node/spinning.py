"""Tells the threads of a GPU rank that work from those that only spin while they wait.

CUDA waits for the GPU in a busy loop, and so does NCCL for the network. A thread counts as working
unless something shows that it is one of those. This module has no I/O and no clock.
"""

from collections.abc import Mapping
from typing import NamedTuple

from hangwatch.probes.procfs import ThreadUse
from hangwatch.probes.records import StandRecord

# NCCL names its threads because the agent sets NCCL_SET_THREAD_NAME. The others are torch's.
_COMMUNICATION_THREADS = ("NCCL ", "pt_nccl_")
_AUTOGRAD_THREAD = "pt_autograd_"  # It runs the backward pass of one GPU.
_FAULTS_PER_S = 50  # The kernel's NUMA balancing causes a few even in a thread that spins.
_RUNNING_SHARE = 0.5
_POLLING_KERNEL_SHARE = 0.25
_TELLING_CPU_S = 0.05  # With less, too few clock ticks have fallen to divide a thread's time.


class Wait(NamedTuple):
    """What is known of a main thread that has stood in one call between two readings."""

    stand: StandRecord
    calls_pending: bool  # The rank has NCCL calls that have not finished.
    synchronising: bool  # It calls a method that waits for the GPU, which may also sleep.


class Split(NamedTuple):
    """How a rank's threads spent the time between two readings."""

    work_s: float  # the CPU time of the threads that worked
    spin_s: float  # that of the others
    runnable_s: float  # the longest that one working thread ran or waited for a core
    held: bool  # The GPU or NCCL holds up the main thread, or autograd's thread in its place.


def split(
    before: Mapping[int, ThreadUse],
    after: Mapping[int, ThreadUse],
    main: int,
    elapsed_s: float,
    wait: Wait | None,
) -> Split:
    """Divide the CPU time of the threads that are in both readings into work and spinning."""
    gains = {tid: _gain(before[tid], use) for tid, use in after.items() if tid in before}
    calm = {tid for tid, gain in gains.items() if gain.faults <= _FAULTS_PER_S * elapsed_s}
    running = {
        tid
        for tid, gain in gains.items()
        if max(gain.cpu_s, gain.runnable_s or 0.0) >= _RUNNING_SHARE * elapsed_s
    }
    idle = {tid for tid, use in gains.items() if use.name.startswith(_COMMUNICATION_THREADS)}
    held: set[int] = set()
    if wait is not None:
        held = {tid for tid in _waiters(after, main, wait) & calm if after[tid].state != "D"}
        idle |= held
        if wait.stand.python_threads is not None:
            native = (running & calm).difference(wait.stand.python_threads, [main])
            idle |= {tid for tid in native if _polls(gains[tid], after[tid])}
    working = [gain for tid, gain in gains.items() if tid not in idle]
    return Split(
        work_s=sum(gain.cpu_s for gain in working),
        spin_s=sum(gains[tid].cpu_s for tid in idle),
        runnable_s=max((gain.runnable_s or 0.0 for gain in working), default=0.0),
        held=bool(held & running or (held and wait is not None and wait.synchronising)),
    )


def _gain(old: ThreadUse, new: ThreadUse) -> ThreadUse:
    known = old.runnable_s is not None and new.runnable_s is not None
    return new._replace(
        cpu_s=new.cpu_s - old.cpu_s,
        kernel_s=new.kernel_s - old.kernel_s,
        faults=new.faults - old.faults,
        runnable_s=(new.runnable_s or 0.0) - (old.runnable_s or 0.0) if known else None,
    )


def _waiters(threads: Mapping[int, ThreadUse], main: int, wait: Wait) -> set[int]:
    """Return the threads that stand in a wait for the GPU, unless they touch new memory.

    Behind an unfinished NCCL call any operator may wait, once the queue of launches is full.
    """
    stand, found = wait.stand, set()
    if wait.calls_pending or (stand.on_gpu and not stand.in_backward):
        found.add(main)
    if stand.in_backward and (wait.calls_pending or stand.on_gpu):
        # A thread inherits its creator's name, so those that OpenMP started later are left out.
        names = {use.name: tid for tid, use in reversed(list(threads.items()))}
        found |= {tid for name, tid in names.items() if name.startswith(_AUTOGRAD_THREAD)}
    return found


def _polls(gain: ThreadUse, total: ThreadUse) -> bool:
    """Return whether a running thread spends more time in the kernel than computing would.

    NCCL's threads yield or try a socket in each round. Those that connect never have a name.
    """
    use = gain if gain.cpu_s >= _TELLING_CPU_S else total
    return use.kernel_s >= _POLLING_KERNEL_SHARE * use.cpu_s
