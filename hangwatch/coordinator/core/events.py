"""Everything that can happen to the coordinator's core. These are its only inputs."""

from typing import NamedTuple

from msgspec import Struct

from hangwatch.transport import wire


class Peer(NamedTuple):
    """The sender of a message: a relay, or a command such as `hangwatch status`."""

    local: bool  # It came through the private socket, and so runs on the coordinator's node.
    identity: bytes


class _Event(Struct, tag=True, array_like=True, frozen=True):
    pass


class Received(_Event, frozen=True):
    """The sockets were read. This happens several times a second, even with no messages."""

    messages: list[tuple[Peer, wire.Message]]
    # When they were read, on a clock that never pauses. It is compared with the senders' clocks.
    read_at: float
    backlog: bool = False  # More messages are waiting to be read.


class Tick(_Event, frozen=True):
    """Time has passed, so periodic work may be due. A `TickMeasured` must follow at once."""


class TickMeasured(_Event, frozen=True):
    """The last `Tick` took this much CPU time.

    Checking a very large world takes seconds. The core spaces its checks by their cost, and starts
    the timeouts of its requests only when the check is over.
    """

    cost_s: float


class IncidentSaved(_Event, frozen=True):
    """This revision of an incident has been written to its files and to stderr."""

    incident: int
    revision: int


class ListenFailed(_Event, frozen=True):
    """A `Listen` effect has failed, so other nodes cannot reach this coordinator."""


class HandshakeRefused(_Event, frozen=True):
    """A peer has tried to connect with the wrong key."""


class OwnerExited(_Event, frozen=True):
    """The wrapper or node daemon that started the coordinator has died."""


Event = (
    Received | Tick | TickMeasured | IncidentSaved | ListenFailed | HandshakeRefused | OwnerExited
)
