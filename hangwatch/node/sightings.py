"""A rank's latest samples, each under the step for which it may have made the rank late.

What a rank does after a step's last collective delays it in the next step, so it counts for that.
"""

from collections import Counter, deque
from typing import NamedTuple

from hangwatch.model import Sighting, Step
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder

_KEPT_STEPS = 96
_MAX_PLACES_A_STEP = 16
_MAX_UNPLACED = 1024

# A line of the user's, whether it is communicating, and whether it is fetching a batch.
Spot = tuple[records.FrameRow | None, bool, bool]


class _Sample(NamedTuple):
    at: float
    after: int  # the last step that was over. A script may count in any strides.
    spot: Spot
    trailing: bool = False


class SamplesByStep:
    def __init__(self) -> None:
        self._unplaced: deque[_Sample] = deque(maxlen=_MAX_UNPLACED)
        self._steps: deque[tuple[int, list[tuple[tuple[Spot, bool], int]]]] = deque(
            maxlen=_KEPT_STEPS
        )

    def note(self, at: float, after: int, spot: Spot) -> None:
        self._unplaced.append(_Sample(at, after, spot))

    def note_steps(self, steps: list[Step]) -> None:
        """These are over."""
        for step in steps:
            taken = []
            while self._unplaced and self._unplaced[0].after < step.number:
                taken.append(self._unplaced.popleft())
            if step.arrivals:
                last_call_at = max(at for _, at in step.arrivals)
                while taken and taken[-1].at > last_call_at:
                    self._unplaced.appendleft(taken.pop()._replace(trailing=True))
                # Older ones are from a step that was left out, such as one with a checkpoint.
                taken = [s for s in taken if s.trailing or s.at >= last_call_at - step.length_s]
            if taken:
                counts = Counter((sample.spot, sample.trailing) for sample in taken)
                self._steps.append((step.number, counts.most_common(_MAX_PLACES_A_STEP)))

    def sightings(self, framer: FrameBuilder) -> list[Sighting]:
        steps: dict[tuple[Spot, bool], list[tuple[int, int]]] = {}
        for number, counts in list(self._steps):
            for place, count in counts:
                steps.setdefault(place, []).append((number, count))
        return [
            Sighting(framer.stack([row])[0] if row else None, waits, fetching, tuple(seen), trails)
            for ((row, waits, fetching), trails), seen in steps.items()
        ]
