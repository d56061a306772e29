"""The types that every part shares: what is known of a rank, and what is concluded from it."""

from __future__ import annotations

from itertools import chain, islice, starmap
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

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
MAX_RANKS = 2**20

# What is decoded is held to these, so that no message and no journal can ask for endless work.
Rank = Annotated[int, Meta(ge=0, le=MAX_RANKS)]
Size = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    file: str
    line: int | None
    function: str
    user: bool = False
    code: str | None = None


Stack = tuple[Frame, ...]  # outermost first


class Channel(Struct, frozen=True, gc=False):
    """One sequence of calls that its members must make alike."""

    key: str
    # A group's collectives; the messages from one rank to another; a rank's receives from any
    # source; the calls of init_process_group; those of new_group.
    kind: Literal["group", "pair", "any", "init", "setup"]
    label: str
    backend: str
    runs: tuple[tuple[Rank, Rank, Size], ...]
    epoch: int
    timeout_s: Seconds | None

    @property
    def members(self) -> list[int]:
        return list(islice(chain.from_iterable(starmap(range, self.runs)), MAX_RANKS))

    @property
    def size(self) -> int:
        return sum(map(len, starmap(range, self.runs)))


class Count(Struct, array_like=True, gc=False):
    channel: Channel
    issued: int
    settled: bool = False  # every call is known to have returned
    distrusted: bool = False  # it cannot be compared, as after a CUDA graph's capture
    marks: tuple[int, ...] = ()  # digests of the calls; see the journal's layout


class Call(Struct, frozen=True, omit_defaults=True, gc=False):
    channel: str
    seq: int
    op: str
    step: int = 0
    site: Stack = ()  # the user's frame, then the library frame that made the call
    elements: int | None = None
    dtype: str | None = None
    root: int | None = None  # or the peer, as a rank of the world
    reduce_op: str | None = None
    flaw: str | None = None  # how it contradicts itself


class Bar(Struct, frozen=True):
    label: str
    n: int
    total: int
    left_s: Seconds


class RankHeartbeat(Struct, omit_defaults=True, kw_only=True):
    """A rank's heartbeat. It gives ages, not times, since the nodes' clocks may differ."""

    id: str
    host: str
    pid: int
    key: str | None = None  # shared by the ranks of one launch; None for a script on its own
    rank: Rank = 0
    size: Size = 1
    asked: tuple[str, int] | None = None  # the address and rank given to init_process_group
    epoch: int = 0  # default groups made so far
    step: int = 0
    phase: str = "startup"
    timeout_s: Seconds | None = None  # from hangwatch.phase()
    progress_age_s: Seconds = 0.0
    call_age_s: Seconds | None = None
    active_age_s: Seconds | None = None
    counts: list[Count] = []
    place: Frame | None = None  # all that is left of a rank whose node is lost
    last_call: tuple[str, str, int] | None = None  # its channel's key, its op and its number
    gpu: tuple[int, int | None] | None = None  # its index and its utilisation
    loaded_at: int = 0  # when the newest checkpoint that it has read was written
    bar: Bar | None = None
    frameworks: list[str] = []
    compiling: bool = False
    communicating: bool = False
    shadowing: bool = False
    broken: bool = False  # its counts prove nothing
    recovers: bool = False
    aside: bool = False  # a script of its own, in the background of a shell that has other work
    short: bool = False  # it has left with its planned steps not made
    left: bool = False  # its script is over
    failed: bool = False  # by an exception, a status other than 0, or a signal
    dead: bool = False
    replaceable: bool = False  # dead, but the shell that ran it may yet start the real rank

    @property
    def quiet_s(self) -> float:
        """The time since it last made progress or a call."""
        if self.call_age_s is None:
            return self.progress_age_s
        return min(self.progress_age_s, self.call_age_s)


class Error(Struct, frozen=True):
    text: str
    stack: Stack = ()
    causes: tuple[str, ...] = ()


class Step(Struct, array_like=True, gc=False):
    number: int
    series: int  # 0, or which progress bar has counted it
    length_s: Annotated[float, Meta(ge=1e-9, le=1e12)]
    data_s: Seconds = 0.0
    workers: int = 0  # of the loader
    # Some of its collectives, each as a number that like ranks share, and when the rank
    # came to it, on its node's clock.
    arrivals: list[tuple[int, Seconds]] = []


class Share(Struct, frozen=True, array_like=True):
    """The part of a process's time that it spends at a line."""

    frame: Frame
    share: float
    communicating: bool
    fetching: bool
    pid: int | None  # a worker's


class Period(Struct):
    own: list[Share]
    workers: list[Share]
    vitals: dict[str, float]


class Sighting(Struct, frozen=True, array_like=True):
    """The latest steps in which a rank was sampled at one place."""

    frame: Frame | None  # None outside the user's code
    communicating: bool
    fetching: bool
    steps: tuple[tuple[int, int], ...]  # each one's number, and its count of samples
    trailing: bool = False  # after the last collective of the step before


class Parts(Struct, frozen=True):
    """A typical step of a period."""

    first_step: int
    last_step: int
    length_s: float
    data_s: float


