"""Follows the waits to their end, and says what is there: a stuck rank, a cycle, or nothing."""

from collections.abc import Collection

from hangwatch.diagnosis import advice, communication, cycles, parting, phrases, replay, suspects
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import is_blocked
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankState, Snapshot
from hangwatch.runtime import words


def behind(snapshot: Snapshot, graph: Graph, roots: set[int]) -> Finding:
    """Others wait for `roots`, which wait for nobody."""
    roots = _not_waiting_otherwise(snapshot, roots)
    states = [snapshot.ranks[rank] for rank in sorted(roots) if rank in snapshot.ranks]
    if len(states) == len(roots) and all(map(is_blocked, states)):
        return _in_communication(snapshot, graph, roots)
    unheard = roots - set(snapshot.ranks)
    joining = all(w.channel.kind == "init" and w.channel.epoch == 1 for w in graph.on(roots))
    finding = _lagging(snapshot, graph, roots)
    parting.explain(snapshot, finding, (wait.channel for wait in graph.on(roots)))
    if joining:
        finding.kind = "missing_rank"
    if unheard:
        finding.bad_nodes = sorted({snapshot.homes[r] for r in unheard if r in snapshot.homes})
        homes = f" on {words.nodes(finding.bad_nodes)}" if finding.bad_nodes else ""
        never = words.ranks(unheard, f"never started{homes}")
        finding.headline = f"{never}, and {_stuck(states)}" if states else never
        finding.headline += phrases.who_waits(snapshot, graph, roots)
        finding.unknown.append(f"whether {words.ranks(unheard, 'runs', 'run')} out of sight")
        finding.advice += advice.for_unheard(snapshot)
    return finding


def _stuck(states: list[RankState]) -> str:
    if not any(state.process.python for state in states):  # A dump holds no stack.
        return words.ranks((state.beat.rank for state in states), "is behind", "are behind")
    doing = {suspects.activity(state) for state in states}
    text = words.ranks((state.beat.rank for state in states), "is stuck", "are stuck")
    if all(state.beat.dead for state in states):
        text = words.ranks((state.beat.rank for state in states), "was stuck", "were stuck")
    return f"{text} {doing.pop()}".rstrip() if len(doing) == 1 else text


def _lagging(snapshot: Snapshot, graph: Graph, culprits: set[int]) -> Finding:
    states = [snapshot.ranks[rank] for rank in sorted(culprits) if rank in snapshot.ranks]
    return Finding(
        "lagging_rank",
        _stuck(states) + phrases.who_waits(snapshot, graph, culprits),
        suspects.of_ranks(snapshot, culprits),
        waiting=graph.upstream(culprits) - culprits,
        evidence=phrases.wait_lines(snapshot, graph, culprits),
        advice=advice.for_stuck(states),
        bad_nodes=_in_the_kernel(snapshot, states),
    )


def _in_the_kernel(snapshot: Snapshot, states: list[RankState]) -> list[str]:
    """The one node, of several, on which every culprit is stuck in a driver or on a mount."""
    hosts = {state.beat.host for state in states}
    stuck = all(state.process.state == "disk" for state in states)
    others = any(beat.host not in hosts for beat in snapshot.beats.values())
    return sorted(hosts) if stuck and others and len(hosts) == 1 else []


def _not_waiting_otherwise(snapshot: Snapshot, ranks: set[int]) -> set[int]:
    """Leaves out those that wait for another of them by a lock, a store or an uncounted call."""
    states = {rank: snapshot.ranks[rank] for rank in ranks if rank in snapshot.ranks}
    owners = {
        (state.beat.host, process.pid): rank
        for rank, state in states.items()
        for process in (state.process, *state.children)
    }

    def waits(rank: int, state: RankState) -> bool:
        holders = state.process.awaits.holders if state.process.awaits else ()
        held = any(owners.get((state.beat.host, pid), rank) != rank for pid in holders)
        return held or is_blocked(state)

    return ranks - {rank for rank, state in states.items() if waits(rank, state)} or ranks


