"""The incident: a verdict in words, as it is saved and shown. Its format only gains fields."""

from collections.abc import Iterable
from typing import Literal

from msgspec import UNSET, Struct, UnsetType, field

from hangwatch.model.calls import Runs, Stack, as_runs
from hangwatch.model.suspects import PlaceMeaning, ProcessRole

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
# Revision 1 repeats as typed fields what the words say, so that no reader has to parse them.
# `old_incident.py` fills those fields in when an incident of revision 0 is read.
INCIDENT_REVISION = 1


class NamedRanks(Struct, frozen=True, omit_defaults=True):
    """The ranks that a label such as `ranks 0-1,3` stands for."""

    runs: Runs = ()
    unknown: int = 0  # how many more there are; revision 0 kept only the start of a long list

    @classmethod
    def of(cls, ranks: Iterable[int]) -> "NamedRanks":
        return cls(as_runs(ranks))


class ReportedSuspect(Struct, kw_only=True):
    """A suspect as the incident shows it. None is unknown."""

    rank: int | None
    host: str | None = None
    pid: int | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    code: str | None = None
    process: str = "rank"  # or which child of the rank's it is, or its name under Ray
    verb: str = "is at"  # what it did at the place
    details: list[str] = []
    role: ProcessRole = "rank"  # `process` as data
    name: str = ""  # the name of the process, if its role is "child"
    meaning: PlaceMeaning | None = "current"  # `verb` as data

    @property
    def stands_for_node(self) -> bool:
        """Whether it is a whole node. A process of Ray's has no rank either, but it has a name."""
        return self.rank is None and self.process == "rank"


class TableCell(Struct, frozen=True, omit_defaults=True):
    """A cell of a `CallTable`: a call or a label, and the place of the call if it is known."""

    text: str
    place: str = ""


class CallTable(Struct):
    """A table of calls, in words.

    In `rows`, a tab separates a call from its place. The fields from `shape` on repeat as data
    what the words say.
    """

    title: str
    columns: list[str]
    rows: list[list[str]]
    marked: int | None = None  # the index of the row that matters
    # sides: a column for each side, and a row for each call. cycle: a row for each wait.
    shape: Literal["sides", "cycle"] = "sides"
    cells: list[list[TableCell]] = []  # `rows`, with each call apart from its place
    channel: str | None = None  # for sides, the key of the channel; revision 0 has not kept it
    group: str | None = None  # for sides, the name of the group in which the calls were made
    seq: int | None = None  # for sides, the number of the marked call
    column_ranks: list[NamedRanks] = []  # for sides, the ranks that each of `columns` names
    row_ranks: list[NamedRanks] = []  # for a cycle, the ranks that wait in each of `rows`


class StackGroup(Struct):
    """A stack that some ranks, or threads or children of theirs, have in common."""

    who: str
    state: str
    stack: Stack
    main: bool = True  # a main thread
    notable: bool = True  # shown on stderr, and not only in the files
    ranks: NamedRanks = NamedRanks()  # `who` as data


class OddReading(Struct, frozen=True):
    """Something abnormal about a node. `cause` says whether the verdict rests on it."""

    host: str
    text: str
    cause: bool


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
    odd_readings: list[OddReading] | UnsetType = UNSET  # left out if there are none
    format: int
    revision: int = 0
    world: int
    resolved: bool = False
    time: str = ""
    stalled_for_s: float | None = None
    notes: list[str] = []
