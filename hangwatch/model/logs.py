"""What a job's log tells: its lines that bear on a failure, as typed clues."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.calls import Rank
from hangwatch.model.ranks import Error

ClueKind = Literal[
    "seen",  # the log holds output of this rank, or mentions it
    "size",  # the job has at least `size` ranks
    "start",  # a launcher has begun a run
    "timeout",  # the rank gave up on a call
    "counts",  # how many calls of a group the rank has enqueued and completed
    "call site",  # the stack of the call that timed out, as that of its one entry in `errors`
    "lost",  # the rank's connection to a peer broke
    "awaited",  # the rank waited for `ranks`, which are numbered within a group
    "unfinished",  # by the desync report, `ranks` are still inside the oldest call
    "error",  # a traceback, or a CUDA error
    "cut",  # the rank began a traceback, whose end is missing
    "exit",  # a launcher says that a process has ended
    "stop",  # a launcher ends the remaining processes, because one has failed
    "outside",  # a scheduler, a user or a signal ends the job; `detail` is the reason
    "oom",  # the host ran out of memory
    "node",  # the node `host` has failed
    "node gone",  # the same, but the job may live on without it
    "port",  # the network port `detail` of `host` has gone down (status 1) or come up (0)
    "network",  # a transfer to the address `detail` has failed
    "hidden",  # lines of other ranks are missing here
]
DEFAULT_GROUP = "0"


class Quote(Struct, frozen=True, gc=False):
    """One line of a log, without its colours. Lines are numbered as by `grep -n`."""

    file: str
    line: int
    text: str

    def precedes(self, other: "Quote") -> bool:
        """Return whether this line comes first. Lines of different files have no order."""
        return self.file == other.file and self.line < other.line


class Clue(Struct, omit_defaults=True, gc=False):
    """One fact from a log. None and the empty string mean that the line does not tell."""

    kind: ClueKind
    quote: Quote
    rank: Rank | None = None  # always in the world
    host: str = ""
    pid: int | None = None
    launcher: str = ""  # that wrote the line
    group: str = ""  # its name, which is the same on all its members
    group_rank: Rank | None = None
    seq: int | None = None
    op: str = ""
    elements: int | None = None
    enqueued: int | None = None
    completed: int | None = None
    size: Rank | None = None
    ranks: tuple[Rank, ...] = ()
    status: int | None = None  # negative for a signal
    detail: str = ""
    errors: tuple[Error, ...] = ()  # a chain of exceptions, the earliest first
    # Whether the error ended its process. "maybe" is for a traceback that reaches the top of the
    # script, which the script may also have printed itself.
    fatal: Literal["yes", "maybe", "no"] = "no"
    first: bool = False  # the launcher holds this for the first failure


class Silence(Struct, frozen=True):
    """The time between a job's last output and its end from outside."""

    last: Quote
    duration_s: float
    pauses_s: tuple[float, ...]  # between its last few lines
    may_be_zone: bool = False  # it is whole hours, by two clocks that may differ by as much


class Log(Struct, frozen=True, omit_defaults=True):
    """The last run in the logs of one job."""

    files: tuple[str, ...]
    clues: tuple[Clue, ...] = ()  # file by file, in the order of their lines
    size: Rank = 0  # the job has at least this many ranks
    progress: tuple[Quote, ...] = ()  # of each file, the last line that shows the job at work
    last_line: Quote | None = None
    silence: Silence | None = None
    earlier: Quote | None = None  # where the run before this one ended
    dumps: str = ""  # the folder whose Flight Recorder dumps are in the same snapshot
