"""Takes the agent's Python code out of the loop of a bar that moves thousands of times a second.

Such a bar is *hot*. It is followed by a `CatchUp`, which the agent's thread calls on its
next tick, as does the next step. So the moves still count, only later.
"""

from __future__ import annotations

import sys
from itertools import chain, compress, repeat
from time import monotonic
from types import GeneratorType
from weakref import ref

from .. import plans
from ..safety import copy_metadata

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from ..plans import BarCounts, CatchUp


class Tally:
    """Counts the items of a hot loop in C, by using up one of its `ticks` for each."""

    def __init__(self, items: object) -> None:
        self.ticks = repeat(True, sys.maxsize)
        self._items = ref(items)

    def follow(self, counts: BarCounts) -> CatchUp:
        """Return what adds the items from here on to the bar's counts."""
        done, moves, counted = counts.done, counts.moves, 0

        def catch_up(step: int) -> tuple[bool, bool]:
            nonlocal counted
            running = self._items() is not None
            given = sys.maxsize - self.ticks.__length_hint__()
            moved, counted = given > counted, given
            if moved:  # Another loop over the same bar may have got further.
                counts.done = max(counts.done, done + given)
                counts.moves, counts.moved_at = max(counts.moves, moves + given), step
            return moved, running

        return catch_up


class Loop(chain):  # type: ignore[type-arg]
    """Stands in for tqdm's generator, and gives its items without running any code of its own."""

    __class__ = GeneratorType  # type: ignore[assignment]  # for `isinstance`
    _first: Generator[Any, Any, Any]
    _items: Generator[Any, Any, Any]

    @classmethod
    def over(cls, first: Any, items: Any, tally: Tally) -> Loop:
        """Make a loop in which `first` yields from `items` until the bar is hot."""
        loop = cls(first, compress(items, tally.ticks))
        loop._first, loop._items = first, items
        return loop

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_items"), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._items.__reduce_ex__(protocol)

    def send(self, value: Any) -> Any:
        return next(self) if value is None else self._items.send(value)

    def close(self) -> None:
        self._first.close()
        self._items.close()


class Unhooker:
    """Takes the hook out of one bar's `update`, each time until the next catch-up.

    The bar gets a subclass for that time. An attribute would make a reference cycle, and the bar
    would no longer close when the job drops it.
    """

    def __init__(self, bar: Any, hook: Any, counts: BarCounts) -> None:
        self._bar, self._counts, self._own = ref(bar), counts, type(bar)
        self._disabled = bool(bar.disable)
        self._unhooked = self._followed = False

        # The job may keep the method, as a callback. A disabled bar shows no move without the hook,
        # so its method must lead back there.
        def update(bar: Any, n: Any = 1) -> Any:
            if not (self._unhooked and bar.disable):
                return hook(bar, n)
            return None

        original = hook.__wrapped__
        direct = copy_metadata(update, original) if self._disabled else original
        self._subclass = _subclass(self._own, direct) if self._own.update is hook else None

    def unhook(self, bar: Any) -> None:
        """Leave the bar's next updates to tqdm, unless its class has an `update` of its own."""
        if self._subclass is None or bar is not self._bar() or type(bar) is not self._own:
            return
        object.__setattr__(bar, "__class__", self._subclass)
        self._unhooked = True
        self._counts.uncounted |= self._disabled
        if not self._followed:
            self._followed = True
            # Each entry is unique, or a thread that removes the last one late would take this one.
            plans.hot_bars.append(lambda step: self._catch_up(step))

    def _catch_up(self, step: int) -> tuple[bool, bool]:
        bar, counts, before = self._bar(), self._counts, self._counts.done
        # A bar that is shown is followed until it closes, in case the job has kept its method.
        self._followed = followed = bar is not None and not bar.disable
        if self._unhooked:
            self._unhooked, counts.lap = False, (monotonic(), counts.lap[1])
        if type(bar) is self._subclass:
            object.__setattr__(bar, "__class__", self._own)
        if bar is not None:
            counts.read(bar)
        if counts.done > before:
            counts.moved_at = step
        return counts.done > before, followed


def _subclass(own: type, update: Any) -> type | None:
    """Return a class like `own` with another `update`, unless that would run the job's code."""
    if type(own) is not type or any("__init_subclass__" in vars(c) for c in own.__mro__[:-1]):
        return None

    def new(_: type, *args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs)  # A bar that is made by `type(bar)(...)` needs the hook.

    def reduce(bar: Any, protocol: int) -> Any:
        object.__setattr__(bar, "__class__", own)  # A copy or a pickle must have the real class.
        return bar.__reduce_ex__(protocol)

    names = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"update": update, "__new__": new, "__reduce_ex__": reduce}
    return type(own.__name__, (own,), {**names, **methods, "__slots__": ()})
