"""Follows a world's step times, and opens one incident for each slowdown or straggler."""

from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from hangwatch.coordinator.core.gpu_lateness import GpuLatenessTracker
from hangwatch.coordinator.core.incidents import Incidents, OpenIncident
from hangwatch.coordinator.core.lateness import LatenessTracker
from hangwatch.coordinator.core.series import StepSeries
from hangwatch.coordinator.core.slowdown import LEAST_STEPS, Rise, SlowdownDetector, typical
from hangwatch.coordinator.core.step_history import StepHistory
from hangwatch.diagnosis import explain_trend
from hangwatch.model import Lag, Parts, Snapshot, Step, Trend
from hangwatch.model.notices import StepTimes, TrendResolved
from hangwatch.model.steps import OverheadKind

_MAX_SERIES = 8
_MAX_EPISODES = 3
_CHECK_EVERY_S = 1.0
_LEAST_CALM_S = 30.0
_WORSE = 1.5  # An open incident is updated when the steps have grown by this factor again.
_GPU_WAIT_S = 15.0  # how long a slowdown waits for the start events to single out a rank


@dataclass
class _Episode:
    """One slow period, from its first snapshot until the steps are quick again."""

    step_s: float  # the step time that was last reported
    incident: OpenIncident | None = None  # None if no snapshot has explained it
    calm_since: float | None = None
    detail: int = 0  # of the trend that was last examined; see `_detail`
    rose: bool = False
    loss: OverheadKind | None = None  # the last one that was examined

    def is_news(self, trend: Trend) -> bool:
        """Return whether a trend is much worse, or says more, than those examined so far."""
        if trend.now.length_s >= _WORSE * self.step_s:
            return True
        if trend.loss is not None and trend.loss.kind != self.loss:
            return True
        if self.incident is None and trend.since is not None and not self.rose:
            return True
        named = self.incident is not None and self.incident.verdict.kind == "straggler"
        return not named and _detail(trend) > self.detail


