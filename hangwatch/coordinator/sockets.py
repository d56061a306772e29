"""The coordinator's sockets: a private one for its own node, and one with CURVE for the others."""

import contextlib
import hmac
import resource
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

import zmq
from zmq.utils import z85

from hangwatch.model.plan import Meeting
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import keys, link, wire

MAX_MESSAGES_PER_S = 500  # from one peer
_MAX_QUEUED = 16  # from one peer, after which TCP holds it back
_MAX_CONNECTIONS = 2**16 + 1024
_HANDSHAKE_MS = 15_000
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_ZERO_COPY_RECV = 10  # pyzmq has no name for it
_BACKLOG = 4096
_BATCH = 256  # of messages from one socket, so that a flood there starves nothing else


class Route(NamedTuple):
    socket: "zmq.Socket[bytes]"
    peer: bytes


class Sockets:
    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        with contextlib.suppress(zmq.ZMQError):
            self._context.set(_ZERO_COPY_RECV, 0)  # Or each waiting message would hold 18 KiB.
        self.local = self._router()
        self.local.bind(run_dir.endpoint)
        # libzmq asks here whether to admit a peer. With nobody to ask, it would admit any.
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._network: zmq.Socket[bytes] | None = None
        self._refusals: link.Refusals | None = None
        self._admitted = b""
        self._counts: dict[bytes, int] = {}  # each peer's messages in this second
        self._counted_at = self.received_at = 0.0
        self.behind = False  # more messages are waiting
        self.refused: set[str] = set()  # why messages have been

    def _router(self) -> "zmq.Socket[bytes]":
        made = self._context.socket(zmq.ROUTER)
        made.setsockopt(zmq.MAXMSGSIZE, link.MAX_FRAME_BYTES)
        made.setsockopt(zmq.RCVHWM, _MAX_QUEUED)
        made.setsockopt(zmq.HANDSHAKE_IVL, _HANDSHAKE_MS)
        made.setsockopt(zmq.LINGER, 300)
        return made

    def listen(self, meeting: Meeting) -> None:
        """For the nodes of this meeting, and no longer for those of an earlier one."""
        self._stop_listening()
        _allow_many_connections()
        if meeting.exported:
            key = keys.of_wrapper(self._run_dir.path, meeting.id)
        else:
            key = keys.derive(meeting.id)
        self._admitted = z85.decode(link.key_pair(key, "relay")[0])
        network = self._network = self._router()
        network.curve_secretkey = link.key_pair(key, "coordinator")[1]
        network.curve_server = True
        network.setsockopt(zmq.ZAP_DOMAIN, b"hangwatch")
        network.setsockopt(zmq.BACKLOG, _BACKLOG)
        self._refusals = link.Refusals(network)
        host = _interface(meeting.hosts[0])
        network.setsockopt(zmq.IPV6, ":" in host)
        ports = link.ports(meeting.id, meeting.port)
        for port in ports:
            with contextlib.suppress(zmq.ZMQError):
                network.bind(link.endpoint(host, port))
                return
        taken = ", ".join(map(str, ports))
        raise HangwatchError(f"cannot listen on port {taken}; give --coordinator HOST:PORT another")

    def _stop_listening(self) -> None:
        if self._network is not None and self._refusals is not None:
            self._refusals.close()
            self._network.close()
        self._network = self._refusals = None

    def any_refused(self) -> bool:
        return self._refusals is not None and self._refusals.any_new()

    def receive(self, limit_s: float) -> list[tuple[Route, wire.Message]]:
        poller = zmq.Poller()
        routers = [router for router in (self.local, self._network) if router is not None]
        for source in (self._gate, *routers):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(limit_s * 1000)))
        for _ in range(_BATCH if self._gate in ready else 0):
            if not self._gate.poll(0):
                break
            self._judge(self._gate.recv_multipart())
        if time.monotonic() - self._counted_at >= 1:
            self._counted_at, self._counts = time.monotonic(), {}
        self.behind = False
        found = [message for router in routers for message in self._drain(router)]
        self.received_at = time.monotonic()
        return found

    def _drain(self, router: "zmq.Socket[bytes]") -> Iterator[tuple[Route, wire.Message]]:
        """Without pyzmq's conveniences, which would cost more than all the rest."""
        recv, counts, size = router.recv, self._counts, 0
        for _ in range(_BATCH):
            try:
                peer = recv(_NOBLOCK)
            except zmq.Again:
                return
            frame = recv(_NOBLOCK, False)
            data = frame.bytes
            if frame.more:
                data = _rest_of(router, data)
            count = counts[peer] = counts.get(peer, 0) + 1
            if count > MAX_MESSAGES_PER_S:
                self.refused.add(f"a node sends over {MAX_MESSAGES_PER_S} messages a second")
            elif (message := wire.decode(data)) is not None:
                yield Route(router, peer), message
            elif data and data[0] != wire.VERSION:
                self.refused.add("a node runs another version of hangwatch; install one on all")
            else:
                self.refused.add("a message is malformed, or over 64 MiB")
            if (size := size + len(data)) > wire.MAX_MESSAGE_BYTES:
                break
        self.behind = True

    def _judge(self, request: list[bytes]) -> None:
        version, number, _, _, _, mechanism, *credentials = request
        known = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._admitted)
        self._gate.send_multipart([version, number, b"200" if known else b"400", b"", b"", b""])

    def send(self, route: Route, message: wire.Message) -> None:
        if not route.socket.closed:
            frames = wire.frames(message)
            for frame in (route.peer, *frames[:-1]):
                route.socket.send(frame, _MORE)
            route.socket.send(frames[-1], 0)

    def close(self) -> None:
        self._stop_listening()
        self._context.destroy()


def _rest_of(router: "zmq.Socket[bytes]", first: bytes) -> bytes:
    """A message of several frames. Past the limit they are dropped as they are read."""
    data = bytearray(first)
    while router.getsockopt(zmq.RCVMORE):
        frame = router.recv()
        data += frame if len(data) <= wire.MAX_MESSAGE_BYTES else b""
    return bytes(data)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_CONNECTIONS)), hard))


def _interface(head: str) -> str:
    """All of them, unless the nodes meet on loopback: the head may know itself by any name."""
    if link.is_loopback(head):
        return "127.0.0.1" if head == "localhost" else head
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return "0.0.0.0"
    return "::"
