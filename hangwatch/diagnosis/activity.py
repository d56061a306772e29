"""Sorts the sampled ranks by what they do: work, wait for others, or are stuck by themselves."""

import re
from typing import Literal, NamedTuple

from hangwatch.agent import frameworks
from hangwatch.diagnosis import motion
from hangwatch.diagnosis.reading import is_blocked, reads_from_gpu
from hangwatch.model import Process, RankState, Snapshot, Stack
from hangwatch.model.gaps import Gap, NoHistory, NotInSnapshot, NotSampled, RankNumbers
from hangwatch.model.samples import ProcessSamples, Sampling
from hangwatch.model.stacks import library_frames, passes_through, stuck_children

_COMMUNICATION = frameworks.attach_communication_paths()
_NOT_COMMUNICATION = ("/torch/distributed/checkpoint/", "/torch/distributed/elastic/")
_C10D = frameworks.attach_call_paths()
# The frames between a functional collective and the C++ code that waits for it.
_DISPATCH = ("/torch/_", "/torch/utils/_", "/torch/autograd/function.py")
_WAITING_LINE = re.compile(r"[sS]tore\w*\.(get|wait)\(|TCPStore\(|\.wait_tensor\b")

ActivityKind = Literal[
    "moves",  # it makes progress, or a child that it waits for does
    "calls",  # it is in a call that needs other ranks
    "gpu",  # it waits for its GPU, which may be in such a call
    "left",  # its script is over, but its process lives
    "polls",  # it goes round a loop that only waits or retries
    "stuck",  # it makes no progress, and waits for no other rank
    "busy",  # it has no stack, and uses the CPU
    "idle",  # it has no stack, and /proc does not show what it waits for
]


class RankActivity(NamedTuple):
    """What a rank did while it was sampled."""

    kind: ActivityKind
    call: str = ""  # for `calls`, the name of the function, such as "barrier"


