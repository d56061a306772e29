"""Turns the samples of a job into a snapshot, like the one that its agents would have given."""

import os
import re

import msgspec

from hangwatch.agent import frameworks, phases, syscalls
from hangwatch.agent.discovery import node_name
from hangwatch.diagnosis.reading import passes, place
from hangwatch.model import (
    ATTACH_COVERAGE,
    Ending,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    Stack,
    Thread,
)
from hangwatch.probes import procfs, pyspy, records
from hangwatch.probes.awaited import WaitResolver
from hangwatch.probes.base import ProbeTarget
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.runner import ProbeRunner
from hangwatch.sources.attach import code, motion, sampling
from hangwatch.sources.attach.processes import LocalProcess, ProcessTable, read_link
from hangwatch.sources.attach.ranks import LocalRanks
from hangwatch.sources.attach.sampling import ProcessReadings
from hangwatch.sources.attach.seen import Glimpse, Seen, ThreadTrace, Trace

_LOG_TAIL_BYTES = 256 * 1024
_TRACEBACK_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}), in (.*)')
_GPU_THREADS = ("pt_nccl", "cuda")
_FRAMEWORKS = frameworks.attach_markers()


def observe(job: LocalRanks, duration_s: float) -> Seen:
    probes = ProbeRunner(node_name())
    probes.start()  # before sampling, because some probes report only what changes afterwards
    before = _families(job)
    entries = [*job.ranks.values(), *(child for family in before.values() for child in family)]
    found, duration_s = sampling.sample(entries, duration_s)
    probes.prepare()
    after = _families(job)
    resolver = WaitResolver({entry.pid: rank for rank, entry in job.ranks.items()})
    states: dict[int, RankState] = {}
    traces: dict[int, Trace] = {}
    for rank, entry in job.ranks.items():
        if found[entry.pid].states.endswith("X"):
            continue
        reader = _Reader(found[entry.pid], [found[c.pid] for c in before[rank]], duration_s)
        states[rank] = reader.state(rank, job.size, resolver)
        traces |= reader.traces
        # As a pool does that has finished, or a loader at the end of an epoch.
        scripts = [{c.pid for c in family[rank] if c.is_script} for family in (before, after)]
        traces[entry.pid].came_or_went = scripts[0] != scripts[1]
    problems = [trace.problem for trace in traces.values() if trace.problem]
    targets = [ProbeTarget(r, job.ranks[r].pid, job.ranks[r].environment) for r in states]
    evidence = tuple(probes.collect(targets))
    return Seen(
        Snapshot(0, job.size, states, coverage=ATTACH_COVERAGE, evidence=evidence),
        traces,
        duration_s,
        job.exited | (job.ranks.keys() - states.keys()),
        len(states) < len(job.ranks),
        job.numbered,
        pyspy.remedy(problems[0]) if problems else None,
    )


def _families(job: LocalRanks) -> dict[int, list[LocalProcess]]:
    table, pids = ProcessTable(), frozenset(entry.pid for entry in job.ranks.values())
    families = {}
    for rank, entry in job.ranks.items():
        below = (table.by_pid.get(pid) for pid in procfs.descendants(entry.pid, pids))
        kept = [
            child
            for child in below
            if child and not (child.is_hangwatch or child.is_resource_tracker)
        ]
        families[rank] = kept[: procfs.MAX_CHILDREN]
    return families


