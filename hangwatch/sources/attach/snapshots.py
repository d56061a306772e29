"""Samples a running job, and builds the snapshot, with the samples as its evidence."""

import os
import re
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from queue import Empty, SimpleQueue

import msgspec
from msgspec.structs import replace

from hangwatch.agent import frameworks, phases, syscalls
from hangwatch.agent.discovery import node_name
from hangwatch.diagnosis import motion
from hangwatch.diagnosis.reading import place
from hangwatch.model import (
    ATTACH_COVERAGE,
    Awaited,
    Ending,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    Stack,
    Thread,
)
from hangwatch.model.samples import ProcessSamples, Sampling, StackSample, ThreadSamples
from hangwatch.model.stacks import passes_through
from hangwatch.probes import procfs, pyspy, records
from hangwatch.probes.awaited import WaitResolver
from hangwatch.probes.base import ProbeTarget
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.mount_waits import note_stalled
from hangwatch.probes.runner import ProbeRunner
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.attach import code, ranks, sampling
from hangwatch.sources.attach.processes import LocalProcess, ProcessTable, read_link
from hangwatch.sources.attach.ranks import LocalRanks
from hangwatch.sources.attach.sampling import ProcessReadings, ThreadReading

_EXTRA_TIME_S = 120.0
_LOG_TAIL_BYTES = 256 * 1024
_TRACEBACK_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}), in (.*)')
_GPU_THREADS = ("pt_nccl", "cuda")
_FRAMEWORKS = frameworks.attach_markers()


