"""What the two ends of a link between nodes agree on: ports, key pairs and patience."""

import hashlib
import hmac
import ipaddress
import os
import time
from typing import Literal

import zmq
from zmq.utils import z85

from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import wire

# Above Linux's ephemeral ports and the usual SrunPortRange, and far from any usual MASTER_PORT.
PORTS = range(63001, 65501)
_CANDIDATES = 4
MAX_FRAME_BYTES = 65 * 2**10  # a frame of the wire's, with what CURVE adds
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def ports(job: str, fixed: int | None) -> list[int]:
    """The coordinator takes the first that is free. Another job's on one of them is told by key."""
    if fixed is not None:
        return [fixed]
    digest = hashlib.sha256(os.fsencode(job)).digest()
    numbers = (int.from_bytes(digest[4 * i : 4 * i + 4], "big") for i in range(_CANDIDATES))
    return [PORTS[number % len(PORTS)] for number in numbers]


def key_pair(key: bytes, role: Literal["coordinator", "relay"]) -> tuple[bytes, bytes]:
    """The public and the secret key, in Z85."""
    secret: bytes = z85.encode(hmac.digest(key, role.encode(), "sha256"))
    return zmq.curve_public(secret), secret


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class Refusals:
    """Notices the handshakes that fail on a socket, as they do when the keys differ."""

    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket
        address = f"inproc://refusals-{os.urandom(8).hex()}"
        self.events: zmq.Socket[bytes] = socket.get_monitor_socket(_REFUSALS, address)

    def any_new(self) -> bool:
        seen = False
        while self.events.poll(0):
            self.events.recv_multipart()
            seen = True
        return seen

    def close(self) -> None:
        self._socket.disable_monitor()
        self.events.close(linger=0)


def dealer() -> "zmq.Socket[bytes]":
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    made.setsockopt(zmq.LINGER, 0)
    made.setsockopt(zmq.IMMEDIATE, 1)  # an old heartbeat would mislead: queue none
    made.setsockopt(zmq.RECONNECT_IVL, 20)
    made.setsockopt(zmq.RECONNECT_IVL_MAX, 500)
    made.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    return made


def send(to: "zmq.Socket[bytes]", message: wire.Message) -> bool:
    try:
        to.send_multipart(wire.frames(message), zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


def receive(source: "zmq.Socket[bytes]") -> list[wire.Message | None]:
    messages = []
    while source.poll(0):
        messages.append(wire.decode(b"".join(source.recv_multipart())))
    return messages


def query(run_dir: RunDir, at: wire.Query, patience_s: float) -> wire.Reply | None:
    """None where no answer comes in time, or the job has ended."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    with socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        socket.connect(run_dir.endpoint)
        socket.send(wire.encode(at))
        deadline = time.monotonic() + patience_s
        while not socket.poll(200):
            if time.monotonic() > deadline or not run_dir.is_claimed():
                return None
        answer = wire.decode(b"".join(socket.recv_multipart()))
    return answer if isinstance(answer, wire.Reply) else None
