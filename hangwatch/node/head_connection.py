"""Finds the coordinator on the head node, and keeps a connection to it."""

import hmac
import logging
import math
import random
import socket
import threading
from dataclasses import dataclass

import zmq

from hangwatch import schedulers
from hangwatch.agent.discovery import host_name, node_name
from hangwatch.model.plan import Meeting
from hangwatch.runtime.errors import HangwatchError
from hangwatch.transport import keys, link, wire

log = logging.getLogger(__name__)

# After this much silence the relay connects anew, because TCP retries ever more slowly.
_RECONNECT_S = 5.0
# It waits this many times as long if it has reached the head node, and so is queueing there. The
# handshakes of 16,384 relays take an idle core 8 s.
_QUEUEING_FACTOR = 6
_JITTER = 0.2  # Without this, all relays would come back at the same moment.
_MAX_ADDRESSES = 4


@dataclass
class _Destination:
    key: bytes
    addresses: list[str]


class HeadConnection:
    """A connection to the head node's coordinator, driven by calls to `tick` and `receive`.

    The coordinator's address and port are not known for sure, so this connects to every candidate
    and keeps the first that answers. It connects to nothing if this node turns out to be the head.
    """

    def __init__(self, meeting: Meeting, node: str) -> None:
        self.meeting = meeting
        self.hosting = meeting.hosting  # whether this node is the head; None until that is known
        self.problem: str | None = None  # why the job's key could not be derived
        self.refused = False  # A handshake has failed, probably because the keys differ.
        self.extra_timeout_s = 0.0  # A large job's coordinator answers less often.
        self.heard_at: float | None = None
        self.socket: zmq.Socket[bytes] | None = None  # the candidate that has answered
        self._node = node
        self._destination: _Destination | None = None
        self._lookup: threading.Thread | None = None
        self._candidates: dict[zmq.Socket[bytes], link.Handshakes] = {}
        self._greeted: set[zmq.Socket[bytes]] = set()
        self._connected_at = -math.inf
        self._interval_s = _RECONNECT_S * random.uniform(1 - _JITTER, 1 + _JITTER)
        self._head_lock: socket.socket | None = None

    @property
    def sockets(self) -> list["zmq.Socket[bytes]"]:
        return list(self._candidates)

    def close(self) -> None:
        self.disconnect()
        if self._head_lock is not None:
            self._head_lock.close()

    def disconnect(self, keep: "zmq.Socket[bytes] | None" = None, linger_ms: int = 0) -> None:
        """Close every candidate socket except `keep`, which becomes the chosen one."""
        for candidate in self._candidates.keys() - {keep}:
            self._candidates.pop(candidate).close()
            candidate.close(linger=linger_ms)
        self._greeted.clear()
        self.socket = keep

    def delay_reconnect(self, now: float) -> None:
        """Wait a whole interval before connecting again."""
        self._connected_at = now

    def tick(self, now: float) -> None:
        """Connect anew if the coordinator is silent, and greet each candidate that is connected."""
        silent_s = now - (self.heard_at or 0.0)
        if self.hosting or (self.socket and silent_s < self._interval_s + self.extra_timeout_s):
            return
        for candidate, handshakes in self._candidates.items():
            self.refused |= handshakes.any_refused()
            if not handshakes.connected:
                self._greeted.discard(candidate)  # The next peer there may be a new coordinator.
        queueing = not self.refused and any(each.connected for each in self._candidates.values())
        wait_s = self._interval_s * (_QUEUEING_FACTOR if queueing else 1)
        if self.socket is not None or now - self._connected_at >= wait_s:
            self._reconnect(now)
        for candidate in self._candidates:
            if candidate not in self._greeted and link.send(candidate, wire.Hello(self._node)):
                self._greeted.add(candidate)

    def _reconnect(self, now: float) -> None:
        self.disconnect()
        destination = self._destination
        if self._lookup is None or (destination and not self._lookup.is_alive()):
            # The lookup needs a thread, because a name server or a home folder may hang.
            self._lookup = threading.Thread(target=self._look_up_head, daemon=True)
            self._lookup.start()
        if destination is not None:
            self._connected_at = now
            for address in destination.addresses:
                for port in link.ports(self.meeting.id, self.meeting.port):
                    self._connect(destination.key, address, port)

    def _connect(self, key: bytes, address: str, port: int) -> None:
        candidate = link.dealer()
        candidate.setsockopt(zmq.IPV6, ":" in address)
        candidate.curve_publickey, candidate.curve_secretkey = link.key_pair(key, "relay")
        candidate.curve_serverkey = link.key_pair(key, "coordinator")[0]
        self._candidates[candidate] = link.Handshakes(candidate, dialling=True)
        try:
            candidate.connect(link.endpoint(address, port))
        except zmq.ZMQError:
            log.debug("cannot connect to %s, port %d", address, port, exc_info=True)

    def receive(self, now: float) -> list[wire.Message | None]:
        """Return the coordinator's new messages. The first candidate to send any is kept."""
        for candidate in self.sockets:
            if messages := link.receive(candidate):
                self.disconnect(keep=candidate)
                self.heard_at, self.refused = now, False
                for ack in (message for message in messages if isinstance(message, wire.Ack)):
                    self.extra_timeout_s = ack.policy.extra_timeout_s
                return messages
        return []

    def _look_up_head(self) -> None:
        """Derive the key, resolve the head's addresses, and decide if this node is the head."""
        meeting = self.meeting
        try:
            derive = keys.inherit_or_derive if meeting.exported else keys.derive
            key = self._destination.key if self._destination else derive(meeting.id)
        except HangwatchError as error:
            self.problem = str(error)
            log.info("cannot derive the job's key: %s", error)
            return
        found = dict.fromkeys(address for host in meeting.hosts for address in _resolve(host))
        if self.hosting is None:
            named = meeting.hosts[0] in (host_name(), node_name())
            self.hosting = (named or any(map(_is_local, found))) and self._claim_head_role(key)
        log.debug("%s resolves to %s; hosting: %s", meeting.hosts, list(found), self.hosting)
        if not self.hosting:
            self._destination = _Destination(key, list(found)[:_MAX_ADDRESSES])

    def _claim_head_role(self, key: bytes) -> bool:
        """Return whether this is the first of the job's wrappers on the head node.

        The lock is an abstract socket name, which the kernel frees when the process ends.
        """
        self._head_lock = socket.socket(socket.AF_UNIX)
        try:
            self._head_lock.bind("\0hangwatch-" + hmac.digest(key, b"chair", "sha256").hex())
        except OSError:
            return False
        return True


def _resolve(host: str) -> list[str]:
    return _look_up(host) or _look_up(schedulers.installed().node_address(host))


def _look_up(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM) if host else []
    except (OSError, UnicodeError) as error:
        log.debug("cannot resolve %s: %s", host, error)
        return []
    # Keep one address of each family, so that a host with many leaves room for the next host.
    return list({family: str(address[0]) for family, *_, address in reversed(found)}.values())


def _is_local(address: str) -> bool:
    """Return whether the address belongs to this node, which is so if a socket can bind to it."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True
