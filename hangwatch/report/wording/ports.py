"""Words the faults of RDMA ports."""

from collections.abc import Sequence

from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.ports import PortReading
from hangwatch.model.reasons import PortFault
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.runtime import words

# For one port, and for several.
_TROUBLES = {
    "down": ("went down", "went down"),
    "flapped": ("went down and came back", "went down and came back"),
    "errors": ("has link errors", "have link errors"),
    "slower": ("has dropped to a lower rate", "have dropped to a lower rate"),
}
_MAX_DETAILED = 3
_MOVING_S = 6.0  # a little over the time between two readings


@describe.register
def _port_fault(reason: PortFault, finding: Finding, snapshot: Snapshot) -> Passage:
    ports, first = reason.ports, reason.ports[0]
    hosts = list(dict.fromkeys(one.host for one in ports))
    ago = words.duration(min(one.age_s or 0.0 for one in ports))
    if first.trouble == "idle":
        where = f"RDMA ports of {words.nodes(hosts)}"
        return Passage(f"the {where} are up and without errors, and last moved bytes {ago} ago")
    if first.trouble == "retries":
        names = ", ".join(sorted({name for one in ports for name in one.rises}))
        return Passage(
            f"RDMA packets of {words.nodes(hosts)} are lost or unanswered ({names}), "
            "which a fault of any peer or switch can cause"
        )
    if len(hosts) > 1:
        subject = f"RDMA ports of {words.nodes(hosts)}"
        advice = "Ports of several nodes have failed together, so have their switch checked."
    else:
        names = words.node_names([one.port for one in ports])
        subject = f"RDMA port{'s' * (len(ports) > 1)} {names} of {first.host}"
        advice = (
            f"This is the port, its cable or the switch's end of it, not the code. Run elsewhere, "
            f"and have node {first.host} checked: ibstat, mlxlink, dmesg."
        )
    headline = f"{subject} {_TROUBLES[first.trouble][len(ports) > 1]}"
    if len(ports) == 1 and first.rates_gbps and first.trouble == "slower":
        headline = f"{subject} has dropped {_rates(first.rates_gbps)}"
    elif first.trouble != "slower":
        headline += f" {ago} ago" if first.trouble != "errors" else f" ({_rises(ports)})"
    if not reason.ranks:
        headline += f", but the job was not seen to use {'them' if len(ports) > 1 else 'it'}"
    return Passage(headline, [_details(one) for one in ports[:_MAX_DETAILED]], [advice])


def _details(port: PortReading) -> str:
    facts = [f"state {port.state or 'unknown'}"]
    facts += [f"used by {words.ranks(port.ranks)}"] if port.ranks else []
    facts += [f"rate down {_rates(port.rates_gbps)}"] if port.rates_gbps else []
    facts += [_rises([port])] if port.rises else []
    if port.idle_s is not None:
        still = f"no bytes moved for {words.duration(port.idle_s)}"
        facts.append("bytes move" if port.idle_s < _MOVING_S and port.trouble != "down" else still)
    return f"Port {port.port} of {port.host}: {', '.join(facts)}."


def _rates(rates: tuple[float, float]) -> str:
    return f"from {rates[0]:g} to {rates[1]:g} Gb/s"


def _rises(ports: Sequence[PortReading]) -> str:
    names = dict.fromkeys(name for one in ports for name in one.rises)
    return ", ".join(f"{name} +{sum(one.rises.get(name, 0) for one in ports):,}" for name in names)
