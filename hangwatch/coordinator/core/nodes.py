"""The nodes of a job, as their relays are heard and fall silent."""

import math
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangwatch.coordinator.sockets import Route
from hangwatch.model import Lost
from hangwatch.transport import wire

_STALE_S = 3.0
_DETAILED = 4
_STRANGER_S = 15.0  # A relay that is refused tries again sooner than this.


@dataclass
class Node:
    route: Route
    heartbeat: wire.Heartbeat
    heard_at: float
    pulse: wire.Keepalive | None = None  # the last since that heartbeat
    acked_at: float = -math.inf
    told_every_s: float = 1.0
    lost: bool = False
    dismissed: bool = False
    # From the node's clock to this one's, with the time under way. The least is nearly without.
    delays_s: deque[float] = field(default_factory=lambda: deque(maxlen=32))

    @property
    def name(self) -> str:
        return self.heartbeat.name


class Nodes:
    def __init__(self) -> None:
        self.all: dict[str, Node] = {}
        self.home: Node | None = None  # the coordinator's own
        self.deaf = False  # it cannot listen for the others
        self.rhythm = wire.SendPolicy()
        self.quiet: set[str] = set()  # those with a rank that makes no progress
        self.mustering: set[str] = set()  # those whose launcher waits for other nodes
        self.detailed: set[str] = set()  # those that send everything, however large the job
        self._refused_at = -_STRANGER_S

    def hear(self, route: Route, heartbeat: wire.Heartbeat, now: float, at_home: bool) -> Node:
        node = self.all.get(heartbeat.node) or Node(route, heartbeat, now)
        self.all[heartbeat.node] = node
        node.route, node.heartbeat, node.heard_at, node.pulse = route, heartbeat, now, None
        node.dismissed &= heartbeat.last
        self.home = node if at_home else self.home
        if heartbeat.launcher is not None and heartbeat.launcher.waiting:
            self.mustering.add(heartbeat.node)
        else:
            self.mustering.discard(heartbeat.node)
        if at_home or (heartbeat.beats and len(self.detailed) < _DETAILED):
            self.detailed.add(heartbeat.node)
        elif not heartbeat.beats:
            self.detailed.discard(heartbeat.node)
        return node

    def rhythm_of(self, node: str) -> wire.SendPolicy:
        return (
            replace(self.rhythm, heartbeat_s=1.0, stride=1, keepalive_s=1.0)
            if node in self.detailed
            else self.rhythm
        )

    @property
    def stale_s(self) -> float:
        """After this silence the ages in a node's heartbeats mean nothing."""
        return _STALE_S + self.rhythm.extra_timeout_s / 2

    def note_refusal(self, now: float) -> None:
        self._refused_at = now

    def present(self) -> list[Node]:
        return [node for node in self.all.values() if not node.dismissed]

    def others(self) -> list[Node]:
        return [node for node in self.present() if node is not self.home]

    def answers(self, node: str, now: float) -> bool:
        return not self.all[node].dismissed and now - self.all[node].heard_at < self.stale_s

    def silent(self, now: float) -> list[Node]:
        since = now - self.stale_s
        return [node for node in self.all.values() if node.heard_at <= since and not node.dismissed]

    def newly_lost(self, silent: list[Node], now: float) -> list[Node]:
        since = now - wire.LOST_S - self.rhythm.extra_timeout_s
        found = [node for node in silent if not node.lost and node.heard_at <= since]
        for node in found:
            node.lost = True
        return found

    @property
    def apart(self) -> wire.Isolation | None:
        return self.home.heartbeat.isolation if self.home else None

    @property
    def lost_head(self) -> list[Lost]:
        apart = self.apart
        return [Lost(apart.head, apart.silent_s)] if apart and apart.reason == "silent" else []

    def strangers(self, now: float) -> bool:
        """Whether a relay has just come with another key."""
        return now - self._refused_at < _STRANGER_S

    def blind(self, now: float) -> bool:
        """Whether nodes are known to be there that cannot be heard."""
        apart = self.apart
        return self.deaf or self.strangers(now) or (apart is not None and apart.reason != "unheard")
