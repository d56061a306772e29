"""The table of a job's nodes: what each relay last said, and which have stopped answering."""

import math
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangwatch.coordinator.core.events import Peer
from hangwatch.model import Evidence, Lost, evidence
from hangwatch.transport import wire

_STALE_S = 3.0
_BURST_S = 0.1  # Messages that come this close together were held up together.
_DETAILED_NODES = 4
_WRONG_KEY_S = 15.0  # A relay that is refused tries again sooner than this.


@dataclass
class Node:
    """One relay, and the last that was heard from it."""

    peer: Peer
    heartbeat: wire.Heartbeat
    heard_at: float
    keepalive: wire.Keepalive | None = None  # the last one since that heartbeat
    silent_s: float = 0.0  # how long it was silent before its latest burst of messages
    acked_at: float = -math.inf
    acked_heartbeat_s: float = 1.0  # the interval that it was last told to use
    lost: bool = False
    # What its probes last sent unasked, still packed, and when that arrived: the ranks' addresses
    # and some faults, or all evidence once a rank there has failed.
    unasked_evidence: tuple[bytes, float] = (b"", 0.0)
    released: bool = False  # Its command has ended, and nothing more is asked of it.
    # The offset from the node's clock to this one's, plus each message's time under way. The
    # smallest of them is nearly the offset alone.
    delays_s: deque[float] = field(default_factory=lambda: deque(maxlen=32))

    @property
    def name(self) -> str:
        return self.heartbeat.name

    def known_evidence(self, now: float) -> list[Evidence]:
        """Return what its probes have sent unasked, with the ages at `now`."""
        packed, arrived_at = self.unasked_evidence
        return [evidence.aged(item, now - arrived_at) for item in evidence.unpack(packed)]

    def hear(self, peer: Peer, now: float) -> None:
        """Note that a message has come."""
        gap_s = now - self.heard_at
        self.silent_s = gap_s if gap_s > _BURST_S else self.silent_s
        self.peer, self.heard_at = peer, now


class Nodes:
    """Every node that has sent a heartbeat. The sets and `all` use the nodes' ids."""

    def __init__(self) -> None:
        self.all: dict[str, Node] = {}
        self.home: Node | None = None  # the node on which the coordinator runs
        self.cannot_listen = False
        self.policy = wire.SendPolicy()
        self.quiet: set[str] = set()  # those with a rank that makes no progress
        self.in_rendezvous: set[str] = set()  # those whose launcher waits for other nodes
        self._detailed: set[str] = set()  # those that send everything, however large the job
        self._refused_at = -_WRONG_KEY_S

    def update(self, peer: Peer, heartbeat: wire.Heartbeat, now: float) -> Node:
        """Store a heartbeat, and return the node that sent it."""
        node = self.all.get(heartbeat.node) or Node(peer, heartbeat, now)
        self.all[heartbeat.node] = node
        node.hear(peer, now)
        node.heartbeat, node.keepalive = heartbeat, None
        node.released &= heartbeat.last
        self.home = node if peer.local else self.home
        if heartbeat.launcher is not None and heartbeat.launcher.waiting:
            self.in_rendezvous.add(heartbeat.node)
        else:
            self.in_rendezvous.discard(heartbeat.node)
        if peer.local or (heartbeat.beats and len(self._detailed) < _DETAILED_NODES):
            self._detailed.add(heartbeat.node)
        elif not heartbeat.beats:
            self._detailed.discard(heartbeat.node)
        return node

    def policy_of(self, node: str) -> wire.SendPolicy:
        """Return how much the node is to send. A few always send all, so steps can be timed."""
        if node in self._detailed:
            return replace(self.policy, heartbeat_s=1.0, stride=1, keepalive_s=1.0)
        return self.policy

    @property
    def stale_s(self) -> float:
        """The silence after which the ages in a node's last heartbeat can no longer be trusted."""
        return _STALE_S + self.policy.extra_timeout_s / 2

    def known_evidence(self, now: float) -> tuple[Evidence, ...]:
        """Return what the probes of all nodes have sent unasked."""
        return tuple(item for node in self.all.values() for item in node.known_evidence(now))

    def present(self) -> list[Node]:
        """Return the nodes that have not been released."""
        return [node for node in self.all.values() if not node.released]

    def remote(self) -> list[Node]:
        """Return the present nodes other than the coordinator's own."""
        return [node for node in self.present() if node is not self.home]

    def answers(self, node: str, now: float) -> bool:
        return not self.all[node].released and now - self.all[node].heard_at < self.stale_s

    def silent(self, now: float) -> list[Node]:
        """Return the present nodes whose last message is stale."""
        since = now - self.stale_s
        return [node for node in self.all.values() if node.heard_at <= since and not node.released]

    def mark_lost(self, silent: list[Node], now: float) -> list[Node]:
        """Mark the nodes that have been silent for too long, and return the newly lost ones."""
        since = now - wire.LOST_S - self.policy.extra_timeout_s
        found = [node for node in silent if not node.lost and node.heard_at <= since]
        for node in found:
            node.lost = True
        return found

    @property
    def isolation(self) -> wire.Isolation | None:
        """Why this node is cut off from the head node, if it is."""
        return self.home.heartbeat.isolation if self.home else None

    @property
    def lost_head(self) -> list[Lost]:
        """The head node, if this is another node and the head has stopped answering it."""
        cut = self.isolation
        return [Lost(cut.head, cut.silent_s)] if cut and cut.reason == "silent" else []

    def note_wrong_key(self, now: float) -> None:
        self._refused_at = now

    def has_wrong_key(self, now: float) -> bool:
        """Return whether a relay has recently tried to connect with another key."""
        return now - self._refused_at < _WRONG_KEY_S

    def has_unreachable(self, now: float) -> bool:
        """Return whether some nodes are known to be running, but cannot report here."""
        cut_off = self.isolation is not None and self.isolation.reason != "unheard"
        return self.cannot_listen or self.has_wrong_key(now) or cut_off
