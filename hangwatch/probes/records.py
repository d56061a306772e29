"""The JSON records that an agent writes to its journal and its files, and how to read them.

Field names are the keys that the agent uses. Every record is validated when it is read, because the
job could have written anything there.
"""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from hangwatch.model import MAX_RANKS, Bar, Channel, LocalWait, Rank, Size
from hangwatch.model.actors import RayKind, RayTask
from hangwatch.model.calls import OverBudget
from hangwatch.model.steps import OverheadKind

T = TypeVar("T")

FrameRow = tuple[str, int | None, str]  # file, line and function
_Natural = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class IdentityRecord(Struct):
    """Which rank a process is, and what it runs."""

    pid: int
    parent: int | None
    key: str | None  # shared by the ranks of one launch
    rank: Rank
    size: Size
    variable: str | None  # the environment variable that gave the rank
    asked: tuple[str, Rank] | None  # the address and rank given to init_process_group
    epoch: _Natural  # how many default groups it has made
    recovers: bool  # The job can recover from a failed rank by itself.
    user: list[str]  # the folders of the user's code
    library: list[str]  # the folders of libraries
    frameworks: list[str]
    on_call: bool = False  # It is a worker of Ray's, or was started by one.
    gpu: str | None = None  # its UUID
    versions: dict[str, str] = {}
    unhooked: list[str] = []  # the ops whose calls it has left to Flight Recorder
    over_budget: OverBudget | None = None


class QueueRow(Struct, array_like=True, frozen=True):
    """How many of a rank's calls on one NCCL channel have finished and started. None is unknown."""

    channel: int
    issued: _Natural
    finished: _Natural | None
    started: _Natural | None  # known only with start events


class QueuesRecord(Struct, frozen=True):
    """How far a rank's GPU had come through its NCCL calls, when the agent last read that."""

    at: _Seconds = 0.0
    since: _Seconds = 0.0  # from when the open calls have neither started nor finished
    rows: tuple[QueueRow, ...] = ()
    blocked_in: tuple[int, int] | None = None  # the channel and number of the host's call


class StandRecord(Struct, frozen=True):
    """The main thread of a GPU rank has run no Python code for a while, so it is in one call."""

    since: _Seconds  # It changes whenever the thread has run.
    in_backward: bool = False  # Autograd's threads act for it.
    on_gpu: bool = False  # Whichever thread acts is in a call that waits for the GPU.
    python_threads: tuple[int, ...] | None = None  # the kernel's ids of all of them


class OverheadRow(Struct, array_like=True, frozen=True):
    """Time that a rank has lost since its last sample, and where."""

    kind: OverheadKind
    seconds: Annotated[float, Meta(ge=-1e12, le=1e12)]  # an estimate, of which only sums count
    place: list[FrameRow]
    detail: str


class RecorderSample(Struct, frozen=True):
    """What the agent adds to a sample if some of the rank's calls are not hooked."""

    read_at: int  # the rank's count of calls when Flight Recorder was last read
    waiting: bool | None  # whether the rank waits for a call
    used: list[int]  # the channels of groups that it has called since the sample before


class ReadingRecord(Struct):
    """What ties the dumps of a rank's Flight Recorders to its journal."""

    calls: _Natural  # how many the rank had made
    dumps: Annotated[int, Meta(ge=0, le=16)]
    # Each group's channel, name and count, and how far the channel's numbers are ahead of torch's.
    groups: list[tuple[int, str, _Natural, int]]
    steps: list[tuple[int, _Natural]]  # each one's end in nanoseconds of Unix time, and its number
    passes: list[tuple[int, int]]  # each backward pass's start, and its site
    threads: list[tuple[int, str | None, FrameRow | None]]  # id, name and the line that started it


class SampleRecord(Struct):
    """Where the rank's main thread was when the agent last sampled it."""

    at: _Seconds = 0.0
    since: tuple[int, int] = (0, 0)  # the rank's epoch and step at that time
    phase: str | None = None
    flags: list[str] = []
    place: list[FrameRow] = []
    bar: Bar | None = None
    collections: int = 0  # the number of full garbage collections so far
    queues: QueuesRecord | None = None  # It may be older than the sample.
    recorder: RecorderSample | None = None
    uses_gpu: bool = False
    stand: StandRecord | None = None
    steps: str | None = "hooks"  # what counts them, as in `Framework.steps`; None for a plain loop
    main_thread: int | None = None  # the kernel's id of it, which under Ray need not be the pid
    loop_threads: list[int] = []  # the kernel's ids of the other threads that may run its loop
    debugger: str | None = None  # set while a person can answer it
    elapsed_s: _Seconds = 0.0  # since the sample before
    pause_s: _Seconds = 0.0  # until the next sample, if the cost of sampling spaces them out
    overheads: list[OverheadRow] = []


class PhaseRecord(Struct):
    """The phase and timeout that the script has set with `hangwatch.phase()`."""

    phase: str | None = None
    timeout_s: _Seconds | None = None


