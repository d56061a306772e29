"""What the two ends of a link between nodes agree on: ports, key pairs and patience."""

import hashlib
import hmac
import ipaddress
import os
from typing import Literal

import zmq
from zmq.utils import z85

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
