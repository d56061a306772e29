"""Takes the agent's work out of the loop of a bar that moves thousands of times a second.

Such a bar is *hot*. It is followed by a `CatchUp`, which the agent's thread calls on its
next tick, as does the next step. So the moves still count, only later.
"""

from __future__ import annotations

import sys
from itertools import chain, compress, repeat
from time import monotonic
from types import GeneratorType
from weakref import ref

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


def follow_updates(counts: BarCounts) -> CatchUp:
    """Have a bar's `update` only add to its position, and return the catch-up that ends this.

    The hook itself has to stay. Dynamo guards on a bar's class and attributes, and fails if they
    change while it compiles.
    """
    done, counts.hot = counts.done, True

    def catch_up(step: int) -> tuple[bool, bool]:
        counts.hot, counts.lap = False, (monotonic(), counts.lap[1])
        if moved := counts.done > done:
            counts.moved_at = step
        return moved, False

    return catch_up
