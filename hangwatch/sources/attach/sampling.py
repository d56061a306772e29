"""Samples the stacks and the kernel's counters of a job's processes for a few seconds.

It only reads /proc and, through py-spy, the processes' memory. The job is not paused or signalled.
"""

import os
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from hangwatch.model.samples import ResourceUse
from hangwatch.probes import procfs, pyspy, records
from hangwatch.sources.attach.processes import LocalProcess

_INTERVAL_S = 0.35
_MIN_SAMPLES = 6
_MAX_SAMPLES = 60
_MIN_STACKS = 3  # With fewer samples, any process would seem to be stuck.
_PARALLEL_READS = 4
_SPY_TIMEOUT_S = 10.0
_NUMBERS = re.compile(r"^(\w+):\s*(\d+)$", re.MULTILINE)


class KernelCounters(NamedTuple):
    """The running totals that the kernel keeps for a thread or a whole process."""

    name: str
    cpu_s: float
    io_bytes: int  # read and written
    written_bytes: int
    wakes: int  # voluntary context switches


class ThreadReading(NamedTuple):
    """A thread at one moment. Of its local variables, only digests and a lock's path are kept."""

    name: str
    os_id: int | None
    rows: list[records.FrameRow]  # outermost first
    digests: tuple[int, ...]
    owns_gil: bool
    lock: str | None  # the path of the file lock that it is acquiring


@dataclass
class ProcessReadings:
    """Everything that was read of one process."""

    process: LocalProcess
    # The counters before and after, by thread id. The key 0 stands for the whole process.
    first: dict[int, KernelCounters]
    last: dict[int, KernelCounters] = field(default_factory=dict)
    growth_bytes: int = 0
    states: str = ""  # the kernel's state letter in each round, or X once the process has exited
    threads: dict[int, list[ThreadReading]] = field(default_factory=dict)  # by Python's thread id
    main: int | None = None  # the main thread's key in `threads`
    problem: str | None = None  # why py-spy failed

    @property
    def exited(self) -> bool:
        return self.states.endswith("X")

    def use(self, thread: int | None, duration_s: float) -> ResourceUse:
        """Return the resources that a thread used, or the whole process for thread 0."""
        if thread not in self.last or thread is None:
            return ResourceUse()
        before = self.first.get(thread, KernelCounters("", 0, 0, 0, 0))
        after = self.last[thread]
        return ResourceUse(
            (after.cpu_s - before.cpu_s) / duration_s,
            (after.io_bytes - before.io_bytes) / duration_s,
            after.written_bytes > before.written_bytes,
            after.wakes - before.wakes,
        )


def sample(
    processes: list[LocalProcess], duration_s: float
) -> tuple[dict[int, ProcessReadings], float]:
    """Sample the processes. Return the readings by pid, and the time that this took.

    That time is longer than `duration_s` where py-spy is slow.
    """
    began = time.monotonic()
    found = {
        p.pid: ProcessReadings(p, _counters(p.pid), growth_bytes=-_resident(p.pid))
        for p in processes
    }
    interval_s = max(min(_INTERVAL_S, duration_s / _MIN_SAMPLES), duration_s / _MAX_SAMPLES)
    rounds = 0
    while True:
        # The intervals vary, or a job whose steps take just as long would seem to be stuck.
        due = time.monotonic() + interval_s * random.uniform(0.5, 1.5)
        _sample_once(found)
        rounds += 1
        elapsed_s = time.monotonic() - began
        if elapsed_s >= duration_s and (rounds >= _MIN_SAMPLES or elapsed_s > duration_s + 30):
            break
        time.sleep(max(0.0, min(due, began + duration_s) - time.monotonic()))
    for pid, readings in found.items():
        readings.last = _counters(pid)
        readings.growth_bytes += _resident(pid)
        if readings.main is not None and len(readings.threads[readings.main]) < _MIN_STACKS:
            readings.threads, readings.main = {}, None
            readings.problem = readings.problem or pyspy.LATE
    return found, time.monotonic() - began


def _resident(pid: int) -> int:
    return procfs.usage(pid).resident_bytes


def _counters(pid: int) -> dict[int, KernelCounters]:
    found = {}
    for thread, folder in {0: "", **{t: f"task/{t}/" for t in procfs.thread_ids(pid)}}.items():
        head, _, tail = procfs.read(pid, f"{folder}stat").rpartition(") ")
        text = procfs.read(pid, f"{folder}io") + procfs.read(pid, f"{folder}status")
        numbers = Counter({name: int(value) for name, value in _NUMBERS.findall(text)})
        if ticks := tail.split()[11 : 13 if thread else 15]:
            read = max(numbers["rchar"], numbers["read_bytes"])
            found[thread] = KernelCounters(
                head.partition("(")[2],
                sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"),
                read + max(numbers["wchar"], numbers["write_bytes"]),
                numbers["wchar"],
                numbers["voluntary_ctxt_switches"],
            )
    return found


def _sample_once(found: dict[int, ProcessReadings]) -> None:
    """Add one reading of each process's state and stacks."""
    for pid, readings in found.items():
        stat = procfs.stat(pid)
        same = stat is not None and not stat.dead and stat.started == readings.process.stat.started
        readings.states += stat.state.replace("Z", "S") if stat and same else "X"
    pids = [pid for pid, s in found.items() if s.process.is_python and not s.exited]
    # Those with the fewest samples go first, in case there is not enough time for all.
    pids.sort(key=lambda pid: max(map(len, found[pid].threads.values()), default=0))
    dumps = pyspy.read(pids, _SPY_TIMEOUT_S, _PARALLEL_READS, with_locals=True)
    # py-spy fails if a variable changes while it is read, so failures are retried without them.
    retried = [
        pid for pid, dump in dumps.items() if dump.problem not in (None, pyspy.DENIED, pyspy.LATE)
    ]
    for pid, dump in (dumps | pyspy.read(retried, _SPY_TIMEOUT_S, _PARALLEL_READS)).items():
        readings = found[pid]
        readings.problem = dump.problem or readings.problem
        for thread in dump.threads:
            readings.threads.setdefault(thread.thread_id, []).append(
                _thread_reading(thread, pid in retried)
            )
        if dump.threads and readings.main is None:
            mains = (
                t for t in dump.threads if t.os_thread_id == pid or t.thread_name == "MainThread"
            )
            readings.main = next(mains, dump.threads[-1]).thread_id  # The oldest comes last.


def _thread_reading(thread: pyspy.PySpyThread, without_locals: bool) -> ThreadReading:
    frames = [f for f in thread.frames[::-1] if "/hangwatch/agent/" not in f.filename]
    locks = (
        local.repr.strip('"')
        for frame in frames
        if "/filelock/" in frame.filename
        for local in frame.locals or ()
        if local.name == "lock_filename" and local.repr and local.repr.startswith('"/')
    )
    return ThreadReading(
        thread.thread_name or str(thread.os_thread_id or thread.thread_id),
        thread.os_thread_id,
        [frame.row for frame in frames],
        () if without_locals else tuple(map(_digest, frames)),
        thread.owns_gil,
        next((path for path in locks if not path.endswith("...")), None),
    )


def _digest(frame: pyspy.PySpyFrame) -> int:
    """Hash a frame's local variables, so that a loop's progress shows as a change.

    The contents of containers are left out, since another thread may be filling them.
    """
    return hash(
        tuple(
            (local.addr, None if (local.repr or "[")[0] in "[{(" else local.repr)
            for local in frame.locals or ()
        )
    )
