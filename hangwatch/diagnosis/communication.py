"""Every member has made the call, and it does not finish: the network, or a GPU."""

from hangwatch.diagnosis import advice, phrases, suspects
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import call_at, in_last_call, is_finished, signature
from hangwatch.diagnosis.sequences import minority, sides
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, Channel, RankState, Snapshot, Suspect
from hangwatch.runtime import words


def stall(snapshot: Snapshot, graph: Graph, ranks: set[int]) -> Finding:
    """All of these ranks are blocked in communication, and no member is behind."""
    states = [snapshot.ranks[rank] for rank in sorted(ranks)]
    channels = {c.channel.key: c.channel for state in states for c in state.beat.counts}
    heads = [call for state in states if (call := _stuck_in(state))]
    if any(call.op == "init_process_group" for call in heads) and (odd := _misjoined(snapshot)):
        return odd
    same = len({(call.channel, call.seq) for call in heads}) == 1 and len(heads) == len(states)
    call = heads[0] if same else None
    channel = channels.get(call.channel) if call else None
    first = bool(heads) and all(call.seq == 1 and call.step == 0 for call in heads)
    finding = Finding(
        "communication_stall",
        words.ranks(ranks, "is in communication", "are all in communication"),
        [],
        phase=states[0].beat.phase,
        waiting=graph.upstream(ranks),
        evidence=["No watched member is behind, and no calls differ."],
        unknown=["which link or device is at fault"],
        advice=advice.for_communication(snapshot, states, first),
    )
    if call is not None and channel is not None:
        _name_the_call(snapshot, finding, call, channel)
    else:
        finding.headline += ", which does not finish"
    return finding


def _stuck_in(state: RankState) -> Call | None:
    unfinished = (call for call in state.calls if is_finished(state, call) is False)
    return next(unfinished, state.calls[-1] if in_last_call(state) else None)


def _name_the_call(snapshot: Snapshot, finding: Finding, call: Call, channel: Channel) -> None:
    members = {
        rank: is_finished(state, own)
        for rank in channel.members
        if (state := snapshot.ranks.get(rank)) and (own := call_at(state, call.channel, call.seq))
    }
    name = call.op if channel.kind in ("init", "setup") else f"{signature(call)} #{call.seq}"
    name += phrases.of_group(channel) if channel.kind == "group" else ""
    done = {rank for rank, finished in members.items() if finished}
    stuck = sorted(members.keys() - done)
    # The root of a broadcast or a scatter can finish alone, and so can the others of a reduce.
    telling = call.op in ("all_reduce", "all_gather", "reduce_scatter", "barrier")
    if done and telling and len(stuck) <= len(done) and channel.backend == "nccl":
        finding.headline = words.ranks(
            stuck, f"has not finished {name}", f"have not finished {name}"
        )
        finding.headline += f", which {words.ranks(done, 'has', 'have')}"
        finding.suspects = [
            suspects.calling(
                snapshot.ranks[r], call_at(snapshot.ranks[r], call.channel, call.seq) or call
            )
            for r in stuck
        ]
        finding.waiting -= set(stuck)
        finding.unknown = ["whether it is the GPU or its link"]
        return
    finding.headline = words.ranks(stuck, f"is in {name}", f"are all in {name}")
    finding.headline += ", which does not finish"
    finding.waiting |= set(stuck)
    unseen = [rank for rank in channel.members if rank not in snapshot.ranks]
    if snapshot.coverage.missing_rank == "no dump" and unseen:
        finding.kind = "missing_rank"
        finding.headline = f"{words.ranks(unseen, 'left no dump')}; {finding.headline}"
        finding.suspects = [Suspect(rank=rank, verb="left no dump") for rank in unseen]
        finding.evidence = ["Every member that left a dump has made the call."]
        finding.unknown = [
            "whether that call was made there: a stuck or dead rank often dumps none"
        ]
        finding.advice = ["Read that rank's own log, or rerun the job under hangwatch."]


def _misjoined(snapshot: Snapshot) -> Finding | None:
    """A rank that came to the rendezvous with another address, or with a rank that is taken."""
    asked = {rank: beat.asked for rank, beat in snapshot.beats.items() if beat.asked}
    addresses = sides({rank: address for rank, (address, _) in asked.items()})
    if len(addresses) > 1:
        odd = minority(addresses)
        told = [words.ranks(side, f"went to {asked[side[0]][0]}") for side in addresses[::-1][:3]]
    elif len({number for _, number in asked.values()}) < len(asked):
        odd = [rank for rank, (_, number) in asked.items() if number != rank]
        told = [f"rank {rank} gave its rank as {asked[rank][1]}" for rank in odd[:3]]
    else:
        return None
    return Finding(
        "missing_rank",
        f"the ranks cannot meet in init_process_group: {', '.join(told)}",
        suspects.of_ranks(snapshot, odd),
        waiting=set(asked) - set(odd),
        advice=["Give every rank the same MASTER_ADDR and MASTER_PORT, and a RANK of its own."],
    )
