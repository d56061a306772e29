"""Training steps, and the measurements that explain why they have grown slower."""

from typing import Annotated, Literal
from zlib import crc32

from msgspec import Meta, Struct

from hangwatch.model.calls import Frame, Seconds

_Count = Annotated[int, Meta(ge=0, le=2**53)]

# What can take a rank's time apart from its work: compiling, collecting garbage, and other threads
# that hold the GIL.
OverheadKind = Literal["compile", "gc", "gil"]

CALL_BITS = 20  # A call's number is combined with its channel's code, shifted by this many bits.


def channel_code(key: str, role: str = "") -> int:
    """Return a number for a channel that is the same on all its members with this role."""
    return crc32(f"{key} {role}".encode())


class GroupWait(Struct, frozen=True, array_like=True, gc=False):
    """How often a rank's GPU was sampled inside the collectives of one group."""

    channel: int  # its code
    inside: _Count  # since the job began
    peak: _Count  # the most of the recent samples that any one call of a step has had
    position: _Count  # of that call among the group's calls in a step, from 0


class GpuWaits(Struct, frozen=True, array_like=True, gc=False):
    """Running totals of the samples of a rank's GPU. They need torch's start events."""

    samples: _Count
    inside: _Count  # any collective
    recent: _Count  # how many samples the peaks are taken from
    groups: tuple[GroupWait, ...]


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
    gpu: GpuWaits | None = None  # Only one of the steps in a heartbeat has it.
    compile_s: Seconds = 0.0  # estimated from samples
    gc_s: Seconds = 0.0
    # Where no hook times the arrivals: a group's code, and the share of the rank's recent samples
    # in which it waited for a call.
    waiting: tuple[int, Annotated[float, Meta(ge=0, le=1)]] | None = None


class Share(Struct, frozen=True, array_like=True):
    """The share of a process's time that it spends at one line."""

    frame: Frame
    share: float
    communicating: bool
    fetching: bool
    pid: int | None  # set for a loader worker, and None for the rank itself
    awaits_gpu: bool = False


class Overhead(Struct, frozen=True):
    """One kind of overhead in a rank's samples, and the place where it was seen most."""

    share: float  # of the rank's time
    frames: tuple[Frame, ...]  # the user's innermost, then any of a library
    detail: str  # the compiler's reason, or the name of the thread that holds the GIL


class Period(Struct):
    """A rank's profile over a range of steps: its lines, its workers' lines, and its load."""

    own: list[Share]
    workers: list[Share]
    vitals: dict[str, float]
    overheads: dict[OverheadKind, Overhead] = {}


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


class GpuLag(Struct, frozen=True):
    """What the start events show of ranks whose GPUs reach the collectives late."""

    channel: int  # the code of the group in which the others wait most
    position: int  # of the call in which they wait most, among that group's calls in a step
    own_share: float  # of the time, inside that group's collectives
    others_share: float
    hosts_late: bool  # The ranks' hosts are late too, and so may be the cause.
    explains_growth: bool
    at_least: bool  # The waits may overlap with work, so the cost is that of one call alone.


class Lag(Struct, frozen=True):
    """Ranks that arrive late at collectives, and what that costs the job in each step."""

    ranks: list[int]
    fixed: bool  # the same ranks are late in every step
    cost_s: float
    share: float
    steps: int
    turns: dict[int, list[int]] = {}  # where it is not fixed: by step, the ranks that were late
    gpu: GpuLag | None = None  # None if only the hosts were seen to be late


class Loss(Struct, frozen=True):
    """Time that compiling or collecting garbage keeps adding to the steps."""

    kind: OverheadKind
    ranks: list[int] | None  # None for all of them
    in_turns: bool  # The ranks lose it in different steps, so each waits for all the others.
    cost_s: float  # in an average step
    pauses: int  # how many steps have had one
    pause_s: float  # a typical one
    steps: Parts  # the average step since the first of those


class LongSteps(Struct, frozen=True):
    """Long steps among ordinary ones, which raise the average."""

    count: int
    length_s: float  # of a typical one
    others_s: float  # of the other steps


class Trend(Struct, frozen=True):
    """Steps that have grown slower, or that some ranks hold up, or both."""

    now: Parts
    before: Parts | None  # None where the steps have not grown
    since: int | None
    lag: Lag | None
    sampled_from: int | None = None  # an earlier first step, if `now` has too few samples
    gpus_timed: bool = False  # The ranks' GPUs were compared, by their start events.
    loss: Loss | None = None
    long_steps: LongSteps | None = None  # With this or `loss`, the step times are averages.

    @property
    def ranks(self) -> list[int]:
        """The ranks that stand out so far."""
        found = self.loss or self.lag
        return (found.ranks or []) if found else []

    @property
    def cost(self) -> float:
        """The share of the job's time that is lost."""
        if self.lag is not None:
            return self.lag.share
        return 1 - self.before.length_s / self.now.length_s if self.before else 1.0

    @property
    def periods(self) -> list[tuple[int, int]]:
        """The first and last step of the healthy period, then those of the present one."""
        now = (
            min(self.now.first_step, self.sampled_from or self.now.first_step),
            self.now.last_step,
        )
        return [(self.before.first_step, self.before.last_step) if self.before else now, now]
