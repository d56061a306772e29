"""Rules for a deadline that has passed. They find the ranks at which the waits end."""

from hangwatch.diagnosis import processes, replay, suspects
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.reading import call_at, is_blocked, may_be_blocked, sleeps_in_host_code
from hangwatch.diagnosis.rules import cycles
from hangwatch.diagnosis.rules.awaited import (
    explain_blocked,
    explain_circular_waits,
    explain_lagging,
    explain_roots,
    not_waiting_otherwise,
    waits_in_a_call,
)
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankState, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import AllStuck, EndlessLoop


def endless_loop(context: RuleContext) -> Finding | None:
    """Find ranks that keep making collectives without finishing a step."""
    snapshot = context.snapshot
    if snapshot.stall is None or not snapshot.stall.looping:
        return None
    ranks = sorted(context.stalled & snapshot.ranks.keys())
    states = [snapshot.ranks[rank] for rank in ranks if snapshot.ranks[rank].calls]
    # Flight Recorder is not read while a rank makes calls, so only its stack may show the loop.
    calls = [None if state.beat.unread else state.calls[-1] for state in states]
    return Finding(
        "all_stalled",
        EndlessLoop(tuple(ranks), calls[0].op if calls and calls[0] else None),
        tuple(
            suspects.calling(state, call) if call else suspects.stuck(state)[0]
            for state, call in zip(states, calls, strict=True)
        ),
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
        return explain_lagging(snapshot, graph, free)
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
    if all(map(waits_in_a_call, states)) and not (alone and snapshot.coverage.stacks):
        return explain_blocked(snapshot, graph, ranks)
    free = not_waiting_otherwise(snapshot, ranks)
    if free != ranks and not _gpus_wait_for_nobody(states, free):
        blocked = {state.beat.rank for state in states if state.in_flight}
        hosts = [snapshot.ranks[rank] for rank in free]
        cleared = all(s.in_flight is False or may_be_blocked(s) for s in hosts)
        if blocked and (cleared or not snapshot.coverage.stacks):
            return explain_blocked(snapshot, graph, blocked)  # The others finished the call.
        return explain_lagging(snapshot, graph, free, waiting_by_stacks=ranks - free)
    stuck = processes.summarise(states)
    return Finding(
        "all_stalled",
        AllStuck(stuck),
        suspects.of_ranks(snapshot, ranks),
        gaps=(gaps.HiddenWait(),) if stuck.standstill is None else (),
    )


def _gpus_wait_for_nobody(states: list[RankState], free: set[int]) -> bool:
    """Return whether the ranks that are not `free` only wait for their GPUs, and not for these.

    The free ranks are cleared if they have made as many replays and direct calls as any other.
    Without such counts they are cleared if they are the majority.
    """
    hosts = [state for state in states if state.beat.rank in free]
    others = [state for state in states if state.beat.rank not in free]
    if any(map(is_blocked, states)) or not any(state.beat.awaits_gpu for state in others):
        return False
    if not any(state.replays or state.direct_calls for state in states):
        return len(hosts) > len(others)
    replays, direct_calls = max(s.replays for s in others), max(s.direct_calls for s in others)
    return all(s.replays >= replays and s.direct_calls >= direct_calls for s in hosts)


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
