"""Rules for a deadline that has passed. They follow the waits, and blame what is at their end."""

from msgspec.structs import replace

from hangwatch.diagnosis import processes, replay, suspects
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.divergence import with_divergence
from hangwatch.diagnosis.reading import (
    call_at,
    is_blocked,
    may_be_blocked,
    place,
    sleeps_in_host_code,
)
from hangwatch.diagnosis.rules import communication, cycles, stuck_gpus
from hangwatch.diagnosis.streams import Streams
from hangwatch.diagnosis.waits import Graph, wait_chain
from hangwatch.model import RankState, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import AllStuck, EndlessLoop, Lagging, LaunchCount


def endless_loop(context: RuleContext) -> Finding | None:
    """Find ranks that keep making collectives without finishing a step."""
    snapshot = context.snapshot
    if snapshot.stall is None or not snapshot.stall.looping:
        return None
    ranks = sorted(context.stalled & snapshot.ranks.keys())
    states = [snapshot.ranks[rank] for rank in ranks if snapshot.ranks[rank].calls]
    return Finding(
        "all_stalled",
        EndlessLoop(tuple(ranks), states[0].calls[-1].op if states else None),
        tuple(suspects.calling(state, state.calls[-1]) for state in states),
        gaps=(gaps.LoopCondition(),),
    )


def ranks_never_joined(context: RuleContext) -> Finding | None:
    """Blame the ranks that have never reported, if the others block where they would meet them."""
    if context.roots.isdisjoint(context.graph.absent):
        return None
    return explain_roots(context.snapshot, context.graph, context.roots)


def stuck_in_streams(context: RuleContext) -> Finding | None:
    """On NCCL, follow the calls that the GPUs are stuck in, and not the last ones enqueued.

    A rank that is behind by the counts may itself be held up by an earlier call.
    """
    snapshot, graph = context.snapshot, context.graph
    if not replay.has_streams(snapshot) or _can_skip_replay(snapshot, context.roots):
        return None
    replayed, stuck = replay.run_streams(snapshot)
    on_gpus = Graph(replayed.beats)
    roots = on_gpus.roots(on_gpus.downstream(context.stalled))
    if free := {rank for rank in roots if rank not in stuck and rank in snapshot.ranks}:
        return explain_roots(snapshot, graph if graph.on(free) else on_gpus, free)
    cycle = on_gpus.cycle(context.stalled)
    free = {rank for rank in cycle if _has_only_posted_receives(snapshot, on_gpus, rank)}
    if free and free != cycle and all(snapshot.ranks[r].beat.awaits_gpu for r in cycle - free):
        return _lagging(snapshot, graph, free)
    return cycles.explain(replayed, on_gpus, cycle, original=snapshot) if cycle else None


def _has_only_posted_receives(snapshot: Snapshot, graph: Graph, rank: int) -> bool:
    """Return whether the rank sleeps in host code, with only receives open that it posted early."""
    state = snapshot.ranks[rank]
    calls = (call_at(state, wait.channel.key, wait.seq) for wait in graph.of[rank])
    return all(call and call.op == "recv" for call in calls) and sleeps_in_host_code(state)


def waits_form_a_cycle(context: RuleContext) -> Finding | None:
    """Find ranks that wait for each other, although one of them might still break the cycle."""
    cycle = context.cycle
    return explain_circular_waits(context.snapshot, context.graph, cycle) if cycle else None


def ranks_behind(context: RuleContext) -> Finding | None:
    """Blame the ranks that others wait for, and that wait for nobody."""
    roots = context.roots
    return explain_roots(context.snapshot, context.graph, roots) if roots else None


def nobody_behind(context: RuleContext) -> Finding | None:
    """Decide by the stacks, since by the counts no rank waits for another."""
    snapshot, graph = context.snapshot, context.graph
    ranks = context.stalled & context.live
    if not ranks or not (snapshot.coverage.timing or _has_unfinished_calls(snapshot)):
        return None
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    # A single rank's stack says more than "it is in communication", if there is a stack.
    alone = len(states) == 1 and not context.endings.aborted
    if all(map(_waits_in_a_call, states)) and not (alone and snapshot.coverage.stacks):
        return explain_blocked(snapshot, graph, ranks)
    free = _not_waiting_otherwise(snapshot, ranks)
    if free != ranks and not _have_launched_alike(states):
        blocked = {state.beat.rank for state in states if state.in_flight}
        hosts = [snapshot.ranks[rank] for rank in free]
        if blocked and all(s.in_flight is False or may_be_blocked(s) for s in hosts):
            return explain_blocked(snapshot, graph, blocked)  # The others finished the call.
        return _lagging(snapshot, graph, free, waiting_by_stacks=ranks - free)
    stuck = processes.summarise(states)
    return Finding(
        "all_stalled",
        AllStuck(stuck),
        suspects.of_ranks(snapshot, ranks),
        gaps=(gaps.HiddenWait(),) if stuck.standstill is None else (),
    )


