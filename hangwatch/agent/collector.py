"""Times Python's garbage collector, without running any Python code inside it.

A callback written in Python would be where a signal's handler runs after a long collection, and the
collector discards what its callbacks raise. A Ctrl-C would be lost. So this callback is put
together from built-in functions and iterators, which never look for signals.
"""

from __future__ import annotations

import gc
from _operator import sub
from itertools import accumulate, repeat
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class CollectorClock:
    """Adds up the time that all threads of the process spend collecting garbage."""

    def __init__(self) -> None:
        self._values = {"began": monotonic(), "length": 0.0, "total": 0.0}
        self._started = False

    def start(self) -> None:
        """Install the callback, unless that has been done."""
        if self._started:
            return
        self._started = True
        method: Any = type(self.start)  # It binds a first argument, as `functools.partial` would.
        values, now = self._values, iter(monotonic, None)

        def reading(key: str) -> Iterator[float]:
            return map(values.__getitem__, repeat(key))

        def storing(key: str, source: Iterator[float]) -> Iterator[None]:
            return map(values.__setitem__, repeat(key), source)

        on_start = storing("began", now)
        on_stop = zip(
            storing("length", map(sub, now, reading("began"))),
            storing("total", accumulate(reading("length"))),
        )
        # The collector calls `getattr(phases, "start" or "stop", details)`, and the property of
        # that name advances its iterator.
        members = {
            "start": property(method(next, on_start)),
            "stop": property(method(next, on_stop)),
        }
        gc.callbacks.append(method(getattr, type("CollectorPhases", (), members)()))

    @property
    def total_s(self) -> float:
        return self._values["total"]

    def latest(self) -> tuple[float, float]:
        """Return when the latest collection ended, and how long it took."""
        return self._values["began"] + self._values["length"], self._values["length"]
