"""Shortens a large job's replies, by sending only once what the states of many ranks share."""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from hangwatch.model import Call, Evidence, Process, RankHeartbeat, RankState
from hangwatch.model.evidence import ranks_with_faults
from hangwatch.model.stacks import stuck_children
from hangwatch.node.pacing import stable_part
from hangwatch.transport import wire

_MAX_OPEN_CALLS = 8


def abridge(
    states: list[RankState],
    full_ids: Collection[str],
    last_sent: Mapping[str, RankHeartbeat],
    evidence: Iterable[Evidence] = (),
) -> tuple[list[RankState], list[wire.SimilarRanks]]:
    """Split the states into those that are sent one by one, and groups of similar ranks.

    A rank is sent on its own if it is in `full_ids`, or if something about it is unusual.
    `last_sent` has the heartbeats that the coordinator knows already, which are not repeated.
    """
    faulty = ranks_with_faults(evidence)
    kept = []
    similar: dict[bytes, list[wire.RankDelta]] = {}
    for state in states:
        beat = state.beat
        if beat.id in full_ids:
            kept.append(state)
        elif beat.rank in faulty or _is_unusual(state):
            calls = [*_open_calls(state), *state.calls[-1:]]
            kept.append(replace(state, calls=calls, children=stuck_children(state), abridged=True))
        else:
            call, past = state.calls[-1] if state.calls else None, state.last_error
            earlier = _open_calls(state)
            shared = wire.SharedState(
                _anonymous(state.process),
                call and replace(call, channel="", seq=0),
                last_error=past if past and past.is_recent else None,
                open_calls=tuple(replace(one, channel="", seq=0) for one in earlier),
            )
            changed = None if last_sent.get(beat.id) == stable_part(beat) else beat
            delta = wire.RankDelta(
                beat.id,
                changed,
                (call.channel, call.seq) if call else None,
                state.outstanding,
                unstarted=state.unstarted,
                blocked_in=state.blocked_in,
                oldest_open=state.oldest_open,
                replays=state.replays,
                direct_calls=state.direct_calls,
                open_calls=tuple((one.channel, one.seq) for one in earlier),
            )
            similar.setdefault(msgspec.msgpack.encode(shared), []).append(delta)
    return kept, [
        wire.SimilarRanks(msgspec.Raw(shared), ranks) for shared, ranks in similar.items()
    ]


def _open_calls(state: RankState) -> list[Call]:
    """Return the first unfinished call of each group that has no digest, except the last call.

    On NCCL a rank runs ahead of a mismatch, so its last call does not show that. If Flight Recorder
    has its calls, its heartbeat has only a digest of this one.
    """
    first = {
        (count.channel.key, count.issued - left + 1)
        for count in state.beat.counts
        if count.channel.kind == "group" and not count.marks
        if (left := state.outstanding.get(count.channel.key))
    }
    found = [call for call in state.calls[:-1] if (call.channel, call.seq) in first]
    return found[:_MAX_OPEN_CALLS]


def _anonymous(process: Process) -> Process:
    """Remove what sets a process apart from those of other ranks that do the same."""
    parties = tuple(replace(party, pid=None) for party in process.parties)
    return replace(process, pid=0, parent=None, last_place=(), parties=parties)


def _is_unusual(state: RankState) -> bool:
    process = state.process
    return bool(
        process.main is None
        or process.state not in ("running", "sleeping")
        or state.ending
        or state.thread_error
        or stuck_children(state)
    )