def explain_roots(snapshot: Snapshot, graph: Graph, roots: set[int]) -> Finding:
    """Return the finding for `roots`, which others wait for and which wait for nobody."""
    roots = _not_waiting_otherwise(snapshot, roots)
    unheard = tuple(roots - snapshot.ranks.keys())
    if not unheard and all(may_be_blocked(snapshot.ranks[rank]) for rank in roots):
        return explain_blocked(snapshot, graph, roots)
    channels = [wait.channel for wait in graph.on(roots)]
    finding = with_divergence(snapshot, _lagging(snapshot, graph, roots), channels)
    if not any(snapshot.ranks[rank].beat.epoch for rank in roots & snapshot.ranks.keys()):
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
        return _lagging(snapshot, graph, free)
    return cycles.explain(snapshot, graph, cycle)


def _lagging(
    snapshot: Snapshot, graph: Graph, ranks: set[int], waiting_by_stacks: set[int] | None = None
) -> Finding:
    states = [snapshot.ranks[rank] for rank in sorted(ranks) if rank in snapshot.ranks]
    waits, by_stacks = wait_chain(snapshot, graph, ranks), tuple(waiting_by_stacks or ())
    unheard = tuple(ranks - snapshot.ranks.keys())
    others = [snapshot.ranks[rank] for rank in by_stacks]
    on_gpus = bool(others) and all(state.beat.awaits_gpu for state in others)
    launches = _launch_counts(states, others)
    return Finding(
        "lagging_rank",
        Lagging(processes.summarise(states), waits, unheard, by_stacks, on_gpus, launches),
        suspects.of_ranks(snapshot, ranks),
        waiting=waits.ranks.union(by_stacks),
        bad_nodes=_node_stuck_in_kernel(snapshot, states),
    )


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


def _have_launched_alike(states: list[RankState]) -> bool:
    """Return whether the counts of replays and direct calls clear a rank that is in host code.

    They do if they are level, and nothing else shows that the ranks on their GPUs wait for it.
    """
    counts = {(state.replays, state.direct_calls) for state in states}
    return len(counts) == 1 and any(*counts) and not any(map(is_blocked, states))


def _waits_in_a_call(state: RankState) -> bool:
    """Return whether the rank may be blocked, if only in a graph or in a call without torch."""
    unrecorded = state.replays or state.direct_calls
    return may_be_blocked(state) or bool(state.beat.awaits_gpu and unrecorded)


def _node_stuck_in_kernel(snapshot: Snapshot, states: list[RankState]) -> tuple[str, ...]:
    """Return the one node, of several, on which all these ranks hang in a driver or on a mount."""
    hosts = {state.beat.host for state in states}
    if len(hosts) != 1 or not all(state.process.state == "disk" for state in states):
        return ()
    return tuple(hosts) if any(s.beat.host not in hosts for s in snapshot.ranks.values()) else ()


def _not_waiting_otherwise(snapshot: Snapshot, ranks: set[int]) -> set[int]:
    """Leave out the ranks that wait by a lock, a store or an uncounted call, unless all do.

    Then do likewise with the ranks that wait for their GPUs, which may be in such a call.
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
    return free - {rank for rank, state in states.items() if awaits_gpu(state)} or free or ranks


def explain_blocked(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding:
    """Explain ranks that are all blocked in communication, by how far their GPUs have come."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    last = {state.calls[-1].channel for state in states if state.calls}
    channels = {c.channel for state in states for c in state.beat.counts if c.channel.key in last}
    members = {rank for channel in channels for rank in channel.members if rank in snapshot.ranks}
    if stopped := {rank for rank in members if snapshot.ranks[rank].process.state == "stopped"}:
        return _lagging(snapshot, graph, stopped, waiting_by_stacks=ranks)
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
        return _lagging(snapshot, graph, ends)
    return communication.explain(snapshot, graph, streams, ends if heard else ranks)


def _can_skip_replay(snapshot: Snapshot, roots: set[int]) -> bool:
    """A large world is spared the replay if the roots have no call in flight to hold them up."""
    states = snapshot.ranks
    free = all(rank in states and states[rank].in_flight is False for rank in roots)
    return bool(roots) and free and any(state.abridged for state in states.values())


def _has_unfinished_calls(snapshot: Snapshot) -> bool:
    """Return whether the calls alone show a hang, for a source that cannot time one.

    Gloo records late that a call has finished, so there every rank must have one open.
    """
    states = snapshot.ranks.values()
    return (any if replay.has_streams(snapshot) else all)(state.in_flight for state in states)
