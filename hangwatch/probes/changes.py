"""Dates the changes in a probe's readings, so that old errors can be told from new ones."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Ages(NamedTuple):
    """How long ago a value was last seen to change, and how long ago it first was."""

    age_s: float
    first_age_s: float


class ChangeLog(Generic[K, V]):
    """Follows some values by their keys. The first reading of each is its baseline."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.baseline: dict[K, V] = {}
        self.latest: dict[K, V] = {}
        self._clock = clock
        self._times: dict[K, tuple[float, float]] = {}

    def update(self, readings: Mapping[K, V]) -> None:
        """Note the present values. Leave out those that could not be read."""
        now = self._clock()
        for key, value in readings.items():
            self.baseline.setdefault(key, value)
            if self.latest.get(key, value) != value:
                self._times[key] = (now, self._times.get(key, (now, now))[1])
            self.latest[key] = value

    def changed(self) -> dict[K, Ages]:
        """Return the keys whose value has ever changed, even if it has since changed back."""
        now = self._clock()
        return {key: Ages(now - last, now - first) for key, (last, first) in self._times.items()}
