"""The rule about RDMA ports. Only a port's own link can accuse its node."""

from collections.abc import Iterator, Sequence

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.rules.hardware import accusing
from hangwatch.model.findings import Effect, Finding
from hangwatch.model.ports import PortReading, PortTrouble
from hangwatch.model.reasons import PortFault

# When a switch restarts, some of its ports are back while others are still down.
_GRAVEST_FIRST: tuple[set[PortTrouble], ...] = ({"down", "flapped"}, {"errors"}, {"slower"})
_TOGETHER_S = 30.0  # Ports of several nodes that fail within this time have a common cause.
_ONGOING_S = 60.0


def failed_ports(context: RuleContext) -> Iterator[Finding]:
    """Find the ports that have failed during the job."""
    readings = context.snapshot.evidence_of(PortReading)
    for alike in _GRAVEST_FIRST:
        for together in _by_cause([one for one in readings if one.trouble in alike]):
            yield accusing(context, _fault(context, together))


def affected_ports(context: RuleContext) -> Iterator[Finding]:
    """Sum up retries and idle ports. Both accuse nobody, since a fault's victims show them too."""
    readings = context.snapshot.evidence_of(PortReading)
    retries = [one for one in readings if one.trouble == "retries"]
    idle = [one for one in readings if one.trouble == "idle"]
    unexplained = len(idle) == len(readings) and context.live <= context.held_up
    if seen := retries or (unexplained and idle):
        fault = PortFault(hosts=(), ranks=(), effects=(), blames_node=False, ports=tuple(seen))
        yield accusing(context, fault)


def _by_cause(readings: Sequence[PortReading]) -> list[list[PortReading]]:
    """Group the ports whose trouble began at about the same time, those in use first."""
    groups: list[list[PortReading]] = []
    for one in sorted(readings, key=lambda one: (not one.ranks, _began_s(one))):
        last = groups[-1][0] if groups else None
        close = last and _began_s(one) - _began_s(last) <= _TOGETHER_S
        if last and close and bool(last.ranks) == bool(one.ranks):
            groups[-1].append(one)
        else:
            groups.append([one])
    return [sorted(g, key=lambda one: (one.trouble != "down", one.host, one.port)) for g in groups]


def _began_s(reading: PortReading) -> float:
    """Return the age of the trouble. That of a port that is down counts from its last fall."""
    return (reading.age_s if reading.trouble == "down" else reading.first_age_s) or 0.0


def _fault(context: RuleContext, ports: list[PortReading]) -> PortFault:
    snapshot, first = context.snapshot, ports[0]
    hosts = tuple(dict.fromkeys(one.host for one in ports))
    users = {rank for one in ports for rank in one.ranks}
    age_s, began_s = min(one.age_s or 0.0 for one in ports), max(map(_began_s, ports))
    effects: list[Effect] = []
    heard = {state.beat.host for state in snapshot.ranks.values()}
    if users and (len(heard) > 1 or len(snapshot.ranks) < snapshot.size):
        # A node's own port explains the silence of others only if it hears none at all.
        if first.trouble != "slower" and not (snapshot.lost and heard.difference(hosts)):
            effects.append("cuts")
        if first.trouble == "slower" or (first.trouble != "down" and age_s < _ONGOING_S):
            effects.append("delays")
    return PortFault(
        # If the ports of several nodes fail at once, it is their switch that has.
        hosts=hosts if len(hosts) == 1 else (),
        ranks=tuple(sorted(users)),
        effects=tuple(effects),
        blames_node=True,
        # A link that has had errors all along is no reason for a stall that begins now.
        age_s=began_s if first.trouble == "errors" else age_s,
        first_age_s=began_s,
        ports=tuple(ports),
    )
