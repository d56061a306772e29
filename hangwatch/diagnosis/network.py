"""Joins the nodes' reports on their connections, so that each path has a node at both ends."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from hangwatch.model import Snapshot
from hangwatch.model.connections import Connections, Trouble
from hangwatch.model.network_reasons import End, Route


class Network:
    """The job's nodes by their addresses, and the paths between them that are in trouble."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.readings = {reading.host: reading for reading in snapshot.evidence_of(Connections)}
        if snapshot.lost and len(snapshot.ranks) < snapshot.size <= 2 * len(snapshot.ranks):
            self._doubt_lone_carrier()
        uses = Counter(address for one in self.readings.values() for address in one.interfaces)
        # An address that several nodes have, such as Docker's bridge, identifies none of them.
        self.ends = {
            address: end_on(reading, address)
            for reading in self.readings.values()
            for address in reading.interfaces
            if uses[address] == 1
        }

    def _doubt_lone_carrier(self) -> None:
        """Two nodes may share one cable, and then one loses its carrier when the other dies."""
        if len(hosts := {beat.host for beat in self._snapshot.beats.values()}) == 1:
            for host in hosts & self.readings.keys():
                links = {n: why for n, why in self.readings[host].links.items() if why == "down"}
                self.readings[host] = replace(self.readings[host], links=links)

    def routes(self, trouble: Trouble) -> list[Route]:
        """Return the paths that have this trouble and leave their node, the oldest first."""
        found = [
            Route(
                end_on(reading, path.local),
                self.ends.get(path.remote) or End(path.remote),
                replace(path, age_s=path.age_s + (reading.age_s or 0.0)),
            )
            for reading in self.readings.values()
            for path in reading.paths
            if path.trouble == trouble and path.remote not in reading.interfaces
        ]
        return sorted(found, key=lambda route: -route.path.age_s)

    def ranks_on(self, hosts: Collection[str | None]) -> tuple[int, ...]:
        """Return the ranks of these nodes, also of one that has stopped answering."""
        beats = [state.beat for state in self._snapshot.ranks.values()]
        beats += [beat for node in self._snapshot.lost for beat in node.beats]
        return tuple(sorted(beat.rank for beat in beats if beat.host in hosts))


def end_on(reading: Connections, address: str) -> End:
    """Describe one of a node's own addresses."""
    interface = reading.interfaces.get(address, "")
    return End(address, reading.host, interface, reading.links.get(interface))
