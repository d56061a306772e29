"""Chooses, for each rank of a stalled job, the thread on which the rank's progress depends.

That is usually the main thread. But the main thread may wait for another, which is in a collective,
and other ranks may wait for a call that a stuck background thread owes them. The result is a view
of the snapshot in which each chosen thread is the main one, so that the rules need to know nothing
of threads. Another thread might still free the job, so nothing is ever proven from this view.
"""

from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.diagnosis import callers
from hangwatch.diagnosis.reading import place, reads_from_gpu
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Frame, RankState, Snapshot, Thread
from hangwatch.model.findings import Finding, ThreadWait
from hangwatch.model.stacks import passes_through
from hangwatch.model.suspects import Called, InThread, Suspect

_WAITS_FOR_WORK = ("/threading.py", "/queue.py", "/concurrent/futures/", "/selectors.py")
_MAX_WAITS = 3
_LOOP_CALLS = 3  # A loop that has outlasted its deadline has made at least this many calls.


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
    # While calls go on, a thread may just happen to be in one.
    looping = snapshot.stall is not None and snapshot.stall.looping
    awaited = {r: t for r, state in states.items() if (t := awaited_caller(state, exact=looping))}
    quiet = _without_background_loops(snapshot, awaited)
    states, graph = by_main_threads(quiet).ranks, Graph(quiet.beats)
    cycle = graph.cycle(states)
    # A main thread that shows no wait may be polling for its thread, or be stuck by itself. That
    # matters where the counts point to nobody. As ever, the fault is taken to lie with the few.
    unclear = cycle if graph.waits or looping else set(states)
    unsure = {r: t for r in unclear - awaited.keys() if (t := _lone_caller(states[r], graph))}
    stuck = unsure.keys() if 2 * len(unsure) < len(unclear) else set()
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


def awaited_caller(state: RankState, exact: bool = False) -> Thread | None:
    """Return the thread in a call for which the rank's main thread waits, however indirectly.

    With `exact`, only the waits that Python records are followed.
    """
    parties = state.process.parties
    reached = [0] if parties else []
    for index in reached:
        wait = parties[index].wait
        if wait is not None and not (exact and wait.inferred):
            reached += [i for i in wait.parties if i < len(parties) and i not in reached]
    names = {parties[i].name for i in reached if parties[i].kind == "thread"}
    threads = (t for t in state.process.threads if not t.main and t.name in names)
    return next((thread for thread in threads if callers.is_in_a_call(state, thread)), None)


def _without_background_loops(snapshot: Snapshot, awaited: dict[int, Thread]) -> Snapshot:
    """Leave out the calls that go on beside a stall, such as those of a thread for metrics."""
    if snapshot.stall is None or not snapshot.stall.looping:
        return snapshot
    acting: set[str] = set()
    for rank, state in snapshot.ranks.items():
        thread = awaited.get(rank) or state.process.main
        acting.update(c.channel for c in state.calls if not thread or callers.made_by(thread, c))
    stalled = (snapshot.ranks[rank] for rank in snapshot.stall.ranks if rank in snapshot.ranks)
    if any(call.channel in acting for state in stalled for call in state.calls[-_LOOP_CALLS:]):
        return snapshot
    ranks = {}
    for rank, state in snapshot.ranks.items():
        aside = {call.channel for call in state.calls} - acting
        calls = [call for call in state.calls if call.channel in acting]
        ranks[rank] = replace(callers.without_channels(state, aside), calls=calls)
    return replace(snapshot, ranks=ranks, stall=replace(snapshot.stall, looping=False))


def _lone_caller(state: RankState, graph: Graph) -> Thread | None:
    """Return a thread that is in a call, if the main thread itself waits for no rank."""
    main = state.process.main
    if main is None or state.beat.awaits_gpu or reads_from_gpu(state):
        return None
    waits = {wait.channel.key for wait in graph.of.get(state.beat.rank, ())}
    if callers.is_in_a_call(state, main) or not waits <= callers.channels_of_others(state, main):
        return None
    return next((t for t in state.process.threads if callers.is_in_a_call(state, t)), None)


def _owing_thread(snapshot: Snapshot, graph: Graph, rank: int) -> Thread | None:
    """Return the background thread whose call others wait for, if it is stuck by itself."""
    state, owing = snapshot.ranks[rank], callers.owing_families(snapshot, graph, rank)
    for thread in state.process.threads:
        idle = passes_through(thread.stack[-1:], *_WAITS_FOR_WORK)
        owes = callers.family(thread.name) in owing and not thread.main
        if owes and not idle and not callers.is_in_a_call(state, thread):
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
