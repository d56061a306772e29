"""Counts the moves of tqdm's bars as progress, even if a bar is disabled and draws nothing.

In a framework without hooks of its own, a bar's moves also serve as the training steps.
"""

from __future__ import annotations

import os
import sys
from time import monotonic
from types import GeneratorType
from zlib import crc32

from .. import layout, phases, places, plans, process
from ..frameworks import step_source
from ..safety import attempt, compiler, copy_metadata, hide_frame, note_fault, observe
from . import hot_bars

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# A bar with one of these in its label or unit does not count training steps.
_OTHER_WORK_WORDS = (
    "conver",
    "token",
    "process",
    "download",
    "file",
    "shard",
    "extract",
    "eval",
    "valid",
)
_NAME = "_hangwatch_bar"
# A bar that moves this often in this time counts items, not steps, and is hot.
_QUICK_MOVES, _QUICK_S = 200, 0.1


def _series(bar: Any) -> int:
    """Return the id of the line that made a bar, or 0 if the bar does not count steps.

    Using the line puts the bars of all epochs into one series.
    """
    source = step_source(sys.modules)
    in_ray_worker = layout.RAY_DRIVER_VARIABLE in os.environ  # Its bars count within one task.
    if process.rank is None or source == "hooks" or (in_ray_worker and source is None):
        return 0
    stack = places.rows(sys._getframe())
    caller = next((row for row in reversed(stack) if "/tqdm/" not in row[0]), None)
    in_user_code = caller is not None and process.rank.code.is_user(caller[0])
    unit = str(getattr(bar, "unit", "it"))
    label = f"{getattr(bar, 'desc', '')} {unit}".lower()
    other_work = unit in ("B", "iB") or any(word in label for word in _OTHER_WORK_WORDS)
    if not in_user_code or other_work or phases.read(stack)[0]:
        return 0
    return crc32(repr(caller).encode(errors="replace")) or 1


class _TrackedBar(plans.BarCounts):
    """The counts that the agent stores on each tqdm object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()  # Pickle as 0, since the bar may be loaded where there is no agent.


def _tracked(bar: Any) -> _TrackedBar | None:
    # Before Python 3.13, `vars(bar)` would slow each of tqdm's own reads of an attribute.
    try:
        tracked = object.__getattribute__(bar, _NAME)
    except AttributeError:
        return None
    return tracked if isinstance(tracked, _TrackedBar) else None


def _opened(bar: Any, *args: Any, **kwargs: Any) -> None:
    tracked = _TrackedBar(bar, _series(bar), process.tracker.steps)
    object.__setattr__(bar, _NAME, tracked)
    if tracked.series:
        process.tracker.clock.restart(tracked.series)


def _moved(tracked: _TrackedBar, n: float) -> bool:
    """Count a move, and return whether the bar is hot and the agent's thread can follow it."""
    tracker, hot = process.tracker, False
    tracked.done += n
    tracked.moves += 1
    if tracked.moves % _QUICK_MOVES == 1:
        (began_at, step), now = tracked.lap, monotonic()
        tracked.lap = (now, tracker.steps)
        quick = tracked.moves > 1 and now - began_at < _QUICK_S
        if quick and tracked.series and tracked.moves == _QUICK_MOVES + 1:
            tracker.bar_closed(tracked.series, counted_steps=False)
            tracked.series, step = 0, tracker.steps
        hot = quick and not tracked.series and step == tracker.steps
    if tracked.series:
        tracker.bar_step(tracked.series)
    tracked.moved_at = tracker.steps
    if tracked.moves == 2:
        tracker.plans.track(tracked)
    tracker.progress()
    return hot and process.endpoint is not None and process.endpoint.agent_thread is not None


def _updated(bar: Any, n: Any) -> None:
    tracked = _tracked(bar)
    if not isinstance(n, (int, float)):
        process.tracker.progress()  # `n` may be a tensor, and reading it could block.
    elif n > 0 and tracked is not None and not tracked.iterated:
        tracked.read(bar)
        if _moved(tracked, n):
            plans.hot_bars.append(hot_bars.follow_updates(tracked))
    elif n > 0:  # A loop that waits may redraw its bar with update(0).
        process.tracker.progress()


def _hooked_update(original: Any) -> Any:
    """Wrap `update` as `observe` would, but with as little as possible in the way of a hot bar."""
    # Bound here, because module globals are cleared while the interpreter shuts down.
    finalizing, dynamo = sys.is_finalizing, compiler

    def update(self: Any, n: Any = 1) -> Any:
        if dynamo.is_tracing():
            return original(self, n)
        try:
            tracked = self._hangwatch_bar
            hot = tracked.hot and type(n) is int
        except AttributeError:
            hot = False  # The bar was unpickled, or is not ready yet.
        if hot:
            tracked.done += n
            if self.disable:
                return None  # as tqdm's own would
        else:
            try:
                _updated(self, n)
            except Exception as error:
                if not finalizing():
                    note_fault(error)
        try:
            return original(self, n)
        except BaseException as error:
            hide_frame(error)
            raise

    return copy_metadata(update, original)


def _closed(bar: Any, *args: Any, **kwargs: Any) -> None:
    if (tracked := _tracked(bar)) is not None:
        tracked.read(bar)
        process.tracker.bar_closed(tracked.series)


def _counted(items: Iterator[Any], tracked: _TrackedBar, tally: hot_bars.Tally) -> Iterator[Any]:
    """Yield a bar's items and count each as a move, until the bar is hot.

    tqdm's own loop calls `update` only occasionally, and never if the bar is disabled.
    """
    tracked.iterated = True
    attempt(process.follow_hot_bars)  # The same bar may have been hot in an earlier loop.
    try:
        for item in items:
            yield item
            try:
                if _moved(tracked, 1):
                    plans.hot_bars.append(tally.follow(tracked))
                    return
            except Exception as error:
                note_fault(error)
    except Exception as error:
        hide_frame(error)
        raise


def watch_bars(module: Any) -> None:
    """Hook the creation, update, iteration and closing of tqdm's bars."""
    iterate = module.tqdm.__iter__

    def counting(bar: Any) -> Any:
        if compiler.is_tracing() or (tracked := _tracked(bar)) is None:
            return iterate(bar)
        items = iterate(bar)
        if type(items) is not GeneratorType:
            return items  # This is no tqdm that the agent knows.
        tally = hot_bars.Tally(items)
        return hot_bars.Loop.over(_counted(items, tracked, tally), items, tally)

    observe(module.tqdm, "__init__", after=_opened)
    observe(module.tqdm, "close", _closed)
    module.tqdm.__iter__ = copy_metadata(counting, iterate)
    module.tqdm.update = _hooked_update(module.tqdm.update)
    # A forked child may get no thread, so its updates must count at once again.
    os.register_at_fork(after_in_child=lambda: attempt(plans.catch_up, 0))
