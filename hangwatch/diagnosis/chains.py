"""Follows a rank's wait through its threads, tasks and children, to the one that holds it up."""

import signal
from collections.abc import Iterator
from enum import IntEnum

from msgspec.structs import replace

from hangwatch.diagnosis.reading import place
from hangwatch.model import Party, Process, RankState
from hangwatch.model.stacks import POOL_PATHS, own_frames, passes_through, stuck_children
from hangwatch.model.suspects import Blocker, Fate, Obstacle

MAX_LENGTH = 12
_MAX_FAILED = 2

Chain = tuple[Party, ...]  # The main thread is first, and each party waits for the next.
_Key = tuple[int, int]  # a process's pid, and an index into its parties


class _Weight(IntEnum):
    """How well the end of a chain explains a wait. A wait for several follows the heaviest."""

    IDLE = 0  # a background task of a loop that has nothing to do
    RETURNED = 1
    EXPECTS_WORK = 2  # it sleeps or waits for input, as it also would in a healthy job
    WAITS = 3  # for something that another stuck party may hold
    FAILED_JOB = 4  # its error may have been fetched from its future, and dealt with
    STUCK = 5
    FAILED = 6


def follow(state: RankState) -> Chain:
    """Return the chain that explains the main thread's wait best, or none if it is in no such wait.

    The last party's `wait` is kept if nothing is known beyond it. It still lists parties only if
    they are earlier ones of the chain, so that the wait is a deadlock.
    """
    process, main = state.process, state.process.main
    names = [party.name if party.kind == "thread" else None for party in process.parties]
    if main is None or main.name not in names or not process.parties[names.index(main.name)].wait:
        return ()
    chain = max(_chains(state, names.index(main.name)), key=_weight)
    while _weight(chain) == _Weight.IDLE:
        chain = _ending_at(chain[:-1])
    return chain


def _ending_at(chain: Chain) -> Chain:
    last = chain[-1]
    return (*chain[:-1], replace(last, wait=last.wait and replace(last.wait, parties=())))


def _chains(state: RankState, first: int) -> Iterator[Chain]:
    """Yield a chain to each party at which the waits end. Each party is visited once."""
    processes = {process.pid: process for process in (state.process, *state.children)}
    working = {child.pid for child in stuck_children(state)}
    seen: set[_Key] = set()

    def onwards(keys: tuple[_Key, ...], chain: Chain) -> Iterator[Chain]:
        seen.add(keys[-1])
        process, wait = processes[keys[-1][0]], chain[-1].wait
        indexes = [i for i in wait.parties if i < len(process.parties)] if wait else []
        entered = (_enter(processes, process, index) for index in indexes)
        awaited = {key: party for key, party in entered if not _is_idle(party, working)}
        if len(chain) == MAX_LENGTH or not awaited:
            yield _ending_at(chain)
        elif awaited.keys() <= set(keys):
            yield chain
        else:
            for key, party in awaited.items():
                if key not in seen:
                    yield from onwards((*keys, key), (*chain, party))

    return onwards(((state.process.pid, first),), (state.process.parties[first],))


def _enter(processes: dict[int, Process], process: Process, index: int) -> tuple[_Key, Party]:
    """Return one of a process's parties. A child that lives stands for its own main thread."""
    party = process.parties[index]
    child = None if party.ended or party.pid is None else processes.get(party.pid)
    if child is None:
        return (process.pid, index), party
    return (child.pid, 0), replace(
        party,
        stack=own_frames(child),
        awaited=child.awaits,
        wait=child.parties[0].wait if child.parties else None,
    )


def _weight(chain: Chain) -> _Weight:
    last, link = chain[-1], chain[-2].wait if chain[1:] else None
    if link is None:
        return _Weight.WAITS
    if last.kind == "job":
        return _Weight.FAILED_JOB
    if last.ended:
        failed = last.error or last.status or link.on == "pool"
        return _Weight.FAILED if failed else _Weight.RETURNED
    if last.wait is None or last.wait.parties or last.wait.on == "future":
        return _Weight.STUCK
    if link.on == "work":
        return _Weight.IDLE
    return (
        _Weight.EXPECTS_WORK if last.wait.on in ("item", "pipe", "time", "work") else _Weight.WAITS
    )


def _is_idle(party: Party, working: set[int]) -> bool:
    """Return whether a party is a worker, of a pool or a loader, that has no job."""
    if party.ended:
        return False
    if party.kind == "process":
        return party.pid not in working
    return any(
        frame.function in ("worker", "_worker") and passes_through((frame,), *POOL_PATHS)
        for frame in party.stack[-1:]
    )


def by_process(chain: Chain) -> list[Chain]:
    """Split a chain where it enters a child."""
    parts: list[Chain] = []
    for party in chain:
        if not parts or party.kind == "process":
            parts.append(())
        parts[-1] += (party,)
    return parts


def placed(part: Chain) -> Party:
    """Return the party that gives a process its place: the last one at a line of the user's code.

    One that is only inferred to be the one, and that has nothing to do, does not count. The fault
    is then as likely to lie with the party that should have given it work.
    """
    for before, party in zip(part[-2::-1], part[::-1], strict=False):
        unsure = before.wait and before.wait.inferred and party is part[-1] and _lacks_input(party)
        if place(party.last_stack) is not None and not unsure:
            return party
    return part[0]


def _lacks_input(party: Party) -> bool:
    """Return whether a party waits for input that nobody is known to owe it, as if idle."""
    return party.wait is not None and party.wait.on in ("item", "pipe") and not party.wait.parties


def blocker(chain: Chain) -> Blocker | None:
    """Return the outline of the party at the end of a chain, if that party has ended."""
    if not chain or not (last := chain[-1]).ended:
        return None
    if last.error is not None:
        frame = place(last.error.stack)
        fate = Fate("raised", last.error.type_name, at=frame.location if frame else None)
    elif last.status is not None and last.status < 0:
        fate = Fate("killed", signal=-last.status)
    else:
        fate = Fate("returned" if last.status is None else "unknown", status=last.status)
    return Blocker(last.kind, fate)


def failed_children(state: RankState, chain: Chain) -> list[Party]:
    """Return the failed children of a rank that sleeps, unless its chain explains that."""
    if state.process.state != "sleeping" or (chain and chain[-1].ended):
        return []
    return [party for party in state.process.parties if party.status][:_MAX_FAILED]


def obstacles(chain: Chain) -> Iterator[Obstacle]:
    """Yield what the end of a chain shows to be wrong, beyond the place itself."""
    last, links = chain[-1], [party.wait.on for party in chain[:-1] if party.wait]
    if last.error is not None:
        yield Obstacle("worker error")
    elif last.status:
        yield Obstacle("killed child" if last.status == -signal.SIGKILL else "failed child")
    if last.ended and not last.error:
        if links[-1] == "pool":
            yield Obstacle("lost job")
        elif links[-1] == "end":
            yield Obstacle("inherited pipe")
        elif not last.status:
            yield Obstacle("silent end")
    elif last.wait is not None and last.wait.parties:
        yield Obstacle("local deadlock")
    elif links[:1] == ["end"] and (
        last.name == "QueueFeederThread" or (last.wait and last.wait.on == "room")
    ):
        yield Obstacle("unread queue")
    elif links[-1:] == ["end"] and _lacks_input(last):
        yield Obstacle("never told to stop")
    elif "loop" in links:
        yield Obstacle("blocked loop")
    elif last.kind == "task" and last.wait is not None and last.wait.on == "future":
        yield Obstacle("unanswered await")
