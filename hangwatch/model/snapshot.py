"""The snapshot: everything that a verdict rests on, whichever source has read it."""

from typing import Literal, TypeVar

from msgspec import Struct, field

from hangwatch.model.evidence import Evidence
from hangwatch.model.logs import Log
from hangwatch.model.ranks import RankHeartbeat, RankState
from hangwatch.model.steps import Trend

E = TypeVar("E", bound=Evidence)

SNAPSHOT_FORMAT = 1

# What it means if a rank is not in the snapshot. unheard: it or its node has not reported.
# no dump: it left no file. elsewhere: it is not on the one node that was read.
MissingRank = Literal["unheard", "no dump", "elsewhere"]


class Coverage(Struct, frozen=True, omit_defaults=True):
    """What the source of a snapshot can read. The defaults describe a job under hangwatch.

    Rules test these fields and never ask which source it was, so a new source needs no new rules.
    """

    calls: bool = True  # each rank's collectives, and how many it has issued
    stacks: bool = True  # each process's stack at the time of the snapshot
    steps: bool = True  # the training step of each rank, and of each call
    timing: bool = True  # how long each rank has gone without progress
    message_numbers: bool = True  # Otherwise only the unfinished sends and receives are counted.
    samples: bool = False  # stacks and CPU use, sampled repeatedly over some seconds
    log: bool = False  # what the job has printed
    missing_rank: MissingRank = "unheard"
    # Why the rest could not be read. dumps: they record calls alone. no agent: nothing was
    # recording inside the ranks. log: nothing is left of the job but its output.
    limited_by: Literal["dumps", "no agent", "log"] | None = None


DUMP_COVERAGE = Coverage(
    stacks=False,
    steps=False,
    timing=False,
    message_numbers=False,
    missing_rank="no dump",
    limited_by="dumps",
)
ATTACH_COVERAGE = Coverage(
    calls=False,
    steps=False,
    timing=False,
    samples=True,
    missing_rank="elsewhere",
    limited_by="no agent",
)
LOG_COVERAGE = Coverage(
    calls=False, stacks=False, steps=False, timing=False, log=True, limited_by="log"
)


class Stall(Struct, frozen=True):
    """A deadline that has passed for some ranks."""

    ranks: tuple[int, ...]
    stalled_for_s: float
    timeout_s: float
    explicit: bool = False  # the user set the timeout
    looping: bool = False  # collectives go on, and nothing else does


class Lost(Struct, omit_defaults=True):
    """A node that has stopped answering."""

    name: str
    silent_s: float
    beats: list[RankHeartbeat] = []  # its ranks' last heartbeats, if they are known
    coincides: bool = False  # the other ranks stalled just as it stopped answering


class Absence(Struct, omit_defaults=True):
    """Nodes that the others wait for, and that have never reported."""

    names: list[str]  # their host names, if the launcher was given a list of hosts
    arrived: list[str]
    expected: int | None = None  # None where only the head node could count them
    node_ranks: list[int] = []  # their values of --node-rank, if their names are unknown


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """The state of one world at one moment. A saved snapshot gives the same verdict again."""

    world: int
    size: int
    ranks: dict[int, RankState]
    stall: Stall | None = None
    # The ranks whose relay gave no answer.
    unanswered: list[int] = field(default=[], name="silent")
    lost: list[Lost] = []
    absence: Absence | None = None
    homes: dict[int, str] = {}  # for ranks that were never heard, the host that was to run them
    blind: bool = False  # some nodes are known to run, and cannot be heard
    over: bool = False  # the command has ended, though ranks elsewhere may live
    trend: Trend | None = None
    log: Log | None = None
    coverage: Coverage = Coverage()
    evidence: tuple[Evidence, ...] = ()
    # In place of `ranks`, every process of a Ray job, and the ids of those whose wait has stalled.
    actors: list[RankState] = []
    stalled: tuple[str, ...] = ()
    # A factory keeps `omit_defaults` from dropping it. A file without this field has format 0.
    format: int = field(default_factory=lambda: SNAPSHOT_FORMAT)

    @property
    def beats(self) -> dict[int, RankHeartbeat]:
        """Each rank's heartbeat. The dict is built anew on every use."""
        return {rank: state.beat for rank, state in self.ranks.items()}

    @property
    def lost_ranks(self) -> set[int]:
        """The ranks of the nodes that have stopped answering."""
        return {beat.rank for node in self.lost for beat in node.beats}

    def evidence_of(self, kind: type[E]) -> list[E]:
        """Return the evidence of one type."""
        return [item for item in self.evidence if isinstance(item, kind)]
