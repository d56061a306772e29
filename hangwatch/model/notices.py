"""What the coordinator tells the user apart from verdicts. `report/notices.py` words these."""

from msgspec import Struct

from hangwatch.model import Bar, Frame, Kind
from hangwatch.model.calls import OverBudget
from hangwatch.model.steps import OverheadKind


class NodesSilent(Struct, frozen=True):
    """Nodes that run ranks have stopped answering."""

    names: list[str]
    silent_s: float


class NodeReturned(Struct, frozen=True):
    """A node that had stopped answering answers again."""

    name: str


class TooManyNodes(Struct, frozen=True):
    """Further nodes are refused."""

    limit: int


class RanksUnwatched(Struct, frozen=True):
    """Ranks have joined the process group, but no relay reports them."""

    ranks: set[int]
    wrong_key: bool  # A relay has tried to connect with another key.


class RerunFromStart(Struct, frozen=True):
    """A job that was restarted after a hang is training without having loaded a checkpoint."""

    last_step: int  # of the run before


class GroupTimeoutAhead(Struct, frozen=True):
    """A process group's own timeout is about to end a job in which a rank is still working."""

    rank: int
    bar: Bar | None  # the rank's progress bar, which shows that it will finish too late
    waiters: tuple[int, ...]
    left_s: float
    timeout_s: float
    default_group: bool
    frameworks: list[str]


class AtDebugger(Struct, frozen=True):
    """A person is at a debugger in a rank, so the job's clock is paused."""

    rank: int
    debugger: str
    place: Frame | None


class BusyPastTimeout(Struct, frozen=True):
    """Ranks have passed their timeout, and only their activity puts off the verdict."""

    ranks: tuple[int, ...]
    place: Frame | None
    last_seen: bool  # They may have gone on from `place` since.
    others: tuple[int, ...]  # further such ranks, which are not known to be at `place`
    waiters: tuple[int, ...]
    stalled_for_s: float
    left_s: float  # until they count as hung, if they stay busy


class WorkUnseen(Struct, frozen=True):
    """A Ray job has waited past its timeout for work that no watched process runs."""

    name: str


class CannotJudge(Struct, frozen=True):
    """A job has worked for a whole `auto` timeout without a step that hangwatch can see."""

    worked_s: float


JobWarning = (
    AtDebugger
    | BusyPastTimeout
    | CannotJudge
    | WorkUnseen
    | NodesSilent
    | NodeReturned
    | TooManyNodes
    | RanksUnwatched
    | RerunFromStart
    | GroupTimeoutAhead
)


class HangResolved(Struct, frozen=True):
    """Every rank that the hang held up has moved again."""

    after_s: float


class TrendResolved(Struct, frozen=True):
    """The steps are as quick as they were before a slowdown or a straggler."""

    kind: Kind


class HandedOver(Struct, frozen=True):
    """The head node's coordinator watches this node again, which ends the node's own incident."""


class EndedUnresolved(Struct, frozen=True):
    """The ranks ended while the hang was open."""


class ActionDue(Struct, frozen=True):
    """The hang is certain enough to end the job. With the action `report`, it is left to run."""

    action: str


class EndingRanks(Struct, frozen=True):
    """`kill-ranks` is due, and ends the hung world's ranks and the suspects."""

    found: bool  # There are none while the launchers still wait for each other.
    in_ray: bool = False


IncidentNote = HangResolved | TrendResolved | HandedOver | EndedUnresolved | ActionDue | EndingRanks


class StepTimes(Struct, frozen=True):
    """How long a job's steps took. The mean and the losses leave out the warm-up."""

    start_s: float | None  # None if all the early steps compiled
    end_s: float
    mean_s: float | None = None
    lost: dict[OverheadKind, float] = {}  # shares of the time in steps


class OutOfSight(Struct, frozen=True):
    """The parts of a job that hangwatch could not watch, and so cannot call healthy."""

    training: bool = False  # No step, batch or process group was seen.
    unjudged: bool = False  # It has worked for a long time without visible steps.
    ranks: tuple[int, ...] = ()  # that joined the process group, but that no relay reported
    left_running: int = 0  # the ranks that the command has left behind
    ray_workers: bool = False  # A driver has given Ray work, and no worker has reported.
    actors: int = 0  # that the job has created, and that no relay reported


class ClosingSummary(Struct, frozen=True):
    """The figures that are printed when a job ends."""

    steps: int
    size: int  # This is 0 for a Ray job that never made a process group.
    phases_s: dict[str, float]
    incidents: list[Kind]
    step_times: StepTimes | None
    # These are shares of the time in steps. None means that nothing was measured.
    data_share: float | None
    waiting_share: float | None
    unhooked: tuple[str, ...] = ()  # the ops that any rank has left to Flight Recorder
    over_budget: OverBudget | None = None  # of the rank on which the hook cost most
    out_of_sight: OutOfSight = OutOfSight()
