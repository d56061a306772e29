"""Counts the moves of tqdm's bars as progress, even if a bar is disabled and draws nothing.

In a framework without hooks of its own, a bar's moves also serve as the training steps.
"""

from __future__ import annotations

import sys
from time import monotonic
from zlib import crc32

from .. import phases, places, process
from ..frameworks import FRAMEWORKS
from ..plans import BarCounts
from ..safety import attempt, compiler, copy_metadata, hide_frame, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_HOOKED = [row.name for row in FRAMEWORKS if row.steps == "hooks"]
_COUNTED_BY_BARS = [row.name for row in FRAMEWORKS if row.steps == "bars"]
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
# A bar that moves this often in this time counts items, not steps. Timing each move would slow its
# loop.
_QUICK_MOVES, _QUICK_S = 200, 0.1


def _series(bar: Any) -> int:
    """Return the id of the line that made a bar, or 0 if the bar does not count steps.

    Using the line puts the bars of all epochs into one series.
    """
    hooked = any(name in sys.modules for name in _HOOKED)
    if process.rank is None or (
        hooked and not any(name in sys.modules for name in _COUNTED_BY_BARS)
    ):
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


class _TrackedBar(BarCounts):
    """The counts that the agent stores on each tqdm object."""

    began_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()  # Pickle as 0, since the bar may be loaded where there is no agent.


def _opened(bar: Any, *args: Any, **kwargs: Any) -> None:
    tracked = vars(bar)[_NAME] = _TrackedBar(bar, _series(bar), process.tracker.steps)
    tracked.began_at = monotonic()
    if tracked.series:
        process.tracker.clock.restart(tracked.series)


def _moved(tracked: _TrackedBar, n: float) -> None:
    tracker = process.tracker
    tracked.done += n
    tracked.moves += 1
    if tracked.moves == _QUICK_MOVES and monotonic() - tracked.began_at < _QUICK_S:
        tracker.bar_closed(tracked.series, counted_steps=False)
        tracked.series = 0
    if tracked.series:
        tracker.bar_step(tracked.series)
    tracked.moved_at = tracker.steps
    if tracked.moves == 2:
        tracker.plans.track(tracked)
    tracker.progress()


def _updated(bar: Any, n: Any = 1, *args: Any, **kwargs: Any) -> None:
    tracked = vars(bar).get(_NAME)
    if not isinstance(n, (int, float)):
        process.tracker.progress()  # `n` may be a tensor, and reading it could block.
    elif n > 0 and isinstance(tracked, _TrackedBar) and not tracked.iterated:
        tracked.read(bar)
        _moved(tracked, n)
    elif n > 0:  # A loop that waits may redraw its bar with update(0).
        process.tracker.progress()


def _closed(bar: Any, *args: Any, **kwargs: Any) -> None:
    tracked = vars(bar).get(_NAME)
    if isinstance(tracked, _TrackedBar):
        tracked.read(bar)
        process.tracker.bar_closed(tracked.series)


def _counted(items: Iterator[Any], tracked: _TrackedBar) -> Iterator[Any]:
    """Yield a bar's items, and count each as a move.

    tqdm's own loop calls `update` only occasionally, and never if the bar is disabled.
    """
    tracked.iterated = True
    try:
        for item in items:
            yield item
            if tracked.series or tracked.moves < _QUICK_MOVES:
                attempt(_moved, tracked, 1)
            else:
                tracked.done += 1
                tracked.moves += 1
                tracked.moved_at = process.tracker.steps
                attempt(process.tracker.progress)
    except Exception as error:
        hide_frame(error)
        raise


def watch_bars(module: Any) -> None:
    """Hook the creation, update, iteration and closing of tqdm's bars."""
    iterate = module.tqdm.__iter__

    def counting(bar: Any) -> Any:
        if compiler.is_tracing():
            return iterate(bar)
        tracked = vars(bar).get(_NAME)
        return _counted(iterate(bar), tracked) if isinstance(tracked, _TrackedBar) else iterate(bar)

    observe(module.tqdm, "__init__", after=_opened)
    observe(module.tqdm, "update", _updated)
    observe(module.tqdm, "close", _closed)
    module.tqdm.__iter__ = copy_metadata(counting, iterate)
