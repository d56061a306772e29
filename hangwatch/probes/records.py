"""The JSON that an agent writes. It is checked as it is read: the job can write anything there."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hangwatch.model import MAX_RANKS, Bar, Channel, Rank, Size

Row = tuple[str, int | None, str]
_Natural = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Identity(Struct):
    pid: int
    parent: int | None
    key: str | None
    rank: Rank
    size: Size
    variable: str | None
    asked: tuple[str, Rank] | None
    epoch: _Natural
    recovers: bool
    user: list[str]
    library: list[str]
    frameworks: list[str]
    gpu: str | None = None
    versions: dict[str, str] = {}


class Sample(Struct):
    at: _Seconds = 0.0
    since: tuple[int, int] = (0, 0)  # the rendezvous and the steps that the rank had behind it
    phase: str | None = None
    flags: list[str] = []
    place: list[Row] = []
    bar: Bar | None = None
    collections: int = 0  # full ones, of garbage


class Declared(Struct):
    phase: str | None = None
    timeout_s: _Seconds | None = None


class Error(Struct):
    text: str
    causes: tuple[str, ...]
    stack: list[Row]


class Plan(Struct):
    done: int
    total: int
    source: Literal["bar", "max_steps"]
    stack: list[Row]
    dry: bool | None  # the loader that fed the last step has no more; None without one


class Ending(Struct):
    how: Literal["exception", "sys.exit", "exit", "os._exit", "return"]
    at: _Seconds
    status: int | None
    stack: list[Row]
    error: Error | None
    phase: str
    plan: Plan | None = None  # that it has fallen short of


class ThreadError(Struct):
    thread: str
    at: _Seconds
    error: Error


class WorldChannel(Struct):
    world: str
    channel: Channel

    def __post_init__(self) -> None:
        if self.channel.size > MAX_RANKS:
            raise ValueError("too many ranks")


class Definition(Struct):
    number: int
    channel: WorldChannel | None = None
    site: list[Row] | None = None
    name: str | None = None


class Card(Struct):
    thread_id: int | None
    main_thread: int
    agent_thread: int | None
    dump_fd: int
    progress: int
    place: list[Row]


class Syscall(Struct):
    kind: str
    files: list[tuple[int, str]]


class Thread(Struct):
    name: str
    stack: list[Row]
    main: bool = False
    daemon: bool | None = None
    lock: tuple[Literal["file", "build"], str] | None = None
    syscall: Syscall | None = None
    handling: Error | None = None


class Answer(Struct):
    threads: list[Thread]
    outstanding: list[tuple[int, int | None]] = []  # by the number of a channel
