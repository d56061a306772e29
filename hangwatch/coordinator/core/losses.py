"""Finds the time that a world keeps losing to compilation or to garbage collection.

Each rank measures these in each step. All ranks wait for the one that pauses longest, so that pause
is what the step has lost.
"""

from collections import Counter, deque
from statistics import fmean, median
from typing import NamedTuple

from hangwatch.coordinator.core.slowdown import LEAST_S
from hangwatch.model import Parts, Step, Trend
from hangwatch.model.steps import Loss, OverheadKind

WARM_UP = 20  # steps
_LEAST_PAUSE_S = 0.01
_LEAST_SHARE = 0.2
_DYING_DOWN = 0.8  # Compilations that are this much rarer than before still belong to the warm-up.
_TOGETHER = 2 / 3
_LEAST_BEFORE, _UNSETTLED = 10, 5  # steps
_KEPT_STEPS, _MAX_RANKS = 1024, 1024


class _Stretch(NamedTuple):
    """The least that is needed to measure a loss."""

    pauses: int
    steps: int = 20
    seconds: float = LEAST_S
    after: int = WARM_UP  # steps


# Dynamo by default compiles a function up to 8 times, and a model with buckets needs that many.
_TO_REPORT: dict[OverheadKind, _Stretch] = {"compile": _Stretch(10), "gc": _Stretch(5)}
_TO_EXPLAIN = _Stretch(5, 10, LEAST_S / 2, _UNSETTLED)  # It is there when the slowness is found.


class _Row(NamedTuple):
    number: int
    length_s: float
    data_s: float


