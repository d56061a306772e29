"""The messages that the coordinator exchanges with relays and with commands such as `status`.

A message is one version byte followed by MessagePack. It is encoded as an array that begins with
its tag, so tags and the order of fields are part of the protocol: add fields only at the end, with
a default. This module does no I/O, so that the coordinator's core can import it.
"""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from hangwatch.model import Call, Process, RankHeartbeat, RankState, Seconds, Size, Step
from hangwatch.model.plan import Meeting
from hangwatch.model.ranks import PastError
from hangwatch.model.record import Record
from hangwatch.model.status import Dump, Status

VERSION = 1
LOST_S = 10.0  # After this much silence, either end of a connection counts the other as lost.
MAX_MESSAGE_BYTES = 64 * 2**20
# libzmq accepts a whole frame from anyone before it asks for a key, so frames are kept small.
FRAME_BYTES = 64 * 2**10
_HEAD = bytes([VERSION])


class _Message(Struct, tag=True, omit_defaults=True, array_like=True):
    pass


class LauncherInfo(Struct, omit_defaults=True):
    """What a launcher on a node knows about the job. Its agent writes this to `PID.launch`."""

    pid: int
    # "deepspeed" is DeepSpeed's launcher on one node, and "runner" starts those on all nodes.
    kind: Literal["torchrun", "deepspeed", "runner"]
    id: str = ""  # the same on every node of the job
    address: str = ""  # of the rendezvous
    min_nodes: Size = field(default=1, name="nodes")
    multi_node: bool = field(default=False, name="spans")  # The job may have several nodes.
    node_rank: int | None = field(default=None, name="index")  # None if the rendezvous assigns it
    hostlist: str = ""  # the nodes of the Slurm step
    # Each host with its number of ranks, in rank order.
    ranks_per_host: list[tuple[str, int]] = field(default_factory=list, name="homes")
    waiting: bool = False  # It has started no rank yet, because it waits for the other nodes.
    ended: bool = False


class Isolation(Struct, frozen=True, omit_defaults=True):
    """Why a node reports to its own coordinator, and not to the one on the head node.

    The head node has never answered ("unheard"), shares no key with this node ("no key"), has
    stopped answering ("silent"), or has finished its command ("ended").
    """

    head: str
    reason: Literal["unheard", "no key", "silent", "ended"] = field(name="why")
    silent_s: float = 0.0


class SendPolicy(Struct, frozen=True, array_like=True):
    """How often and how much a relay sends. The coordinator asks for less as the job grows."""

    # The time between full heartbeats. Keepalives fill the gaps.
    heartbeat_s: Annotated[float, Meta(ge=1, le=1e6)] = 1.0
    stride: Annotated[int, Meta(ge=1)] = 1  # Only steps numbered a multiple of this are sent.
    quiet_s: Seconds = 0.6  # A rank without progress for this long is reported without delay.
    extra_timeout_s: Seconds = 0.0  # Both sides add this to their timeouts for silence.
    keepalive_s: Annotated[float, Meta(ge=1, le=10)] = 1.0  # the longest time between messages


class Hello(_Message, tag="Hello"):
    """From a relay: sent to each port on which the head node's coordinator may be listening."""

    node: str


class Heartbeat(_Message, tag="Heartbeat"):
    """From a relay: the current progress of every rank on its node."""

    node: str  # a unique id, even where two wrappers share a host
    name: str  # the node's name, as users see it
    beats: list[RankHeartbeat]
    interrupted: bool = False  # The job was told to stop a moment ago.
    paused: bool = False  # The job is suspended, as by Ctrl-Z.
    last: bool = False  # The node's command has ended.
    failed: bool = False  # It ended with a status other than 0.
    own_log: bool = False  # The node's stderr goes elsewhere than the head node's.
    launcher: LauncherInfo | None = None
    steps: dict[str, list[Step]] = {}  # those made since the last message, by rank id
    sent_at: Seconds = 0.0  # on the same clock as the steps
    clock_s: Seconds = 0.0  # the relay's own clock, which stops while the job is suspended
    serial: int = 0  # counts the node's heartbeats, so that a keepalive can refer to one
    quiet: bool = False  # Some rank has made no progress for the policy's `quiet_s`.
    setup: dict[str, str] = {}  # rank 0's library versions and NCCL settings
    # The next four fields go only to the coordinator on the relay's own node.
    listen_at: Meeting | None = None  # This is the head node, and the others will connect here.
    isolation: Isolation | None = None
    reports_to_head: bool = False  # The head node's coordinator watches this node's ranks.
    head: Meeting | None = None  # where that coordinator is found
    terminated: bool = False  # It was `interrupted` by SIGTERM, and not from its terminal.


class Keepalive(_Message, tag="Pulse"):
    """From a relay in a very large job: a short stand-in for a heartbeat.

    It says which ranks of the last full heartbeat have moved since the previous message.
    """

    node: str
    serial: int  # of the last full heartbeat
    # Masks of the ranks that made progress, made a call, and were active. See `rank_bit`.
    moved: tuple[int, int, int]
    quiet: bool
    step: int  # of the node's first rank
    phase: str  # of the node's first rank
    sent_at: Seconds
    steps: dict[str, list[Step]] = {}


