"""The incident: a verdict in words, as it is saved and shown. Its format only gains fields."""

from typing import Literal

from msgspec import Struct, field

from hangwatch.model.calls import Stack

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


class Suspect(Struct, kw_only=True):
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
    title: str
    columns: list[str]
    rows: list[list[str]]
    marked: int | None = None


class StackGroup(Struct):
    who: str
    state: str
    stack: Stack
    main: bool = True  # a main thread
    notable: bool = True  # shown on stderr, and not only in the files


class Verdict(Struct, kw_only=True):
    kind: Kind
    phase: str
    proven: bool = False
    headline: str
    suspects: list[Suspect]
    step: int | None = None
    crashed: bool = False  # the job is ending by itself, and does not hang
    # The job neither hangs nor fails, so nothing is done about it.
    advisory: bool = field(default=False, name="silent")
    waiting: list[int] = []
    calls: CallTable | None = None
    parting: CallTable | None = None  # where the trouble began, if that is earlier
    evidence: list[str] = []
    stacks: list[StackGroup] = []
    unknown: list[str] = []
    advice: list[str] = []
    bad_nodes: list[str] = []  # those that the evidence blames, rather than the code


class Incident(Verdict, kw_only=True):
    format: int
    world: int
    resolved: bool = False
    time: str = ""
    stalled_for_s: float | None = None
    notes: list[str] = []
