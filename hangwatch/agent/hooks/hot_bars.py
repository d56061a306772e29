"""Takes the agent's Python code out of the loop of a bar that moves thousands of times a second.

Such a bar is *hot*. It is followed by a `CatchUp`, which the agent's thread calls on its
next tick, as does the next step. So the moves still count, only later.
"""

from __future__ import annotations

import sys
from itertools import chain, compress, repeat
from weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from ..plans import BarCounts, CatchUp

_unhooked: dict[type, type | None] = {}  # by class of bar


class Tally:
    """Counts the items of a hot loop in C, by using up one of its `ticks` for each."""

    def __init__(self, items: object) -> None:
        self.ticks = repeat(True, sys.maxsize)
        self._items = ref(items)

    def follow(self, counts: BarCounts) -> CatchUp:
        """Return what adds the items from here on to the bar's counts."""
        done, moves = counts.done, counts.moves

        def catch_up(step: int) -> tuple[bool, bool]:
            running = self._items() is not None
            given = sys.maxsize - self.ticks.__length_hint__()
            moved = moves + given > counts.moves
            if moved:
                counts.done, counts.moves, counts.moved_at = done + given, moves + given, step
            return moved, running

        return catch_up


class Loop(chain):  # type: ignore[type-arg]
    """Stands in for tqdm's generator, and gives its items without running any code of its own."""

    _generators: tuple[Generator[Any, Any, Any], ...]

    @classmethod
    def over(cls, first: Any, items: Any, tally: Tally) -> Loop:
        """Make a loop in which `first` yields from `items` until the bar is hot."""
        loop = cls(first, compress(items, tally.ticks))
        loop._generators = (first, items)
        return loop

    def send(self, value: Any) -> Any:
        return next(self) if value is None else self._generators[-1].send(value)

    def throw(self, *error: Any) -> Any:
        return self._generators[-1].throw(*error)

    def close(self) -> None:
        for generator in self._generators:
            generator.close()


def unhook_update(bar: Any, hook: Any, counts: BarCounts) -> CatchUp | None:
    """Give one bar tqdm's own `update` back until the catch-up, if its class allows that.

    The bar gets a subclass for that time. An attribute would make a reference cycle, and the bar
    would no longer close when the job drops it.
    """
    own, weak = type(bar), ref(bar)
    if own.update is not hook:
        return None  # A subclass or a patch has its own.
    if own not in _unhooked:
        _unhooked[own] = _subclass(own, hook.__wrapped__)
    if _unhooked[own] is None:
        return None
    object.__setattr__(bar, "__class__", _unhooked[own])

    def catch_up(step: int) -> tuple[bool, bool]:
        before = counts.done
        if (bar := weak()) is not None:
            object.__setattr__(bar, "__class__", own)
            counts.read(bar)
        if counts.done > before:
            counts.moved_at = step
        return counts.done > before, False

    return catch_up


def _subclass(own: type, update: Any) -> type | None:
    """Return a class like `own` with another `update`, unless that would run the job's code."""
    if type(own) is not type or any("__init_subclass__" in vars(c) for c in own.__mro__[:-1]):
        return None

    def reduce(bar: Any, protocol: int) -> Any:
        object.__setattr__(bar, "__class__", own)  # A copy or a pickle must have the real class.
        return bar.__reduce_ex__(protocol)

    names = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"update": update, "__reduce_ex__": reduce}
    return type(own.__name__, (own,), {**names, **methods, "__slots__": ()})
