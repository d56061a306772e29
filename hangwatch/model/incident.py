"""The incident: a verdict in words, as it is saved and shown. Its format only gains fields."""

from typing import Literal

from msgspec import Struct, field

from hangwatch.model.calls import Runs, Stack

Kind = Literal[
    "missing_rank",
    "lagging_rank",
    "collective_mismatch",
    "deadlock",
    "rank_exited",
    "node_lost",
    "communication_stall",
    "all_stalled",
    "slowdown",
    "straggler",
    "early_exit",
]
INCIDENT_FORMAT = 1


class ReportedSuspect(Struct, kw_only=True):
    """A suspect as the incident shows it. None is unknown."""

    rank: int | None
    host: str | None = None
    pid: int | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    code: str | None = None
    process: str = "rank"  # or which child of the rank's it is
    verb: str = "is at"  # what it did at the place
    details: list[str] = []


class CallTable(Struct):
    """A table of calls, in words. Within a cell, a tab separates a call from its place.

    The fields from `shape` on repeat as data what the words say. Older incidents lack them.
    """

    title: str
    columns: list[str]
    rows: list[list[str]]
    marked: int | None = None  # the index of the row that matters
    # sides: a column for each side, and a row for each call. cycle: a row for each wait.
    shape: Literal["sides", "cycle"] | None = None
    channel: str | None = None  # for sides, the key of the channel
    seq: int | None = None  # for sides, the number of the marked call
    column_ranks: list[Runs] = []  # for sides, the ranks that each of `columns` names
    row_ranks: list[Runs] = []  # for a cycle, the ranks that wait in each of `rows`


class StackGroup(Struct):
    """A stack that some ranks, or threads or children of theirs, have in common."""

    who: str
    state: str
    stack: Stack
    main: bool = True  # a main thread
    notable: bool = True  # shown on stderr, and not only in the files
    ranks: Runs = ()  # the ranks that `who` names; older incidents lack it


class Incident(Struct, kw_only=True):
    """One fault of one world, as `incident-0001.json` holds it."""

    kind: Kind
    phase: str
    proven: bool = False
    headline: str
    suspects: list[ReportedSuspect]
    step: int | None = None
    crashed: bool = False  # the job is ending by itself, and does not hang
    # The job neither hangs nor fails, so nothing is done about it.
    advisory: bool = field(default=False, name="silent")
    waiting: list[int] = []
    calls: CallTable | None = None
    parting: CallTable | None = None  # the earlier call at which the ranks diverged
    evidence: list[str] = []
    stacks: list[StackGroup] = []
    unknown: list[str] = []
    advice: list[str] = []
    bad_nodes: list[str] = []  # the hosts that the evidence blames, rather than the code
    format: int
    world: int
    resolved: bool = False
    time: str = ""
    stalled_for_s: float | None = None
    notes: list[str] = []
