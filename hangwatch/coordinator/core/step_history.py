"""Keeps a world's step times and GPU use over the whole run, for the plots on the report page."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from hangwatch.model import Step
from hangwatch.model.record import MAX_POINTS, Point


@dataclass
class _Span:
    last_step: int
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, value: float, count: int = 1) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + value
        self.counts[name] += count

    def mean(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if name in self.sums else None


class StepHistory:
    """Averages over spans of steps. The spans double in length whenever there are too many."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._width = 1  # steps in a span

    def add(self, step: Step) -> None:
        if self._spans and step.number <= self._spans[-1].last_step:
            self._spans, self._width = [], 1  # The numbers restart if another hook counts steps.
        if len(self._spans) == MAX_POINTS and self._spans[-1].counts["length"] >= self._width:
            self._halve()
        if not self._spans or self._spans[-1].counts["length"] >= self._width:
            self._spans.append(_Span(step.number))
        span = self._spans[-1]
        span.last_step = step.number
        span.add("length", step.length_s)
        span.add("data", step.data_s)

    def _halve(self) -> None:
        for earlier, later in zip(self._spans[::2], self._spans[1::2], strict=True):
            for name, value in earlier.sums.items():
                later.add(name, value, earlier.counts[name])
        self._spans, self._width = self._spans[1::2], 2 * self._width

    def note_wait(self, step: int, waited_s: float) -> None:
        index = bisect_left(self._spans, step, key=lambda span: span.last_step)
        if index < len(self._spans):
            self._spans[index].add("waiting", waited_s)

    def note_gpu(self, percent: int) -> None:
        if self._spans:
            self._spans[-1].add("gpu", percent)

    def points(self) -> list[Point]:
        return [
            Point(
                span.last_step,
                span.mean("length") or 0.0,
                span.mean("data") or 0.0,
                span.mean("waiting"),
                span.mean("gpu"),
            )
            for span in self._spans
        ]
