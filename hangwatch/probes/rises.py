"""Follows error counters, and dates the rises that exceed what sound hardware shows."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

_EPISODE_S = 120.0  # After this long without errors, the next ones are a new episode.


class Tolerance(NamedTuple):
    """A counter may rise `rises` times within `period_s`. By default any rise is abnormal."""

    rises: int = 0
    period_s: float = 1.0


class Rise(NamedTuple):
    """How far a counter has risen since its first reading, and when its last episode was."""

    by: int
    age_s: float
    first_age_s: float


class _Counter:
    def __init__(self, value: int, now: float) -> None:
        self.value, self.read_at = value, now
        self.risen = 0
        self.recent = 0.0  # the rises that the tolerance has not yet made up for
        self.episode: tuple[float, float] | None = None  # its last and its first abnormal rise


class RiseLog(Generic[K]):
    """Follows counters by their keys. One that falls has been reset, which is no error."""

    def __init__(self, tolerance: Callable[[K], Tolerance]) -> None:
        self._tolerance = tolerance
        self._counters: dict[K, _Counter] = {}

    def update(self, readings: Mapping[K, int]) -> None:
        """Note the present values. Leave out those that could not be read."""
        now = time.monotonic()
        for key, value in readings.items():
            if key not in self._counters:
                self._counters[key] = _Counter(value, now)
            counter = self._counters[key]
            if value > counter.value or counter.recent:
                self._note_rise(counter, max(0, value - counter.value), self._tolerance(key), now)
            counter.value, counter.read_at = value, now

    def _note_rise(self, counter: _Counter, by: int, tolerance: Tolerance, now: float) -> None:
        forgiven = (now - counter.read_at) * tolerance.rises / tolerance.period_s
        counter.recent = max(0.0, counter.recent + by - forgiven)
        counter.risen += by
        if counter.recent > tolerance.rises:
            last, first = counter.episode or (now, now)
            counter.episode = (now, first if now - last < _EPISODE_S else now)
            counter.recent = tolerance.rises

    def abnormal(self) -> dict[K, Rise]:
        """Return the counters that have ever risen by more than their tolerance."""
        now = time.monotonic()
        return {
            key: Rise(counter.risen, now - counter.episode[0], now - counter.episode[1])
            for key, counter in self._counters.items()
            if counter.episode
        }