class TrendMonitor:
    """The step times of one world, and the slowdown or straggler that is open in it."""

    def __init__(self) -> None:
        self.history = StepHistory()
        self.lateness = LatenessTracker(self.history.note_wait)
        self._gpus = GpuLatenessTracker(self.lateness.late_s)
        self.stride = 1  # Every rank reports the steps whose number is a multiple of this.
        self.data_s = self.steps_s = 0.0  # totals over all ranks
        self._series: dict[int, StepSeries] = {}
        self._main: StepSeries | None = None  # the series of the latest step
        self._reference: int | None = None  # In a synchronous job, one rank's steps stand for all.
        self._rose_at: float | None = None
        self._episode: _Episode | None = None
        self._episodes = 0
        self._checked_at = 0.0

    def note(
        self, rank: int, steps: list[Step], clock_offset_s: float, complete: bool, now: float
    ) -> None:
        """Take in a rank's latest steps. They are `complete` if the rank leaves none out."""
        self._reference = rank if self._reference is None and complete else self._reference
        for step in steps:
            if not (step.number % self.stride or step.compile_s):
                self.lateness.note(rank, step, clock_offset_s, now)
                self._gpus.note(rank, step, now)
            self.data_s, self.steps_s = self.data_s + step.data_s, self.steps_s + step.length_s
            if step.series not in self._series and len(self._series) < _MAX_SERIES:
                self._series[step.series] = StepSeries()
            if (series := self._series.get(step.series)) is None:
                continue
            if rank == self._reference:
                self._main, series.losses.stride = series, self.stride
                series.add(step)
                if not (step.compile_s and series.is_warming_up):
                    self.history.add(step)
            series.losses.note_pauses(rank, step)

    def latest(self) -> Parts | None:
        """Return a typical one of the latest steps."""
        return _typical_step(steps) if self._main and (steps := self._main.latest()) else None

    def step_times(self) -> StepTimes | None:
        return self._main.times() if self._main else None

    def check(self, now: float, closing: bool) -> Trend | None:
        """Return a trend that is new, much worse or better known, and so needs a snapshot."""
        if now - self._checked_at < _CHECK_EVERY_S and not closing:
            return None
        self._checked_at = now
        self.lateness.settle(now, closing)
        self._gpus.settle(now, closing)
        trend = self._current_trend(self._main) if self._main else None
        self._rose_at = None if trend is None or trend.since is None else self._rose_at or now
        if self._episode is not None and not closing:
            self._end_if_calm(self._episode, trend, now)
        if trend is None or self._episodes >= _MAX_EPISODES:
            return None
        if self._episode is not None:
            return trend if self._episode.is_news(trend) else None
        if trend.lag is None and trend.loss is None and self._gpus.active and not closing:
            return trend if now - (self._rose_at or now) >= _GPU_WAIT_S else None
        return trend

    def _current_trend(self, series: StepSeries) -> Trend | None:
        """Return what is wrong with the steps, with the loss that explains it if there is one."""
        trend = self._slower_steps(series.slowdown, series.rise) or self._long_steps(series)
        if trend is None:
            return series.losses.trend()
        growth_s = trend.now.length_s - (trend.before or trend.now).length_s
        cost_s = trend.lag.cost_s if trend.lag and trend.since is None else growth_s
        loss = series.losses.explaining(cost_s, trend.since)
        if loss is None:
            return trend
        return Trend(loss.steps, trend.before, trend.since, None, loss=loss)

    def _long_steps(self, series: StepSeries) -> Trend | None:
        trend = series.long_steps
        if trend is None:
            return self._fitful_lag()
        if trend.before is None or trend.long_steps is None:
            return None
        excess_s = trend.long_steps.length_s - trend.long_steps.others_s
        growth_s = trend.now.length_s - trend.before.length_s
        lag = self.lateness.lag_in_long_steps(trend.now.first_step, excess_s, growth_s)
        if lag is not None and lag.fixed and self._gpus.doubts(lag.ranks):
            lag = None
        return replace(trend, lag=lag, gpus_timed=self._gpus.active)

    def _fitful_lag(self) -> Trend | None:
        trend = self.lateness.fitful_lag()
        return None if trend and trend.lag and self._gpus.doubts(trend.lag.ranks) else trend

    def _slower_steps(self, main: SlowdownDetector, rise: Rise | None) -> Trend | None:
        if not main.recent:
            return None
        if rise is not None:
            lag = self._lag(main, rise)
            since = rise.since.number
            sampled_from = max(since, main.steady_since())
            now, before = _typical_step(rise.now), _typical_step(rise.before)
            return Trend(now, before, since, lag, sampled_from, self._gpus.active)
        lag = self._lag(main, None)
        if lag is None:
            return None
        latest = main.latest()
        grown = typical(latest) - typical(main.baseline) >= lag.cost_s / 2
        earlier = _typical_step(main.baseline) if grown else None
        return Trend(
            _typical_step(latest), earlier, None, lag, main.steady_since(), self._gpus.active
        )

    def _lag(self, main: SlowdownDetector, rise: Rise | None) -> Lag | None:
        """Return the delay by late ranks. Where start events tell, GPUs count and hosts do not."""
        if found := self._gpus.lag(main.recent, rise):
            return found
        lag = self.lateness.lag(typical(rise.now) - typical(rise.before) if rise else None)
        return None if lag is None or (lag.fixed and self._gpus.doubts(lag.ranks)) else lag

    def _end_if_calm(self, episode: _Episode, trend: Trend | None, now: float) -> None:
        if trend is not None or self._main is None or not self._main.slowdown.recovered:
            episode.calm_since = None
        elif episode.calm_since is None:
            episode.calm_since = now
        elif now - episode.calm_since >= max(_LEAST_CALM_S, 2 * LEAST_STEPS * episode.step_s):
            if episode.incident is not None:
                episode.incident.note(TrendResolved(episode.incident.verdict.kind))
                self._episodes += 1
            self._episode = None

    def examine(self, trend: Trend, snapshot: Snapshot, incidents: Incidents, now: float) -> None:
        """Report the trend that `check` returned, as the snapshot explains it."""
        episode = self._episode = self._episode or _Episode(trend.now.length_s)
        episode.step_s, episode.rose = trend.now.length_s, trend.since is not None
        episode.detail = _detail(trend)
        episode.loss = trend.loss.kind if trend.loss else episode.loss
        snapshot = replace(snapshot, trend=trend)
        if verdict := explain_trend(snapshot):
            episode.incident = incidents.report(episode.incident, verdict, snapshot, now)


def _detail(trend: Trend) -> int:
    """Return 0 if a trend singles out nobody, 1 if it has late hosts, and 2 if it has late GPUs."""
    return 0 if trend.lag is None else 1 if trend.lag.gpu is None else 2


def _typical_step(steps: list[Step]) -> Parts:
    data_s = median(step.data_s for step in steps)
    return Parts(steps[0].number, steps[-1].number, typical(steps), data_s)
