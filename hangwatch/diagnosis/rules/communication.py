"""Explains a call that every member has made and that does not finish: the network, or a GPU."""

from collections.abc import Collection

from msgspec.structs import replace

from hangwatch.diagnosis import gpus, suspects
from hangwatch.diagnosis.reading import call_at, in_last_call, is_finished
from hangwatch.diagnosis.sequences import minority, sides
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, Channel, RankState, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import CallStalled, FirstCollective, Misjoined
from hangwatch.model.suspects import Suspect

# In these, no member can finish alone. The root of a broadcast can, as can the others of a reduce.
_FINISH_TOGETHER = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_MAX_LISTED = 3


def explain(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding:
    """Return the finding for ranks that are blocked in communication, with no member behind."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    channels = {c.channel.key: c.channel for state in states for c in state.beat.counts}
    calls = [call for state in states if (call := _stuck_in(state))]
    if any(call.op == "init_process_group" for call in calls) and (odd := _misjoined(snapshot)):
        return odd
    is_first = bool(calls) and all(call.seq == 1 and call.step == 0 for call in calls)
    reason = CallStalled(tuple(ranks), first_collective(snapshot, states) if is_first else None)
    finding = Finding(
        "communication_stall",
        reason,
        waiting=frozenset(graph.upstream(ranks)),
        gaps=(gaps.WhichLink(),),
        phase=states[0].beat.phase,
    )
    same = len({(call.channel, call.seq) for call in calls}) == 1 and len(calls) == len(states)
    if same and calls[0].channel in channels:
        return _in_one_call(snapshot, finding, reason, calls[0], channels[calls[0].channel])
    return finding


def first_collective(snapshot: Snapshot, states: Collection[RankState]) -> FirstCollective:
    """Return the facts about the set-up that matter when a job's very first collective hangs."""
    if not any(count.channel.traits.uses_nccl for s in states for count in s.beat.counts):
        return FirstCollective(nccl=False)
    readings = gpus.by_rank(snapshot)
    users: dict[str, list[int]] = {}
    for state in states:
        if (gpu := readings.get(state.beat.rank)) and not gpu.guessed:
            users.setdefault(gpu.uuid, []).append(state.beat.rank)
    sharing = next((ranks for ranks in users.values() if len(ranks) > 1), [])
    hosts = {state.beat.host for state in states}
    return FirstCollective(True, tuple(sharing), several_hosts=len(hosts) != 1 or "" in hosts)


def _stuck_in(state: RankState) -> Call | None:
    unfinished = (call for call in state.calls if is_finished(state, call) is False)
    return next(unfinished, state.calls[-1] if in_last_call(state) else None)


def _in_one_call(
    snapshot: Snapshot, finding: Finding, reason: CallStalled, call: Call, channel: Channel
) -> Finding:
    """Refine the finding by which members have finished the one call that all are stuck in."""
    states = snapshot.ranks
    made = {
        rank: own
        for rank in channel.members
        if rank in states and (own := call_at(states[rank], call.channel, call.seq))
    }
    done = {rank for rank, own in made.items() if is_finished(states[rank], own)}
    stuck = tuple(sorted(made.keys() - done))
    reason = replace(reason, ranks=stuck, call=call, channel=channel)
    telling = call.op in _FINISH_TOGETHER and channel.traits.enqueues
    if done and telling and len(stuck) <= len(done):
        return replace(
            finding,
            reason=replace(reason, finished_by=tuple(done)),
            suspects=tuple(suspects.calling(states[rank], made[rank]) for rank in stuck),
            waiting=finding.waiting.difference(stuck),
            gaps=(gaps.GpuOrLink(),),
        )
    finding = replace(finding, reason=reason, waiting=finding.waiting.union(stuck))
    unseen = tuple(rank for rank in channel.members if rank not in states)
    if unseen and snapshot.coverage.missing_rank == "no dump":
        return replace(
            finding,
            kind="missing_rank",
            reason=replace(reason, without_dump=unseen),
            suspects=tuple(Suspect(rank, "no dump") for rank in unseen),
            gaps=(gaps.CallWithoutDump(),),
        )
    return finding


def _misjoined(snapshot: Snapshot) -> Finding | None:
    """Find ranks that came to the rendezvous with another address, or with a rank that is taken."""
    asked = {rank: beat.asked for rank, beat in snapshot.beats.items() if beat.asked}
    addresses = sides({rank: address for rank, (address, _) in asked.items()})
    if len(addresses) > 1:
        odd = minority(addresses)
        rarest = addresses[::-1][:_MAX_LISTED]
        reason = Misjoined(addresses=tuple((tuple(side), asked[side[0]][0]) for side in rarest))
    elif len({number for _, number in asked.values()}) < len(asked):
        odd = [rank for rank, (_, number) in asked.items() if number != rank]
        reason = Misjoined(claims=tuple((rank, asked[rank][1]) for rank in odd[:_MAX_LISTED]))
    else:
        return None
    waiting = frozenset(asked).difference(odd)
    return Finding("missing_rank", reason, suspects.of_ranks(snapshot, odd), waiting=waiting)
