"""Notices long steps that have become frequent, which raise the mean step and not the median.

Healthy jobs have long steps too: for evaluation, for checkpoints, for the long batches of a mix, or
where a host that runs ahead waits for its GPU. But those come seldom, or come from the start. So
this looks for a point at which they became frequent, and tests it with Fisher's exact test.
"""

import math
from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from hangwatch.coordinator.core.slowdown import LEAST_RATIO, LEAST_S, LEAST_STEPS
from hangwatch.model import Parts, Step, Trend
from hangwatch.model.steps import LongSteps

_LONG, LEAST_EXCESS_S = 2.5, 0.05  # how much longer than usual a long step is
_LEAST_PAUSES = 8  # A pause is one long step, or several in a row.
SELDOM = 10  # Pauses that are this many steps apart may well be on a schedule.
_MORE_OFTEN = 10
_LEAST_BEFORE = 20  # steps
# The test's level. It is lowered after this many steps, since a long job is tested more often.
_CHANCE, _SHORT_JOB = 0.0001, 200
_OVER = 100  # steps without a pause
_KEPT = 256


class _Totals(NamedTuple):
    """Sums over the steps before the one with this number."""

    number: int = 0
    steps: int = 0
    pauses: int = 0
    long: int = 0
    long_s: float = 0.0
    others_s: float = 0.0
    data_s: float = 0.0

    def since(self, earlier: "_Totals") -> "_Totals":
        sums = (own - other for own, other in zip(self[1:], earlier[1:], strict=True))
        return _Totals._make((self.number, *sums))

    @property
    def other_s(self) -> float:
        return self.others_s / max(1, self.steps - self.long)

    def average(self, first_step: int, limit_s: float) -> Parts:
        """Return the average step, counting the long ones as `limit_s` each at most."""
        length_s = (self.others_s + min(self.long_s, self.long * limit_s)) / self.steps
        return Parts(first_step, self.number - 1, length_s, min(self.data_s / self.steps, length_s))


class LongStepDetector:
    """Takes one rank's steps in order. `trend` is set for as long as long steps are frequent."""

    def __init__(self, usual_s: float) -> None:
        """`usual_s` is the length of the job's early steps."""
        self.usual_s = usual_s
        self.trend: Trend | None = None
        self._totals = _Totals()
        self._first_step = 0
        self._pauses: deque[_Totals] = deque(maxlen=_KEPT)  # the totals when each one began
        self._lengths: deque[float] = deque(maxlen=_LEAST_PAUSES)  # of the last long steps
        self._onset: _Totals | None = None
        self._in_pause = False

    def add(self, step: Step) -> None:
        is_long = step.length_s >= max(_LONG * self.usual_s, self.usual_s + LEAST_EXCESS_S)
        begins, self._in_pause = is_long and not self._in_pause, is_long
        was = self._totals
        self._first_step = self._first_step if was.steps else step.number
        if begins:
            self._pauses.append(was._replace(number=step.number))
            self._update()
        elif self._onset and was.steps - self._pauses[-1].steps > _OVER:
            self._onset = self.trend = None
        if is_long:
            self._lengths.append(step.length_s)
        self._totals = _Totals(
            step.number + 1,
            was.steps + 1,
            was.pauses + begins,
            was.long + is_long,
            was.long_s + step.length_s * is_long,
            was.others_s + step.length_s * (not is_long),
            was.data_s + step.data_s,
        )

    def _update(self) -> None:
        """Judge the steps up to the pause that has just begun."""
        onset = self._onset or self._find_onset()
        if onset is None:
            return
        start = max(onset, self._pauses[0], key=lambda totals: totals.steps)
        after, long_s = self._pauses[-1].since(start), median(self._lengths)
        # The limit keeps one very long pause from deciding either average.
        before = onset.average(self._first_step, 2 * long_s)
        now = after.average(start.number, 2 * long_s)
        lasting = after.steps >= LEAST_STEPS and after.steps * now.length_s >= LEAST_S
        # If the other steps have grown as well, it is an ordinary slowdown.
        alone = after.other_s < LEAST_RATIO * onset.other_s
        if lasting and alone and now.length_s >= LEAST_RATIO * before.length_s:
            found = LongSteps(after.long, long_s, after.other_s)
            self._onset, self.trend = (
                onset,
                Trend(now, before, onset.number, None, long_steps=found),
            )
        else:
            self._onset = self.trend = None

    def _find_onset(self) -> _Totals | None:
        """Return the pause from which pauses have been too frequent to be chance, if any."""
        pauses = list(self._pauses)
        end = pauses[-1]
        candidates = [
            (_log_chance(start, end), index)
            for index, start in enumerate(pauses[:-_LEAST_PAUSES])
            if (count := end.pauses - start.pauses) * SELDOM > end.number - start.number > 0
            and count * start.steps >= _MORE_OFTEN * start.pauses * (end.steps - start.steps)
            and start.steps >= _LEAST_BEFORE
        ]
        if not candidates:
            return None
        log_chance, index = min(candidates)
        # The test takes pauses to be random. Pauses like clockwork would have been seen before.
        gaps = {b.steps - a.steps for a, b in pairwise(pauses[index:])}
        limit = _CHANCE * min(1.0, _SHORT_JOB / end.steps) ** 4
        return pauses[index] if len(gaps) == 1 or log_chance < math.log(limit) else None


def _log_chance(start: _Totals, end: _Totals) -> float:
    """Return the logarithm of the chance that so few of the pauses come before `start`."""
    after = end.since(start)
    ways = _log_choose(start.steps, start.pauses) + _log_choose(after.steps, after.pauses)
    return ways - _log_choose(end.steps, end.pauses)


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
