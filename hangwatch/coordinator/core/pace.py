"""Learns how long a world's steps and pauses take, which sets the `auto` timeouts."""

from collections import deque
from dataclasses import dataclass

from hangwatch.model import RankHeartbeat

UNTIMED_S = 300.0  # the timeout of a phase that has not been timed
FACTOR = 10
# The shortest timeout of each phase that is timed. The other phases happen only once.
_LEAST_S = {"train": 30.0, "eval": 60.0, "checkpoint": 60.0}
_RECENT = 1000  # steps


@dataclass(slots=True)
class _Track:
    step: int
    phase: str
    since: float  # when the last step was made
    timing: bool = False  # The present step has been plain training since then.


class Pace:
    """The longest recent step of a world, and its longest pause in each other phase."""

    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._seen: dict[str, deque[tuple[int, float]]] = {phase: deque() for phase in _LEAST_S}
        self._pauses: dict[str, float] = {}

    def note(self, beat: RankHeartbeat, now: float) -> None:
        """Learn from a heartbeat. `now` is on the clock of the rank's own node."""
        if beat.looped_s is not None:
            return  # Its loop may be a warm-up, which says nothing about a later evaluation.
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
            # The clock of a relay that has been restarted begins again at 0.
            if track.timing and beat.step > track.step and now >= track.since:
                self._learn("train", beat.step, (now - track.since) / (beat.step - track.step))
            track.since, track.timing = now, beat.phase == "train"
        track.timing &= not beat.compiling
        track.step, track.phase = beat.step, beat.phase

    def forget(self, member: str) -> None:
        self._tracks.pop(member, None)
        self._pauses.pop(member, None)

    def _learn(self, phase: str, step: int, length_s: float) -> None:
        """Add a length to a sliding maximum, in which the first entry is always the longest."""
        seen = self._seen[phase]
        while seen and seen[-1][1] <= length_s:
            seen.pop()
        if not seen or seen[-1][0] < step:
            seen.append((step, length_s))
        while seen[0][0] < step - _RECENT:
            seen.popleft()

    def longest_step_s(self) -> float:
        return self._seen["train"][0][1] if self._seen["train"] else 0.0

    def has_timed(self, phase: str) -> bool:
        return bool(self._seen.get(phase))

    def timeout_s(self, phase: str, compiling: bool) -> float:
        """Return the `auto` timeout of a phase."""
        seen = self._seen.get(phase)
        learned = max(FACTOR * seen[0][1], _LEAST_S[phase]) if seen else UNTIMED_S
        return max(learned, UNTIMED_S) if compiling else learned
