"""Explains the ranks at which the waits end, for the rules about deadlines and about timeouts."""

from msgspec.structs import replace

from hangwatch.diagnosis import gpus, processes, suspects
from hangwatch.diagnosis.divergence import with_divergence
from hangwatch.diagnosis.reading import is_blocked, is_destroying, may_be_blocked, place
from hangwatch.diagnosis.rules import communication, cycles, stuck_gpus
from hangwatch.diagnosis.streams import Streams, chain_through_queues
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankState, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import Lagging, LaunchCount


def explain_roots(snapshot: Snapshot, graph: Graph, roots: set[int]) -> Finding:
    """Return the finding for `roots`, which others wait for and which wait for nobody."""
    roots = not_waiting_otherwise(snapshot, roots)
    heard = roots & snapshot.ranks.keys()
    if any(snapshot.ranks[rank].beat.epoch for rank in heard):
        roots = heard  # They explain the wait, so the others may only be running unwatched.
    unheard = tuple(roots - snapshot.ranks.keys())
    if not unheard and all(may_be_blocked(snapshot.ranks[rank]) for rank in roots):
        return explain_blocked(snapshot, graph, roots)
    channels = [wait.channel for wait in graph.on(roots)]
    finding = with_divergence(snapshot, explain_lagging(snapshot, graph, roots), channels)
    if not any(snapshot.ranks[rank].beat.epoch for rank in heard):
        finding = replace(finding, kind="missing_rank")
    if unheard:
        hosts = sorted({snapshot.homes[rank] for rank in unheard if rank in snapshot.homes})
        unknown = (*finding.gaps, gaps.MayRunUnwatched(unheard))
        finding = replace(finding, bad_nodes=tuple(hosts), gaps=unknown)
    return finding


def explain_circular_waits(snapshot: Snapshot, graph: Graph, cycle: set[int]) -> Finding:
    """Return the finding for ranks that wait for each other by the counts."""
    states = snapshot.ranks
    # On gloo, a rank that is not blocked has only left an asynchronous call open.
    blocks = not any(wait.channel.traits.enqueues for rank in cycle for wait in graph.of[rank])
    free = {rank for rank in cycle if not is_blocked(states[rank])}
    if blocks and free and free != cycle and not any(states[rank].beat.dead for rank in free):
        return explain_lagging(snapshot, graph, free)
    return cycles.explain(snapshot, graph, cycle)


