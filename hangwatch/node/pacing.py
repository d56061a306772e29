"""In a very large job a relay sends a short pulse in place of most heartbeats. No I/O, no clock."""

from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.model import RankHeartbeat
from hangwatch.transport import wire

_QUIET_SHARE = 8  # Ranks that call on without progress are told of this much more often.


def standing(beat: RankHeartbeat) -> RankHeartbeat:
    """All of a beat that stays the same for as long as its rank is stuck."""
    ageless = replace(beat, progress_age_s=0.0, call_age_s=None, active_age_s=None)
    return replace(ageless, place=None, bar=None, gpu=None)


class HeartbeatPacer:
    def __init__(self, spread: float) -> None:
        """`spread`, from 0 to 1, keeps the nodes from all sending their heartbeats at once."""
        self.rhythm = wire.SendPolicy()
        self.told: dict[str, RankHeartbeat] = {}  # how each rank stood in the last heartbeat
        self._spread = spread
        self._serial = 0
        self._sent_at = 0.0
        self._round = -1
        self._quiet_at: float | None = None

    def hear(self, ack: wire.Ack) -> None:
        self.rhythm = ack.policy
        self._round = -1 if ack.resend else self._round

    def choose(
        self, heartbeat: wire.Heartbeat, news: bool, now: float
    ) -> wire.Heartbeat | wire.Keepalive:
        rhythm, beats = self.rhythm, heartbeat.beats
        since_s, self._sent_at = now - self._sent_at, now
        quiet = any(beat.progress_age_s >= rhythm.quiet_s for beat in beats)
        steps = {
            rank: kept
            for rank, made in heartbeat.steps.items()
            if (kept := [step for step in made if not step.number % rhythm.stride])
        }
        heartbeat = replace(heartbeat, steps=steps, quiet=quiet)
        stand = {beat.id: standing(beat) for beat in beats}
        this_round = int(now / rhythm.heartbeat_s + self._spread)
        due = news or rhythm.heartbeat_s <= 1 or not beats or this_round != self._round
        if quiet and stand != self.told and self._may_tell_quiet(now):
            due, self._quiet_at = True, now
        if due:
            self.told, self._round, self._serial = stand, this_round, self._serial + 1
            return replace(heartbeat, serial=self._serial)
        signs = (
            _mask((beat.progress_age_s for beat in beats), since_s),
            _mask((beat.call_age_s for beat in beats), since_s),
            _mask((beat.active_age_s for beat in beats), since_s),
        )
        node, sent_at, first = heartbeat.node, heartbeat.sent_at, beats[0]
        return wire.Keepalive(
            node, self._serial, signs, quiet, first.step, first.phase, sent_at, steps
        )

    def _may_tell_quiet(self, now: float) -> bool:
        pause_s = self.rhythm.heartbeat_s / _QUIET_SHARE
        return self._quiet_at is None or now - self._quiet_at >= pause_s


def _mask(ages_s: Iterable[float | None], since_s: float) -> int:
    """A bit for each rank. Those of a node with very many share theirs."""
    mask = 0
    for index, age_s in enumerate(ages_s):
        if age_s is not None and age_s <= since_s:
            mask |= wire.rank_bit(index)
    return mask
