"""The messages between the coordinator and a relay, or a command that looks into the job."""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from hangwatch.model import Call, Gpu, Process, RankHeartbeat, RankState, Seconds, Size, Step
from hangwatch.model.plan import Meeting
from hangwatch.model.record import Record
from hangwatch.model.status import Dump, Status

VERSION = 1
MAX_MESSAGE_BYTES = 64 * 2**20
# libzmq takes a whole frame from anyone before it asks for a key, so frames are kept small.
FRAME_BYTES = 64 * 2**10
_HEAD = bytes([VERSION])


class _Message(Struct, tag=True, omit_defaults=True, array_like=True):
    pass


class Launch(Struct, omit_defaults=True):
    """What a launcher on a node has said of the job."""

    pid: int
    # torchrun; DeepSpeed's launcher on one node; its runner, which starts those on all nodes.
    kind: Literal["torchrun", "deepspeed", "runner"]
    id: str = ""
    address: str = ""
    nodes: Size = 1  # the least that it starts with
    spans: bool = False  # there may be more than one
    index: int | None = None  # the node's rank, where it is fixed
    hostlist: str = ""  # from Slurm
    homes: list[tuple[str, int]] = []  # hosts in order, each with its number of ranks
    waiting: bool = False  # for the other nodes, with no rank started
    ended: bool = False


class Apart(Struct, frozen=True, omit_defaults=True):
    """Why a node that is not the head watches itself."""

    head: str
    why: Literal["unheard", "no key", "silent", "ended"]
    silent_s: float = 0.0


class SendPolicy(Struct, frozen=True, array_like=True):
    """How much a relay is to send."""

    every_s: Annotated[float, Meta(ge=1, le=1e6)] = 1.0  # a heartbeat; pulses in between
    stride: Annotated[int, Meta(ge=1)] = 1  # only steps whose number is a multiple of it
    quiet_s: Seconds = 0.6  # without progress, after which the coordinator must know all
    patience_s: Seconds = 0.0  # added to each silence that either side puts up with
    pulse_s: Annotated[float, Meta(ge=1, le=10)] = 1.0  # between any two messages


class Hello(_Message):
    """From a relay, to each port on which its coordinator may listen."""

    node: str


class Heartbeat(_Message):
    """From a relay: every rank of its node."""

    node: str  # unique, also where two wrappers share a host
    name: str
    beats: list[RankHeartbeat]
    interrupted: bool = False  # the job was told to stop a moment ago
    paused: bool = False  # the job is suspended
    last: bool = False  # the command has ended
    failed: bool = False  # with a status other than 0
    own_log: bool = False  # its stderr is not the head node's
    launch: Launch | None = None
    steps: dict[str, list[Step]] = {}  # those made since the last heartbeat, by the rank's id
    sent_at: Seconds = 0.0  # on the clock of the steps
    clock_s: Seconds = 0.0  # the relay's own, which stands while the job is suspended
    serial: int = 0
    quiet: bool = False  # some rank has made no progress for the rhythm's `quiet_s`
    setup: dict[str, str] = {}  # rank 0's versions, and its NCCL settings
    # These go only to the coordinator on the relay's own node.
    hosts: Meeting | None = None
    apart: Apart | None = None
    away: bool = False  # the head node's coordinator has the ranks
    head: Meeting | None = None  # where that one is found


class Keepalive(_Message, tag="Pulse"):
    """From a relay, in place of a heartbeat: which of that one's ranks have moved since."""

    node: str
    serial: int  # of the last heartbeat
    signs: tuple[int, int, int]  # of progress, a call and activity, with a `bit` for each rank
    quiet: bool
    step: int  # of its first rank
    phase: str
    sent_at: Seconds
    steps: dict[str, list[Step]] = {}


def bit(index: int) -> int:
    return 1 << index % 63


class SharedState(Struct, array_like=True):
    """What ranks that stand alike have in common. The call has no channel and no number."""

    process: Process
    call: Call | None
    no_gpu_because: str | None


class RankDelta(Struct, array_like=True, gc=False):
    """What is left of a rank's state besides its likeness."""

    id: str
    beat: RankHeartbeat | None  # None where it stands as in the last heartbeat
    call: tuple[str, int] | None
    outstanding: dict[str, int | None]
    gpu: Gpu | None


class Alike(Struct, array_like=True):
    likeness: msgspec.Raw  # Thousands of nodes send the same, so it is decoded only once.
    ranks: list[RankDelta]


class States(_Message):
    """From a relay: the answer to an `Ask`; or, unasked, ranks that have just ended."""

    node: str
    question: int | None
    states: list[RankState]
    alike: list[Alike] = []


class Ack(_Message):
    """To a relay: it is heard."""

    rhythm: SendPolicy = SendPolicy()
    again: bool = False  # its last heartbeat has not come


class Ask(_Message):
    """To a relay. Without `stacks` it reads journals alone, which the ranks cannot feel."""

    question: int
    ids: list[str]
    stacks: bool
    calls: int = 512  # of each rank's most recent
    periods: list[tuple[int, int]] = []  # first and last steps, for each of which a profile is due
    whole: list[str] | None = None  # where given, the other ranks are abridged
    native: bool = False  # with C frames
    visit: bool = False  # for a user, who may ask again and again


class Forget(_Message):
    """To a relay: these dead ranks are of no more interest."""

    ids: list[str]


class Say(_Message):
    """To a relay: a line for its node's own log."""

    line: str


class Kill(_Message):
    """To a relay: end the job."""

    reason: str
    step: int = 0  # the furthest that it got
    bad_nodes: list[str] = []
    leads: bool = False  # this node acts for the whole job, as by a requeue


class Dismiss(_Message):
    """To a relay: nothing more will be asked, since its command or the head node's has ended."""


class Bye(_Message):
    """From a relay: it has had its dismissal, which a closing socket could otherwise lose."""

    node: str


Topic = Literal["status", "record", "stacks", "native stacks"]
TOPICS: tuple[Topic, ...] = get_args(Topic)


class Query(_Message, tag="Look"):
    """From a command of the user's."""

    at: Topic


class Reply(_Message, tag="Sight"):
    """The answer to a `Query`."""

    status: Status | None = None
    record: Record | None = None
    dumps: list[Dump] | None = None
    head: Meeting | None = None  # instead, from a node that is not the head


Message = (
    Hello
    | Bye
    | Heartbeat
    | Keepalive
    | States
    | Ack
    | Ask
    | Forget
    | Say
    | Kill
    | Dismiss
    | Query
    | Reply
)
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return _HEAD + msgspec.msgpack.encode(message)


def frames(message: Message) -> list[bytes]:
    data = encode(message)
    return [data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES)]


def decode(data: bytes) -> Message | None:
    """None for whatever is not a message of this version."""
    if data[:1] != _HEAD or len(data) > MAX_MESSAGE_BYTES:
        return None
    try:
        return _DECODER.decode(memoryview(data)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
