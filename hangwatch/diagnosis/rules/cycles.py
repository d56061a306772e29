"""Rules for ranks that wait for each other."""

from typing import Literal

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.blame import blame
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.divergence import with_divergence
from hangwatch.diagnosis.reading import call_at, in_last_call, is_blocked
from hangwatch.diagnosis.sequences import Sequences, sides
from hangwatch.diagnosis.waits import Graph, Wait, pending_call
from hangwatch.model import Call, RankState, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import Cycle, CycleLink, GroupMisnumbered, Side
from hangwatch.model.stacks import passes_through

# The waits of a cycle in order, each with those of its ranks that the previous wait is for.
Ring = list[tuple[Wait, list[int]]]

_MAX_STARTS = 256
_MAX_LINKS = 6
_MAX_SIDES = 3
# Threads that libraries keep, and that never issue a collective.
_HARMLESS_THREADS = (
    "/tqdm/_monitor.py",
    "/multiprocessing/queues.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/torch/_inductor/compile_worker/",
)


def proven_cycle(context: RuleContext) -> Finding | None:
    """Find ranks that wait for each other, each of them unable to do anything else."""
    snapshot, graph, cycle = context.snapshot, context.graph, context.cycle
    return explain(snapshot, graph, cycle) if cycle and _is_proven(snapshot, graph, cycle) else None


def misnumbered_group(context: RuleContext) -> Finding | None:
    """Find members of a new group that disagree on how many groups they have made.

    They look for each other under that number, so they can never meet.
    """
    snapshot = context.snapshot
    sequences = Sequences(snapshot)
    for channel in context.graph.counts:
        for _, calls in sequences.of(channel) if channel.kind == "setup" else ():
            # Only new_group records that number.
            found = sides({r: c.elements for r, c in calls.items() if c.op == "new_group"})
            states = [snapshot.ranks[rank] for rank in calls]
            # Gloo may let a member through, if that has met the members of another group.
            creating = {rank for rank, call in calls.items() if _is_in(snapshot.ranks[rank], call)}
            held = creating or all(map(is_blocked, states))
            if len(found) > 1 and calls.keys() <= context.stalled and held:
                fault = blame(snapshot, found)
                rarest = found[::-1][:_MAX_SIDES]
                return Finding(
                    "deadlock",
                    GroupMisnumbered(tuple(Side(tuple(side), calls[side[0]]) for side in rarest)),
                    tuple(suspects.calling(snapshot.ranks[r], calls[r]) for r in fault.ranks),
                    proven=all(_is_held(state, context.graph, creating) for state in states),
                    waiting=frozenset(calls).difference(fault.ranks),
                    gaps=fault.gaps,
                    phase=snapshot.ranks[min(creating or calls)].beat.phase,
                )
    return None


def explain(
    snapshot: Snapshot, graph: Graph, cycle: set[int], original: Snapshot | None = None
) -> Finding:
    """Return the finding for the ranks in `cycle`, which wait for each other.

    If `snapshot` comes from a replay of NCCL's streams, `original` is the one that was taken.
    """
    states, replayed = snapshot.ranks, original is not None
    rings = _shortest_rings(graph, cycle)
    held = {rank: wait for ring in rings for wait, ranks in ring for rank in ranks}
    found = sides({rank: wait.channel.key for rank, wait in held.items()})
    # Two sides are members of the same groups. In a longer ring, their sizes say nothing.
    fault = blame(original or snapshot, found, majority=len(rings[0]) == 2)
    blamed = set(fault.ranks)
    ring = max(rings, key=lambda ring: sum(r in blamed for _, ranks in ring for r in ranks))
    first = next((i for i, (_, ranks) in enumerate(ring) if ranks[0] in blamed), 0)
    ring = ring[first:] + ring[:first]
    calls = {r: call_at(states[r], held[r].channel.key, held[r].seq) for r in fault.ranks}
    finding = Finding(
        "deadlock",
        Cycle(_links(snapshot, ring), len(ring), _among(ring), replayed, fault.tie_break),
        tuple(
            suspects.calling(states[rank], call) if call else suspects.stuck(states[rank])[0]
            for rank, call in calls.items()
        ),
        proven=not replayed and _is_proven(snapshot, graph, cycle),
        waiting=frozenset(graph.upstream(cycle) - blamed),
        gaps=fault.gaps,
    )
    return with_divergence(original or snapshot, finding, (wait.channel for wait, _ in ring))


