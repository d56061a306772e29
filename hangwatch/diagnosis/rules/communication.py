"""Explains calls that every member has made and that do not finish: the network, or a GPU."""

from collections.abc import Collection

from msgspec.structs import replace

from hangwatch.diagnosis import gpus, suspects
from hangwatch.diagnosis.reading import (
    CallFinder,
    in_last_call,
    oldest_open,
    reads_from_gpu,
)
from hangwatch.diagnosis.sequences import minority, sides
from hangwatch.diagnosis.streams import Streams
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, RankState, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.gaps import Gap
from hangwatch.model.reasons import CallStalled, FirstCollective, Misjoined, OpenCall
from hangwatch.model.stacks import passes_through
from hangwatch.model.suspects import Suspect

# All ranks run this code alike, so none of them waits for its GPU there when the others do not.
_MODEL_CODE = ("/torch/nn/modules/", "/torch/autograd/", "/torch/optim/")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_MAX_LISTED = 3


def explain(snapshot: Snapshot, graph: Graph, streams: Streams, ends: set[int]) -> Finding:
    """Return the finding for `ends`, which are in communication and wait for nobody behind.

    They are suspects if no fewer other ranks have finished their calls, or only wait for them.
    """
    ranks = _with_fellow_members(snapshot, ends & snapshot.ranks.keys())
    calls = _open_calls(snapshot, streams, ranks)
    named = [one.call.call for one in calls if one.call.call]
    if any(call.op == "init_process_group" for call in named) and (odd := _misjoined(snapshot)):
        return odd
    known = {rank for one in calls for rank in one.ranks}
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    is_first = bool(named) and all(call.seq == 1 and call.step == 0 for call in named)
    reason = CallStalled(
        tuple(ranks),
        first_collective(snapshot, states) if is_first else None,
        tuple(calls[:_MAX_LISTED]) if known == ranks else (),
        on_gpus=not calls and all(state.beat.awaits_gpu for state in states),
        all_started=all(map(streams.is_inside_a_call, ranks)),
    )
    held = streams.graph.upstream(ranks) if streams.are_used else ranks
    finding = Finding(
        "communication_stall",
        reason,
        waiting=frozenset(graph.upstream(held)),
        gaps=(
            gaps.WhichLink(),
            *_uncompared(states, named),
            *missing_start_events(snapshot, states),
        ),
        phase=states[0].beat.phase,
    )
    finished = {rank for one in calls for rank in one.finished_by}
    heard_all = ends <= ranks
    telling = finished or (heard_all and not reason.all_started)
    if telling and len(ranks) <= len((held | finished) - ranks):
        return _blaming(snapshot, finding, reason, ranks)
    if len(calls) == 1 and reason.calls and snapshot.coverage.missing_rank == "no dump":
        members = calls[0].call.channel.members
        if unseen := tuple(rank for rank in members if rank not in snapshot.ranks):
            return replace(
                finding,
                kind="missing_rank",
                reason=replace(reason, without_dump=unseen),
                suspects=tuple(Suspect(rank, "no dump") for rank in unseen),
                gaps=(gaps.CallWithoutDump(),),
            )
    return _with_earlier_hosts(snapshot, graph, finding, reason)


def _uncompared(states: list[RankState], calls: list[Call]) -> list[Gap]:
    """Return a gap if the calls may differ after all, in a way that only the hook would show."""
    if unread := tuple(state.beat.rank for state in states if state.beat.unread):
        return [gaps.CallsUnread(unread)]
    return [gaps.SameRoot()] if any(call.recorded and call.op in _ROOTED for call in calls) else []


