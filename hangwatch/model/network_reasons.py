"""The faults that the ranks' TCP connections can show."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.connections import LinkState, Offer, TroubledPath
from hangwatch.model.findings import HardwareFault


class End(Struct, frozen=True):
    """One end of a path."""

    address: str
    host: str | None = None  # None if no node of the job is known to have the address
    interface: str = ""  # empty if it is unknown
    link: LinkState | None = None


class Route(Struct, frozen=True):
    """A path that is in trouble, with what is known of its two ends."""

    source: End
    target: End
    path: TroubledPath


class PathsFail(HardwareFault, frozen=True, kw_only=True):
    """Data between nodes gets no answer, or has become slow."""

    # What the failing paths have in common. outside: they lead to no known node of the job.
    scope: Literal["node", "pair", "fabric", "outside"]
    ends: tuple[End, ...]  # one for each of `hosts`
    routes: tuple[Route, ...]  # the first few
    pairs: int  # how many pairs of nodes are affected


class WindowClosed(HardwareFault, frozen=True, kw_only=True):
    """The network works, but the receiver does not take what has arrived."""

    route: Route
    readers: tuple[int, ...]  # the ranks that leave the data unread, if they are known


class CannotConnect(HardwareFault, frozen=True, kw_only=True):
    """Ranks cannot open a connection to the address that another node has given them."""

    routes: tuple[Route, ...]  # the first few
    offers: tuple[tuple[str, Offer], ...]  # by host, for the first few nodes
    to_store: bool  # the address is that of the rendezvous


class UselessOffer(HardwareFault, frozen=True, kw_only=True):
    """The ranks on `hosts` give their peers an address that cannot lead to them."""

    flaw: Literal["no interface", "loopback", "shared"]
    offer: Offer  # that of the first host
    variable: str  # the one to set
    usable: tuple[str, ...] = ()
