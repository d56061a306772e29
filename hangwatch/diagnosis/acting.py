"""Chooses, for each rank of a stalled job, the thread on which the rank's progress depends.

That is usually the main thread. But the main thread may wait for another, which is in a collective,
and other ranks may wait for a call that a stuck background thread owes them. The result is a view
of the snapshot in which each chosen thread is the main one, so that the rules need to know nothing
of threads. Another thread might still free the job, so nothing is ever proven from this view.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.diagnosis import callers
from hangwatch.diagnosis.reading import place, reads_from_gpu
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Frame, RankState, Snapshot, Thread
from hangwatch.model.findings import Finding, ThreadWait
from hangwatch.model.stacks import passes_through
from hangwatch.model.suspects import Called, InThread, Suspect

_THREAD_WAITS = ("/threading.py", "/queue.py", "/concurrent/futures/", "/selectors.py")
_MAX_WAITS = 3


class View(NamedTuple):
    """A snapshot in which the threads in `awaited` and in `owing` stand for their ranks."""

    snapshot: Snapshot
    awaited: dict[int, Thread]  # Each is in a call, and its rank's main thread waits for it.
    owing: dict[int, Thread]  # Each is stuck by itself, and other ranks wait for its next call.


def by_main_threads(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with each main thread's last call as its rank's last call."""
    changed = {
        rank: callers.with_last_call_of(state, main)
        for rank, state in snapshot.ranks.items()
        if state.calls and state.calls[-1].thread is not None and (main := state.process.main)
    }
    return replace(snapshot, ranks=snapshot.ranks | changed) if changed else snapshot


def view(snapshot: Snapshot) -> View | None:
    """Return the view of a snapshot that is past its deadline, or None if threads play no part."""
    states = snapshot.ranks
    if not any(map(callers.has_other_callers, states.values())):
        return None
    awaited = {r: thread for r, state in states.items() if (thread := awaited_caller(state))}
    quiet = _without_background_loops(snapshot, awaited)
    states, graph = quiet.ranks, Graph(quiet.beats)
    cycle = graph.cycle(states)
    # In a cycle, a main thread that shows no wait may be polling, or be stuck by itself. As ever,
    # the fault is taken to lie with the few.
    unsure = {r: t for r in cycle - awaited.keys() if (t := _lone_caller(states[r], graph))}
    stuck = unsure.keys() if 2 * len(unsure) < len(cycle) else set()
    awaited |= {rank: thread for rank, thread in unsure.items() if rank not in stuck}
    owing = {r: t for r in cycle if (t := _owing_thread(quiet, graph, r))}
    if 2 * len(owing) > len(cycle):
        owing = {}  # More likely they poll for work, and the others made a call too many.
    awaited = {rank: thread for rank, thread in awaited.items() if rank not in owing}
    changed = {rank: callers.centred_on(states[rank], thread) for rank, thread in awaited.items()}
    changed |= {
        r: callers.alone(states[r], main) for r in stuck if (main := states[r].process.main)
    }
    changed |= {rank: callers.alone(states[rank], thread) for rank, thread in owing.items()}
    if quiet is snapshot and not changed:
        return None
    return View(replace(quiet, ranks=states | changed), awaited, owing)


def awaited_caller(state: RankState) -> Thread | None:
    """Return the thread in a call for which the rank's main thread waits, if there is one."""
    main = state.process.main
    if main is None or len(state.process.threads) == 1:
        return None
    return next((t for t in _awaited_by(state, main) if callers.is_in_a_call(state, t)), None)


def _awaited_by(state: RankState, main: Thread) -> Iterator[Thread]:
    """Yield the threads that the main thread may be waiting for."""
    if _waits_for_a_thread(main):
        yield from (thread for thread in state.process.threads if not thread.main)


def _waits_for_a_thread(thread: Thread) -> bool:
    return passes_through(thread.stack[-1:], *_THREAD_WAITS)


def _without_background_loops(snapshot: Snapshot, awaited: dict[int, Thread]) -> Snapshot:
    """Leave out the calls that go on beside a stall, such as those of a thread for metrics."""
    if snapshot.stall is None or not snapshot.stall.looping:
        return snapshot
    acting: set[str] = set()
    for rank, state in snapshot.ranks.items():
        thread = awaited.get(rank) or state.process.main
        acting.update(c.channel for c in state.calls if not thread or callers.made_by(thread, c))
    stalled = (snapshot.ranks[rank] for rank in snapshot.stall.ranks if rank in snapshot.ranks)
    if any(call.channel in acting for state in stalled for call in state.calls[-1:]):
        return snapshot
    ranks = {}
    for rank, state in snapshot.ranks.items():
        aside = {call.channel for call in state.calls} - acting
        calls = [call for call in state.calls if call.channel in acting]
        ranks[rank] = replace(callers.without_channels(state, aside), calls=calls)
    return replace(snapshot, ranks=ranks, stall=replace(snapshot.stall, looping=False))


def _lone_caller(state: RankState, graph: Graph) -> Thread | None:
    """Return the thread that waits for other ranks, if the main thread itself waits for none."""
    main = state.process.main
    if main is None or state.beat.awaits_gpu or reads_from_gpu(state):
        return None
    waits = {wait.channel.key for wait in graph.of[state.beat.rank]}
    if callers.is_in_a_call(state, main) or not waits <= callers.channels_of_others(state, main):
        return None
    calls = list(filter(None, (callers.last_call_on(state, key) for key in sorted(waits))))
    makers = (t for t in state.process.threads if any(callers.made_by(t, c) for c in calls))
    return next((thread for thread in makers if callers.is_in_a_call(state, thread)), None)


def _owing_thread(snapshot: Snapshot, graph: Graph, rank: int) -> Thread | None:
    """Return the background thread whose call others wait for, if it is stuck by itself."""
    state = snapshot.ranks[rank]
    for wait in graph.on([rank]):
        key = wait.channel.key
        own = callers.last_call_on(state, key)
        call = own or callers.last_call_on(snapshot.ranks[wait.waiters[0]], key)
        for thread in state.process.threads if call and call.thread else ():
            owes = call and callers.family(thread.name) == callers.family(call.thread)
            if owes and not (_waits_for_a_thread(thread) or callers.is_in_a_call(state, thread)):
                return thread
    return None


def restate(finding: Finding, seen: View, snapshot: Snapshot) -> Finding:
    """Turn a finding about the view into one about `snapshot`, by naming the threads."""
    chosen = seen.awaited | seen.owing

    def in_its_thread(suspect: Suspect) -> Suspect:
        thread = chosen.get(suspect.rank) if suspect.rank is not None else None
        named = any(isinstance(fact, Called) for fact in suspect.facts)
        if thread is None or named or suspect.role != "rank":
            return suspect
        return replace(suspect, facts=(InThread(thread.name), *suspect.facts))

    alike: dict[tuple[str | None, Frame | None], list[int]] = {}
    for rank, thread in sorted(seen.awaited.items()):
        at = place(snapshot.ranks[rank].process.stack)
        alike.setdefault((callers.family(thread.name), at), []).append(rank)
    waits = (ThreadWait(tuple(r), chosen[r[0]].name, at) for (_, at), r in alike.items())
    return replace(
        finding,
        proven=False,
        suspects=tuple(map(in_its_thread, finding.suspects)),
        thread_waits=tuple(waits)[:_MAX_WAITS],
    )