def explain_blocked(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding:
    """Explain ranks that are all blocked in communication, by how far their GPUs have come."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    last = {state.calls[-1].channel for state in states if state.calls}
    channels = {c.channel for state in states for c in state.beat.counts if c.channel.key in last}
    members = {rank for channel in channels for rank in channel.members if rank in snapshot.ranks}
    if stopped := {rank for rank in members if snapshot.ranks[rank].process.state == "stopped"}:
        return explain_lagging(snapshot, graph, stopped, waiting_by_stacks=ranks)
    streams = Streams(snapshot)
    ends = streams.ends(ranks)
    heard = {rank: snapshot.ranks[rank] for rank in ends if rank in snapshot.ranks}
    between = {rank for rank in heard if streams.is_between_calls(rank)}
    if unstarted := {rank for rank in between if any(heard[rank].unstarted.values())}:
        return stuck_gpus.explain(snapshot, streams, unstarted)
    # The status of a rank that holds the GIL may be older than its last calls.
    by_themselves = {
        rank
        for rank, state in heard.items()
        if state.process.holds_gil or (rank in between and not is_blocked(state))
    }
    if ends and ends == by_themselves == graph.roots(ends):
        return explain_lagging(snapshot, graph, ends)
    return communication.explain(snapshot, graph, streams, ends if heard else ranks)


def explain_lagging(
    snapshot: Snapshot, graph: Graph, ranks: set[int], waiting_by_stacks: set[int] | None = None
) -> Finding:
    """Return the finding for ranks that are stuck by themselves, or that never started."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks) if rank in snapshot.ranks]
    waits, by_stacks = chain_through_queues(snapshot, graph, ranks), tuple(waiting_by_stacks or ())
    unheard = tuple(ranks - snapshot.ranks.keys())
    others = [snapshot.ranks[rank] for rank in by_stacks]
    on_gpus = bool(others) and all(state.beat.awaits_gpu for state in others)
    launches = _launch_counts(states, others)
    return Finding(
        "lagging_rank",
        Lagging(processes.summarise(states), waits, unheard, by_stacks, on_gpus, launches),
        suspects.of_ranks(snapshot, ranks),
        waiting=waits.ranks.union(by_stacks),
        bad_nodes=_node_stuck_in_driver(snapshot, states),
    )


def not_waiting_otherwise(snapshot: Snapshot, ranks: set[int]) -> set[int]:
    """Leave out the ranks that wait by a lock, a store or an uncounted call, unless all do.

    Then do likewise with the ranks that wait for their GPUs, and with those that wait for their
    peers to leave. The first are left out first if their GPUs may be in a call.
    """
    states = {rank: snapshot.ranks[rank] for rank in ranks if rank in snapshot.ranks}
    owners = {
        (state.beat.host, process.pid): rank
        for rank, state in states.items()
        for process in (state.process, *state.children)
    }

    def waits(rank: int, state: RankState) -> bool:
        holders = state.process.awaits.holders if state.process.awaits else ()
        held = any(owners.get((state.beat.host, pid), rank) != rank for pid in holders)
        return held or is_blocked(state) or (state.beat.dead and may_be_blocked(state))

    # Not every wait for a GPU is recognised, so a rank that spins on the same line counts too.
    lines = {place(state.process.stack) for state in states.values() if state.beat.awaits_gpu}

    def awaits_gpu(state: RankState) -> bool:
        spins = state.process.state == "running" and place(state.process.stack) in lines
        return (state.beat.awaits_gpu or spins) and state.process.state != "stopped"

    free = ranks - {rank for rank, state in states.items() if waits(rank, state)}
    on_gpus = {rank for rank, state in states.items() if awaits_gpu(state)}
    leaving = {r for r, s in states.items() if is_destroying(s) and s.process.state != "stopped"}
    in_calls = any(waits_in_a_call(states[rank]) for rank in on_gpus)
    for waiting in (on_gpus, leaving) if in_calls else (leaving, on_gpus):
        free = free - waiting or free
    return free or ranks


def waits_in_a_call(state: RankState) -> bool:
    """Return whether the rank may be blocked, if only in a graph or in a call without torch."""
    unrecorded = state.replays or state.direct_calls
    return may_be_blocked(state) or bool(state.beat.awaits_gpu and unrecorded)


def _launch_counts(stuck: list[RankState], others: list[RankState]) -> tuple[LaunchCount, ...]:
    """Return the counts of graph replays and of direct calls by which the stuck ranks trail."""
    if not (stuck and others):
        return ()
    counts = (
        LaunchCount("replays", max(s.replays for s in stuck), min(s.replays for s in others)),
        LaunchCount(
            "direct_calls", max(s.direct_calls for s in stuck), min(s.direct_calls for s in others)
        ),
    )
    return tuple(count for count in counts if count.suspects < count.others)


def _node_stuck_in_driver(snapshot: Snapshot, states: list[RankState]) -> tuple[str, ...]:
    """Return the one node on which all these ranks sleep in the kernel, if its GPU driver hangs.

    Such a sleep shows nothing by itself, since any rank that writes a large file is often in one.
    """
    hosts = {state.beat.host for state in states}
    if len(hosts) != 1 or not all(state.process.state == "disk" for state in states):
        return ()
    hanging = (rank for rank, gpu in gpus.by_rank(snapshot).items() if gpu.unanswered_s)
    return tuple(hosts.intersection(snapshot.ranks[rank].beat.host for rank in hanging))
