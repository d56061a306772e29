"""Builds suspects: a process, its place in the user's code, and the facts about it there."""

from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.diagnosis import chains
from hangwatch.diagnosis.processes import child_role, stuck_stack, waits_for_workers
from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, Ending, Process, RankState, Snapshot, Stack
from hangwatch.model.stacks import library_frames, own_frames, passes_through, stuck_children
from hangwatch.model.suspects import (
    Called,
    ChildFailed,
    Fact,
    Handling,
    InLastThread,
    InLibrary,
    InState,
    LeftAfter,
    PlaceMeaning,
    Raised,
    RayName,
    Runs,
    StillAlive,
    Suspect,
    ThreadAt,
    ThreadDied,
    WaitsFor,
    WaitStep,
)

_MAX_THREADS = 3


def at(
    state: RankState, stack: Stack, meaning: PlaceMeaning, facts: Iterable[Fact] = ()
) -> Suspect:
    """Return a rank as a suspect at the innermost line of the user's code in `stack`."""
    beat = state.beat
    ray = RayName.of(beat) if beat.ray else None
    rank, host, pid = beat.rank if beat.has_rank else None, beat.host or None, beat.pid or None
    return Suspect(rank, meaning, host, pid, place(stack), (*facts,), ray=ray)


def stuck(state: RankState) -> list[Suspect]:
    """Return a stuck rank as a suspect, followed by each stuck child that it waits for."""
    process, stack = state.process, stuck_stack(state)
    if not process.python:  # A dump holds only its calls.
        return [at(state, state.calls[-1].site if state.calls else (), "last call")]
    chain = chains.follow(state)
    # The wait of a loader for a worker that is stuck needs no explaining.
    if chain[1:] and (chain[-1].ended or not waits_for_workers(process)):
        return _along(state, chain)
    facts = [*_in_library(stack), *_condition(process, state.beat.awaits_gpu), *_exceptions(state)]
    if len(chain) == 1 and process.awaits is None:
        facts += _steps(chain)
    facts += map(ChildFailed, chains.failed_children(state, chain))
    if stack is not process.stack:
        facts.insert(0, InLastThread())
    else:
        facts += _awaited_threads(process)
    found = [at(state, stack, "current" if process.main else "last seen", facts)]
    return found + [_child(state, child, own_frames(child)) for child in stuck_children(state)]


def _along(state: RankState, chain: chains.Chain) -> list[Suspect]:
    """Return a rank and its stuck or failed children as suspects, at their places along a chain."""
    own, *beyond = chains.by_process(chain)
    end = chains.placed(own)
    stack = end.last_stack if place(end.last_stack) else stuck_stack(state)
    failed = map(ChildFailed, chains.failed_children(state, chain))
    told = {party.name for party in chain if party.ended}
    errors = [f for f in _exceptions(state) if not (isinstance(f, ThreadDied) and f.name in told)]
    facts = [*_in_library(stack), *_steps(chain), *errors, *failed]
    found = [at(state, stack, "raised" if end.error else "current", facts)]
    stacks = {part[0].pid: chains.placed(part).last_stack for part in beyond}
    for child in stuck_children(state):
        found.append(_child(state, child, stacks.get(child.pid) or own_frames(child)))
    if (last := chain[-1]).kind == "process" and last.error is not None:
        found.append(replace(at(state, last.error.stack, "raised"), pid=last.pid, role="worker"))
    return found


def _steps(chain: chains.Chain) -> list[Fact]:
    """Return a chain's steps. A last party of which nothing is known needs none of its own."""
    pairs = zip(chain, (*chain[1:], None), strict=True)
    return [WaitStep(p, after) for p, after in pairs if p.stack or p.ended or p.wait or p.awaited]


def _child(state: RankState, child: Process, stack: Stack) -> Suspect:
    role, name = child_role(child)
    command = [Runs(child.command)] if child.command else []
    meaning: PlaceMeaning = "current" if child.main else "last seen" if child.python else "running"
    suspect = at(state, stack, meaning, [*command, *_in_library(stack), *_condition(child)])
    return replace(suspect, pid=child.pid, role=role, name=name)


def of_ranks(snapshot: Snapshot, ranks: Iterable[int]) -> tuple[Suspect, ...]:
    """Return the suspects for stuck ranks, including ranks that have never reported."""
    found = []
    for rank in sorted(ranks):
        state = snapshot.ranks.get(rank)
        found += stuck(state) if state else [Suspect(rank, "unheard", snapshot.homes.get(rank))]
    return tuple(found)


def calling(state: RankState, call: Call) -> Suspect:
    """Return a rank as a suspect at the place where it made a call."""
    site = call.site if place(call.site) else state.process.stack
    evident = len(call.site) == 1 and call.dtype is None  # Its source line says it all.
    facts = [*([] if evident else [Called(call)]), *_exceptions(state)]
    still_there = place(site) == place(state.process.stack)
    return at(state, site, "current" if still_there else "earlier", facts)


def ended(state: RankState, ending: Ending) -> Suspect:
    """Return a rank as a suspect at the place where it crashed or left its script."""
    alive: list[Fact] = []
    if not state.beat.dead:
        threads = (t.name for t in state.process.threads if not t.main and t.daemon is False)
        alive.append(StillAlive(next(threads, None)))
    if ending.how == "exception" and ending.error is not None:
        return at(state, ending.stack, "raised", [Raised(ending.error), *alive])
    if ending.how in ("signal", "unknown"):
        stack = ending.stack or state.process.last_place
        meaning: PlaceMeaning = "died" if ending.stack else "last seen"
        return at(state, stack, meaning, [*_in_library(stack), *alive])
    caught = [LeftAfter(ending.error)] if ending.error else []
    return at(state, ending.stack, "left", [*caught, *alive])


def _in_library(stack: Stack) -> list[Fact]:
    frames = library_frames(stack)
    return [InLibrary(tuple(dict.fromkeys((frames[0], frames[-1]))))] if frames else []


def _exceptions(state: RankState) -> list[Fact]:
    found: list[Fact] = []
    main = state.process.main
    if main is not None and main.handling is not None and main.handling.caught != "in library":
        found.append(Handling(main.handling))
    if state.thread_error is not None and state.thread_error[0] != "MainThread":
        found.append(ThreadDied(*state.thread_error, state.outlived_thread_s))
    return found


def _condition(process: Process, awaits_gpu: bool = False) -> list[Fact]:
    found: list[Fact] = []
    if process.state in ("stopped", "disk"):
        found.append(InState(process.state))
    if process.holds_gil:
        found.append(InState("gil"))
    if waits_for_workers(process):
        found.append(InState("awaits loader"))
    elif process.awaits is not None:
        found.append(WaitsFor(process.awaits))
    elif awaits_gpu:
        found.append(InState("awaits gpu"))
    elif process.state == "running":
        found.append(InState("busy"))
    return found


def _awaited_threads(process: Process) -> list[ThreadAt]:
    """Return where the other threads are, if the main one waits for a thread that is unknown."""
    if not passes_through(process.stack[-1:], "/threading.py"):
        return []
    others = [(t.name, place(t.stack)) for t in process.threads if not t.main]
    return [ThreadAt(name, frame) for name, frame in others if frame][:_MAX_THREADS]