class ErrorRecord(Struct):
    """An exception, with the texts of the exceptions that caused it."""

    text: str
    causes: tuple[str, ...]
    stack: list[FrameRow]
    handler: list[FrameRow] = []  # the stack of the frame that is handling it, if one is


class LastErrorRecord(Struct):
    """The last exception that passed one of the agent's hooks, and how far the rank had come."""

    step: _Natural
    calls: _Natural
    error: ErrorRecord


class ShortfallRecord(Struct):
    """A script has ended after `done` of its `total` planned steps."""

    done: int
    total: int
    source: Literal["bar", "max_steps"]
    stack: list[FrameRow]
    dry: bool | None  # whether the last step's loader is exhausted; None without a loader


class EndingRecord(Struct):
    """How the rank left its script."""

    how: Literal["exception", "sys.exit", "exit", "os._exit", "return"]
    at: _Seconds
    status: int | None
    stack: list[FrameRow]
    error: ErrorRecord | None
    phase: str
    plan: ShortfallRecord | None = None  # set if planned steps are left undone


class ThreadErrorRecord(Struct):
    """The last exception that ended a thread other than the main one."""

    thread: str
    at: _Seconds
    error: ErrorRecord


class ChildErrorRecord(Struct):
    """The exception that has ended a child of `multiprocessing`."""

    pid: int
    error: ErrorRecord


class RayRecord(Struct):
    """What a driver or a worker of Ray is, and what it runs. `RayProcess` explains the fields."""

    kind: RayKind
    name: str = ""
    label: str = ""
    module: str = ""
    actor: str = ""
    detached: bool = False
    tasks: list[RayTask] = []
    turnover: int = 0  # how many tasks have ended
    raised: ErrorRecord | None = None
    deaths: tuple[str, ...] = ()
    has_submitted: bool = False
    created: tuple[str, ...] = ()
    services: list[int] = []  # the pids of the Ray that this driver has started
    last_ended: tuple[str, int] = ("", 0)


class ChannelRecord(Struct):
    """A channel, and the key of the launch that it belongs to."""

    world: str
    channel: Channel

    def __post_init__(self) -> None:
        if self.channel.size > MAX_RANKS:
            raise ValueError("too many ranks")


class DefinitionRecord(Struct):
    """An entry of the journal's heap. It gives a number to a channel, a call site or a name."""

    number: int
    channel: ChannelRecord | None = None
    site: list[FrameRow] | None = None
    thread: str | None = None  # of the site, as in `Call`
    name: str | None = None


class EndpointRecord(Struct):
    """How to ask a process for its stacks. Every process that has an agent writes one."""

    thread_id: int | None  # the kernel's id of the agent's thread
    main_thread: int  # Python's id of the main thread
    agent_thread: int | None  # Python's id of the agent's thread
    dump_fd: int  # where faulthandler writes
    progress: int
    place: list[FrameRow]  # A worker records where it is, because it cannot once it is stopped.
    steps: str | None = None  # as in `SampleRecord`


class SyscallRecord(Struct):
    """The system call that a thread is blocked in, with the descriptors and files involved."""

    kind: str
    files: list[tuple[int, str]]


class ThreadRecord(Struct):
    """One thread's stack, and what it is waiting for."""

    name: str
    stack: list[FrameRow]
    main: bool = False
    daemon: bool | None = None
    lock: tuple[Literal["file", "build"], str] | None = None
    syscall: SyscallRecord | None = None
    handling: ErrorRecord | None = None
    timeout_s: _Seconds | None = None  # given to the call in which it stands
    calling: str | None = None


class PartyRecord(Struct):
    """A thread, task, job or child that takes part in the main thread's wait."""

    kind: Literal["thread", "task", "job", "process"]
    name: str
    stack: list[FrameRow]
    pid: int | None
    ended: bool
    status: int | None
    error: ErrorRecord | None
    lock: tuple[Literal["file", "build"], str] | None
    syscall: SyscallRecord | None
    wait: LocalWait | None = None


class StacksRecord(Struct):
    """An agent's answer to a request for stacks."""

    threads: list[ThreadRecord]
    queues: QueuesRecord | None = None
    parties: list[PartyRecord] = []
    tasks: dict[str, list[FrameRow]] = {}  # the stacks of Ray's tasks in other threads, by id


def decode(data: bytes | None, kind: type[T]) -> T | None:
    """Decode JSON as `kind`. Return None if it is not valid, or would not fit in a message."""
    try:
        value = msgspec.json.decode(data or b"", type=kind)
        msgspec.msgpack.encode(value)  # JSON allows larger integers than MessagePack.
    except (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError):
        return None
    return value


def read_file(path: Path, kind: type[T]) -> T | None:
    """Decode a file as `kind`. Return None if it is missing or not valid."""
    try:
        return decode(path.read_bytes(), kind)
    except OSError:
        return None


def read_endpoint(run_dir: Path, pid: int) -> EndpointRecord | None:
    """Return the process's endpoint, or None if it has no agent."""
    return read_file(run_dir / f"{pid}.card", EndpointRecord)
