"""Learns a world's own pace, from which the `auto` timeouts follow."""

from collections import deque
from dataclasses import dataclass

from hangwatch.model import RankHeartbeat

UNTIMED_S = 300.0
FACTOR = 10
# The other phases happen once, so they are never timed.
_LEAST_S = {"train": 30.0, "eval": 60.0, "checkpoint": 60.0}
_RECENT = 1000


@dataclass(slots=True)
class _Track:
    step: int
    phase: str
    since: float  # the last step, or the beginning of another phase
    timing: bool = False


class Pace:
    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._seen: dict[str, deque[tuple[int, float]]] = {phase: deque() for phase in _LEAST_S}
        self._pauses: dict[str, float] = {}

    def note(self, beat: RankHeartbeat, now: float) -> None:
        track = self._tracks.get(beat.id)
        if track is None:
            track = self._tracks[beat.id] = _Track(beat.step, beat.phase, now)
        if beat.phase != track.phase:
            if track.phase != "train" and track.phase in _LEAST_S:
                self._learn(track.phase, 0, self._pauses.get(beat.id, 0.0))
            self._pauses.pop(beat.id, None)
            track.timing = False
        elif beat.phase != "train":
            self._pauses[beat.id] = max(self._pauses.get(beat.id, 0.0), beat.quiet_s)
        if beat.step != track.step:
            if (
                track.timing and beat.step > track.step and now >= track.since
            ):  # or the relay is new
                self._learn("train", beat.step, (now - track.since) / (beat.step - track.step))
            track.since, track.timing = now, beat.phase == "train"
        track.timing &= not beat.compiling
        track.step, track.phase = beat.step, beat.phase

    def forget(self, member: str) -> None:
        self._tracks.pop(member, None)
        self._pauses.pop(member, None)

    def _learn(self, phase: str, step: int, length_s: float) -> None:
        """Keeps only what may yet be the longest: the first entry always is."""
        seen = self._seen[phase]
        while seen and seen[-1][1] <= length_s:
            seen.pop()
        if not seen or seen[-1][0] < step:
            seen.append((step, length_s))
        while seen[0][0] < step - _RECENT:
            seen.popleft()

    def longest_step_s(self) -> float:
        return self._seen["train"][0][1] if self._seen["train"] else 0.0

    def timeout_s(self, phase: str, compiling: bool) -> float:
        seen = self._seen.get(phase)
        learned = max(FACTOR * seen[0][1], _LEAST_S[phase]) if seen else UNTIMED_S
        return max(learned, UNTIMED_S) if compiling else learned