def nobody_behind(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding:
    """By the counts nobody waits, so the stacks must tell."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    free = _not_waiting_otherwise(snapshot, ranks)
    if all(map(is_blocked, states)) and (len(states) > 1 or not snapshot.coverage.stacks):
        return _in_communication(snapshot, graph, ranks)
    blocked = {state.beat.rank for state in states if state.in_flight}
    if (
        blocked
        and free != ranks
        and all(s.in_flight is False for s in states if s.beat.rank in free)
    ):
        return communication.stall(snapshot, graph, blocked)  # The others have finished that call.
    if free != ranks:
        return _waited_for(snapshot, graph, free, ranks - free)
    nobody = "; nobody waits for another rank" if snapshot.size > 1 else ""
    return Finding(
        "all_stalled",
        _stuck(states) + nobody,
        suspects.of_ranks(snapshot, ranks),
        unknown=["whether one of them holds up the others by other means than a collective"]
        if len({suspects.activity(state) for state in states}) > 1
        else [],
        advice=advice.for_stuck(states),
    )


def _waited_for(snapshot: Snapshot, graph: Graph, culprits: set[int], waiting: set[int]) -> Finding:
    finding = _lagging(snapshot, graph, culprits)
    if not finding.waiting:
        them = "it" if len(culprits) == 1 else "them"
        finding.headline += f"; {words.ranks(waiting, 'waits', 'wait')} for {them}"
    finding.waiting |= waiting
    finding.evidence.append(
        words.sentence(f"{words.ranks(waiting, 'waits', 'wait')} by the stacks, not by the counts")
    )
    return finding


def _in_communication(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding:
    """All of these ranks are blocked in communication, and no member is behind."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    last = {state.calls[-1].channel for state in states if state.calls}
    channels = {c.channel for state in states for c in state.beat.counts if c.channel.key in last}
    members = {rank for channel in channels for rank in channel.members if rank in snapshot.ranks}
    if stopped := {rank for rank in members if snapshot.ranks[rank].process.state == "stopped"}:
        return _waited_for(snapshot, graph, stopped, ranks)
    return communication.stall(snapshot, graph, ranks)


def looping(snapshot: Snapshot, ranks: Collection[int]) -> Finding:
    states = [snapshot.ranks[rank] for rank in sorted(ranks) if snapshot.ranks[rank].calls]
    op = states[0].calls[-1].op if states else "collectives"
    return Finding(
        "all_stalled",
        words.ranks(ranks, f"repeats {op}", f"repeat {op}") + " without finishing a step",
        [suspects.calling(state, state.calls[-1]) for state in states],
        unknown=["which rank keeps the loop's condition from coming true"],
        advice=["If this loop is healthy, put it in `with hangwatch.phase(...)`."],
    )


def circular(snapshot: Snapshot, graph: Graph, cycle: set[int]) -> Finding:
    """By the counts these ranks wait for each other."""
    states = {rank: snapshot.ranks[rank] for rank in cycle}
    # On gloo, a rank that is not blocked has only left an asynchronous call open.
    gloo = all(wait.channel.backend in ("gloo", "") for rank in cycle for wait in graph.of[rank])
    free = {rank for rank, state in states.items() if not is_blocked(state)}
    if gloo and free and free != cycle and not any(states[r].beat.dead for r in free):
        return _lagging(snapshot, graph, free)
    return cycles.circular(snapshot, graph, cycle)


def in_streams(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding | None:
    """On NCCL, a rank that is behind by the counts may itself be held up by an earlier call."""
    replayed, stuck = replay.played(snapshot)
    played = Graph(replayed.beats)
    roots = played.roots(played.downstream(ranks))
    if free := {r for r in roots if r not in stuck and r in snapshot.ranks}:
        return behind(snapshot, graph if graph.on(free) else played, free)
    cycle = played.cycle(ranks)
    return cycles.circular(replayed, played, cycle, whole=snapshot) if cycle else None
