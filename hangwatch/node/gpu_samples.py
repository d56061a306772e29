"""Counts how often a rank's GPU is sampled inside a collective, from torch's start events.

A GPU that is inside a collective either moves data, as all the members do, or waits for a later
member. torch updates its numbers for started and finished calls together, so their difference is a
fair sample however stale they are. The number of calls not yet started is not used, because a call
counts as such from the moment that it is made until torch next looks.
"""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Mapping
from statistics import median_high
from typing import NamedTuple

from hangwatch.model import Step
from hangwatch.model.steps import CALL_BITS, GpuWaits, GroupWait, channel_code
from hangwatch.probes import records

_MAX_GROUPS = 16
_MAX_SAMPLES = 4096
_RECENT_SAMPLES, _RECENT_STEPS = 400, 25  # The peaks are taken over at least this many of both.
_KEPT_STARTS = 512  # A host may be this many steps ahead of its GPU.
_PAUSE = 2.0  # A step that takes this many times as long as its neighbours is a pause.
_NEIGHBOURS = 9


class _Sample(NamedTuple):
    after: int  # the last step that the host had finished
    inside: list[tuple[int, int]]  # the channel's code and the number of each running call


class GpuSamples:
    """The samples of one rank's GPU. Without start events it keeps nothing."""

    def __init__(self, channel_keys: Callable[[], Mapping[int, str]]) -> None:
        """`channel_keys` returns each channel's key by its number in the journal."""
        self._channel_keys = channel_keys
        self._codes: dict[int, int] = {}  # by the channel's number
        self._read_at = 0.0
        self._unplaced: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._starts: dict[int, deque[int]] = {}  # by code, the first call of each recent step
        self._lengths_s: deque[float] = deque(maxlen=_NEIGHBOURS)
        self._steps = self._samples = self._inside_any = 0
        self._inside = Counter[int]()
        # For each recent sample, its step and the code and position of each running call.
        self._recent: deque[tuple[int, list[tuple[int, int]]]] = deque()

    def note(self, sample: records.SampleRecord) -> None:
        """Keep a new reading until the step in which it was taken has finished."""
        queues = sample.queues
        if queues is None or queues.at == self._read_at:
            return
        self._read_at, timed, inside = queues.at, False, []
        for row in queues.rows:
            if row.started is not None and row.finished is not None:
                code = self._code_of(row.channel)
                timed |= code is not None
                if code is not None and row.started > row.finished:
                    inside.append((code, row.started))
        if timed:
            self._unplaced.append(_Sample(sample.since[1], inside))

    def _code_of(self, channel: int) -> int | None:
        wanted = channel not in self._codes and len(self._codes) < _MAX_GROUPS
        if wanted and (key := self._channel_keys().get(channel)):
            self._codes[channel] = channel_code(key)
        return self._codes.get(channel)

    def note_steps(self, steps: list[Step]) -> None:
        """Count the samples of these finished steps, and put the totals on one of them."""
        if not self._codes or not steps:
            return
        for step in steps:
            self._note_starts(step)
            self._count(step)
        # A pipeline's stages have other codes, and so no starts. They are not judged, because a
        # stage that waits unseen for a message looks just like a slow one.
        if self._starts:
            # Steps are thinned out to the multiples of a power of two, which this one survives.
            max(steps, key=lambda step: step.number & -step.number).gpu = self._totals()

    def _note_starts(self, step: Step) -> None:
        for code in self._codes.values():
            numbers = (call ^ code << CALL_BITS for call, _ in step.arrivals)
            # The calls of other channels decode to numbers that are far too large.
            first = min((number for number in numbers if number < 2**32), default=None)
            if first is not None:
                self._starts.setdefault(code, deque(maxlen=_KEPT_STARTS)).append(first)

    def _count(self, step: Step) -> None:
        """Count a step's samples, unless it is a pause, whose many samples would outweigh all."""
        samples = []
        while self._unplaced and self._unplaced[0].after < step.number:
            samples.append(self._unplaced.popleft())
        self._lengths_s.append(step.length_s)
        if step.length_s > _PAUSE * median_high(self._lengths_s):
            return
        self._steps += 1
        for sample in samples:
            if sample.after != samples[-1].after:
                continue  # It belongs to a step that was left out, as for a checkpoint.
            self._samples += 1
            self._inside_any += bool(sample.inside)
            self._inside.update(code for code, _ in sample.inside)
            self._recent.append((self._steps, self._positions(sample)))
        recent = self._recent
        while len(recent) > _MAX_SAMPLES or (
            len(recent) > _RECENT_SAMPLES and recent[0][0] <= self._steps - _RECENT_STEPS
        ):
            recent.popleft()

    def _positions(self, sample: _Sample) -> list[tuple[int, int]]:
        found = []
        for code, number in sample.inside:
            starts = self._starts.get(code, ())
            if index := bisect_right(starts, number):
                found.append((code, number - starts[index - 1]))
        return found

    def _totals(self) -> GpuWaits:
        by_call = Counter(call for _, calls in self._recent for call in calls)
        peaks: dict[int, tuple[int, int]] = {}
        for (code, position), count in by_call.most_common():
            peaks.setdefault(code, (count, position))
        groups = (
            GroupWait(code, self._inside[code], *peaks.get(code, (0, 0)))
            for code in self._codes.values()
        )
        return GpuWaits(self._samples, self._inside_any, len(self._recent), tuple(groups))
