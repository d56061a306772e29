"""Ranks that wait for each other."""

from collections.abc import Iterable

from hangwatch.diagnosis import parting, phrases, suspects, twins
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import call_at, in_last_call, is_blocked, passes, place, where
from hangwatch.diagnosis.sequences import Sequences, sides
from hangwatch.diagnosis.waits import Graph, Wait
from hangwatch.model import Call, CallTable, RankState, Snapshot
from hangwatch.runtime import words

Ring = list[tuple[Wait, list[int]]]  # each wait, with those in it that the one before waits for

_MAX_STARTS = 256
_MAX_ROWS = 6
# Threads that libraries keep, and that never issue a collective.
_HARMLESS_THREADS = (
    "/tqdm/_monitor.py",
    "/multiprocessing/queues.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/torch/_inductor/compile_worker/",
)


def circular(
    snapshot: Snapshot, graph: Graph, cycle: set[int], whole: Snapshot | None = None
) -> Finding:
    """By the counts these ranks wait for each other. After a replay, `whole` is the original."""
    states, played = snapshot.ranks, whole is not None
    rings = _shortest_rings(graph, cycle)
    held = {rank: wait for ring in rings for wait, ranks in ring for rank in ranks}
    found = sides({rank: wait.channel.key for rank, wait in held.items()})
    # Two sides are members of the same groups. In a longer ring, their sizes say nothing.
    blame = twins.blame(whole or snapshot, found, majority=len(rings[0]) == 2)
    ring = max(rings, key=lambda ring: sum(r in blame.ranks for _, ranks in ring for r in ranks))
    first = next((i for i, (_, ranks) in enumerate(ring) if ranks[0] in blame.ranks), 0)
    ring = ring[first:] + ring[:first]
    told = [
        f"{words.ranks(ranks, 'waits', 'wait')} in {phrases.call_name(snapshot, wait)}"
        for wait, ranks in ring[:2]
    ]
    rest = f", in a cycle of {len(ring)}" if ring[2:] else ""
    calls = {r: call_at(states[r], held[r].channel.key, held[r].seq) for r in blame.ranks}
    finding = Finding(
        "deadlock",
        f"the ranks wait for each other: {', '.join(told)}{rest}",
        [
            suspects.calling(states[rank], call) if call else suspects.stuck(states[rank])[0]
            for rank, call in calls.items()
        ],
        proven=not played and all(_cannot_move(states[r], graph.of[r]) for r in cycle),
        waiting=graph.upstream(cycle) - set(blame.ranks),
        calls=_table(snapshot, ring),
        evidence=blame.evidence,
        unknown=blame.unknown,
        advice=["Make every rank issue its calls in one order, across all groups."],
    )
    if all(wait.channel.kind == "pair" for wait, _ in ring):
        finding.advice = ["Pair each send with a receive, or issue both with batch_isend_irecv."]
    elif len(ring) == 2 and any(wait.channel.kind == "pair" for wait, _ in ring):
        finding.advice = ["Give every stage as many micro-batches, also in a short last batch."]
    elif any(wait.channel.kind == "setup" for wait, _ in ring):
        finding.advice = [_NEW_GROUP]
    if finding.proven:
        finding.evidence.append("Proven: each is blocked until another moves.")
    elif played:
        finding.evidence.append("These are the calls that each GPU is stuck in, if run in order.")
    parting.explain(whole or snapshot, finding, (wait.channel for wait, _ in ring))
    return finding


def _shortest_rings(graph: Graph, cycle: set[int]) -> list[Ring]:
    """Others join a cycle only because they wait for it, so the shortest is the one to look at."""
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


def _table(snapshot: Snapshot, ring: Ring) -> CallTable:
    rows = []
    for index, (wait, ranks) in enumerate(ring[:_MAX_ROWS]):
        call = call_at(snapshot.ranks[ranks[0]], wait.channel.key, wait.seq)
        frame = place(call.site) if call else None
        cell = phrases.call_name(snapshot, wait) + (f"\t{where(frame)}" if frame else "")
        rows.append([words.ranks(ranks), cell, words.ranks(ring[(index + 1) % len(ring)][1])])
    if len(ring) > _MAX_ROWS:
        rows.append([f"{len(ring) - _MAX_ROWS} more", "...", words.ranks(ring[0][1])])
    return CallTable("The waits form a cycle:", ["who", "waits in", "for"], rows)


def _cannot_move(state: RankState, waits: list[Wait]) -> bool:
    """Whether it is inside the very call that waits, with no other thread to call for it."""
    others = (thread for thread in state.process.threads if not thread.main)
    if not is_blocked(state) or not all(passes(t.stack, *_HARMLESS_THREADS) for t in others):
        return False
    last = state.calls[-1] if in_last_call(state) else None
    wait = next((wait for wait in waits if last and wait.channel.key == last.channel), None)
    if last is None or wait is None:
        return False
    # NCCL holds the caller only in a barrier, and in a first call, which sets the connections up.
    return wait.channel.backend != "nccl" or last.op == "barrier" or last.seq == 1


_NEW_GROUP = "Call new_group on every rank, members or not, for all groups in one order."


def misnumbered(snapshot: Snapshot, graph: Graph, among: Iterable[int]) -> Finding | None:
    """Members find each other by how many groups they have made, so they must agree on that."""
    sequences, stalled = Sequences(snapshot), set(among)
    for channel in graph.counts:
        for _, calls in sequences.of(channel) if channel.kind == "setup" else ():
            found = sides({rank: call.elements for rank, call in calls.items()})
            states = [snapshot.ranks[rank] for rank in calls]
            # Gloo may let a member through, which has met those of another group.
            creating = {rank for rank, call in calls.items() if _is_in(snapshot.ranks[rank], call)}
            held = creating or all(map(is_blocked, states))
            if len(found) > 1 and calls.keys() <= stalled and held:
                blame = twins.blame(snapshot, found)
                counts = ", ".join(
                    words.ranks(side, f"as group {calls[side[0]].elements}")
                    for side in found[::-1][:3]
                )
                return Finding(
                    "deadlock",
                    f"the members of a group cannot meet: new_group counted it for {counts}",
                    [suspects.calling(snapshot.ranks[rank], calls[rank]) for rank in blame.ranks],
                    phase=snapshot.ranks[min(creating or calls)].beat.phase,
                    proven=all(s.beat.dead or s.beat.rank in creating for s in states),
                    waiting=set(calls) - set(blame.ranks),
                    unknown=blame.unknown,
                    advice=[_NEW_GROUP],
                )
    return None


def _is_in(state: RankState, call: Call) -> bool:
    return is_blocked(state) and in_last_call(state) and state.calls[-1] == call