def missing_start_events(snapshot: Snapshot, states: Collection[RankState]) -> list[Gap]:
    """Return a gap if start events would tell whether these ranks' GPUs have reached a call."""
    would_tell = any(
        count.channel.traits.has_start_events and count.channel.key not in state.unstarted
        for state in states
        for count in state.beat.counts
        if count.channel.kind == "group" and state.outstanding.get(count.channel.key)
        if not state.blocked_in or count.issued > 1
    )
    if not would_tell or any(state.unstarted for state in states):
        return []
    return [gaps.NoStartEvents(watched=snapshot.coverage.limited_by is None)]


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
    several_hosts = len(hosts) != 1 or "" in hosts
    return FirstCollective(True, tuple(sharing), several_hosts, len(users) == len(states) > 1)


def _with_fellow_members(snapshot: Snapshot, ranks: set[int]) -> set[int]:
    """If the ranks are all in one blocking call, add the other members that have made it."""
    states = snapshot.ranks
    calls = {_stuck_in(states[rank]) for rank in ranks}
    if len(calls) != 1 or (call := calls.pop()) is None:
        return ranks
    channel = CallFinder(snapshot).find(states[min(ranks)], *call).channel
    members = () if channel.traits.enqueues else channel.members
    return ranks | {rank for rank in members if rank in states and _stuck_in(states[rank]) == call}


def _open_calls(snapshot: Snapshot, streams: Streams, ranks: set[int]) -> list[OpenCall]:
    """Group the ranks by the call that they are in, leaving out those whose call is unknown."""
    states, finder = snapshot.ranks, CallFinder(snapshot)
    alike: dict[tuple[str, int], list[int]] = {}
    for rank in sorted(ranks):
        if stuck_in := _stuck_in(states[rank]):
            alike.setdefault(stuck_in, []).append(rank)
    found = []
    for (key, seq), members in alike.items():
        call = finder.find(states[members[0]], key, seq)
        finished = streams.finishers(key, seq).difference(members)
        found.append(OpenCall(tuple(members), call, tuple(finished)))
    return found


def _stuck_in(state: RankState) -> tuple[str, int] | None:
    if state.in_flight:
        return oldest_open(state)
    if not in_last_call(state):
        return None
    last = state.calls[-1]
    counted = any(count.channel.key == last.channel for count in state.beat.counts)
    return (last.channel, last.seq) if counted else None


def _blaming(snapshot: Snapshot, finding: Finding, reason: CallStalled, ranks: set[int]) -> Finding:
    """Make suspects of these ranks, each at the call that it has not finished."""
    found, finder = [], CallFinder(snapshot)
    for rank in sorted(ranks):
        state = snapshot.ranks[rank]
        stuck_in = _stuck_in(state)
        call = finder.find(state, *stuck_in).call if stuck_in else None
        found.append(suspects.calling(state, call) if call else suspects.stuck(state)[0])
    shown = any(one.finished_by for one in reason.calls)
    return replace(
        finding,
        reason=reason,
        suspects=tuple(found),
        waiting=finding.waiting - ranks,
        gaps=(gaps.GpuOrLink(), *(() if shown else finding.gaps[1:])),
    )


def _with_earlier_hosts(
    snapshot: Snapshot, graph: Graph, finding: Finding, reason: CallStalled
) -> Finding:
    """Point out the few ranks whose hosts have blocked before those of their peers.

    A stuck GPU has more work queued than its peers, so its host is the first to find the queue
    full. But a rank that alone reads a result, as for a log, blocks first too, whichever GPU is
    stuck. So such a rank is a suspect only if it stands in the model's code and reads nothing.
    """
    states, earlier = snapshot.ranks, graph.roots(reason.ranks)
    few = 0 < 2 * len(earlier) <= len(reason.ranks)
    if not few or reason.all_started or any(states[rank].beat.dead for rank in reason.ranks):
        return finding
    reason = replace(reason, blocked_earlier=tuple(earlier))
    for state in (states[rank] for rank in earlier):
        launching = passes_through(state.process.stack, *_MODEL_CODE) and not reads_from_gpu(state)
        if not (launching and state.in_flight and not state.blocked_in):
            return replace(finding, reason=reason)
    return _blaming(snapshot, finding, reason, earlier)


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
