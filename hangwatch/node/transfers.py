"""Tells which of a node's TCP connections carry an upload or a download.

A transfer sends much data one way, and little comes back. Keep-alives, heartbeats and metrics are
too few bytes for that, and polling gets an answer to every small request.
"""

import logging
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from hangwatch.probes import tcp

log = logging.getLogger(__name__)

BULK_BYTES_PER_S = 16 * 1024
STREAM_BYTES_PER_S = 1024  # of an answer that arrives bit by bit, such as generated text
BYTES_PER_REPLY = 8 * 1024  # the least that a transfer moves for each packet that comes back
_STREAM_PACKETS = 4  # Fewer may be the answer to a poll.
INTERVAL_S = 0.8
_STALE_S = 5.0  # After a longer pause in the readings, nobody knows when the bytes moved.
_NEW = tcp.Connection(0, 0, 0, 0, 0, 0)


class Transfer(NamedTuple):
    """The latest sign of a transfer on one connection."""

    at: float
    ports: tuple[int, int]
    bulk: bool  # If not, it is only a stream of incoming data.


class TransferWatch:
    """Compares readings of all the node's connections. It reads them only while it is asked."""

    def __init__(self, read: Callable[[], dict[int, tcp.Connection]] = tcp.connections) -> None:
        self._read = read
        self._tried_at = self._read_at = -math.inf
        self._warned = False
        # By inode: each connection as it was when its bytes last moved, and that time.
        self._known: dict[int, tuple[tcp.Connection, float]] = {}
        self._transfers: dict[int, Transfer] = {}

    def since(self, then: float, now: float, but_ports: Collection[int]) -> dict[int, Transfer]:
        """Return the transfers that were seen after `then`, by their socket's inode."""
        # A reading takes time for each connection, and a head node has thousands.
        interval_s = min(max(INTERVAL_S, len(self._known) / 1000), _STALE_S / 2)
        if now - self._tried_at >= interval_s:
            self._renew(now)
        return {
            inode: transfer
            for inode, transfer in self._transfers.items()
            if transfer.at > then and not any(port in but_ports for port in transfer.ports)
        }

    def sent(self) -> dict[int, int]:
        """Return the bytes that each socket has sent until this moment, by inode."""
        return {inode: found.sent for inode, found in (self._try_reading() or {}).items()}

    def _try_reading(self) -> dict[int, tcp.Connection] | None:
        try:
            return self._read()
        except OSError as error:
            if not self._warned:
                log.info("transfers on sockets cannot count as activity: sock_diag: %s", error)
            self._warned = True
            return None

    def _renew(self, now: float) -> None:
        self._tried_at = now
        if (found := self._try_reading()) is None:
            return
        then, self._read_at = self._read_at, now
        if now - then > _STALE_S:
            self._known = {inode: (connection, now) for inode, connection in found.items()}
            self._transfers = {}
            return
        known, self._known = self._known, {}
        self._transfers = {i: seen for i, seen in self._transfers.items() if i in found}
        for inode, new in found.items():
            old, moved_at = known.get(inode, (_NEW, then))
            self._known[inode] = (new, moved_at if new == old else now)
            # A burst is spread over the silence before it, so a logger's flush is no transfer.
            if new != old and (transfer := _transfer(old, new, now - moved_at, now)):
                self._transfers[inode] = transfer


def _transfer(
    old: tcp.Connection, new: tcp.Connection, elapsed_s: float, now: float
) -> Transfer | None:
    sent, received = new.sent - old.sent, new.received - old.received
    out, back = new.packets_sent - old.packets_sent, new.packets_received - old.packets_received
    least = BULK_BYTES_PER_S * elapsed_s
    uploads = sent >= max(least, back * BYTES_PER_REPLY)
    downloads = received >= max(least, out * BYTES_PER_REPLY)
    streams = not out and back >= _STREAM_PACKETS and received >= STREAM_BYTES_PER_S * elapsed_s
    if uploads or downloads or streams:
        return Transfer(now, (new.local_port, new.remote_port), bulk=uploads or downloads)
    return None
