"""Words the faults of the ranks' TCP connections."""

from hangwatch.model import Snapshot
from hangwatch.model.connections import Offer
from hangwatch.model.findings import Finding
from hangwatch.model.network_reasons import (
    CannotConnect,
    End,
    PathsFail,
    Route,
    UselessOffer,
    WindowClosed,
)
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.runtime import words

_LINKS = {"down": "is down", "no carrier": "has no carrier"}
_CHECKS = "Look at `ip -s link`, `ethtool`, `tc qdisc`, the firewall and the switch's port."
_CHOOSE = "an interface on which all nodes reach each other (`ip -br address` lists them)"


@describe.register
def _paths_fail(reason: PathsFail, finding: Finding, snapshot: Snapshot) -> Passage:
    first, names = reason.routes[0], " and ".join(map(_end, reason.ends))
    fail = "are slow" if first.path.trouble == "slow" else "get no answer"
    evidence = list(map(_route, reason.routes))
    if reason.scope == "outside":
        source = f"{words.ranks(first.path.ranks)} on {_end(first.source)}"
        return Passage(f"data from {source} to {_socket(first)} gets no answer")
    if reason.scope == "fabric":
        return Passage(
            f"the network fabric is at fault: connections between {reason.pairs} pairs of nodes "
            f"{fail}, with no node in common",
            evidence,
            ["Have the switches between these nodes checked. Leaving out one node will not help."],
        )
    if reason.scope == "pair":
        return Passage(
            f"connections between {names} {fail}",
            evidence,
            [f"Test each of the two against a third node before you drain it. {_CHECKS}"],
        )
    dead = [f"{_end(end)} {_LINKS[end.link]}" for end in reason.ends if end.link]
    if len(reason.hosts) == 1:
        kind = "slow" if first.path.trouble == "slow" else "failing"
        evidence.append(f"Every {kind} connection touches {reason.hosts[0]}.")
    return Passage(
        " and ".join(dead) or f"connections through {names} {fail}",
        evidence,
        [f"Run without {words.nodes(reason.hosts)}, and check the network there. {_CHECKS}"],
    )


@describe.register
def _window_closed(reason: WindowClosed, finding: Finding, snapshot: Snapshot) -> Passage:
    route = reason.route
    who = words.ranks(reason.readers) if reason.readers else "a rank"
    does = "do" if reason.readers[1:] else "does"
    return Passage(
        f"{who} on {route.target.host} {does} not read what {route.source.host} sends "
        "(the TCP window is closed)",
        [f"{_size(route.path.waiting)} wait on {route.source.host}, and the network answers."],
        [f"Look at the ranks and GPUs of {route.target.host}, and not at the network."],
    )


@describe.register
def _cannot_connect(reason: CannotConnect, finding: Finding, snapshot: Snapshot) -> Passage:
    evidence = [words.sentence(f"also, {_attempt(route)}") for route in reason.routes[1:]]
    offers = "; ".join(f"{host} {_offer(offer)}" for host, offer in reason.offers)
    if reason.to_store:
        remedy = "That is the rendezvous: check MASTER_ADDR, and that no firewall blocks its port."
        return Passage(_attempt(reason.routes[0]), evidence, [remedy])
    told = {offer.variable for _, offer in reason.offers if offer.variable}
    variables = " and ".join(sorted(told)) or "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
    return Passage(
        _attempt(reason.routes[0]),
        [*evidence, *([f"The nodes' addresses: {offers}."] if offers else [])],
        [f"Set {variables} to {_CHOOSE}. No firewall may block any TCP port on it."],
    )


@describe.register
def _useless_offer(reason: UselessOffer, finding: Finding, snapshot: Snapshot) -> Passage:
    offer, remedy = reason.offer, [f"Set {reason.variable} to {_CHOOSE}."]
    if reason.flaw == "no interface":
        setting = f"{offer.variable}={words.plain(offer.setting)}"
        usable = ", ".join(map(words.plain, reason.usable)) or "none but the loopback"
        return Passage(
            f"{setting} matches no usable interface on {words.nodes(reason.hosts)}",
            [f"The usable interfaces of {reason.hosts[0]}: {usable}."],
            remedy,
        )
    if reason.flaw == "loopback":
        listen = words.nodes(reason.hosts, "listens", "listen")
        return Passage(f"{listen} on {_offer(offer)}, which no other node can reach", (), remedy)
    listen = words.nodes(reason.hosts, "listens on an address of another node", "all listen on")
    return Passage(f"{listen} {_offer(offer)}, so each reaches only itself", (), remedy)


def _end(end: End) -> str:
    """Return `eth1 of n2 (10.1.0.2)`, or as much of that as is known."""
    if end.host is None:
        return end.address
    name = f"{words.plain(end.interface)} of {end.host}" if end.interface else end.host
    return f"{name} ({end.address})" if end.address else name


def _socket(route: Route) -> str:
    address = route.target.address
    return f"{f'[{address}]' if ':' in address else address}:{route.path.port}"


def _attempt(route: Route) -> str:
    source, target = route.source, route.target
    through = f" from {words.plain(source.interface)} ({source.address})" if source.address else ""
    to = _socket(route) if target.address else "its peers, for lack of a route"
    owner = f", on {words.plain(target.interface)} of {target.host}" if target.host else ""
    return f"{source.host} cannot connect{through} to {to}{owner}"


def _offer(offer: Offer) -> str:
    told = f", by {offer.variable}={words.plain(offer.setting)}" if offer.variable else ""
    return f"{words.plain(offer.interface or 'no interface')} ({offer.address}{told})"


def _route(route: Route) -> str:
    path, target = route.path, route.target
    between = f"From {route.source.host} to {target.host or target.address}"
    if path.before is None or path.now is None:
        retries = f", despite {path.retries} retries" if path.retries > 1 else ""
        return f"{between}: {_size(path.waiting)} not acknowledged{retries}."
    rates = f"{_size(path.now.rate)}/s, down from {_size(path.before.rate)}/s"
    now, before = map(words.brief_duration, (path.now.rtt_s, path.before.rtt_s))
    return f"{between}: {rates}. A round trip takes {now}, and took {before}."


def _size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} bytes"
