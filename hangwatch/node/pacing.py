"""Decides whether a relay sends a full heartbeat or a short keepalive.

The coordinator of a very large job could not read a heartbeat from every node each second, so its
`SendPolicy` asks for fewer. This module has no I/O and no clock.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.model import RankHeartbeat
from hangwatch.transport import wire

# While ranks make calls but no progress, heartbeats go this many times as often.
_QUIET_SPEEDUP = 8


def stable_part(beat: RankHeartbeat) -> RankHeartbeat:
    """Return the heartbeat without the fields that keep changing while its rank is stuck."""
    ageless = replace(beat, progress_age_s=0.0, call_age_s=None, active_age_s=None)
    return replace(ageless, worked_age_s=None, place=None, bar=None, gpu=None)


class HeartbeatPacer:
    """Applies the coordinator's `SendPolicy` to the heartbeats of one node."""

    def __init__(self, offset: float) -> None:
        """`offset`, from 0 to 1, shifts this node's turn, so that not all nodes send at once."""
        self.policy = wire.SendPolicy()
        self.last_sent: dict[str, RankHeartbeat] = {}  # the stable parts, by rank id
        self._offset = offset
        self._serial = 0
        self._sent_at = 0.0
        self._round = -1
        self._quiet_at: float | None = None

    def on_ack(self, ack: wire.Ack) -> None:
        """Adopt the coordinator's policy, and make a full heartbeat due if it has missed one."""
        self.policy = ack.policy
        self._round = -1 if ack.resend else self._round

    def choose(
        self, heartbeat: wire.Heartbeat, urgent: bool, now: float
    ) -> wire.Heartbeat | wire.Keepalive:
        """Return the heartbeat if it is `urgent` or due, and otherwise a keepalive in its place."""
        policy, beats = self.policy, heartbeat.beats
        since_s, self._sent_at = now - self._sent_at, now
        quiet = any(beat.progress_age_s >= policy.quiet_s for beat in beats)
        steps = {
            rank: kept
            for rank, made in heartbeat.steps.items()
            if (kept := [step for step in made if not step.number % policy.stride])
        }
        heartbeat = replace(heartbeat, steps=steps, quiet=quiet)
        stable = {beat.id: stable_part(beat) for beat in beats}
        this_round = int(now / policy.heartbeat_s + self._offset)
        due = urgent or policy.heartbeat_s <= 1 or not beats or this_round != self._round
        if quiet and stable != self.last_sent and self._may_report_quiet(now):
            due, self._quiet_at = True, now
        if due:
            self.last_sent, self._round, self._serial = stable, this_round, self._serial + 1
            return replace(heartbeat, serial=self._serial)
        moved = (
            _mask((beat.progress_age_s for beat in beats), since_s),
            _mask((beat.call_age_s for beat in beats), since_s),
            _mask((beat.active_age_s for beat in beats), since_s),
        )
        node, sent_at, first = heartbeat.node, heartbeat.sent_at, beats[0]
        return wire.Keepalive(
            node, self._serial, moved, quiet, first.step, first.phase, sent_at, steps
        )

    def _may_report_quiet(self, now: float) -> bool:
        pause_s = self.policy.heartbeat_s / _QUIET_SPEEDUP
        return self._quiet_at is None or now - self._quiet_at >= pause_s


def _mask(ages_s: Iterable[float | None], since_s: float) -> int:
    """Return a mask with the bit of each rank whose age is at most `since_s`."""
    mask = 0
    for index, age_s in enumerate(ages_s):
        if age_s is not None and age_s <= since_s:
            mask |= wire.rank_bit(index)
    return mask
