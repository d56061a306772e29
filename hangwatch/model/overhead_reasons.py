"""The reason for a finding that names what takes the time. See `diagnosis/overheads.py`."""

from hangwatch.model.reasons import Ranks, SlowSteps
from hangwatch.model.steps import OverheadKind


class TimeLost(SlowSteps, frozen=True):
    """Ranks lose their time to compiling, to garbage or to a thread that holds the GIL."""

    kind: OverheadKind
    ranks: Ranks
    everyone: bool  # These are all the ranks of the world.
    cost_s: float  # in an average step
    own_share: float  # of a usual suspect's time, by its samples
    detail: str  # the compiler's reason, or the thread's name; empty if unknown
    explicit: bool  # The place is a call of `gc.collect()`.
