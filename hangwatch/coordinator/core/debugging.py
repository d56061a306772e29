"""Stops the job's clock while a person is at a debugger in one of its ranks."""

import math
from typing import Protocol

from msgspec.structs import replace

from hangwatch.model import RankHeartbeat, Stall, Step
from hangwatch.model.notices import AtDebugger

_SAME_SESSION_S = 120.0  # Someone who steps through the code is told only once.
_CATCHING_UP_S = 3.0


class _Member(Protocol):
    beat: RankHeartbeat
    lost: bool


class DebuggerPause:
    """Whether the job is paused, and since when its clock has run again.

    Every timeout starts afresh after a pause, so that the ranks have time to catch up.
    """

    def __init__(self) -> None:
        self.active = False
        self._last_at = -math.inf
        self._members: dict[str, _Member] = {}  # those last heard to be at a debugger, by id
        self._in_answer: RankHeartbeat | None = None

    def note(self, member: _Member) -> None:
        """Take note of a member's new heartbeat."""
        if member.beat.debugger:
            self._members[member.beat.id] = member
        elif self._members:
            self.forget(member.beat.id)

    def note_answer(self, beat: RankHeartbeat) -> None:
        """Take note of a snapshot's heartbeat, which knows of a debugger from the stacks too."""
        self._in_answer = beat if beat.debugger else self._in_answer

    def forget(self, member: str) -> None:
        self._members.pop(member, None)

    def update(self, now: float) -> AtDebugger | None:
        """Begin, continue or end the pause. Return the notice about it, if one is due."""
        beats = (member.beat for member in self._members.values() if not member.lost)
        attended = next((beat for beat in beats if beat.debugger and not beat.dead), None)
        attended, self._in_answer = attended or self._in_answer, None
        self.active = attended is not None
        if attended is None:
            return None
        is_new, self._last_at = now - self._last_at > _SAME_SESSION_S, now
        return (
            AtDebugger(attended.rank, attended.debugger or "", attended.place) if is_new else None
        )

    def running_s(self, now: float) -> float:
        """Return for how long the clock has run since the last pause."""
        return 0.0 if self.active else now - self._last_at

    def is_recent(self, now: float) -> bool:
        """Return whether the ranks may still be in the steps that a pause has held up."""
        return self.running_s(now) < _CATCHING_UP_S

    def discount(
        self, stall: Stall | None, left_s: float, now: float
    ) -> tuple[Stall | None, float]:
        """Take the last pause out of a stall, and out of the time until the next deadline."""
        running_s = self.running_s(now)
        if stall is None or stall.stalled_for_s <= running_s:
            return stall, left_s
        if running_s < stall.timeout_s:
            return None, stall.timeout_s - running_s
        return replace(stall, stalled_for_s=running_s), left_s

    def undisturbed(self, steps: list[Step], now: float) -> list[Step]:
        """Leave out the steps that have just ended and that a pause has made longer."""
        running_s = self.running_s(now)
        if running_s == math.inf:
            return steps
        # A step is reported a moment after its end, along with those that came after it.
        kept, before_s = [], 1.0
        for step in reversed(steps):
            before_s += step.length_s
            if before_s < running_s:
                kept.append(step)
        return kept[::-1]
