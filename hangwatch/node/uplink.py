"""Routes a relay's messages: to the head node while that answers, and else to this node's own
coordinator, so that a node which is cut off still watches itself."""

import zmq
from msgspec.structs import replace

from hangwatch.model.plan import Meeting
from hangwatch.node import head_connection
from hangwatch.runtime import words
from hangwatch.runtime.rundir import RunDir, mark
from hangwatch.runtime.secret import HOW_TO_SHARE
from hangwatch.runtime.stderr import say
from hangwatch.transport import link, wire

_REFUSED_S = 2.0  # It may only be another job's coordinator that has refused.


class Uplink:
    def __init__(self, run_dir: RunDir, node: str, name: str) -> None:
        self._run_dir = run_dir
        self._node, self._name = node, name
        self._local = link.dealer()
        self._local.connect(run_dir.endpoint)
        self._dialer: head_connection.HeadConnection | None = None
        self._aimed_at = 0.0
        self._released = False  # the head node's command has ended
        self._complained = False
        self.away = False  # the head node has the ranks
        self.heard_at = 0.0

    @property
    def sockets(self) -> list["zmq.Socket[bytes]"]:
        return [self._local, *(self._dialer.sockets if self._dialer else ())]

    @property
    def seeking(self) -> bool:
        """Whether there is a head node that has not been heard yet."""
        found = self._dialer
        return found is not None and not found.hosting and found.heard_at is None

    @property
    def route(self) -> object:
        """Changes whenever a coordinator should be told at once."""
        found = self._dialer
        return self.away, found and (found.meeting, found.hosting, found.socket, found.refused)

    def aim(self, meeting: Meeting | None, now: float) -> None:
        if meeting is not None and not (self._dialer and self._dialer.meeting == meeting):
            if self._dialer is not None:
                self._dialer.close()
            self._dialer, self._aimed_at = head_connection.HeadConnection(meeting, self._node), now
            self.away = self._released = False
            mark(self._run_dir.linked)

    def tick(self, now: float, joined: bool) -> None:
        """`joined`: the ranks here have met the others, so the head node is there."""
        found = self._dialer
        if found is None:
            return
        found.tick(now)
        if self.away and now - (found.heard_at or 0.0) >= wire.LOST_S + found.patience_s:
            self.give_up(now)
        waited_s = now - self._aimed_at
        if not joined or not self.seeking or self._complained:
            return
        head = found.meeting.hosts[0]
        if found.problem is not None:
            cause = found.problem
        elif found.refused and waited_s >= _REFUSED_S:
            cause = f"it shares no secret with {head}; {HOW_TO_SHARE}"
        elif waited_s >= wire.LOST_S:
            ports = ", ".join(map(str, link.ports(found.meeting.id, found.meeting.port)))
            cause = (
                f"no coordinator answers on {head} (ports {ports}); run hangwatch there too, "
                "or give every node a --coordinator HOST:PORT that it can reach"
            )
        else:
            return
        self._complained = True
        say(f"this node watches only itself: {cause}")

    def give_up(self, now: float) -> None:
        if self._dialer is not None and self.away:
            self.away, self._complained = False, True
            head, silent_s = self._dialer.meeting.hosts[0], now - (self._dialer.heard_at or now)
            say(
                f"the head node {head} has not answered for {words.duration(silent_s)}: it or the "
                "link to it is down. This node now watches only itself"
            )

    def send(self, message: wire.Message) -> bool:
        to = self._dialer.socket if self._dialer and self.away else self._local
        return to is not None and link.send(to, message)

    def send_heartbeat(self, heartbeat: wire.Heartbeat | wire.Keepalive, now: float) -> bool:
        found = self._dialer
        if self.away and found is not None:
            note = wire.Heartbeat(
                self._node, self._name, [], reports_to_head=True, head=found.meeting
            )
            link.send(self._local, note)
        if isinstance(heartbeat, wire.Keepalive):
            return self.send(heartbeat)
        if self.away:
            launch = heartbeat.launcher
            # Every node has the whole list of hosts. One copy is enough.
            launch = replace(launch, ranks_per_host=[]) if launch and launch.node_rank else launch
            return self.send(replace(heartbeat, launcher=launch))
        if found is not None and found.hosting:
            return self.send(replace(heartbeat, listen_at=found.meeting))
        return self.send(replace(heartbeat, isolation=self._apart(now)))

    def _apart(self, now: float) -> wire.Isolation | None:
        found = self._dialer
        if found is None:
            return None
        head = found.meeting.hosts[0]
        if self._released:
            return wire.Isolation(head, "ended")
        if found.heard_at is not None:
            return wire.Isolation(head, "silent", now - found.heard_at)
        if found.problem or found.refused:
            return wire.Isolation(head, "no key")
        return wire.Isolation(head, "unheard") if found.meeting.certain else None

    def receive(self, now: float) -> list[wire.Message | None]:
        """What the coordinator in charge has sent."""
        local = link.receive(self._local)
        remote = self._dialer.receive(now) if self._dialer else []
        if remote and not self.away:
            if self._complained:
                say("this node is in touch with the head node again")
            self.away, self._released, self._complained = True, False, False
        messages = remote if self.away else local
        if messages:
            self.heard_at = now
        if self._dialer and any(isinstance(message, wire.Release) for message in remote):
            self.send(wire.Goodbye(self._node))
            self.away, self._released = False, True
            self._dialer.hang_up(linger_ms=500)
            self._dialer.pause(now)
        return messages

    def close(self, farewell: wire.Heartbeat) -> None:
        """This node's own coordinator must end too, though it may have had nothing to do."""
        if self._dialer is not None and link.send(self._local, farewell):
            self._local.poll(200)