class SampledJob:
    """The samples of a snapshot that has them, with each rank's activity worked out."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        [self.sampling] = snapshot.evidence_of(Sampling)
        self._samples = {samples.pid: samples for samples in snapshot.evidence_of(ProcessSamples)}
        self.activities = {rank: self._activity(state) for rank, state in snapshot.ranks.items()}
        self.waiting = frozenset(self.ranks("calls", "gpu"))
        self.exited = frozenset(self.sampling.exited)
        self.stackless = [r for r, state in snapshot.ranks.items() if state.process.main is None]
        # The ranks of the world that were not found on the sampled node.
        self.elsewhere = set(range(snapshot.size)) - snapshot.ranks.keys() - self.exited

    @property
    def complete(self) -> bool:
        """Whether as many ranks were found, running or exited, as the world has."""
        return len(self.snapshot.ranks) + len(self.exited) >= self.snapshot.size

    @property
    def moves(self) -> bool:
        """Whether the job was seen to change: a rank made progress, or exited meanwhile."""
        return self.sampling.exited_meanwhile or bool(self.ranks("moves"))

    @property
    def may_work(self) -> bool:
        """Whether it moves, or a busy rank without a stack may be doing what the others await."""
        return self.moves or bool(self.ranks("busy"))

    def ranks(self, *kinds: ActivityKind) -> set[int]:
        """Return the ranks whose activity is of one of these kinds."""
        return {rank for rank, activity in self.activities.items() if activity.kind in kinds}

    def samples(self, process: Process) -> ProcessSamples:
        """Return the samples of a rank's process, or of a child."""
        return self._samples[process.pid]

    def is_busy(self, process: Process) -> bool:
        return motion.is_busy(self.samples(process))

    def gaps(self) -> list[Gap]:
        """Return what the samples leave unknown, whether or not there is a finding."""
        states = self.snapshot.ranks
        found: list[Gap] = []
        if self.stackless:
            problems = (self.samples(states[rank].process).problem for rank in self.stackless)
            problem = next(filter(None, problems), None)
            found.append(NotSampled(tuple(self.stackless), problem=problem))
        if self.elsewhere:
            why = self.snapshot.coverage.missing_rank
            found.append(NotInSnapshot(tuple(sorted(self.elsewhere)), why=why))
        if not self.sampling.numbered:
            found.append(RankNumbers(pids=tuple(state.process.pid for state in states.values())))
        return [*found, NoHistory(collectives=self.snapshot.size > 1)]

    def _activity(self, state: RankState) -> RankActivity:
        process, samples = state.process, self.samples(state.process)
        own = motion.of_process(samples)
        if own == "stopped":
            return RankActivity("stuck")
        if own == "moves" or (own != "gil" and self._children_work(state, own)):
            return RankActivity("moves")
        if process.main is None:
            return self._without_stack(state)
        if state.beat.left:
            return RankActivity("left")
        stack = process.stack
        on_gpu = reads_from_gpu(state)
        if own == "gil":
            # Launching a kernel keeps the GIL, and blocks once the GPU's queue is full.
            holder = motion.gil_holder(samples)
            launching = on_gpu or passes_through(stack[-1:], "/triton/", "/torch/")
            queued = samples.uses_gpu and holder is not None and holder.main and launching
            return RankActivity("gpu" if queued else "stuck")
        backward = passes_through(stack[-1:], "/torch/autograd/")
        if backward and _backward_hook_is_stuck(state):
            return RankActivity("stuck")
        if _communicates(state):
            return RankActivity("calls", _call_name(stack))
        # A rank that waits for its GPU spins, at whichever line needs a result or free memory.
        if samples.uses_gpu and (on_gpu or backward or own == "spins"):
            return RankActivity("gpu")
        if backward and own != "spins" and self.snapshot.size > 1:
            return RankActivity("calls", "backward")
        return RankActivity("polls" if own == "polls" else "stuck")

    def _children_work(self, state: RankState, own: motion.Motion) -> bool:
        """Return whether a child that the rank waits for makes progress.

        Other children do not count, since a loader's workers go on for a while beside a stuck rank.
        """
        process = state.process
        awaits_child = process.awaits is not None and process.awaits.kind == "child"
        if (
            process.main is None
            or awaits_child
            or passes_through(process.stack[-2:], "/subprocess.py")
        ):
            awaited = state.children
        elif own == "polls":
            awaited = [child for child in state.children if self.is_busy(child)]
        else:
            awaited = stuck_children(state)
        motions = {motion.of_process(self.samples(child)) for child in awaited}
        return "moves" in motions or ("unknown" in motions and process.main is not None)

    def _without_stack(self, state: RankState) -> RankActivity:
        family = (state.process, *state.children)
        if any(map(self.is_busy, family)):
            return RankActivity("busy")
        return RankActivity("stuck" if any(map(is_held_up, family)) else "idle")


def is_held_up(process: Process) -> bool:
    """Return whether /proc alone shows what keeps a process from running."""
    return process.awaited is not None or process.state in ("stopped", "disk")


def _backward_hook_is_stuck(state: RankState) -> bool:
    """Return whether the user's code sleeps in one of the threads that run backward on a GPU."""
    return any(
        thread.stack[0].function in ("apply", "backward")
        and thread.stack[-1].user
        and "sleep(" in (thread.stack[-1].code or "")
        for thread in state.process.threads
        if not thread.main and thread.stack
    )


def _communicates(state: RankState) -> bool:
    """Return whether the main thread is in a call that waits for other ranks."""
    stack = state.process.stack
    top = next(((f,) for f in stack[::-1] if f.user or not passes_through((f,), *_DISPATCH)), ())
    if is_blocked(state) or any(_WAITING_LINE.search(frame.code or "") for frame in top):
        return True
    return passes_through(top, *_COMMUNICATION) and not passes_through(top, *_NOT_COMMUNICATION)


def _call_name(stack: Stack) -> str:
    """Return the outermost public function of torch.distributed in a stack, or the next best."""
    frames = library_frames(stack)
    public = [frame for frame in frames if not frame.function.startswith("_")]
    named = [frame for frame in public if passes_through((frame,), *_C10D)] or public or frames
    return named[0].function if named else "communication"