def read(pid: int, duration_s: float, if_watched: Callable[[], None]) -> Snapshot:
    """Sample the job to which `pid` belongs, and return a snapshot of its ranks on this node.

    `if_watched` is called before the sampling if the job turns out to run under hangwatch. The
    work is done in a thread, with a time limit, since a source file or a lock may lie on the very
    mount that hangs the job.
    """
    results: SimpleQueue[Snapshot | Exception] = SimpleQueue()

    def work() -> None:
        try:
            job = ranks.find(pid)
            if job.exited:  # The launcher may only be about to start them.
                time.sleep(1)
                job = ranks.find(pid)
            if any(process.is_watched for process in job.ranks.values()):
                if_watched()
            results.put(_sample(job, duration_s))
        except Exception as error:
            results.put(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        result = results.get(timeout=duration_s + _EXTRA_TIME_S)
    except Empty:
        raise HangwatchError(
            "reading the job's files does not return; check the node's mounts, and dmesg"
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _sample(job: LocalRanks, duration_s: float) -> Snapshot:
    probes = ProbeRunner(node_name())
    targets = [ProbeTarget(rank, one.pid, one.environment) for rank, one in job.ranks.items()]
    probes.watch(targets)  # Some probes report only what changes after this.
    before = _children(job)
    processes = [*job.ranks.values(), *(child for some in before.values() for child in some)]
    note_stalled([one.pid for one in processes], frozenset(target.pid for target in targets))
    readings, duration_s = sampling.sample(processes, duration_s)
    probes.prepare()
    after = _children(job)
    resolver = WaitResolver({process.pid: rank for rank, process in job.ranks.items()})
    states: dict[int, RankState] = {}
    samples: dict[int, ProcessSamples] = {}
    for rank, process in job.ranks.items():
        if readings[process.pid].exited:
            continue
        children = [readings[child.pid] for child in before[rank]]
        builder = _RankBuilder(readings[process.pid], children, duration_s)
        states[rank] = builder.state(rank, job.size, resolver)
        samples |= builder.samples
        # Workers start and end when a pool finishes, or a loader comes to the end of an epoch.
        old, new = ({c.pid for c in some[rank] if c.is_script} for some in (before, after))
        samples[process.pid] = replace(samples[process.pid], children_changed=old != new)
    problem = next((one.problem for one in samples.values() if one.problem), None)
    summary = Sampling(
        duration_s,
        exited=tuple(sorted(job.exited | (job.ranks.keys() - states.keys()))),
        exited_meanwhile=len(states) < len(job.ranks),
        numbered=job.numbered,
        remedy=pyspy.remedy(problem) if problem else None,
    )
    targets = [target for target in targets if target.rank in states]
    evidence = (summary, *samples.values(), *probes.collect(targets))
    return Snapshot(0, job.size, states, coverage=ATTACH_COVERAGE, evidence=evidence)


def _children(job: LocalRanks) -> dict[int, list[LocalProcess]]:
    """Return the processes beneath each rank that are worth sampling."""
    table, rank_pids = ProcessTable(), frozenset(process.pid for process in job.ranks.values())
    found = {}
    for rank, process in job.ranks.items():
        below = (table.by_pid.get(pid) for pid in procfs.descendants(process.pid, rank_pids))
        kept = [c for c in below if c and not (c.is_hangwatch or c.is_resource_tracker)]
        found[rank] = kept[: procfs.MAX_CHILDREN]
    return found


class _RankBuilder:
    """Turns the readings of a rank and its children into their samples and the rank's state."""

    def __init__(
        self, own: ProcessReadings, children: list[ProcessReadings], duration_s: float
    ) -> None:
        self._own, self._duration_s = own, duration_s
        self._children = [child for child in children if not child.exited]
        pid = own.process.pid
        # The files of a process in another container are only reached through its root.
        in_container = read_link(pid, "ns/mnt") not in ("", read_link(os.getpid(), "ns/mnt"))
        self._root = f"/proc/{pid}/root" if in_container else ""
        family = (own, *self._children)
        threads = (thread for readings in family for thread in readings.threads.values())
        files = (row[0] for thread in threads for reading in thread for row in reading.rows)
        main = own.threads[own.main][-1].rows if own.main is not None else []
        code_map = code.code_map(own.process, [row[0] for row in main], files, self._root)
        self._frames = FrameBuilder(code_map, self._root)
        self.samples = {readings.process.pid: self._samples(readings) for readings in family}

    def state(self, rank: int, size: int, resolver: WaitResolver) -> RankState:
        """Return the state that an agent would report, as far as the samples show it."""
        process = self._process(self._own, resolver)
        stack = process.stack
        beat = RankHeartbeat(
            id=str(process.pid), host=node_name(), pid=process.pid, rank=rank, size=size
        )
        beat.frameworks = [
            name for name, part in _FRAMEWORKS.items() if passes_through(stack, part)
        ]
        beat.phase = _phase(stack, size == 1 or self._own.process.has_process_group)
        children = [self._process(child, resolver) for child in self._children]
        ending = None
        if process.main is not None and _has_left(stack):
            beat.left = True
            ending = Ending("return", 0.0, "train")
            if raised := _last_error(process.pid, rank):
                error = self._frames.error(raised)
                beat.failed, beat.phase = True, _phase(error.stack, True)
                ending = Ending("exception", 0.0, beat.phase, stack=error.stack, error=error)
        return RankState(beat, process, children=children, ending=ending)

    def _samples(self, readings: ProcessReadings) -> ProcessSamples:
        pid, duration_s = readings.process.pid, self._duration_s
        every = (self._thread_samples(readings, thread_id) for thread_id in readings.threads)
        threads = tuple(thread for thread in every if thread.main or motion.usual_stack(thread))
        names = {thread: counters.name for thread, counters in readings.last.items()}
        gloo = (thread for thread, name in names.items() if name.startswith("pt_gloo_runloop"))
        return ProcessSamples(
            pid,
            readings.states,
            use=readings.use(0, duration_s),
            main_use=readings.use(pid, duration_s),
            threads=threads,
            growth_bytes_per_s=readings.growth_bytes / duration_s,
            gloo_wakes=sum(readings.use(thread, duration_s).wakes for thread in gloo),
            uses_gpu=any(name.startswith(_GPU_THREADS) for name in names.values()),
            sleeps_in=procfs.read(pid, "wchan").strip("0"),
            problem=None if threads else readings.problem,
        )

    def _thread_samples(self, readings: ProcessReadings, thread_id: int) -> ThreadSamples:
        own, main = readings.threads[thread_id], thread_id == readings.main
        counts = Counter(
            StackSample(self._frames.stack(one.rows), one.digests, one.owns_gil) for one in own
        )
        use = readings.use(readings.process.pid if main else own[-1].os_id, self._duration_s)
        name = "MainThread" if main else own[-1].name
        thread = ThreadSamples(name, main, tuple(counts.items()), use)
        return replace(thread, loop=code.enclosing_loop(motion.usual_stack(thread), self._root))

    def _process(self, readings: ProcessReadings, resolver: WaitResolver) -> Process:
        """Describe a process by the stacks and the state in which it was seen most often."""
        local, samples = readings.process, self.samples[readings.process.pid]
        threads = [Thread(t.name, motion.usual_stack(t), t.main) for t in samples.threads]
        threads.sort(key=lambda thread: not thread.main)
        if readings.main is not None:
            main = threads[0]
            # A pool's pipes and sockets are only its way to reach the workers.
            if not passes_through(main.stack[-1:], "/multiprocessing/", "/multiprocess/"):
                main.awaited = _awaited(local.pid, readings.threads[readings.main], resolver)
        moves = motion.of_process(samples)
        process = Process(
            local.pid,
            local.stat.name,
            local.stat.parent,
            python=local.is_python,
            source="py-spy" if threads else None,
            threads=threads,
            holds_gil=moves == "gil",
            awaited=resolver.of_process(local.pid),
        )
        if moves == "stopped":
            process.state = "stopped"
        elif set(samples.states) == {"D"}:
            process.state = "disk"
        elif statistics.mode(samples.states) == "R":
            process.state = "running"
        return process


def _awaited(pid: int, main: list[ThreadReading], resolver: WaitResolver) -> Awaited | None:
    """Return what the main thread waits for, by its system call or the file lock in its frames."""
    lock = next((reading.lock for reading in reversed(main) if reading.lock), None)
    call = msgspec.convert(syscalls.describe(pid, pid), records.SyscallRecord | None)
    thread = records.ThreadRecord("", [], lock=("file", lock) if lock else None, syscall=call)
    return resolver.of_thread(pid, thread)


def _has_left(stack: Stack) -> bool:
    """Return whether the main thread has left the user's code, including its exit handlers."""
    leaving = any(frame.function in ("_shutdown", "_exit_function") for frame in stack)
    return not stack or (leaving and place(stack) is None)


def _phase(stack: Stack, started: bool) -> str:
    shown, _ = phases.read((frame.file, frame.line, frame.function) for frame in stack)
    return shown or (
        "train" if started and not passes_through(stack, "<frozen importlib") else "startup"
    )


def _last_error(pid: int, rank: int) -> records.ErrorRecord | None:
    """Return the exception that ended a rank's script, if its stderr goes to a file.

    torch prefixes each line of an uncaught exception with the rank, and no other traceback.
    """
    path = f"/proc/{pid}/fd/2"
    try:
        if not os.path.isfile(path):  # Reading a pipe or a terminal would consume its data.
            return None
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _LOG_TAIL_BYTES))
            tail = file.read(_LOG_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return None
    own = "\n".join(re.findall(rf"\[rank{rank}\]: (.*)", tail))
    _, found, traceback = own.rpartition("Traceback (most recent call last):\n")
    lines = traceback.splitlines() if found else []
    rows: list[records.FrameRow] = [
        (frame[1], int(frame[2]), frame[3])
        for line in lines
        if (frame := _TRACEBACK_FRAME.fullmatch(line))
    ]
    text = next((line for line in lines if line[:1].strip()), None)
    return records.ErrorRecord(text[:400], (), rows) if rows and text else None
