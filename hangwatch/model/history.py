"""The history of a user's jobs: the record that each run leaves, and what the records add up to."""

from collections.abc import Iterable, MutableMapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hangwatch.model.steps import Trend

HISTORY_FORMAT = 1
MAX_FAULTS = 64  # in one record, which keeps the latest
_MAX_PLACES = 8  # of one fault

Outcome = Literal["finished", "hung", "crashed", "interrupted", "unknown"]
# A hang holds the job up, a crash ends it, and an advisory fault, such as a slowdown, does neither.
Effect = Literal["hang", "crash", "advisory"]
UnixTime = Annotated[float, Meta(ge=0, le=2**33)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]

# What a job's time is spent on.
USES = ("training", "startup", "checkpoints", "shutdown", "stalls", "slowness")
_USE_OF_PHASE = {
    "startup": "startup",
    "data": "startup",
    "checkpoint": "checkpoints",
    "shutdown": "shutdown",
}


class Place(Struct, frozen=True, gc=False):
    """A line of the user's code, without its text."""

    file: str
    line: int
    function: str | None = None


class Fault(Struct, kw_only=True, omit_defaults=True):
    """What the history keeps of an incident. Its words are left out, since they quote the code."""

    kind: str
    effect: Effect
    time: UnixTime
    open: bool = False  # The job has not got past it.
    places: list[Place] = []
    bad_nodes: list[str] = []


class Run(Struct, kw_only=True, omit_defaults=True):
    """The record of one run of a job. A restart or a requeue is another run. It only gains fields.

    Unlike `job.json`, it is small, and it is also kept for a healthy job.
    """

    format: int
    id: str
    job: str  # the scheduler's id, or else the pid of the wrapper or node daemon
    scope: str  # within which `job` is unique, such as a cluster
    host: str  # the node that wrote the record
    started: UnixTime
    updated: UnixTime
    outcome: Outcome
    ended: bool = False  # False while it runs, or if hangwatch died with it
    script: str | None = None
    ranks: Annotated[int, Meta(ge=0, le=2**31)] = 0
    hosts: list[str] = []
    gpu_s: dict[str, Amount] = {}  # by use, counting one GPU for each rank
    faults: list[Fault] = []
    meeting: str = ""  # the same on all its nodes, but also in other jobs with the same address
    witness: bool = False  # This only tells of the loss of the head node, which has the record.


class JobSummary(Struct, kw_only=True):
    """A job with all its runs. Its outcome is that of the last one."""

    job: str
    outcome: Outcome
    ranks: int
    script: str | None
    started: float
    updated: float
    runs: int
    hangs: int
    gpu_hours: float
    hosts: list[str]
    bad_nodes: list[str]


class PlaceSummary(Struct, kw_only=True):
    """A line at which jobs have hung."""

    file: str
    line: int
    function: str | None
    count: int  # of hangs
    jobs: int
    last: float


class NodeSummary(Struct, kw_only=True):
    """How many jobs a node has run, and how many of those have blamed it."""

    host: str
    jobs: int
    blamed: int
    expected: float  # if the blame fell on nodes by chance
    suspect: bool


class Overview(Struct, kw_only=True):
    """What `hangwatch history` shows. `--json` prints it as it is, so it only gains fields."""

    format: int = HISTORY_FORMAT
    jobs: list[JobSummary]  # the oldest first
    outcomes: dict[Outcome, int]
    gpu_hours: dict[str, float]  # by use
    places: list[PlaceSummary]  # the most frequent first
    nodes: list[NodeSummary]  # the suspects first, and then the most blamed
    too_few_to_tell: bool  # No node is a suspect, but that says little.
    exclude: str | None  # the option that keeps a Slurm job off the suspects


def effect_of(crashed: bool, advisory: bool) -> Effect:
    return "advisory" if advisory else "crash" if crashed else "hang"


def places_of(suspects: Iterable[tuple[int | None, bool, Place]]) -> list[Place]:
    """Return the distinct places of suspects, given each one's rank and whether it is a child.

    A rank whose child is stuck only waits for that child, so its own place is left out.
    """
    found = list(suspects)
    parents = {rank for rank, is_child, _ in found if is_child}
    kept = (place for rank, is_child, place in found if is_child or rank not in parents)
    return list(dict.fromkeys(kept))[:_MAX_PLACES]


def use_of(phase: str) -> str:
    return _USE_OF_PHASE.get(phase, "training")


def reassign(gpu_s: MutableMapping[str, float], amount: float, phase: str, use: str) -> None:
    """Move time that was counted as the work of `phase` to another use. The total stays the same.

    The ranks may have been in different phases, so the other kinds of work make up any shortfall.
    """
    for source in (use_of(phase), *USES[:4]):
        if (moved := min(amount, gpu_s.get(source, 0.0))) > 0:
            gpu_s[source] -= moved
            gpu_s[use] = gpu_s.get(use, 0.0) + moved
            amount -= moved


def excess_s(trend: Trend) -> float:
    """Return how much of each slow step is lost."""
    if trend.before is not None:
        lost_s = trend.now.length_s - trend.before.length_s
    else:
        lost_s = cause.cost_s if (cause := trend.loss or trend.lag) else 0.0
    return max(0.0, min(lost_s, trend.now.length_s))


def lost_s(trend: Trend, last_step: int) -> float:
    """Return the time that the slow steps have lost, from the first of them up to `last_step`."""
    return excess_s(trend) * (last_step - (trend.since or trend.now.first_step) + 1)
