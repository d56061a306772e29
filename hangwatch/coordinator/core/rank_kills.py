"""Carries out `--on-hang kill-ranks`, which ends a hung world and leaves its launchers running."""

from collections.abc import Callable
from dataclasses import dataclass

from hangwatch.coordinator.core.effects import Effect, KillRanks
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.nodes import Node, Nodes
from hangwatch.coordinator.core.states import REPORT_WAIT_S
from hangwatch.coordinator.core.worlds import World, Worlds
from hangwatch.model import RankHeartbeat
from hangwatch.model.notices import EndingRanks


@dataclass
class _Order:
    """The processes that are to be ended for one incident."""

    incident: int
    revision: int  # of the incident, which announces the kill
    ids: dict[str, set[str]]  # by node; a node is dropped once it has ended its processes
    sent: bool = False
    until: float | None = None  # how long the order waits for the report to be saved


class RankKills:
    """Orders the relays to end a world's ranks and the suspects, once the incident is saved."""

    def __init__(self, worlds: Worlds, nodes: Nodes, emit: Callable[[Effect], None]) -> None:
        self._worlds = worlds
        self._nodes = nodes
        self._emit = emit
        self._orders: list[_Order] = []
        self.ended: set[str] = set()  # the ids of the processes that have been chosen

    def begin(self, incident: OpenIncident, world: World | None) -> None:
        """Choose the processes and announce their end. Without a world, no rank has started yet.

        Only processes that a relay reports are chosen. A suspect may also be a launcher, or another
        job's process that holds a lock, and those are never ended.
        """
        suspects = {(suspect.host, suspect.pid) for suspect in incident.verdict.suspects}
        ids: dict[str, set[str]] = {}
        for one in self._worlds.all:
            members = one.members.values()
            chosen = [m for m in members if one is world or (m.beat.host, m.beat.pid) in suspects]
            chosen = [member for member in chosen if _may_end(member.beat)]
            one.killed |= len(chosen) == len(members)
            for member in chosen:
                ids.setdefault(member.node, set()).add(member.beat.id)
        for name, node in self._nodes.all.items():
            for beat in node.heartbeat.beats:
                if beat.is_ray_worker and (beat.host, beat.pid) in suspects and _may_end(beat):
                    ids.setdefault(name, set()).add(beat.id)
        self.ended.update(*ids.values())
        incident.note(EndingRanks(bool(ids), any(one.ray for one in incident.verdict.suspects)))
        self._orders.append(_Order(incident.id, incident.revision, ids))

    def note_saved(self, incident: int, revision: int) -> None:
        for order in self._orders:
            if (order.incident, order.revision) == (incident, revision):
                self._send(order)

    def tick(self, now: float) -> None:
        """Send the orders whose reports are taking too long, and forget those that are done."""
        self._orders = [order for order in self._orders if order.ids]
        for order in self._orders:
            order.until = now + REPORT_WAIT_S if order.until is None else order.until
            if now >= order.until:
                self._send(order)

    def follow(self, node: Node) -> None:
        """Repeat an order to a node that still reports the ranks. It may have been out of touch."""
        name = node.heartbeat.node
        for order in self._orders:
            if order.sent and name in order.ids:
                order.ids[name] &= {beat.id for beat in node.heartbeat.beats if not beat.dead}
                if order.ids[name]:
                    self._emit(KillRanks(order.incident, {node.peer: sorted(order.ids[name])}))
                else:
                    del order.ids[name]

    def _send(self, order: _Order) -> None:
        if not order.sent:
            order.sent = True
            ids = {self._nodes.all[name].peer: sorted(ids) for name, ids in order.ids.items()}
            self._emit(KillRanks(order.incident, ids))


def _may_end(beat: RankHeartbeat) -> bool:
    """A detached actor outlives its job, and a driver is to Ray what a launcher is to ranks."""
    return beat.ray is None or (not beat.ray.detached and (beat.ray.is_worker or beat.has_rank))
