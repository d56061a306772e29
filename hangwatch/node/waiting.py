"""Estimates how much of its steps a rank waits in collectives, where no hook times its arrivals.

A straggler is the rank that does not wait while its peers do.
"""

from collections import deque
from collections.abc import Callable, Mapping
from statistics import median_low

from hangwatch.model import Step
from hangwatch.probes.records import SampleRecord

SAMPLES = 48  # The share then has a standard error of 0.07 at most.
_MAX_A_STEP = 8  # So one step, however long, moves it by a sixth at most.
# A step this much longer than the recent ones is left out. Otherwise a rank that pauses on a
# schedule, as to write a log, would seem to be late in every step.
_LONG_STEP, _RECENT_STEPS = 1.5, 9
_MAX_UNPLACED = 1024


class WaitingShare:
    """One rank's latest samples. `groups` returns the size and code of each channel by number."""

    def __init__(self, groups: Callable[[], Mapping[int, tuple[int, int]]]) -> None:
        self._groups = groups
        self._sampled_at = 0.0
        self._unplaced: deque[tuple[int, bool, list[int]]] = deque(maxlen=_MAX_UNPLACED)
        self._window: deque[tuple[bool, set[int]]] = deque(maxlen=SAMPLES)
        self._lengths_s: deque[float] = deque(maxlen=_RECENT_STEPS)

    def note(self, sample: SampleRecord) -> None:
        """Keep a sample until its step has finished, unless it is the same one as last time."""
        seen = sample.recorder
        if seen is not None and seen.waiting is not None and sample.at != self._sampled_at:
            self._sampled_at = sample.at
            self._unplaced.append((sample.since[1], seen.waiting, seen.used))

    def note_steps(self, steps: list[Step]) -> None:
        """Give each step the share so far, under the largest group that the rank has been using."""
        groups = self._groups() if steps and (self._unplaced or self._window) else {}
        for step in steps if groups else ():
            samples = []
            while self._unplaced and self._unplaced[0][0] < step.number:
                samples.append(self._unplaced.popleft())
            used = {channel for *_, channels in samples for channel in channels}
            self._lengths_s.append(step.length_s)
            usual = step.length_s <= _LONG_STEP * median_low(self._lengths_s)
            count = min(len(samples), _MAX_A_STEP) if usual else 0
            spread = ((2 * i + 1) * len(samples) // (2 * count) for i in range(count))
            self._window.extend((samples[index][1], used) for index in spread)
            recent = {groups[c] for _, channels in self._window for c in channels if c in groups}
            if recent and len(self._window) == SAMPLES:
                share = sum(waiting for waiting, _ in self._window) / SAMPLES
                step.waiting = (max(recent)[1], share)
