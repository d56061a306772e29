"""Passes one series of steps to everything that looks for lost time in it."""

from collections import deque
from math import isclose

from hangwatch.coordinator.core.long_steps import LongStepDetector
from hangwatch.coordinator.core.losses import WARM_UP, LossTracker
from hangwatch.coordinator.core.slowdown import LEAST_STEPS, Rise, SlowdownDetector, typical
from hangwatch.model import Step, Trend
from hangwatch.model.notices import StepTimes


class StepSeries:
    """The steps of the rank that stands for its world, as one source has counted them."""

    def __init__(self) -> None:
        self.slowdown = SlowdownDetector()
        self.rise: Rise | None = None
        self._long_steps: LongStepDetector | None = None
        self.losses = LossTracker()
        self._last: deque[Step] = deque(maxlen=LEAST_STEPS)
        self._count = 0
        self._total_s = 0.0  # after the warm-up

    @property
    def is_warming_up(self) -> bool:
        return self._count <= WARM_UP

    def add(self, step: Step) -> None:
        self._count += 1
        self.losses.note_step(step)
        if not self.is_warming_up:
            self._last.append(step)
            self._total_s += step.length_s
        if step.compile_s:
            return  # A warm-up would spoil the baseline, and `losses` reports the rest by name.
        self.rise = self.slowdown.add(step)
        if (usual_s := self.slowdown.usual_s) is not None:
            self._look_for_long_steps(usual_s)

    def _look_for_long_steps(self, usual_s: float) -> None:
        """Judge the last step, or all of them again if the usual length has been corrected."""
        known, recent = self._long_steps, self.slowdown.recent
        if known is not None and (known.trend or isclose(usual_s, known.usual_s, rel_tol=0.1)):
            known.add(recent[-1])
        else:
            self._long_steps = LongStepDetector(usual_s)
            for step in recent:
                self._long_steps.add(step)

    @property
    def long_steps(self) -> Trend | None:
        """The trend of frequent long steps, if there is one."""
        return self._long_steps.trend if self._long_steps else None

    def latest(self) -> list[Step]:
        """Return the last steps, including any that have compiled after the warm-up."""
        compiled = any(step.compile_s for step in self._last)
        return list(self._last) if compiled else self.slowdown.latest()

    def times(self) -> StepTimes | None:
        """Return the figures for the closing summary, or None if there were too few steps."""
        first, last = self.slowdown.baseline[:LEAST_STEPS], self.latest()
        if not last:
            return None
        start_s = typical(first) if first else None
        if self.is_warming_up:
            return StepTimes(start_s, typical(last))
        lost = {kind: min(1.0, s / self._total_s) for kind, s in self.losses.totals_s().items()}
        return StepTimes(start_s, typical(last), self._total_s / (self._count - WARM_UP), lost)
