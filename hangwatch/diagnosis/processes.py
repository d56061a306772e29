"""Works out what a rank's process is stuck on: a child, a lock, a pipe or another thread."""

import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from hangwatch.diagnosis import chains
from hangwatch.diagnosis.reading import place
from hangwatch.model import Awaited, Process, RankState, Stack
from hangwatch.model.reasons import StuckRanks
from hangwatch.model.stacks import (
    LOADER_FILE,
    LOADER_WORKER_FILE,
    POOL_PATHS,
    library_frames,
    own_frames,
    passes_through,
    stuck_children,
)
from hangwatch.model.suspects import Obstacle, ProcessRole, Standstill

_LOCKING = re.compile(r"^\s*with |acquire|(?<!b)lock|mutex", re.IGNORECASE)


def waits_for_workers(process: Process) -> bool:
    """Return whether it waits for its loader's workers. The pipe that it reads is then no cause."""
    return passes_through(library_frames(process.stack), LOADER_FILE) and passes_through(
        process.stack[-3:], *POOL_PATHS
    )


def stuck_stack(state: RankState) -> Stack:
    """Return the main thread's stack, unless that only waits at exit for another thread."""
    stack = state.process.stack
    if place(stack) is None:
        for thread in sorted(state.process.threads, key=lambda thread: bool(thread.daemon)):
            if place(thread.stack) is not None:
                return thread.stack
    return stack


def child_role(child: Process) -> tuple[ProcessRole, str]:
    """Return what kind of child this is, and its name if it is no kind of worker."""
    if passes_through(own_frames(child), LOADER_WORKER_FILE):
        return "loader worker", ""
    return ("worker", "") if passes_through(child.stack, *POOL_PATHS) else ("child", child.name)


def summarise(states: Collection[RankState]) -> StuckRanks:
    """Return what these stuck ranks have in common, and what holds them up."""
    standstills = set(map(_standstill, states))
    return StuckRanks(
        tuple(state.beat.rank for state in states),
        has_stacks=any(state.process.python for state in states),
        ended=all(state.beat.dead for state in states),
        standstill=standstills.pop() if len(standstills) == 1 else None,
        obstacles=tuple(dict.fromkeys(found for state in states for found in _obstacles(state))),
    )


def _standstill(state: RankState) -> Standstill:
    process = state.process
    chain = chains.follow(state)
    blocker = chains.blocker(chain)
    end = chains.placed(chains.by_process(chain)[0]) if chain and not blocker else None
    frame = (end and place(end.stack)) or place(stuck_stack(state))
    at = frame.location if frame else None
    if process.state == "stopped":
        return Standstill(at, "stopped")
    if process.holds_gil:
        return Standstill(at, "gil")
    if blocker is not None:
        return Standstill(at, None, blocker=blocker)
    for one in (*stuck_children(state), process):
        if one.awaits and one.awaits.kind in ("lock", "build", "stdin"):
            return Standstill(at, "awaits", _outline(one.awaits))
    if state.beat.awaits_gpu:
        return Standstill(at, "gpu")
    return Standstill(at, "loading" if passes_through(process.stack, LOADER_FILE) else None)


def _outline(awaited: Awaited) -> Awaited:
    """Drop the details, so that ranks which wait for the same thing compare equal."""
    if awaited.builder is not None:
        return Awaited("", awaited.kind, builder=awaited.builder)
    return replace(awaited, text="" if awaited.path else awaited.text, holders=())


def _obstacles(state: RankState) -> list[Obstacle]:
    children, beat = stuck_children(state), state.beat
    chain = chains.follow(state)
    if chain and (found := list(chains.obstacles(chain))):
        return found
    # What the main thread reads from is no cause if it only waits for a thread or a child.
    own = [chain[-1].awaited] if chain else [_own_wait(state.process)]
    found = [one for p in (state.process, *children) for one in _state_obstacle(p)]
    for awaited in (*own, *map(_own_wait, children)):
        found += _wait_obstacle(awaited, beat.pid) if awaited else ()
    if passes_through(state.process.stack, LOADER_FILE) and state.children:
        forked = any(map(_may_have_inherited_a_lock, children))
        found.append(
            Obstacle("forked loader" if forked else "loader", frameworks=tuple(beat.frameworks))
        )
    elif beat.phase == "data" and children:
        found.append(Obstacle("map workers", frameworks=tuple(beat.frameworks)))
    if found:
        return found
    found = [Obstacle("gpu")] if beat.awaits_gpu else []
    found += [Obstacle("working", phase=beat.phase)] if _is_at_work(state) else []
    return found or [Obstacle("unknown" if state.process.python else "no stack")]


def _is_at_work(state: RankState) -> bool:
    """Return whether the rank has worked late in its stall, and has not just lost a thread."""
    beat = state.beat
    recent = beat.active_age_s is not None and beat.active_age_s <= beat.progress_age_s / 2
    return recent and (state.thread_error is None or state.outlived_thread_s is not None)


def _may_have_inherited_a_lock(child: Process) -> bool:
    """Return whether a worker was forked, and sleeps at a line that takes a lock."""
    own = own_frames(child)
    forked = len(own) < len(child.stack) and child.stack[0].user
    return (
        forked
        and child.state == "sleeping"
        and any(_LOCKING.search(f.code or "") for f in own[-1:])
    )


def _own_wait(process: Process) -> Awaited | None:
    held_up = process.state in ("stopped", "disk") or process.holds_gil
    return None if held_up or waits_for_workers(process) else process.awaits


def _state_obstacle(process: Process) -> Iterator[Obstacle]:
    if process.state == "stopped":
        yield Obstacle("stopped", process.pid)
    elif process.state == "disk":
        yield Obstacle("disk")
    elif process.holds_gil:
        yield Obstacle("gil")


def _wait_obstacle(awaits: Awaited, rank_pid: int) -> Iterator[Obstacle]:
    if awaits.own_output:
        yield Obstacle("own output")
    elif awaits.kind == "build" and not awaits.holders:
        yield Obstacle("stale build")
    elif awaits.kind == "lock":
        yield Obstacle("own lock" if rank_pid in awaits.holders else "lock")
    elif awaits.kind in ("stdin", "socket", "pipe"):
        yield Obstacle(awaits.kind)
