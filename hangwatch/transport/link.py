"""The ZeroMQ sockets that carry messages, and the ports and key pairs that both ends agree on."""

import hashlib
import hmac
import ipaddress
import os
import sys
import time
from typing import Literal

import zmq
from zmq.utils import z85

from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import wire

# These ports lie above Linux's ephemeral ones and the usual SrunPortRange, and far from any usual
# MASTER_PORT.
PORTS = range(63001, 65501)
_CANDIDATES = 4
MAX_FRAME_BYTES = 65 * 2**10  # `wire.FRAME_BYTES` plus room for what CURVE adds
_MAX_QUEUED = 16  # messages for a peer that does not read, besides those in the kernel's buffers
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def ports(job: str, fixed: int | None) -> list[int]:
    """Return the ports on which the job's coordinator may listen.

    The coordinator takes the first free one, and relays try them all. If another job's coordinator
    holds one of them, its key differs and the handshake fails.
    """
    if fixed is not None:
        return [fixed]
    digest = hashlib.sha256(os.fsencode(job)).digest()
    numbers = (int.from_bytes(digest[4 * i : 4 * i + 4], "big") for i in range(_CANDIDATES))
    return [PORTS[number % len(PORTS)] for number in numbers]


def key_pair(key: bytes, role: Literal["coordinator", "relay"]) -> tuple[bytes, bytes]:
    """Return the public and the secret CURVE key of one end of the connection, encoded in Z85."""
    secret: bytes = z85.encode(hmac.digest(key, role.encode(), "sha256"))
    return zmq.curve_public(secret), secret


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost", without asking a name server."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def endpoint(host: str, port: int) -> str:
    """Return the ZeroMQ address of a TCP port, with brackets around an IPv6 address."""
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class Handshakes:
    """Follows a socket's handshakes. A peer with another key shows up as one that fails."""

    def __init__(self, socket: "zmq.Socket[bytes]", dialling: bool = False) -> None:
        self._socket = socket
        address = f"inproc://handshakes-{os.urandom(8).hex()}"
        wanted = _REFUSALS | (zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED if dialling else 0)
        self.events: zmq.Socket[bytes] = socket.get_monitor_socket(wanted, address)
        self.connected = False  # At the last `any_refused`, a dialling socket had reached its peer.

    def any_refused(self) -> bool:
        """Return whether a handshake has failed since the last call."""
        seen = False
        while self.events.poll(0):
            event = int.from_bytes(self.events.recv_multipart()[0][:2], sys.byteorder)
            self.connected = event == zmq.EVENT_CONNECTED
            seen |= bool(event & _REFUSALS)
        return seen

    def close(self) -> None:
        self._socket.disable_monitor()
        self.events.close(linger=0)


def dealer() -> "zmq.Socket[bytes]":
    """Return a new, unconnected socket for talking to a coordinator."""
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    made.setsockopt(zmq.LINGER, 0)
    # Heartbeats grow old, so queue none while disconnected, and few for a stalled peer.
    made.setsockopt(zmq.IMMEDIATE, 1)
    made.setsockopt(zmq.SNDHWM, _MAX_QUEUED)
    made.setsockopt(zmq.RECONNECT_IVL, 20)
    made.setsockopt(zmq.RECONNECT_IVL_MAX, 500)
    made.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    return made


def send(to: "zmq.Socket[bytes]", message: wire.Message) -> bool:
    """Send the message without blocking, and return whether the socket accepted it."""
    try:
        to.send_multipart(wire.frames(message), zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


def receive(source: "zmq.Socket[bytes]") -> list[wire.Message | None]:
    """Return all messages that have arrived, with None for each that could not be decoded."""
    messages = []
    while source.poll(0):
        messages.append(wire.decode(b"".join(source.recv_multipart())))
    return messages


def query(run_dir: RunDir, question: wire.Query, timeout_s: float) -> wire.Reply | None:
    """Ask the coordinator on this node, through the socket in its run folder.

    Return None if no reply comes in time, or the job has ended.
    """
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    with socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        socket.connect(run_dir.endpoint)
        socket.send(wire.encode(question))
        deadline = time.monotonic() + timeout_s
        while not socket.poll(200):
            if time.monotonic() > deadline or not run_dir.is_claimed():
                return None
        answer = wire.decode(b"".join(socket.recv_multipart()))
    return answer if isinstance(answer, wire.Reply) else None
