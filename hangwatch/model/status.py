"""The state of a running job. `hangwatch status --json` prints these as they are."""

from typing import Literal

from msgspec import Struct

from hangwatch.model import StackGroup

# The most unusual states come first.
RankWord = Literal[
    "suspect",
    "failed",
    "lost",
    "missing",
    "awaited",
    "exited",
    "quiet",
    "waiting",
    "running",
    "idle",
]
ActorWord = Literal["suspect", "awaited", "quiet", "waiting", "running", "idle"]
JobWord = Literal["starting", "running", "waiting", "quiet", "hung", "suspended", "unknown"]


class Row(Struct, kw_only=True):
    """Ranks in the same state. A pair is the least and the most among them; None is unknown."""

    state: RankWord
    ranks: list[int]
    hosts: list[str] = []
    step: tuple[int, int] | None = None
    phase: str | None = None
    call: str | None = None  # the last collective
    call_number: tuple[int, int] | None = None
    since_progress_s: tuple[float, float] | None = None
    gpus: list[int] = []  # their indexes on their nodes
    gpu_percent: tuple[int, int] | None = None
    place: str | None = None
    bar: str | None = None
    awaits_gpu: bool = False  # They are known to wait for their own GPUs.


class WorldStatus(Struct, kw_only=True):
    """The state of one world, with a row for each set of similar ranks."""

    size: int
    state: JobWord
    summary: str
    step: int
    step_s: float | None = None
    data_s: float | None = None  # a step's wait for data
    stall_s: float = 0.0  # since the last progress of any rank
    hung_in_s: float | None = None  # if nothing moves until then
    rows: list[Row] = []

    def ranks_in(self, state: RankWord) -> list[int]:
        """Return the ranks that are in this state."""
        return [rank for row in self.rows if row.state == state for rank in row.ranks]


class ActorRow(Struct, kw_only=True):
    """Processes of a Ray job that have the same name, and do the same."""

    name: str  # such as "driver", "actor Rollout" or "task score"
    state: ActorWord
    processes: list[tuple[str, int]] = []  # each one's host and pid
    ranks: list[int] = []  # of those that have joined a process group
    task: str | None = None  # the method that they run
    place: str | None = None
    waits_for: str | None = None
    bar: str | None = None
    since_progress_s: float = 0.0


class Notice(Struct):
    """The summary of an incident."""

    kind: str
    headline: str
    hangs: bool
    resolved: bool
    path: str | None
    open: bool = False  # not resolved, and its ranks still run


class Status(Struct, kw_only=True):
    """The state of a whole job."""

    job: str
    host: str
    out: str | None = None
    script: str | None = None
    running_s: float | None = None
    state: JobWord
    worlds: list[WorldStatus] = []
    incidents: list[Notice] = []
    notes: list[str] = []
    actors: list[ActorRow] = []
    summary: str = ""  # why a Ray job as a whole is in its state


class Dump(Struct):
    """One world's merged stacks."""

    size: int
    stacks: list[StackGroup]
    unknown: list[str]
    ray_processes: int = 0  # how many there are, if these are the stacks of a Ray job
