"""Shortens a large job's replies, by sending only once what the states of many ranks share."""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from hangwatch.model import Evidence, Process, RankHeartbeat, RankState
from hangwatch.model.evidence import ranks_with_faults
from hangwatch.model.stacks import stuck_children
from hangwatch.node.pacing import stable_part
from hangwatch.transport import wire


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
            kept.append(replace(state, children=stuck_children(state), abridged=True))
        else:
            call, past = state.calls[-1] if state.calls else None, state.last_error
            shared = wire.SharedState(
                _anonymous(state.process),
                call and replace(call, channel="", seq=0),
                last_error=past if past and past.is_recent else None,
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
            )
            similar.setdefault(msgspec.msgpack.encode(shared), []).append(delta)
    return kept, [
        wire.SimilarRanks(msgspec.Raw(shared), ranks) for shared, ranks in similar.items()
    ]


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
