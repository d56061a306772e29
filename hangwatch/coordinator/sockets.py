"""The coordinator's sockets: a private one for its own node, and one with CURVE for the others."""

import contextlib
import hmac
import resource
import socket
import time
from collections.abc import Iterator

import zmq
from zmq.utils import z85

from hangwatch.coordinator.core.events import Peer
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


def _router() -> "zmq.Socket[bytes]":
    """Return a socket in a context of its own, so that ending the context waits for its close."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    with contextlib.suppress(zmq.ZMQError):
        context.set(_ZERO_COPY_RECV, 0)  # or a waiting message would hold 18 KiB
    made = context.socket(zmq.ROUTER)
    made.setsockopt(zmq.MAXMSGSIZE, link.MAX_FRAME_BYTES)
    made.setsockopt(zmq.RCVHWM, _MAX_QUEUED)
    made.setsockopt(zmq.HANDSHAKE_IVL, _HANDSHAKE_MS)
    made.setsockopt(zmq.LINGER, 300)
    return made


class _Listener:
    """The socket for the other nodes of one meeting, which admits only those with its key."""

    def __init__(self, key: bytes) -> None:
        self._admitted = z85.decode(link.key_pair(key, "relay")[0])
        self.router = router = _router()
        # libzmq asks here whether to admit a peer. With nobody to ask, it would admit any.
        self.gate = router.context.socket(zmq.REP)
        self.gate.setsockopt(zmq.LINGER, 0)
        self.gate.bind("inproc://zeromq.zap.01")
        router.curve_secretkey = link.key_pair(key, "coordinator")[1]
        router.curve_server = True
        router.setsockopt(zmq.ZAP_DOMAIN, b"hangwatch")
        router.setsockopt(zmq.BACKLOG, _BACKLOG)
        self.handshakes = link.Handshakes(router)

    def bind(self, meeting: Meeting) -> None:
        host = _interface(meeting.hosts[0])
        self.router.setsockopt(zmq.IPV6, ":" in host)
        ports = link.ports(meeting.id, meeting.port)
        for port in ports:
            with contextlib.suppress(zmq.ZMQError):
                self.router.bind(link.endpoint(host, port))
                return
        taken = ", ".join(map(str, ports))
        raise HangwatchError(f"cannot listen on port {taken}; give --coordinator HOST:PORT another")

    def authorize(self) -> None:
        """Answer a batch of the handshakes that wait at the gate."""
        for _turn in range(_BATCH):
            if not self.gate.poll(0):
                break
            version, number, _, _, _, mechanism, *credentials = self.gate.recv_multipart()
            known = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._admitted)
            self.gate.send_multipart([version, number, b"200" if known else b"400", b"", b"", b""])

    def close(self) -> None:
        """Return once the port is free. Closing the socket alone would leave that for later."""
        self.handshakes.close()
        self.router.context.destroy()


class Sockets:
    """Receives and sends messages, and limits what any one peer can cost."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._local = _router()
        self._local.bind(run_dir.endpoint)
        self._listener: _Listener | None = None
        self._counts: dict[bytes, int] = {}  # each peer's messages in this second
        self._counted_at = self.read_at = 0.0
        self.backlog = False  # More messages are waiting.
        self.refused: set[str] = set()  # the reasons for which messages have been refused

    def listen(self, meeting: Meeting) -> None:
        """Accept the nodes of this meeting, and no longer those of an earlier one."""
        self._stop_listening()
        _allow_many_connections()
        if meeting.exported:
            key = keys.of_wrapper(self._run_dir.path, meeting.id)
        else:
            key = keys.derive(meeting.id)
        self._listener = _Listener(key)
        self._listener.bind(meeting)

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def any_handshake_refused(self) -> bool:
        """Return whether a peer has come with the wrong key since the last call."""
        return self._listener is not None and self._listener.handshakes.any_refused()

    def receive(self, timeout_s: float) -> list[tuple[Peer, wire.Message]]:
        """Return the waiting messages, or wait for the first."""
        poller, listener = zmq.Poller(), self._listener
        routers = [self._local, listener.router] if listener else [self._local]
        for source in (*routers, listener.gate) if listener else routers:
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(timeout_s * 1000)))
        if listener and listener.gate in ready:
            listener.authorize()
        if time.monotonic() - self._counted_at >= 1:
            self._counted_at, self._counts = time.monotonic(), {}
        self.backlog = False
        found = [message for router in routers for message in self._drain(router)]
        self.read_at = time.monotonic()
        return found

    def _drain(self, router: "zmq.Socket[bytes]") -> Iterator[tuple[Peer, wire.Message]]:
        """Yield a batch of messages. `recv_multipart` would cost more than all the other work."""
        recv, counts, size, local = router.recv, self._counts, 0, router is self._local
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
                yield Peer(local, peer), message
            elif data and data[0] != wire.VERSION:
                self.refused.add("a node runs another version of hangwatch; install one on all")
            else:
                self.refused.add("a message is malformed, or over 64 MiB")
            if (size := size + len(data)) > wire.MAX_MESSAGE_BYTES:
                break
        self.backlog = True

    def send(self, peer: Peer, message: wire.Message) -> None:
        """Send without waiting. A message to a peer that has gone is dropped."""
        router = self._local if peer.local else self._listener.router if self._listener else None
        if router is not None:
            frames = wire.frames(message)
            for frame in (peer.identity, *frames[:-1]):
                router.send(frame, _MORE)
            router.send(frames[-1], 0)

    def close(self) -> None:
        self._stop_listening()
        self._local.context.destroy()


def _rest_of(router: "zmq.Socket[bytes]", first: bytes) -> bytes:
    """Read the remaining frames of a message. Those past the size limit are dropped."""
    data = bytearray(first)
    while router.getsockopt(zmq.RCVMORE):
        frame = router.recv()
        data += frame if len(data) <= wire.MAX_MESSAGE_BYTES else b""
    return bytes(data)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_CONNECTIONS)), hard))


def _interface(head: str) -> str:
    """Return the address to bind: every interface, unless the nodes meet on loopback.

    The name by which the others reach the head node may resolve differently on the node itself.
    """
    if link.is_loopback(head):
        return "127.0.0.1" if head == "localhost" else head
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return "0.0.0.0"
    return "::"