def _links(snapshot: Snapshot, ring: Ring) -> tuple[CycleLink, ...]:
    links = []
    for index, (wait, ranks) in enumerate(ring[:_MAX_LINKS]):
        call = call_at(snapshot.ranks[ranks[0]], wait.channel.key, wait.seq)
        awaited = ring[(index + 1) % len(ring)][1]
        links.append(CycleLink(tuple(ranks), pending_call(snapshot, wait), call, tuple(awaited)))
    return tuple(links)


def _among(ring: Ring) -> Literal["messages", "stages", "new_group", "groups"]:
    kinds = {wait.channel.kind for wait, _ in ring}
    if kinds == {"pair"}:
        return "messages"
    if len(ring) == 2 and "pair" in kinds:
        return "stages"
    return "new_group" if "setup" in kinds else "groups"


def _shortest_rings(graph: Graph, cycle: set[int]) -> list[Ring]:
    """Return the shortest rings. The ranks of longer ones only wait for these."""
    waits = list(dict.fromkeys(wait for rank in sorted(cycle) for wait in graph.of[rank]))
    onward: dict[Wait, dict[Wait, list[int]]] = {wait: {} for wait in waits}
    for wait in waits:
        for rank in wait.laggards:
            for later in graph.of[rank] if rank in cycle else ():
                onward[wait].setdefault(later, []).append(rank)
    paths = [[a, b] for a in waits for b in onward[a] if a in onward[b]]
    if not paths:
        paths = list(filter(None, (_way_back(start, onward) for start in waits[:_MAX_STARTS])))
        paths = paths or [_any_ring(waits[0], onward)]
    shortest = min(map(len, paths))
    unique = {frozenset(path): path for path in paths if len(path) == shortest}
    return [[(w, onward[path[i - 1]][w]) for i, w in enumerate(path)] for path in unique.values()]


def _way_back(start: Wait, onward: dict[Wait, dict[Wait, list[int]]]) -> list[Wait]:
    """Return the shortest path from `start` back to itself, or an empty one if there is none."""
    came_from: dict[Wait, Wait] = {}
    frontier = [start]
    for wait in frontier:
        if start in onward[wait]:
            path = [wait]
            while path[-1] is not start:
                path.append(came_from[path[-1]])
            return path[::-1]
        for later in onward[wait]:
            if later not in came_from:
                came_from[later] = wait
                frontier.append(later)
    return []


def _any_ring(wait: Wait, onward: dict[Wait, dict[Wait, list[int]]]) -> list[Wait]:
    seen = set()
    while wait not in seen:
        seen.add(wait)
        wait = next(iter(onward[wait]))
    return _way_back(wait, onward)


def _is_proven(snapshot: Snapshot, graph: Graph, cycle: set[int]) -> bool:
    return all(_cannot_move(snapshot.ranks[rank], graph.of[rank]) for rank in cycle)


def _cannot_move(state: RankState, waits: list[Wait]) -> bool:
    """Return whether the rank is inside the waiting call, with no other thread to make calls."""
    others = (thread for thread in state.process.threads if not thread.main)
    if not is_blocked(state) or not all(
        passes_through(t.stack, *_HARMLESS_THREADS) for t in others
    ):
        return False
    if state.blocked_in is not None:
        return any(wait.channel.key == state.blocked_in[0] for wait in waits)
    last = state.calls[-1] if in_last_call(state) else None
    wait = next((wait for wait in waits if last and wait.channel.key == last.channel), None)
    if last is None or wait is None:
        return False
    # NCCL blocks the caller only in a barrier, and in a first call, which sets the connections up.
    return not wait.channel.traits.enqueues or last.op == "barrier" or last.seq == 1


def _is_held(state: RankState, graph: Graph, creating: set[int]) -> bool:
    """Return whether a member is dead, is `creating` the group, or is blocked by one that is."""
    rank = state.beat.rank
    waits = [wait for wait in graph.of.get(rank, ()) if creating.intersection(wait.laggards)]
    return state.beat.dead or rank in creating or _cannot_move(state, waits)


def _is_in(state: RankState, call: Call) -> bool:
    return is_blocked(state) and in_last_call(state) and state.calls[-1] == call
