"""Routes a relay's messages to the coordinator that should get them.

That is the head node's coordinator for as long as it answers. Otherwise it is the coordinator on
this node, so that a node which is cut off still watches itself.
"""

import logging

import zmq
from msgspec.structs import replace

from hangwatch.model.plan import Meeting
from hangwatch.node.head_connection import HeadConnection
from hangwatch.runtime import words
from hangwatch.runtime.rundir import RunDir, mark
from hangwatch.runtime.secret import HOW_TO_SHARE
from hangwatch.runtime.stderr import say
from hangwatch.transport import link, wire

log = logging.getLogger(__name__)

# Wait this long after a refusal, which may have come from another job's coordinator.
_REFUSED_S = 2.0


class Uplink:
    """The relay's two connections: to this node's coordinator, and to the head node's."""

    def __init__(self, run_dir: RunDir, node: str, name: str) -> None:
        self._run_dir = run_dir
        self._node, self._name = node, name
        self._local = link.dealer()
        self._local.connect(run_dir.endpoint)
        self._head: HeadConnection | None = None
        self._connecting_since = 0.0
        self._released = False  # The head node's command has ended.
        self._warned = False  # The user has been told that this node watches only itself.
        self.reports_to_head = False  # The head node's coordinator watches this node's ranks.
        self.heard_at = 0.0

    @property
    def sockets(self) -> list["zmq.Socket[bytes]"]:
        """The sockets to poll. The first leads to this node's own coordinator."""
        return [self._local, *(self._head.sockets if self._head else ())]

    @property
    def awaits_head(self) -> bool:
        """Whether another node is the head, and it has not answered yet."""
        connection = self._head
        return connection is not None and not connection.hosting and connection.heard_at is None

    @property
    def head_heard_at(self) -> float:
        """When the head node last answered, or else when the connecting began."""
        return (self._head and self._head.heard_at) or self._connecting_since

    @property
    def route(self) -> object:
        """A value that changes whenever the routing does, which calls for a heartbeat at once."""
        head = self._head
        state = head and (head.meeting, head.hosting, head.socket, head.refused)
        return self.reports_to_head, state

    def connect(self, meeting: Meeting | None, now: float) -> None:
        """Start connecting to the head node, unless the meeting is unknown or unchanged."""
        if meeting is not None and not (self._head and self._head.meeting == meeting):
            if self._head is not None:
                self._head.close()
            log.info("the job has a head node: %s", meeting)
            self._head, self._connecting_since = HeadConnection(meeting, self._node), now
            self.reports_to_head = self._released = False
            mark(self._run_dir.linked)

    def tick(self, now: float, joined: bool) -> None:
        """Keep up the connection to the head node, and warn once if it cannot be made.

        `joined` says that the ranks here have met the other ranks. Until then the head node may
        simply not have started, so there is no warning.
        """
        connection = self._head
        if connection is None:
            return
        connection.tick(now)
        silent_s = now - (connection.heard_at or 0.0)
        if self.reports_to_head and silent_s >= wire.LOST_S + connection.extra_timeout_s:
            self.give_up(now)
        waited_s = now - self._connecting_since
        if not joined or not self.awaits_head or self._warned:
            return
        head = connection.meeting.hosts[0]
        if connection.problem is not None:
            cause = connection.problem
        elif connection.refused and waited_s >= _REFUSED_S:
            cause = f"it shares no secret with {head}; {HOW_TO_SHARE}"
        elif waited_s >= wire.LOST_S:
            ports = ", ".join(map(str, link.ports(connection.meeting.id, connection.meeting.port)))
            cause = (
                f"no coordinator answers on {head} (ports {ports}); run hangwatch there too, "
                "or give every node a --coordinator HOST:PORT that it can reach"
            )
        else:
            return
        self._warned = True
        log.warning("cannot reach the head node after %.1f s: %s", waited_s, cause)
        say(f"this node watches only itself: {cause}")

    def give_up(self, now: float) -> None:
        """Count the head node as lost, and report to this node's own coordinator instead."""
        if self._head is not None and self.reports_to_head:
            self.reports_to_head, self._warned = False, True
            self.heard_at = now  # This node's own coordinator gets its full time to answer.
            head, silent_s = self._head.meeting.hosts[0], now - (self._head.heard_at or now)
            log.warning("lost the head node %s after %.1f s of silence", head, silent_s)
            say(
                f"the head node {head} has not answered for {words.duration(silent_s)}: it or the "
                "link to it is down. This node now watches only itself"
            )

    def send(self, message: wire.Message) -> bool:
        """Send to the coordinator that watches this node, and return whether that worked."""
        to = self._head.socket if self._head and self.reports_to_head else self._local
        return to is not None and link.send(to, message)

    def send_heartbeat(self, heartbeat: wire.Heartbeat | wire.Keepalive, now: float) -> bool:
        """Send a heartbeat, and tell this node's own coordinator what its role is."""
        connection = self._head
        if self.reports_to_head and connection is not None:
            note = wire.Heartbeat(
                self._node, self._name, [], reports_to_head=True, head=connection.meeting
            )
            link.send(self._local, note)
        if isinstance(heartbeat, wire.Keepalive):
            return self.send(heartbeat)
        if self.reports_to_head:
            launcher = heartbeat.launcher
            # Every node has the whole list of hosts, so only the first one sends it.
            if launcher and launcher.node_rank:
                launcher = replace(launcher, ranks_per_host=[])
            return self.send(replace(heartbeat, launcher=launcher))
        if connection is not None and connection.hosting:
            return self.send(replace(heartbeat, listen_at=connection.meeting))
        return self.send(replace(heartbeat, isolation=self._isolation(now)))

    def _isolation(self, now: float) -> wire.Isolation | None:
        """Return why this node does not report to its head node, or None if it may have none."""
        connection = self._head
        if connection is None:
            return None
        head = connection.meeting.hosts[0]
        if self._released:
            return wire.Isolation(head, "ended")
        if connection.heard_at is not None:
            return wire.Isolation(head, "silent", now - connection.heard_at)
        if connection.problem or connection.refused:
            return wire.Isolation(head, "no key")
        return wire.Isolation(head, "unheard") if connection.meeting.certain else None

    def receive(self, now: float) -> list[wire.Message | None]:
        """Return the messages of the coordinator that watches this node, and drop the other's."""
        local = link.receive(self._local)
        remote = self._head.receive(now) if self._head else []
        if remote and not self.reports_to_head:
            log.info("the head node answers, so this node reports to it")
            if self._warned:
                say("this node is in touch with the head node again")
            self.reports_to_head, self._released, self._warned = True, False, False
        messages = remote if self.reports_to_head else local
        if messages:
            self.heard_at = now
        if self._head and any(isinstance(message, wire.Release) for message in remote):
            log.info("the head node has released this node")
            self.send(wire.Goodbye(self._node))
            self.reports_to_head, self._released = False, True
            self._head.disconnect(linger_ms=500)
            self._head.delay_reconnect(now)
        return messages

    def close(self, last_heartbeat: wire.Heartbeat) -> None:
        """Let this node's own coordinator end too, even if the head node did all the watching."""
        if self._head is not None and link.send(self._local, last_heartbeat):
            self._local.poll(200)
