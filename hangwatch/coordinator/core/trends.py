"""Follows a world's step times, and opens one incident for each slowdown or straggler."""

from statistics import median

from msgspec.structs import replace

from hangwatch.coordinator.core.incidents import Case
from hangwatch.coordinator.core.lateness import LatenessTracker
from hangwatch.coordinator.core.slowdown import LEAST_STEPS, Change, SlowdownDetector, typical
from hangwatch.coordinator.core.step_history import StepHistory
from hangwatch.coordinator.output import Output
from hangwatch.diagnosis import explain_trend
from hangwatch.model import Parts, Snapshot, Step, Trend

_MAX_SERIES = 8
_MAX_INCIDENTS = 3
_LOOK_EVERY_S = 1.0
_WORSE = 1.5  # An open incident is brought up to date when the steps have grown by this much more.


class Trends:
    def __init__(self) -> None:
        self.course = StepHistory()
        self.lateness = LatenessTracker(self.course.note_wait)
        self.stride = 1  # All ranks tell of the steps whose number is a multiple of it.
        self.data_s = self.steps_s = 0.0
        self.wanted: Trend | None = None  # what the next snapshot is to explain
        self._detectors: dict[int, SlowdownDetector] = {}
        self._main: SlowdownDetector | None = None
        self._reference: int | None = None  # In a synchronous job, one rank's steps are all ranks'.
        self._change: Change | None = None
        self._case: Case | None = None
        self._told_s = 0.0  # the step time in the open incident
        self._calm_since: float | None = None
        self._looked_at = 0.0
        self._incidents = 0

    def note(
        self, rank: int, steps: list[Step], clock_offset_s: float, every: bool, now: float
    ) -> None:
        """`every`: the rank leaves no step out."""
        self._reference = rank if self._reference is None and every else self._reference
        for step in steps:
            if not step.number % self.stride:
                self.lateness.note(rank, step, clock_offset_s, now)
            self.data_s, self.steps_s = self.data_s + step.data_s, self.steps_s + step.length_s
            if rank == self._reference and (
                step.series in self._detectors or len(self._detectors) < _MAX_SERIES
            ):
                self._main = self._detectors.setdefault(step.series, SlowdownDetector())
                self._change = self._main.add(step)
                self.course.add(step)

    def latest(self) -> Parts | None:
        return _parts(self._main.latest()) if self._main and self._main.recent else None

    def paces_s(self) -> tuple[float, float] | None:
        """The step time at the start and at the end."""
        if self._main is None or not self._main.baseline:
            return None
        return typical(self._main.baseline[:LEAST_STEPS]), typical(self._main.latest())

    def due(self, now: float, closing: bool) -> bool:
        if now - self._looked_at < _LOOK_EVERY_S and not closing:
            return False
        self._looked_at = now
        self.lateness.settle(now, closing)
        trend = self._trend()
        if self._case is not None and not closing:
            self._follow(self._case, trend, now)
        if trend is None or self._incidents >= _MAX_INCIDENTS:
            return False
        if self._case is None or trend.now.length_s >= _WORSE * self._told_s:
            self.wanted, self._told_s = trend, trend.now.length_s
        return self.wanted is not None

    def _trend(self) -> Trend | None:
        change, main = self._change, self._main
        if main is None or not main.recent:
            return None
        if change is not None:
            lag = self.lateness.lag(typical(change.now) - typical(change.before))
            since = change.since.number
            sampled_from = max(since, main.lasted_since())
            return Trend(_parts(change.now), _parts(change.before), since, lag, sampled_from)
        lag = self.lateness.lag()
        if lag is None:
            return None
        latest = main.latest()
        grown = typical(latest) - typical(main.baseline) >= lag.cost_s / 2
        before = _parts(main.baseline) if grown else None
        return Trend(_parts(latest), before, None, lag, main.lasted_since())

    def _follow(self, case: Case, trend: Trend | None, now: float) -> None:
        if trend is not None or self._main is None or not self._main.recovered:
            self._calm_since = None
        elif self._calm_since is None:
            self._calm_since = now
        elif now - self._calm_since >= max(30.0, 2 * LEAST_STEPS * self._told_s):
            case.note(f"the {case.kind} is resolved", resolved=True)
            self._case, self._incidents = None, self._incidents + 1

    def examine(self, snapshot: Snapshot, output: Output, now: float) -> None:
        snapshot, self.wanted = replace(snapshot, trend=self.wanted), None
        self._case = self._case or Case(output)
        if verdict := explain_trend(snapshot):
            self._case.record(verdict, snapshot, now)


def _parts(steps: list[Step]) -> Parts:
    return Parts(
        steps[0].number,
        steps[-1].number,
        typical(steps),
        median(step.data_s for step in steps),
    )
