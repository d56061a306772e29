"""The JSON that an agent writes. It is checked as it is read: the job can write anything there."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from hangwatch.model import MAX_RANKS, Bar, Channel, Rank, Size

T = TypeVar("T")

FrameRow = tuple[str, int | None, str]
_Natural = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class IdentityRecord(Struct):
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


class SampleRecord(Struct):
    at: _Seconds = 0.0
    since: tuple[int, int] = (0, 0)  # the rendezvous and the steps that the rank had behind it
    phase: str | None = None
    flags: list[str] = []
    place: list[FrameRow] = []
    bar: Bar | None = None
    collections: int = 0  # full ones, of garbage


class PhaseRecord(Struct):
    phase: str | None = None
    timeout_s: _Seconds | None = None


class ErrorRecord(Struct):
    text: str
    causes: tuple[str, ...]
    stack: list[FrameRow]


class ShortfallRecord(Struct):
    done: int
    total: int
    source: Literal["bar", "max_steps"]
    stack: list[FrameRow]
    dry: bool | None  # the loader that fed the last step has no more; None without one


class EndingRecord(Struct):
    how: Literal["exception", "sys.exit", "exit", "os._exit", "return"]
    at: _Seconds
    status: int | None
    stack: list[FrameRow]
    error: ErrorRecord | None
    phase: str
    plan: ShortfallRecord | None = None  # that it has fallen short of


class ThreadErrorRecord(Struct):
    thread: str
    at: _Seconds
    error: ErrorRecord


class ChannelRecord(Struct):
    world: str
    channel: Channel

    def __post_init__(self) -> None:
        if self.channel.size > MAX_RANKS:
            raise ValueError("too many ranks")


class DefinitionRecord(Struct):
    number: int
    channel: ChannelRecord | None = None
    site: list[FrameRow] | None = None
    name: str | None = None


class EndpointRecord(Struct):
    thread_id: int | None
    main_thread: int
    agent_thread: int | None
    dump_fd: int
    progress: int
    place: list[FrameRow]


class SyscallRecord(Struct):
    kind: str
    files: list[tuple[int, str]]


class ThreadRecord(Struct):
    name: str
    stack: list[FrameRow]
    main: bool = False
    daemon: bool | None = None
    lock: tuple[Literal["file", "build"], str] | None = None
    syscall: SyscallRecord | None = None
    handling: ErrorRecord | None = None


class StacksRecord(Struct):
    threads: list[ThreadRecord]
    outstanding: list[tuple[int, int | None]] = []  # by the number of a channel


def decode(data: bytes | None, kind: type[T]) -> T | None:
    try:
        value = msgspec.json.decode(data or b"", type=kind)
        msgspec.msgpack.encode(value)  # JSON holds integers that a message cannot.
    except (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError):
        return None
    return value


def read_file(path: Path, kind: type[T]) -> T | None:
    try:
        return decode(path.read_bytes(), kind)
    except OSError:
        return None


def read_endpoint(run_dir: Path, pid: int) -> EndpointRecord | None:
    return read_file(run_dir / f"{pid}.card", EndpointRecord)
