"""Builds the ranks' states and the evidence of a live snapshot from the relays' answers."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from hangwatch.model import Call, Evidence, Process, RankHeartbeat, RankState, evidence
from hangwatch.transport import wire

_UNASKED = Process(0)


class SnapshotBuilder:
    """Collects the answers to one request. The coordinator then adds the ranks that gave none."""

    def __init__(self) -> None:
        self.states: dict[int, RankState] = {}
        self.evidence: list[Evidence] = []
        self.probed: set[str] = set()  # the nodes whose answers had evidence
        # Each distinct shared state, with its last call by channel and number. Thousands of ranks
        # refer to these same objects, which saves both time and memory.
        self._shared: dict[bytes, tuple[wire.SharedState | None, dict[object, list[Call]]]] = {}

    def add_reply(
        self, reply: wire.StateReply, last_beat: Callable[[str], RankHeartbeat | None]
    ) -> list[RankHeartbeat]:
        """Add one relay's answer, and return the fresh heartbeats in it.

        An abridged state leaves out a heartbeat that has not changed, so `last_beat` must find it
        by the rank's id.
        """
        fresh = [state.beat for state in reply.states]
        self.states.update((state.beat.rank, state) for state in reply.states)
        if reply.evidence:
            self.evidence += evidence.unpack(reply.evidence)
            self.probed.add(reply.node)
        for similar in reply.similar:
            raw = bytes(similar.shared)
            if raw not in self._shared:
                self._shared[raw] = (_decode_shared(raw), {})
            shared, calls = self._shared[raw]
            for delta in similar.ranks:
                known = last_beat(delta.id)
                if shared is None or known is None:
                    continue
                if delta.beat is not None:
                    fresh.append(delta.beat)
                if (key := (delta.call, delta.open_calls)) not in calls:
                    calls[key] = _numbered(shared, delta)
                beat = delta.beat or known
                self.states[beat.rank] = RankState(
                    beat,
                    shared.process,
                    calls[key],
                    outstanding=delta.outstanding,
                    unstarted=delta.unstarted,
                    blocked_in=delta.blocked_in,
                    oldest_open=delta.oldest_open,
                    replays=delta.replays,
                    direct_calls=delta.direct_calls,
                    last_error=shared.last_error,
                    abridged=True,
                )
        return fresh

    def add_unasked(self, beat: RankHeartbeat) -> None:
        """Add a rank of a large world that was left out of the request."""
        self.states[beat.rank] = RankState(beat, _UNASKED, abridged=True)

    def add_ended(self, beat: RankHeartbeat, final: RankState | None, age_s: float) -> None:
        """Add a rank that has ended, from the final state that its relay sent `age_s` ago.

        Without a final state, its last heartbeat is all that is known of it.
        """
        if final is None:
            place = (beat.place,) if beat.place else ()
            state = RankState(beat, Process(beat.pid, state="dead", last_place=place))
        else:
            state = replace(
                final,
                beat=replace(beat, dead=True),
                ending=final.ending and replace(final.ending, age_s=final.ending.age_s + age_s),
                process=replace(final.process, state="dead"),
                thread_error_age_s=final.thread_error_age_s + age_s,
            )
        self.states[beat.rank] = state


def _decode_shared(raw: bytes) -> wire.SharedState | None:
    try:
        return msgspec.msgpack.decode(raw, type=wire.SharedState)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _numbered(shared: wire.SharedState, delta: wire.RankDelta) -> list[Call]:
    pairs = (*zip(shared.open_calls, delta.open_calls, strict=False), (shared.call, delta.call))
    return [replace(call, channel=at[0], seq=at[1]) for call, at in pairs if call and at]