class LossTracker:
    """Keeps one rank's recent steps, and every rank's pauses in them."""

    def __init__(self) -> None:
        self.stride = 1  # Every rank reports the steps whose number is a multiple of this.
        self._rows: deque[_Row] = deque(maxlen=_KEPT_STEPS)
        # By kind, step and rank.
        self._pauses: dict[OverheadKind, dict[int, dict[int, float]]] = {"compile": {}, "gc": {}}
        self._forgotten_s: dict[OverheadKind, float] = dict.fromkeys(self._pauses, 0.0)
        self._warm_from: int | None = None  # the number of the first step after the warm-up

    def note_step(self, step: Step) -> None:
        """Take the next step of the rank that stands for all."""
        if self._rows and step.number <= self._rows[-1].number:
            self._rows.clear()  # The numbers restart if another hook counts steps.
            self._pauses = {kind: {} for kind in self._pauses}
        self._rows.append(_Row(step.number, step.length_s, step.data_s))
        if len(self._rows) == WARM_UP + 1:
            self._warm_from = step.number

    def note_pauses(self, rank: int, step: Step) -> None:
        """Take a step of any rank. The garbage that a compiler makes counts as compiling."""
        seconds = step.compile_s or step.gc_s
        if seconds >= _LEAST_PAUSE_S:
            kind: OverheadKind = "compile" if step.compile_s else "gc"
            by_step = self._pauses[kind]
            by_rank = by_step.setdefault(step.number, {})
            if len(by_rank) < _MAX_RANKS:
                by_rank[rank] = seconds
            if len(by_step) > _KEPT_STEPS:
                oldest = next(iter(by_step))
                self._forgotten_s[kind] += self._total_s({oldest: by_step.pop(oldest)})

    def totals_s(self) -> dict[OverheadKind, float]:
        """Return all the time that has been lost since the warm-up."""
        return {k: self._forgotten_s[k] + self._total_s(kept) for k, kept in self._pauses.items()}

    def _total_s(self, by_step: dict[int, dict[int, float]]) -> float:
        if self._warm_from is None:
            return 0.0
        return sum(
            max(ranks.values()) for step, ranks in by_step.items() if step >= self._warm_from
        )

    def trend(self) -> Trend | None:
        """Return a loss that is large enough to be worth a report by itself."""
        found = [
            trend
            for kind, least in _TO_REPORT.items()
            if (trend := self._trend(kind, least)) and trend.loss
            if trend.loss.cost_s >= _LEAST_SHARE * trend.now.length_s
        ]
        return found[0] if found else None

    def explaining(self, cost_s: float, since: int | None) -> Loss | None:
        """Return a loss that makes up half of a cost. `since` is the step at which that arose."""
        for kind in self._pauses:
            trend = self._trend(kind, _TO_EXPLAIN)
            if trend is not None and trend.loss is not None:
                earlier = [row for row in self._rows if since is not None and row.number < since]
                was_s = fmean([self._lost_s(kind, row) for row in earlier[_UNSETTLED:]] or [0.0])
                if trend.loss.cost_s - was_s >= cost_s / 2:
                    return trend.loss
        return None

    def _lost_s(self, kind: OverheadKind, row: _Row) -> float:
        return max(self._pauses[kind].get(row.number, {}).values(), default=0.0)

    def _trend(self, kind: OverheadKind, least: _Stretch) -> Trend | None:
        """Measure the shortest stretch up to now that is long enough."""
        pauses = self._pauses[kind]
        if len(pauses) < least.pauses:
            return None
        rows = list(self._rows)
        paused = [index for index, row in enumerate(rows) if row.number in pauses]
        start = _start_of_stretch(rows, paused, least)
        if start is None:
            return None
        inside = [index for index in paused if index >= start]
        rate, earlier_rate = len(inside) / (len(rows) - start), (len(paused) - len(inside)) / start
        if kind == "compile" and rate < _DYING_DOWN * earlier_rate:
            return None
        numbers = [rows[index].number for index in inside]
        longest = [max(pauses[number].values()) for number in numbers]
        blamed = _blame([pauses[number] for number in numbers if not number % self.stride])
        steps = _average(rows[start:])
        cost_s = min(sum(longest) / (len(rows) - start), steps.length_s)
        loss = Loss(kind, *blamed, cost_s, len(inside), median(longest), steps)
        onset = start
        for index in reversed(paused):
            onset = index if 0 < onset - index <= 4 / rate else onset
        earlier = [row for row in rows[_UNSETTLED:onset] if row.number not in pauses]
        before = _average(earlier) if len(earlier) >= _LEAST_BEFORE else None
        if before is None or loss.steps.length_s - before.length_s < loss.cost_s / 2:
            return Trend(loss.steps, None, None, None, rows[onset].number, loss=loss)
        return Trend(loss.steps, before, rows[onset].number, None, rows[onset].number, loss=loss)


def _start_of_stretch(rows: list[_Row], paused: list[int], least: _Stretch) -> int | None:
    """Return the index of the last pause from which there is enough to judge."""
    seconds, end = 0.0, len(rows)
    for count, start in enumerate(reversed(paused), 1):
        if start < least.after:
            break
        seconds, end = seconds + sum(row.length_s for row in rows[start:end]), start
        if count >= least.pauses and seconds >= least.seconds and len(rows) - start >= least.steps:
            return start
    return None


def _blame(pauses: list[dict[int, float]]) -> tuple[list[int] | None, bool]:
    """Return the ranks that have a real part in these pauses, and whether they take turns.

    None stands for all ranks, where none can be singled out.
    """
    if not pauses or any(len(by_rank) == _MAX_RANKS for by_rank in pauses):
        return None, False
    totals: Counter[int] = Counter()
    for by_rank in pauses:
        totals.update(by_rank)
    least_s = max(totals.values()) / 4
    ranks = sorted(rank for rank, total in totals.items() if total >= least_s)
    lost_s = sum(max(by_rank.values()) for by_rank in pauses)
    return ranks, fmean(totals[rank] for rank in ranks) < _TOGETHER * lost_s


def _average(rows: list[_Row]) -> Parts:
    length_s, data_s = fmean(row.length_s for row in rows), fmean(row.data_s for row in rows)
    return Parts(rows[0].number, rows[-1].number, length_s, data_s)
