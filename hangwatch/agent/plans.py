"""Tracks how much work a script planned, to detect one that ends normally before doing it.

The plan is a trainer's `max_steps`, or else the total of a progress bar that moves with the steps.
"""

from __future__ import annotations

import sys

from . import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # Brings a hot bar's counts up to date, given the step. It returns whether the bar has moved,
    # and whether it must be called again.
    CatchUp = Callable[[int], tuple[bool, bool]]

_KEPT_BARS = 16
_COMPLETE_FRACTION = 0.9  # A bar's total is often an estimate.

hot_bars: list[CatchUp] = []  # A forked child keeps them, along with the bars.


def catch_up(step: int) -> bool:
    """Count the moves that hot bars have made since the last call. Return if there were any."""
    any_moved = False
    for one in hot_bars[:]:
        moved, again = one(step)
        any_moved |= moved
        try:
            if not again:
                hot_bars.remove(one)
        except ValueError:
            pass  # Another thread was quicker.
    return any_moved


class BarCounts:
    """The counts of one tqdm bar.

    It keeps no reference to the bar, because a bar closes itself when the job drops it.
    """

    def __init__(self, bar: Any, series: int, step: int) -> None:
        self.series = series  # Identifies the line that made the bar; 0 if it counts no steps.
        self.opened_at = self.moved_at = step  # Both are step numbers.
        self.iterated = False  # Whether the job loops over the bar, instead of calling `update`.
        self.hot = False  # Whether its updates only add to `done`, until the next catch-up.
        self.moves = 0
        self.lap = (0.0, 0)  # The time and the step from which its speed is being measured.
        self.done: float = 0
        self.total: float | None = None
        self.read(bar)

    def read(self, bar: Any) -> None:
        """Copy the bar's current total and position."""
        total, done = getattr(bar, "total", None), getattr(bar, "n", 0)
        self.total = total if isinstance(total, (int, float)) else None
        if isinstance(done, (int, float)) and done > self.done:
            self.done = done


class PlanTracker:
    """Follows bars, data loaders and trainers, to say at the end whether work was left undone."""

    def __init__(self) -> None:
        self._bars: list[BarCounts] = []
        self._step_stack: list[places.FrameRow] = []  # The stack at a recent step.
        # The ids of three loader iterators: the one that gave the last batch, the one that fed the
        # last step, and the last one that ran out while it was feeding the steps.
        self._last_loader = self._step_loader = self._exhausted = 0
        self.epoch_was_empty = False
        self._declared: dict[str, object] | None = None

    def track(self, bar: BarCounts) -> None:
        """Add a bar to the recent ones that may hold the plan."""
        self._bars = [*self._bars[-_KEPT_BARS:], bar] if bar not in self._bars else self._bars

    def stepped(self, step: int) -> None:
        """Note which loader fed this step and, occasionally, where the training loop is."""
        self._step_loader = self._last_loader
        if hot_bars:
            catch_up(step - 1)
        # Capturing a stack is slow, so do it only at powers of two. That still finds later loops.
        if step & (step - 1) == 0:
            self._step_stack = places.rows(sys._getframe())

    def batch_fetched(self, iterator: int, first: bool) -> None:
        """Note that the loader iterator with this id gave a batch, possibly its first."""
        # A new iterator has reused the id of one that was freed.
        if first and iterator == self._step_loader:
            self._step_loader = -1
        self._last_loader, self.epoch_was_empty = iterator, False
        self._exhausted = 0 if self._exhausted == iterator else self._exhausted

    def loader_exhausted(self, iterator: int, batches: int) -> bool:
        """Note that an iterator ran out after `batches` batches, and return if it fed the steps."""
        self.epoch_was_empty = not batches
        self._exhausted = iterator if iterator == self._step_loader else self._exhausted
        return iterator == self._step_loader

    def declare(self, done: int, total: int, ran_out: bool) -> None:
        """Record the result of a framework's trainer, which takes precedence over any bar.

        `ran_out` is false if the trainer stopped on purpose, as in early stopping.
        """
        stack = places.rows(sys._getframe())[-20:]
        plan = {"done": done, "total": total, "source": "max_steps", "stack": stack, "dry": True}
        self._declared = plan if ran_out and done < total else {}

    def shortfall(self, step: int) -> dict[str, object] | None:
        """Describe the plan that a script ending at `step` left unfinished, or return None."""
        if self._declared is not None:
            return self._declared or None
        catch_up(step)
        # Only a bar that moved with every step, up to the last one, can be the plan.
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