class Lag(Struct, frozen=True):
    ranks: list[int]
    fixed: bool  # the same ranks are late in every step
    cost_s: float
    share: float
    steps: int
    turns: dict[int, list[int]] = {}  # where it is not fixed: by step, the ranks that were late


class Trend(Struct, frozen=True):
    now: Parts
    before: Parts | None  # None where the steps have not grown
    since: int | None
    lag: Lag | None
    sampled_from: int | None = None  # an earlier first step, where `now` is over too soon

    @property
    def periods(self) -> list[tuple[int, int]]:
        """The first and last steps whose samples show the healthy time, and the present."""
        now = (
            min(self.now.first_step, self.sampled_from or self.now.first_step),
            self.now.last_step,
        )
        return [(self.before.first_step, self.before.last_step) if self.before else now, now]


class Shortfall(Struct, frozen=True):
    done: int
    total: int
    source: Literal["bar", "max_steps"]
    loop: Frame


class Ending(Struct, omit_defaults=True):
    """How a rank left its script, or died in it."""

    how: Literal["exception", "sys.exit", "exit", "os._exit", "return", "signal", "unknown"]
    age_s: float
    phase: str
    status: int | None = None
    signal: int | None = None
    stack: Stack = ()
    error: Error | None = None
    shortfall: Shortfall | None = None  # its data ran out


class Awaited(Struct, frozen=True):
    text: str  # as in "it waits for ..."
    kind: Literal["lock", "build", "pipe", "socket", "stdin", "file", "child"]
    holders: tuple[int, ...] = ()  # pids on the same host


class Thread(Struct, omit_defaults=True):
    name: str
    stack: Stack
    main: bool = False
    daemon: bool | None = None
    awaited: Awaited | None = None
    handling: Error | None = None  # the exception whose except or finally block it is in


class Process(Struct, omit_defaults=True):
    pid: int
    name: str = ""
    parent: int | None = None
    state: Literal["running", "sleeping", "disk", "stopped", "dead"] = "sleeping"
    python: bool = True
    source: Literal["agent", "py-spy", "faulthandler"] | None = None  # of the threads
    threads: list[Thread] = []
    last_place: Stack = ()
    holds_gil: bool = False
    native: bool = False  # its stacks have their C frames
    awaited: Awaited | None = None  # as far as /proc tells without a stack

    @property
    def main(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.main), None)

    @property
    def stack(self) -> Stack:
        """The main thread's stack, or else its last recorded place."""
        return self.main.stack if self.main else self.last_place

    @property
    def awaits(self) -> Awaited | None:
        return (self.main.awaited if self.main else None) or self.awaited


class Gpu(Struct, omit_defaults=True):
    """What NVML says of a rank's GPU. None is unknown."""

    uuid: str
    index: int
    guessed: bool = False  # from the rank's variables, since it has not said which GPU it uses
    utilisation: int | None = None
    clock_mhz: int | None = None
    power_w: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    throttled: list[str] = []
    ecc_errors: int | None = None  # uncorrected, since the job began
    xids: list[int] = []
    lost: bool = False


class RankState(Struct, omit_defaults=True):
    beat: RankHeartbeat
    process: Process
    calls: list[Call] = []  # oldest first
    children: list[Process] = []
    ending: Ending | None = None
    # By channel, how many of its last calls are enqueued and not complete. None is unknown.
    outstanding: dict[str, int | None] = {}
    gpu: Gpu | None = None
    no_gpu_because: str | None = None
    periods: list[Period] = []  # the healthy one and the present, where they were asked for
    sightings: list[Sighting] = []  # along with the periods
    thread_error: tuple[str, Error] | None = None  # the last thread that an exception ended
    thread_error_age_s: float = 0.0
    abridged: bool = False  # one of very many that stand alike: only its last call was fetched

    @property
    def in_flight(self) -> bool | None:
        """Whether a GPU collective is enqueued and not complete."""
        if any(self.outstanding.values()):
            return True
        return None if not self.outstanding or None in self.outstanding.values() else False


class Stall(Struct, frozen=True):
    """A deadline that has passed."""

    ranks: tuple[int, ...]
    stalled_for_s: float
    timeout_s: float
    explicit: bool = False
    looping: bool = False  # collectives go on, and nothing else does


class Lost(Struct, omit_defaults=True):
    """A node that has stopped answering."""

    name: str
    silent_s: float
    beats: list[RankHeartbeat] = []  # its last ones, where they are known
    coincides: bool = False  # the other ranks came to a stop just as it fell silent


class Absence(Struct, omit_defaults=True):
    """Nodes that the others wait for, and that have never been heard."""

    names: list[str]  # as far as a list names them
    arrived: list[str]
    expected: int | None = None  # None where only the head node could count them


class Snapshot(Struct, omit_defaults=True):
    """Everything that a verdict rests on."""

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
    offline: bool = False  # from dumps, which hold calls and nothing else

    @property
    def beats(self) -> dict[int, RankHeartbeat]:
        return {rank: state.beat for rank, state in self.ranks.items()}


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
