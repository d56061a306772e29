"""What a script meant to do, so that one which ends short of it can be told."""

from __future__ import annotations

import sys

from . import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KEPT_BARS = 16
_COMPLETE_FRACTION = 0.9  # A bar's total is often an estimate.


class BarCounts:
    """A tqdm bar's counts. It does not refer to the bar, which must close when dropped."""

    def __init__(self, bar: Any, series: int, step: int) -> None:
        self.series = series  # 0 where it counts no steps
        self.opened_at = self.moved_at = step
        self.iterated = False
        self.moves = 0
        self.done: float = 0
        self.total: float | None = None
        self.read(bar)

    def read(self, bar: Any) -> None:
        total, done = getattr(bar, "total", None), getattr(bar, "n", 0)
        self.total = total if isinstance(total, (int, float)) else None
        if isinstance(done, (int, float)) and done > self.done:
            self.done = done


class PlanTracker:
    def __init__(self) -> None:
        self._bars: list[BarCounts] = []
        self._step_stack: list[places.FrameRow] = []  # the stack of a step
        self._last_loader = self._step_loader = self._exhausted = 0  # loaders' iterators, by id
        self.epoch_was_empty = False
        self._declared: dict[str, object] | None = None

    def track(self, bar: BarCounts) -> None:
        self._bars = [*self._bars[-_KEPT_BARS:], bar] if bar not in self._bars else self._bars

    def stepped(self, step: int) -> None:
        self._step_loader = self._last_loader
        if step & (step - 1) == 0:  # rarely, but again in each later loop
            self._step_stack = places.rows(sys._getframe())

    def batch_fetched(self, iterator: int, first: bool) -> None:
        if first and iterator == self._step_loader:  # The id is that of another, which is gone.
            self._step_loader = -1
        self._last_loader, self.epoch_was_empty = iterator, False
        self._exhausted = 0 if self._exhausted == iterator else self._exhausted

    def loader_exhausted(self, iterator: int, batches: int) -> None:
        self.epoch_was_empty = not batches
        self._exhausted = iterator if iterator == self._step_loader else self._exhausted

    def declare(self, done: int, total: int, ran_out: bool) -> None:
        """A framework's trainer has returned, and knows why."""
        stack = places.rows(sys._getframe())[-20:]
        plan = {"done": done, "total": total, "source": "max_steps", "stack": stack, "dry": True}
        self._declared = plan if ran_out and done < total else {}

    def shortfall(self, step: int) -> dict[str, object] | None:
        if self._declared is not None:
            return self._declared or None
        # The bars that moved with the steps, up to the last.
        bars = [
            b for b in self._bars if b.moved_at >= step - 1 and b.moves >= step - b.opened_at - 1
        ]
        short = [
            b for b in bars if b.total and b.moves > 1 and b.done < _COMPLETE_FRACTION * b.total
        ]
        if not short or step < 2:
            return None
        return {
            "done": int(short[0].done),
            "total": int(short[0].total or 0),
            "source": "bar",
            "stack": self._step_stack[-20:],
            "dry": self._exhausted == self._step_loader if self._step_loader else None,
        }
