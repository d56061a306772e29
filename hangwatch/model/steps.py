"""Training steps, and the measurements that explain why they have grown slower."""

from typing import Annotated

from msgspec import Meta, Struct

from hangwatch.model.calls import Frame, Seconds


class Step(Struct, array_like=True, gc=False):
    """One finished training step of one rank."""

    number: int
    series: int  # 0, or which progress bar has counted it
    length_s: Annotated[float, Meta(ge=1e-9, le=1e12)]
    data_s: Seconds = 0.0
    workers: int = 0  # of the loader
    # Some of its collectives: a number that identifies the call on all ranks, and the time at
    # which this rank reached it, on its node's clock.
    arrivals: list[tuple[int, Seconds]] = []


class Share(Struct, frozen=True, array_like=True):
    """The share of a process's time that it spends at one line."""

    frame: Frame
    share: float
    communicating: bool
    fetching: bool
    pid: int | None  # set for a loader worker, and None for the rank itself


class Period(Struct):
    """A rank's profile over a range of steps: its lines, its workers' lines, and its load."""

    own: list[Share]
    workers: list[Share]
    vitals: dict[str, float]


class LineSamples(Struct, frozen=True, array_like=True):
    """The recent steps in which a rank's stack was sampled at one line."""

    frame: Frame | None  # None outside the user's code
    communicating: bool
    fetching: bool
    steps: tuple[tuple[int, int], ...]  # each one's number, and its count of samples
    trailing: bool = False  # after the last collective of the step before


class Parts(Struct, frozen=True):
    """The length of a typical step in a range of steps, and its wait for data."""

    first_step: int
    last_step: int
    length_s: float
    data_s: float


class Lag(Struct, frozen=True):
    """Ranks that arrive late at collectives, and what that costs the job in each step."""

    ranks: list[int]
    fixed: bool  # the same ranks are late in every step
    cost_s: float
    share: float
    steps: int
    turns: dict[int, list[int]] = {}  # where it is not fixed: by step, the ranks that were late


class Trend(Struct, frozen=True):
    """Steps that have grown slower, or that some ranks hold up, or both."""

    now: Parts
    before: Parts | None  # None where the steps have not grown
    since: int | None
    lag: Lag | None
    sampled_from: int | None = None  # an earlier first step, if `now` has too few samples

    @property
    def periods(self) -> list[tuple[int, int]]:
        """The first and last step of the healthy period, then those of the present one."""
        now = (
            min(self.now.first_step, self.sampled_from or self.now.first_step),
            self.now.last_step,
        )
        return [(self.before.first_step, self.before.last_step) if self.before else now, now]
