"""Places a failure of the network, by what the failing connections have in common."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.network import Network
from hangwatch.diagnosis.rules.hardware import accusing
from hangwatch.model import Snapshot, Trend, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.network_reasons import End, PathsFail, Route, WindowClosed

Scope = Literal["node", "pair", "fabric", "outside"]

_MAX_ROUTES = 3
_EARLIER_S = 60.0  # The step at which a slowdown began is only an estimate.
_MAX_DEAD_LINKS = 2  # More links than this fail together only with their switch.


def failing_paths(context: RuleContext) -> Iterator[Finding]:
    """Find the node, the pair of nodes or the fabric through which data does not get."""
    snapshot, network = context.snapshot, Network(context.snapshot)
    unanswered = network.routes("unanswered")
    slow = [route for route in network.routes("slow") if route.target.host]
    inside = [route for route in unanswered if route.target.host]
    outside = [route for route in unanswered if not route.target.host]
    # A node that is cut off from the head node does not know the addresses of its peers.
    cut_off = any(not node.beats for node in snapshot.lost)
    if cut_off and _is_own_fault(outside):
        inside, outside = unanswered, []
    congested = [route for route in slow if route.path.congested]
    if routes := inside or congested:
        scope, ends = _place(snapshot, routes, slow)
        explains = bool(inside) or any(_accounts_for(route, snapshot.trend) for route in routes)
        touched = {end.host for route in routes for end in (route.source, route.target)}
        fault = PathsFail(
            hosts=tuple(end.host for end in ends if end.host),
            ranks=network.ranks_on(touched),
            effects=("cuts", "slows", "delays") if explains else (),
            blames_node=True,
            age_s=routes[-1].path.age_s,
            first_age_s=routes[0].path.age_s,
            scope=scope,
            ends=ends,
            routes=tuple(routes[:_MAX_ROUTES]),
            pairs=len(set(map(_pair, routes))),
        )
        unknown = {"pair": (gaps.WhichEnd(),), "fabric": (gaps.WhichSwitch(),)}.get(scope, ())
        yield replace(accusing(context, fault), gaps=unknown)
    elif closed := _closed_window(network):
        # The reader may itself wait for a GPU or a peer, so it does not become a suspect.
        yield replace(accusing(context, closed), suspects=())
    if outside:
        first = outside[0]
        fault = PathsFail(
            hosts=(first.source.host or "",),
            ranks=first.path.ranks,
            effects=(),
            blames_node=False,
            scope="outside",
            ends=(first.source,),
            routes=(first,),
            pairs=1,
        )
        yield accusing(context, fault)


def _is_own_fault(routes: Sequence[Route]) -> bool:
    """Return whether one interface has lost its link, or fails towards several addresses."""
    sources = [route.source for route in routes]
    return len(set(sources)) < len(sources) or any(source.link for source in sources)


def _place(
    snapshot: Snapshot, routes: Sequence[Route], slow: Sequence[Route]
) -> tuple[Scope, tuple[End, ...]]:
    """Return what the routes have in common. `slow` routes may decide between a pair's ends."""
    pairs = set(map(_pair, routes))
    ends: dict[str, End] = {}
    for route in routes:
        for end in (route.source, route.target):
            if _name(end) not in ends or end.link:
                ends[_name(end)] = end
    # The peer of an interface that was turned off may lose its carrier too.
    for states in (("down",), ("down", "no carrier")):
        dead = {name for name, end in ends.items() if end.link in states}
        few = len(dead) <= min(_MAX_DEAD_LINKS, len(ends) - 1)
        if few and all(pair & dead for pair in pairs):
            return "node", tuple(ends[name] for name in sorted(dead))
    common = frozenset.intersection(*pairs)
    lost, heard = {node.name for node in snapshot.lost}, {b.host for b in snapshot.beats.values()}
    if len(heard) == 1 and len(lost) > 1 and heard <= common:
        return "node", (ends[heard.pop()],)  # Its own connections to all of them have failed too.
    if len(common) != 1 and all(pair & lost for pair in pairs):
        return "node", tuple(ends[name] for name in sorted(lost & ends.keys()))
    if len(common) == 2:
        # A slow link may starve one connection, and only hold back the rest. It also delays the
        # acknowledgements for all other nodes about as much.
        least_s = max((_rtt_s(route) for route in slow if _pair(route) == common), default=0.0) / 4
        alike = (_pair(r) for r in slow if r.path.congested or _rtt_s(r) >= least_s > 0)
        common = common.intersection(*alike) or common
    scopes: tuple[Scope, ...] = ("fabric", "node", "pair")
    return scopes[len(common)], tuple(ends[name] for name in sorted(common))


def _name(end: End) -> str:
    return end.host or end.address


def _pair(route: Route) -> frozenset[str]:
    return frozenset((_name(route.source), _name(route.target)))


def _rtt_s(route: Route) -> float:
    return route.path.now.rtt_s if route.path.now else 0.0


def _accounts_for(route: Route, trend: Trend | None) -> bool:
    """Return whether a slow path takes up half the time that the job has lately been losing."""
    if trend is None:
        return route.path.busy >= 0.5
    now = trend.now
    lost_s = max(
        now.length_s - (trend.before or now).length_s, trend.lag.cost_s if trend.lag else 0
    )
    steps = now.last_step - (trend.since or 0) + 1
    recent = route.path.age_s <= 2 * steps * now.length_s + _EARLIER_S
    return recent and route.path.busy * now.length_s >= lost_s / 2


def _closed_window(network: Network) -> WindowClosed | None:
    """Find a receiver that takes no data. One that cannot send either is only a victim."""
    closed = [route for route in network.routes("closed") if route.target.host]
    senders = {route.source.host for route in closed}
    last = [route for route in closed if route.target.host not in senders]
    if not closed:
        return None
    route = (last or closed)[0]
    unread = (r for r in network.routes("unread") if _pair(r) == _pair(route))
    readers = {rank for r in unread if r.source.host == route.target.host for rank in r.path.ranks}
    return WindowClosed(
        hosts=(_name(route.target),),
        ranks=route.path.ranks,
        effects=("cuts",) if len({one.target.host for one in last}) == 1 else (),
        blames_node=False,
        age_s=route.path.age_s,
        route=route,
        readers=tuple(sorted(readers)),
    )