def rank_bit(index: int) -> int:
    """Return the bit in `Keepalive.moved` for the rank at `index` of the heartbeat.

    On a node with more than 63 ranks, several ranks share a bit.
    """
    return 1 << index % 63


class SharedState(Struct, array_like=True):
    """The part of a state that ranks stopped at the same place have in common."""

    process: Process
    call: Call | None  # the last call, with its channel and sequence number blanked
    unused: object = None  # Earlier releases require an item here.
    last_error: PastError | None = None  # if it is recent
    open_calls: tuple[Call, ...] = ()  # unfinished calls that no digest covers, blanked likewise


class RankDelta(Struct, array_like=True, gc=False):
    """The part of a rank's state that is not in its `SharedState`."""

    id: str
    beat: RankHeartbeat | None  # None if it has not changed since the last heartbeat
    call: tuple[str, int] | None  # the channel and sequence number of the last call
    outstanding: dict[str, int | None]
    unused: object = None  # Earlier releases require an item here.
    unstarted: dict[str, int] = {}
    blocked_in: tuple[str, int] | None = None
    oldest_open: str | None = None
    replays: int = 0
    direct_calls: int = 0
    open_calls: tuple[tuple[str, int], ...] = ()  # the channel and sequence number of each


class SimilarRanks(Struct, array_like=True):
    """The abridged states of a node's ranks that have the same `SharedState`."""

    # An encoded `SharedState`. Thousands of nodes send the same bytes, which are decoded once.
    shared: msgspec.Raw
    ranks: list[RankDelta]


class StateReply(_Message, tag="States"):
    """From a relay: the answer to a `StateRequest`, or the states of ranks that have just ended."""

    node: str
    request_id: int | None  # None if nobody asked
    states: list[RankState]
    similar: list[SimilarRanks] = []
    evidence: bytes = b""  # see `model.evidence.pack`


class Ack(_Message, tag="Ack"):
    """To a relay: the coordinator is receiving its messages."""

    policy: SendPolicy = SendPolicy()
    resend: bool = False  # The last full heartbeat was lost, so send another.


class StateRequest(_Message, tag="Ask"):
    """To a relay: send the detailed state of these ranks.

    Without `stacks` the relay reads only the journals, which does not disturb the ranks.
    """

    request_id: int
    ids: list[str]
    stacks: bool
    calls: int = 512  # how many of each rank's latest calls to send
    periods: list[tuple[int, int]] = []  # the first and last step of each period to profile
    full_ids: list[str] | None = None  # If given, the states of all other ranks are abridged.
    native: bool = False  # Include C frames in the stacks.
    for_user: bool = False  # A user asked, and may ask many times in a row.


class ForgetRanks(_Message, tag="Forget"):
    """To a relay: stop reporting these dead ranks."""

    ids: list[str]


class PrintLine(_Message, tag="Say"):
    """To a relay: write this line to the node's own stderr."""

    line: str


class TerminationMessage(_Message, tag="Terminal"):
    """To a relay in a pod: leave this text for Kubernetes to show once the container has ended."""

    text: str


class KillOrder(_Message, tag="Kill"):
    """To a relay: end the job's processes on this node."""

    reason: str
    step: int = 0  # the furthest step that the job reached
    bad_nodes: list[str] = []
    acts_for_job: bool = False  # This node does what is done once per job, such as a requeue.


class RankKillOrder(_Message, tag="KillRanks"):
    """To a relay: end these ranks and their children, but not their launcher."""

    reason: str
    ids: list[str]


class Release(_Message, tag="Dismiss"):
    """To a relay: no more requests will come, because its command or the head node's has ended."""


class Goodbye(_Message, tag="Bye"):
    """From a relay: confirms a `Release`, which a closing socket could otherwise have lost."""

    node: str


Topic = Literal["status", "record", "stacks", "native stacks"]
TOPICS: tuple[Topic, ...] = get_args(Topic)


class Query(_Message, tag="Look"):
    """From a command such as `hangwatch status`: a question about the running job."""

    topic: Topic


class Reply(_Message, tag="Sight"):
    """The answer to a `Query`."""

    status: Status | None = None
    record: Record | None = None
    dumps: list[Dump] | None = None
    head: Meeting | None = None  # This node is not the head node, so ask there.


Message = (
    Hello
    | Goodbye
    | Heartbeat
    | Keepalive
    | StateReply
    | Ack
    | StateRequest
    | ForgetRanks
    | PrintLine
    | TerminationMessage
    | KillOrder
    | RankKillOrder
    | Release
    | Query
    | Reply
)
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return _HEAD + msgspec.msgpack.encode(message)


def frames(message: Message) -> list[bytes]:
    """Encode the message, and cut it into the frames of one multipart ZeroMQ message."""
    data = encode(message)
    return [data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES)]


def decode(data: bytes) -> Message | None:
    """Return the message in `data`, or None if it is not a valid message of this version."""
    if data[:1] != _HEAD or len(data) > MAX_MESSAGE_BYTES:
        return None
    try:
        return _DECODER.decode(memoryview(data)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
