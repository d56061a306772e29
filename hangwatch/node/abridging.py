"""Merges the states of a node's ranks that stand alike, so that a large job's answers are short."""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from hangwatch.diagnosis import gpus
from hangwatch.diagnosis.suspects import stuck_children
from hangwatch.model import Evidence, GpuReading, RankHeartbeat, RankState
from hangwatch.node.pacing import standing
from hangwatch.transport import wire


def abridge(
    states: list[RankState],
    whole: Collection[str],
    told: Mapping[str, RankHeartbeat],
    evidence: Iterable[Evidence] = (),
) -> tuple[list[RankState], list[wire.SimilarRanks]]:
    """The states that go as they are, and the rest. `told` is what the coordinator knows."""
    faulty = {e.rank for e in evidence if isinstance(e, GpuReading) and gpus.faults(e.gpu)}
    kept = []
    alike: dict[bytes, list[wire.RankDelta]] = {}
    for state in states:
        beat = state.beat
        if beat.id in whole:
            kept.append(state)
        elif beat.rank in faulty or _stands_out(state):
            kept.append(replace(state, children=stuck_children(state), abridged=True))
        else:
            call = state.calls[-1] if state.calls else None
            likeness = wire.SharedState(
                replace(state.process, pid=0, parent=None, last_place=()),
                call and replace(call, channel="", seq=0),
            )
            news = None if told.get(beat.id) == standing(beat) else beat
            glance = wire.RankDelta(
                beat.id,
                news,
                (call.channel, call.seq) if call else None,
                state.outstanding,
            )
            alike.setdefault(msgspec.msgpack.encode(likeness), []).append(glance)
    return kept, [
        wire.SimilarRanks(msgspec.Raw(likeness), ranks) for likeness, ranks in alike.items()
    ]


def _stands_out(state: RankState) -> bool:
    process = state.process
    return bool(
        process.main is None
        or process.state not in ("running", "sleeping")
        or state.ending
        or state.thread_error
        or stuck_children(state)
    )
