"""A suspect, and the typed facts that the diagnosis records about it."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.actors import RayKind
from hangwatch.model.calls import Call, Channel, Frame, Location, Stack
from hangwatch.model.ranks import Awaited, Error, Party, RankHeartbeat

# The rank's own process, or which kind of child of the rank's.
ProcessRole = Literal["rank", "loader worker", "worker", "child"]

# What a suspect's place means. Those from "unheard" on are for suspects that have no place.
PlaceMeaning = Literal[
    "current",  # its stack shows it there
    "earlier",  # it made the call in question there, and has moved on
    "last seen",  # it has no stack, and this is its last recorded line
    "last call",  # only its calls are known
    "running",  # it is no Python process, and so has no place
    "raised",
    "died",
    "left",
    "out of data",
    "slow",
    "slow gpu",  # its GPU reaches the call that is made there after the others
    "unheard",  # it has never reported
    "lost",  # it has stopped reporting
    "no dump",
    "exited",
    "awaited",  # a log shows only that others waited for it
    "timed out",  # a log shows only the call in which it did
    "cut off",
]


class RayName(Struct, frozen=True, gc=False):
    """What a process of a Ray job is called, and the task of it that matters."""

    kind: RayKind
    name: str = ""
    label: str = ""
    rank: int | None = None
    task: str = ""

    @classmethod
    def of(cls, beat: RankHeartbeat) -> "RayName":
        """Name a process. A rank that does not use Ray is the driver of its own script."""
        rank, ray = beat.rank if beat.has_rank else None, beat.ray
        return cls(ray.kind, ray.name, ray.label, rank) if ray else cls("driver", rank=rank)


class NumberedCall(Struct, frozen=True, gc=False):
    """Call number `seq` of a channel. `call` is None if no journal holds it any more."""

    channel: Channel
    seq: int
    call: Call | None


class Fact(Struct, frozen=True, tag=True, gc=False):
    """One thing that is known about a suspect. `report/wording/suspects.py` words each kind."""


class InLibrary(Fact, frozen=True):
    """It is inside a library. `frames` are the call that it made, and the innermost frame."""

    frames: Stack


class InState(Fact, frozen=True):
    """What the process is doing, as the kernel or its stack shows it."""

    state: Literal["stopped", "disk", "gil", "awaits loader", "awaits gpu", "busy"]


class WaitsFor(Fact, frozen=True):
    """It is blocked on a lock, a pipe, a socket or a file."""

    awaited: Awaited


class Runs(Fact, frozen=True):
    """It is a child that runs this command."""

    command: str


class Handling(Fact, frozen=True):
    """It is in an `except` or `finally` block for this exception."""

    error: Error


class ThreadDied(Fact, frozen=True):
    """An exception has ended one of its other threads."""

    name: str
    error: Error
    outlived_s: float | None = None  # how long the rank made progress without it, if that was long


class ThreadAt(Fact, frozen=True):
    """Another of its threads, which may be what it waits for, is at this line."""

    name: str
    place: Frame


class WaitStep(Fact, frozen=True):
    """One step of its wait for its own threads, tasks and children. `awaits` is the next party."""

    party: Party
    awaits: Party | None


class ChildFailed(Fact, frozen=True):
    """A child of it has failed. Nothing shows that it waits for that child."""

    child: Party


class InLastThread(Fact, frozen=True):
    """Its place is in a thread that the main thread waits for at exit."""


class InThread(Fact, frozen=True):
    """Its place is in this thread, and not in the main one."""

    name: str


class Polling(Fact, frozen=True):
    """It goes round a loop that only waits or tries again."""


class ChildHeldUp(Fact, frozen=True):
    """A child of it is blocked on `awaited`, or else hangs in the kernel or is stopped."""

    pid: int
    awaited: Awaited | None
    in_kernel: bool


class Called(Fact, frozen=True):
    """It made this call."""

    call: Call


class GpuBetween(Fact, frozen=True):
    """Its GPU has finished the call `after`, and has not started the call `before`."""

    after: NumberedCall | None
    before: NumberedCall | None


class Raised(Fact, frozen=True):
    """This exception ended it."""

    error: Error


class WentOnTo(Fact, frozen=True):
    """Its place is where the trouble began. The hang showed at this one."""

    place: Frame


class CaughtEarlier(Fact, frozen=True):
    """It raised this exception in an earlier step, and went on."""

    error: Error
    step: int


class LeftAfter(Fact, frozen=True):
    """It left its script after catching this exception."""

    error: Error


class StillAlive(Fact, frozen=True):
    """Its script is over but its process is not, perhaps because of the thread named here."""

    thread: str | None


class TimeShare(Fact, frozen=True):
    """It spends this share of its time at its place."""

    share: float
    communicating: bool
    gain: Literal["large", "some", "none"] | None  # None if there is nothing to compare with
    baseline: Literal["past", "peers"]


class SeenWhenLate(Fact, frozen=True):
    """It was sampled at its place more often in the steps in which it was late."""


class Suspect(Struct, frozen=True, gc=False):
    """One process that a finding blames. Without a rank or `ray`, it stands for a node."""

    rank: int | None
    meaning: PlaceMeaning
    host: str | None = None
    pid: int | None = None
    place: Frame | None = None  # the innermost frame of the user's code
    facts: tuple[Fact, ...] = ()
    role: ProcessRole = "rank"
    name: str = ""  # of the process, if its role is "child"
    ray: RayName | None = None  # the process of Ray's that it is, or is a child of

    @property
    def file(self) -> str | None:
        return self.place.file if self.place else None

    @property
    def line(self) -> int | None:
        return self.place.line if self.place else None


class Fate(Struct, frozen=True, gc=False):
    """The outline of how a rank ended. Ranks that ended in the same way have equal fates."""

    how: Literal["raised", "killed", "unknown", "returned", "called"]
    name: str = ""  # of the exception that it raised, or of the exit function that it called
    status: int | None = None
    signal: int | None = None  # that killed it, possibly after it had left its script
    at: Location | None = None


class Blocker(Struct, frozen=True, gc=False):
    """The outline of a party that has ended, and that a rank still waits for."""

    kind: Literal["thread", "task", "job", "process"]
    fate: Fate


class Standstill(Struct, frozen=True, gc=False):
    """The outline of where and how a rank is stuck. Ranks stuck alike have equal standstills."""

    at: Location | None
    state: Literal["stopped", "gil", "awaits", "loading", "gpu"] | None
    awaited: Awaited | None = None
    blocker: Blocker | None = None


class Obstacle(Struct, frozen=True, gc=False):
    """What keeps a stuck rank from going on. The advice for the rank follows from this."""

    kind: Literal[
        "stopped",
        "disk",
        "gil",
        "gpu",
        "stale build",
        "own lock",
        "lock",
        "stdin",
        "socket",
        "pipe",
        "own output",
        "worker error",
        "killed child",
        "failed child",
        "lost job",
        "inherited pipe",
        "silent end",
        "local deadlock",
        "unread queue",
        "never told to stop",
        "blocked loop",
        "unanswered await",
        "loader",
        "forked loader",
        "map workers",
        "no stack",
        "working",  # nothing: it computes, reads or writes, and may only be slow
        "unknown",
    ]
    pid: int | None = None  # of the stopped process
    phase: str = ""
    frameworks: tuple[str, ...] = ()
