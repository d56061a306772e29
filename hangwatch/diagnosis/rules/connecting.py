"""Finds the interface and the address on which ranks cannot connect to each other.

That is nearly always a wrong setting or a firewall, so it never makes a bad node.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.network import Network
from hangwatch.diagnosis.rules.hardware import accusing
from hangwatch.model import RankState, Snapshot
from hangwatch.model.connections import GLOO_VARIABLE, NCCL_VARIABLE, Offer, TroubledPath
from hangwatch.model.findings import Effect, Finding
from hangwatch.model.network_reasons import CannotConnect, End, Route, UselessOffer

_MAX_LISTED = 4
# How gloo and NCCL write a peer's address: [10.0.0.1]:4000 and 10.0.0.1<4000>.
_PEER = re.compile(r"([0-9a-f:.]{3,45})(?:\]:|<)(\d{1,5})")
_NETWORK_ERROR = re.compile(
    r"(gloo|nccl).*(connect|unable to find address|no socket interface)", re.IGNORECASE | re.DOTALL
)
_NO_ROUTE = re.compile(r"Network is unreachable|No route to host")


def cannot_connect(context: RuleContext) -> Iterator[Finding]:
    """Find addresses that cannot work, and attempts to connect that have failed."""
    snapshot, network = context.snapshot, Network(context.snapshot)
    starting = not any(state.beat.step for state in snapshot.ranks.values())
    connecting = network.routes("connecting")
    if not (connecting or (starting and network.readings)):
        return
    variables = _variables_in_use(snapshot)
    offers = _offers(network, variables)
    failed = {rank for rank, state in snapshot.ranks.items() if _network_error(state)}
    effects: tuple[Effect, ...] = ("cuts",)
    ranks = tuple(snapshot.ranks)
    if failed:
        effects, ranks = ("cuts", "kills"), tuple(sorted(failed))
    if starting and (useless := _useless(network, offers, variables[0])):
        odd = network.ranks_on(useless.hosts)
        finding = accusing(context, replace(useless, ranks=(*{*ranks, *odd},), effects=effects))
        yield finding if len(useless.hosts) < len(offers) else replace(finding, suspects=())
        return
    stores = {beat.asked[0].rpartition(":")[2] for beat in snapshot.beats.values() if beat.asked}
    routes = [r for r in connecting if r.target.host or str(r.path.port) in stores]
    age_s = routes[-1].path.age_s if routes and not starting else None
    if starting and not routes:
        told = (_in_error(snapshot.ranks[rank], network, offers) for rank in sorted(failed))
        routes = [route for route in told if route is not None]
    if not routes:
        return
    counts = Counter(end.host for r in routes for end in (r.source, r.target) if end.host)
    hosts = [host for host, _ in counts.most_common(_MAX_LISTED)]
    shown = list(dict.fromkeys((*hosts, *sorted(offers))))[:_MAX_LISTED]
    attempts = CannotConnect(
        hosts=tuple(hosts),
        ranks=tuple(sorted(failed.union(*(route.path.ranks for route in routes)))),
        effects=effects,
        blames_node=False,
        age_s=age_s,
        routes=tuple(routes[:_MAX_LISTED]),
        offers=tuple((host, offers[host][0]) for host in sorted(shown) if offers.get(host)),
        to_store=str(routes[0].path.port) in stores,
    )
    yield replace(accusing(context, attempts), suspects=())


def _variables_in_use(snapshot: Snapshot) -> list[str]:
    """Return the variables that the job's backends read, the main backend's first."""
    first = next(iter(snapshot.ranks.values()), None)
    channels = [count.channel for count in first.beat.counts] if first else []
    uses = {
        NCCL_VARIABLE: any(channel.traits.uses_nccl for channel in channels),
        # A group is only known once it has connected, which gloo does while the group is made.
        GLOO_VARIABLE: any(c.backend == "gloo" for c in channels) or _makes_group(first),
    }
    return [name for name, used in uses.items() if used] or [NCCL_VARIABLE, GLOO_VARIABLE]


def _makes_group(state: RankState | None) -> bool:
    stack = () if state is None else state.ending.stack if state.ending else state.process.stack
    return any(frame.function == "_new_process_group_helper" for frame in stack)


def _offers(network: Network, variables: list[str]) -> dict[str, list[Offer]]:
    """Return the addresses that each node gives out: by its settings, or else by its sockets."""
    found = {}
    for host, reading in network.readings.items():
        told = [offer for offer in reading.offers if offer.variable in variables]
        listening = [offer for offer in reading.offers if offer.variable is None]
        # NCCL and debuggers also listen on the loopback, for clients on the same node.
        found[host] = told or [one for one in listening if not _is_loopback(one)] or listening
    return found


def _is_loopback(offer: Offer) -> bool:
    try:
        return ipaddress.ip_address(offer.address or "").is_loopback
    except ValueError:
        return False


def _useless(network: Network, offers: dict[str, list[Offer]], main: str) -> UselessOffer | None:
    readings = network.readings
    stacks: dict[str | None, set[int]] = {}
    for host, offered in offers.items():
        for offer in offered:
            stacks.setdefault(offer.address, set()).add(readings[host].network)
    apart = len({reading.network for reading in readings.values()}) > 1

    def flaw(offer: Offer) -> Literal["no interface", "loopback", "shared"] | None:
        if offer.address is None:
            return "no interface"
        if _is_loopback(offer):
            return "loopback" if apart else None
        return "shared" if len(stacks[offer.address]) > 1 else None

    flawed = [(host, o, why) for host in sorted(offers) for o in offers[host] if (why := flaw(o))]
    if not flawed:
        return None
    host, offer, why = flawed[0]
    return UselessOffer(
        hosts=tuple(dict.fromkeys(name for name, other, _ in flawed if other == offer)),
        ranks=(),
        effects=(),
        blames_node=False,
        flaw=why,
        offer=offer,
        variable=offer.variable or main,
        usable=readings[host].usable,
    )


def _network_error(state: RankState) -> str:
    """Return the error with which the rank has failed, if it is about connecting."""
    text = state.ending.error.text if state.ending and state.ending.error else ""
    return text if _NETWORK_ERROR.search(text) else ""


def _in_error(state: RankState, network: Network, offers: dict[str, list[Offer]]) -> Route | None:
    """Return the attempt that a rank's error tells of. A refusal leaves no socket to be seen."""
    host, text = state.beat.host, _network_error(state)
    peers = ((network.ends.get(address), int(port)) for address, port in _PEER.findall(text))
    target, port = next(((end, n) for end, n in peers if end and end.host != host), (End(""), 0))
    if "by peer" in text or not (target.host or _NO_ROUTE.search(text)):
        return None
    own = next(iter(offers.get(host, ())), Offer(None, None))
    source = End(own.address or "", host, own.interface or "")
    path = TroubledPath("connecting", (state.beat.rank,), source.address, target.address, port, 0.0)
    return Route(source, target, path)