class _Reader:
    """A rank and its children."""

    def __init__(
        self, own: ProcessReadings, children: list[ProcessReadings], duration_s: float
    ) -> None:
        self._own, self._duration_s = own, duration_s
        self._children = [child for child in children if not child.states.endswith("X")]
        pid = own.process.pid
        # In a container, its files are not at their paths here.
        apart = read_link(pid, "ns/mnt") not in ("", read_link(os.getpid(), "ns/mnt"))
        self._root = f"/proc/{pid}/root" if apart else ""
        family = (own, *self._children)
        looks = [look for series in family for some in series.threads.values() for look in some]
        main = own.threads[own.main][-1].rows if own.main is not None else []
        files = (row[0] for look in looks for row in look.rows)
        known = code.code_map(own.process, [row[0] for row in main], files, self._root)
        self._framer = FrameBuilder(known, self._root)
        self.traces = {series.process.pid: self._trace(series) for series in family}

    def _trace(self, series: ProcessReadings) -> Trace:
        pid, duration_s = series.process.pid, self._duration_s
        threads = []
        for ident, looks in series.threads.items():
            main = ident == series.main
            glimpses = [Glimpse(self._framer.stack(k.rows), k.digests, k.owns_gil) for k in looks]
            use = series.use(pid if main else looks[-1].os_id, duration_s)
            thread = ThreadTrace("MainThread" if main else looks[-1].name, main, glimpses, use)
            if stack := motion.usual_stack(thread):
                thread.loop = code.enclosing_loop(stack, self._root)
            threads += [thread] if stack or main else []
        names = {thread: counters.name for thread, counters in series.last.items()}
        gloo = (thread for thread, name in names.items() if name.startswith("pt_gloo_runloop"))
        return Trace(
            series.states,
            series.use(0, duration_s),
            series.use(pid, duration_s),
            threads,
            series.growth_bytes / duration_s,
            sum(series.use(thread, duration_s).wakes for thread in gloo),
            any(name.startswith(_GPU_THREADS) for name in names.values()),
            sleeps_in=procfs.read(pid, "wchan").strip("0"),
            problem=None if threads else series.problem,
        )

    def _process(self, series: ProcessReadings, resolver: WaitResolver) -> Process:
        entry, trace = series.process, self.traces[series.process.pid]
        threads = [Thread(t.name, motion.usual_stack(t), t.main) for t in trace.threads]
        if series.main is not None:
            lock = next(
                (look.lock for look in series.threads[series.main][::-1] if look.lock), None
            )
            call = msgspec.convert(
                syscalls.describe(entry.pid, entry.pid), records.SyscallRecord | None
            )
            waiter = records.ThreadRecord(
                "", [], lock=("file", lock) if lock else None, syscall=call
            )
            main = next(thread for thread in threads if thread.main)
            # A pool's pipes and sockets are only its way to reach the workers.
            if not passes(main.stack[-1:], "/multiprocessing/", "/multiprocess/"):
                main.awaited = resolver.of_thread(entry.pid, waiter)
        process = Process(
            entry.pid,
            entry.stat.name,
            entry.stat.parent,
            python=entry.is_python,
            source="py-spy" if threads else None,
            threads=sorted(threads, key=lambda thread: not thread.main),
            holds_gil=motion.of_process(trace) == "gil",
            awaited=resolver.of_process(entry.pid),
        )
        if motion.of_process(trace) == "stopped":
            process.state = "stopped"
        elif set(trace.states) == {"D"}:
            process.state = "disk"
        elif motion.usual(trace.states) == "R":
            process.state = "running"
        return process

    def state(self, rank: int, size: int, resolver: WaitResolver) -> RankState:
        process = self._process(self._own, resolver)
        stack = process.stack
        beat = RankHeartbeat(
            id=str(process.pid), host=node_name(), pid=process.pid, rank=rank, size=size
        )
        beat.frameworks = [name for name, part in _FRAMEWORKS.items() if passes(stack, part)]
        beat.phase = _phase(stack, size == 1 or self._own.process.has_process_group)
        state = RankState(beat, process)
        state.children = [self._process(child, resolver) for child in self._children]
        if process.main is not None and _has_left(stack):
            beat.left = True
            state.ending = Ending("return", 0.0, "train")
            if raised := _last_error(process.pid, rank):
                error = self._framer.error(raised)
                beat.failed, beat.phase = True, _phase(error.stack, True)
                state.ending = Ending("exception", 0.0, beat.phase, stack=error.stack, error=error)
        return state


def _has_left(stack: Stack) -> bool:
    """Exit handlers of the user's are still its script."""
    leaving = any(frame.function in ("_shutdown", "_exit_function") for frame in stack)
    return not stack or (leaving and place(stack) is None)


def _phase(stack: Stack, begun: bool) -> str:
    shown, _ = phases.read((frame.file, frame.line, frame.function) for frame in stack)
    return shown or ("train" if begun and not passes(stack, "<frozen importlib") else "startup")


def _last_error(pid: int, rank: int) -> records.ErrorRecord | None:
    """torch puts the rank before each line of an uncaught exception, and of no other."""
    path = f"/proc/{pid}/fd/2"
    try:
        if not os.path.isfile(path):  # To read a pipe or a terminal would take from it.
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
