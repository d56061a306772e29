"""A relay's connection to the coordinator on the head node."""

import contextlib
import hmac
import socket
import threading
from dataclasses import dataclass

import zmq

from hangwatch import schedulers
from hangwatch.agent.discovery import host_name, node_name
from hangwatch.model.plan import Meeting
from hangwatch.runtime.errors import HangwatchError
from hangwatch.transport import keys, link, wire

# A fresh connection is made after this silence, since TCP itself retries ever more slowly.
_REDIAL_S = 5.0
_MAX_ADDRESSES = 4


@dataclass
class _Directions:
    key: bytes
    addresses: list[str]


class HeadConnection:
    def __init__(self, meeting: Meeting, node: str) -> None:
        self.meeting = meeting
        self.hosting = meeting.hosting
        self.problem: str | None = None  # why there is no key
        self.refused = False
        self.patience_s = 0.0  # A large job's coordinator answers less often.
        self.heard_at: float | None = None
        self.socket: zmq.Socket[bytes] | None = None
        self._node = node
        self._directions: _Directions | None = None
        self._finder: threading.Thread | None = None
        self._candidates: dict[zmq.Socket[bytes], link.Refusals] = {}
        self._greeted: set[zmq.Socket[bytes]] = set()
        self._dialled_at = -_REDIAL_S
        self._chair: socket.socket | None = None

    @property
    def sockets(self) -> list["zmq.Socket[bytes]"]:
        return list(self._candidates)

    def close(self) -> None:
        self.hang_up()
        if self._chair is not None:
            self._chair.close()

    def hang_up(self, but: "zmq.Socket[bytes] | None" = None, linger_ms: int = 0) -> None:
        for candidate in self._candidates.keys() - {but}:
            self._candidates.pop(candidate).close()
            candidate.close(linger=linger_ms)
        self._greeted.clear()
        self.socket = but

    def pause(self, now: float) -> None:
        self._dialled_at = now

    def tick(self, now: float) -> None:
        silent_s = now - (self.heard_at or 0.0)
        if self.hosting or (self.socket and silent_s < _REDIAL_S + self.patience_s):
            return
        if self.socket is not None or now - self._dialled_at >= _REDIAL_S:
            self._dial(now)
        for candidate, refusals in self._candidates.items():
            self.refused |= refusals.any_new()
            if candidate not in self._greeted and link.send(candidate, wire.Hello(self._node)):
                self._greeted.add(candidate)

    def _dial(self, now: float) -> None:
        self.hang_up()
        directions = self._directions
        if self._finder is None or (directions and not self._finder.is_alive()):
            # In a thread: a name server or a home folder may not answer.
            self._finder = threading.Thread(target=self._find, daemon=True)
            self._finder.start()
        if directions is not None:
            self._dialled_at = now
            for address in directions.addresses:
                for port in link.ports(self.meeting.id, self.meeting.port):
                    self._connect(directions.key, address, port)

    def _connect(self, key: bytes, address: str, port: int) -> None:
        candidate = link.dealer()
        candidate.setsockopt(zmq.IPV6, ":" in address)
        candidate.curve_publickey, candidate.curve_secretkey = link.key_pair(key, "relay")
        candidate.curve_serverkey = link.key_pair(key, "coordinator")[0]
        self._candidates[candidate] = link.Refusals(candidate)
        with contextlib.suppress(zmq.ZMQError):
            candidate.connect(link.endpoint(address, port))

    def receive(self, now: float) -> list[wire.Message | None]:
        for candidate in self.sockets:
            if messages := link.receive(candidate):
                self.hang_up(but=candidate)
                self.heard_at, self.refused = now, False
                for ack in (message for message in messages if isinstance(message, wire.Ack)):
                    self.patience_s = ack.policy.extra_timeout_s
                return messages
        return []

    def _find(self) -> None:
        meeting = self.meeting
        try:
            derive = keys.of_keeper if meeting.exported else keys.derive
            key = self._directions.key if self._directions else derive(meeting.id)
        except HangwatchError as error:
            self.problem = str(error)
            return
        found = dict.fromkeys(address for host in meeting.hosts for address in _resolve(host))
        if self.hosting is None:
            named = meeting.hosts[0] in (host_name(), node_name())
            self.hosting = (named or any(map(_is_local, found))) and self._take_chair(key)
        if not self.hosting:
            self._directions = _Directions(key, list(found)[:_MAX_ADDRESSES])

    def _take_chair(self, key: bytes) -> bool:
        """Of several wrappers on the head node, the first. The kernel frees the name at its end."""
        self._chair = socket.socket(socket.AF_UNIX)
        try:
            self._chair.bind("\0hangwatch-" + hmac.digest(key, b"chair", "sha256").hex())
        except OSError:
            return False
        return True


def _resolve(host: str) -> list[str]:
    return _look_up(host) or _look_up(schedulers.installed().node_address(host))


def _look_up(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM) if host else []
    except (OSError, UnicodeError):
        return []
    # One of each family, so that a host with many addresses leaves room for the next.
    return list({family: str(address[0]) for family, *_, address in reversed(found)}.values())


def _is_local(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
