"""Notices a lasting rise in a series of step times.

The test is Page's CUSUM on the logarithm of the step time, against a trimmed mean of the job's
early steps. Each step's contribution is clipped, as in Huber's robust test, so that no single
pause and no heavy tail can raise an alarm.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from msgspec.structs import replace

from hangwatch.model import Step

LEAST_RATIO = 1.3
LEAST_STEPS, LEAST_S = 25, 8.0  # how long a rise must have lasted
_LEAST_GROWTH_S = 0.02  # Shorter steps vary as much with whatever else the machine does.
_WARM_UP = 5
_LEAST_BASELINE, _BASELINE = 10, 300
_RECENT = 600
_MAX_ROUND = 64
_ALLOWANCE = math.log(1.5) / 2  # halfway to the change that must be caught
_RECOVERED = _SAME_PACE = 1.15


@dataclass
class Rise:
    """A lasting rise in the step time, with the steps before it and the latest ones."""

    since: Step
    before: list[Step]
    now: list[Step]

    @property
    def ratio(self) -> float:
        return typical(self.now) / typical(self.before)


def typical(steps: list[Step]) -> float:
    """Return the typical length of these steps, in seconds."""
    return _middle([step.length_s for step in steps])


def _middle(values: list[float]) -> float:
    """Return a trimmed mean. A median would jump between two kinds of step that alternate."""
    cut = len(values) // 4
    return fmean(sorted(values)[cut : len(values) - cut])


def round_of(step: Step) -> int:
    """Return the number of steps over which to average the wait for data.

    Loader workers that cannot keep up deliver their batches together. One step then waits for all
    of them, and the following steps do not wait at all.
    """
    return max(1, min(step.workers, _MAX_ROUND))


class SlowdownDetector:
    """Takes one rank's steps in order, and says when they have become slower."""

    def __init__(self) -> None:
        self.baseline: list[Step] = []
        self.recent: deque[Step] = deque(maxlen=_RECENT)
        self._waits: deque[float] = deque(maxlen=_MAX_ROUND)  # for data
        self._least = LEAST_STEPS
        self._seen = 0
        self._centre, self._spread = 0.0, 0.0
        self._sum = 0.0
        self._run, self._run_s = 0, 0.0
        self._since: Step | None = None

    def add(self, step: Step) -> Rise | None:
        """Take the next step, and return the rise for as long as there is one."""
        self._seen += 1
        if self._seen <= _WARM_UP:
            return None
        self._waits.append(step.data_s)
        self._least = max(LEAST_STEPS, 3 * round_of(step))
        if round_of(step) > 1:
            data_s = fmean(list(self._waits)[-round_of(step) :])
            step = replace(step, length_s=step.length_s - step.data_s + data_s, data_s=data_s)
        self.recent.append(step)
        self._learn()
        if len(self.baseline) < _LEAST_BASELINE:
            return None
        count = len(self.baseline)
        spread = self._spread if count >= 3 * LEAST_STEPS else self._jitter()
        clip = _ALLOWANCE + spread
        doubt = max(0.0, 3 * spread / math.sqrt(count) - 0.07)  # of a short baseline's centre
        excess = math.log(max(step.length_s, 1e-6)) - self._centre - _ALLOWANCE - doubt
        threshold = 1.0 + 45 * spread**2 * (1 + 40 / count)
        self._sum = min(max(0.0, self._sum + max(-clip, min(clip, excess))), 3 * threshold)
        if not self._sum:
            self._run, self._run_s, self._since = 0, 0.0, None
            return None
        self._run, self._run_s = self._run + 1, self._run_s + step.length_s
        self._since = self._since or step
        if self._sum < threshold or self._run < self._least or self._run_s < LEAST_S:
            return None
        rise = Rise(self._since, self.baseline, self.latest())
        growth_s = typical(rise.now) - typical(rise.before)
        least_s = _LEAST_GROWTH_S / (4 if rise.ratio >= 3 else 1)
        return rise if rise.ratio >= LEAST_RATIO and growth_s >= least_s else None

    def _learn(self) -> None:
        """Extend the baseline by steps that no rise has followed, so a drift is not learned."""
        count = len(self.baseline)
        known = self._seen - _WARM_UP
        if count < _LEAST_BASELINE:
            self.baseline.append(self.recent[-1])
        elif (
            count < _BASELINE and not self._sum and known - count > LEAST_STEPS and known <= _RECENT
        ):
            self.baseline += list(self.recent)[count : min(known - LEAST_STEPS, _BASELINE)]
        elif known % _RECENT == 0 and typical(list(self.recent)) * LEAST_RATIO < math.exp(
            self._centre
        ):
            self.baseline = list(self.recent)[-_BASELINE:]  # a warm-up that took very long
        else:
            return
        logs = [math.log(max(step.length_s, 1e-6)) for step in self.baseline]
        self._centre = _middle(logs)
        logs.sort()
        self._spread = (logs[-len(logs) // 4] - logs[len(logs) // 4]) / 1.35

    def _jitter(self) -> float:
        """Estimate the noise from neighbouring steps, so that an early drift is left out."""
        logs = (math.log(max(step.length_s, 1e-6)) for step in self.latest())
        gaps = sorted(abs(b - a) for a, b in pairwise(logs))
        return gaps[len(gaps) * 3 // 4] / 1.63

    def latest(self) -> list[Step]:
        """Return the last steps, as many as a rise needs."""
        return [self.recent[-index] for index in range(min(self._least, len(self.recent)), 0, -1)]

    def steady_since(self) -> int:
        """Return the step at which the present step time began, at most about LEAST_S ago."""
        steps, latest = list(self.recent), self.latest()
        pace_s, count = typical(latest), len(latest)
        while count < len(steps) and count * pace_s < LEAST_S:
            earlier = steps[:-count][-len(latest) :]
            if typical(earlier) * _SAME_PACE < pace_s:
                break
            count += len(earlier)
        return steps[-count].number

    @property
    def usual_s(self) -> float | None:
        """The length of the early steps, once there have been enough of them."""
        return math.exp(self._centre) if len(self.baseline) >= _LEAST_BASELINE else None

    @property
    def recovered(self) -> bool:
        if not self.recent:
            return False
        return not self._sum and typical(self.latest()) < _RECOVERED * math.exp(self._centre)
