"""What a node reports about the TCP connections of its ranks."""

from typing import Literal

from msgspec import Struct, field

from hangwatch.model.calls import Rank
from hangwatch.model.node_reading import NodeReading

# connecting: nobody answers the first packet. unanswered: data is not acknowledged. slow: it gets
# through much worse than before. closed: the peer has no room for it. unread: it has arrived here,
# and the rank does not take it.
Trouble = Literal["connecting", "unanswered", "slow", "closed", "unread"]
LinkState = Literal["down", "no carrier"]

NCCL_VARIABLE, GLOO_VARIABLE = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"


class Pace(Struct, frozen=True):
    """How well data gets from one address to another."""

    rate: float  # bytes a second, while any are under way
    rtt_s: float


class TroubledPath(Struct, frozen=True, omit_defaults=True):
    """The connections from one local address to one remote address that have the same trouble."""

    trouble: Trouble
    ranks: tuple[Rank, ...]
    local: str
    remote: str
    port: int  # the remote one, of the connection that has had the trouble longest
    age_s: float  # the time since the trouble began
    waiting: int = 0  # bytes
    retries: int = 0
    # The rest is only set for a slow path.
    busy: float = 0.0  # the share of the time for which data has been under way
    congested: bool = False  # If not, the peer may only be slow to acknowledge.
    before: Pace | None = None
    now: Pace | None = None


class Offer(Struct, frozen=True, omit_defaults=True):
    """The address that a node's ranks give to their peers, for them to connect to."""

    address: str | None  # None if `setting` matches no usable interface
    interface: str | None
    variable: str | None = None  # None if the address is that of a listening socket
    setting: str = ""


class Connections(NodeReading, frozen=True, kw_only=True, tag="connections"):
    """The addresses that a node's ranks use, and those of their connections that are in trouble.

    The paths' ages are as of the reading, which is itself `age_s` old.
    """

    network: int  # the same for nodes that share a network namespace, and so their loopback
    interfaces: dict[str, str] = field(default_factory=dict)  # by address
    paths: tuple[TroubledPath, ...] = ()
    links: dict[str, LinkState] = field(default_factory=dict)  # the interfaces that do not work
    offers: tuple[Offer, ...] = ()
    usable: tuple[str, ...] = ()  # the interfaces to choose from, if a setting matches none
