"""Reads the kernel's counters of TCP connections, which /proc does not have.

It asks by netlink's sock_diag, as `ss -ti` does. That needs no privilege and does not touch the
sockets. It shows the connections of the caller's network namespace.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from hangwatch.probes import procfs

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_DUMP = 0x301
_ERROR, _DONE = 2, 3
_INET_DIAG_INFO = 2
# The states in which data can flow: ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT.
_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
CONNECTING, LISTENING = 2, 10  # SYN_SENT and LISTEN
_TIMEOUT_S = 0.5

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type and flags
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions and states
_PORTS = struct.Struct("!4xHH")  # of inet_diag_msg
_SOCKET = struct.Struct("=56xI8xI")  # inet_diag_msg: unread bytes and inode
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length and type
# tcp_info as of Linux 4.6: bytes_acked, bytes_received, data_segs_in and data_segs_out.
_INFO = struct.Struct("=120xQQ16xII")
# inet_diag_msg: family, state, both addresses, and the unread and the unacknowledged bytes.
_ENDS = struct.Struct("=BB6x16s16s16xII")
# tcp_info as of Linux 5.4: retransmits, probes, snd_mss, unacked, rtt, bytes_acked, bytes_received,
# busy_time, rwnd_limited and snd_wnd. What an older kernel lacks reads as 0.
_HEALTH = struct.Struct("=2xBB12xI4xI40xI48xQQ32xQQ44xI")
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class Connection(NamedTuple):
    """One end of a TCP connection, with its totals so far."""

    local_port: int
    remote_port: int
    sent: int  # the bytes that the peer has acknowledged
    received: int  # the bytes that the process has read
    packets_sent: int  # only those with data
    packets_received: int


class Health(NamedTuple):
    """How well one socket's data gets through."""

    state: int
    local: str
    remote: str
    remote_port: int
    unread: int = 0  # bytes that have arrived, and that the process has not taken
    queued: int = 0  # bytes that the process has written, and the peer has not acknowledged
    retries: int = 0  # attempts in a row that have had no answer
    window_closed: bool = False  # the peer answers, and has no room for more
    backlog: bool = False  # more waits for the network than a delayed acknowledgement explains
    sent: int = 0  # This and the next two are totals.
    received: int = 0
    busy_s: float = 0.0  # the time with data under way, unless the peer's window held it back
    rtt_s: float = 0.0


def connections() -> dict[int, Connection]:
    """Return the open connections by inode. Raise OSError if the kernel does not list them."""
    found = {}
    for inode, message in _messages(_STATES).items():
        if len(info := _info(message)) >= _INFO.size:
            sent, arrived, packets_in, packets_out = _INFO.unpack_from(info)
            read = arrived - _SOCKET.unpack_from(message)[0]
            ports = _PORTS.unpack_from(message)
            found[inode] = Connection(ports[0], ports[1], sent, read, packets_out, packets_in)
    return found


def health(choose: Callable[[Collection[int]], Iterable[int]]) -> dict[int, Health]:
    """Return the sockets whose inodes `choose` picks from all, also those that connect or listen.

    Raise OSError if the kernel does not list them.
    """
    messages = _messages(_STATES | 1 << CONNECTING | 1 << LISTENING)
    return {inode: _health(messages[inode]) for inode in choose(messages)}


def socket_inodes(pid: int) -> set[int]:
    """Return the inodes of the sockets that a process has open."""
    targets = procfs.open_files(pid).values()
    return {int(target[8:-1]) for target in targets if target.startswith("socket:[")}


def _messages(states: int) -> dict[int, memoryview]:
    """Return the kernel's message about each socket that a process has open, by inode."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.settimeout(_TIMEOUT_S)
        found = dict(_dump(link, socket.AF_INET, states))
        with contextlib.suppress(FileNotFoundError):  # The kernel may have no IPv6.
            found.update(_dump(link, socket.AF_INET6, states))
    found.pop(0, None)
    return found


def _dump(link: socket.socket, family: int, states: int) -> Iterator[tuple[int, memoryview]]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, states)
    size = _HEADER.size + len(request)
    link.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP) + request)
    while True:
        for kind, body in _parts(memoryview(link.recv(2**16)), _HEADER):
            if kind in (_ERROR, _DONE):
                if number := -int(body[:4].cast("i")[0]):
                    raise OSError(number, os.strerror(number))
                return
            yield _SOCKET.unpack_from(body)[1], body


def _info(message: memoryview) -> bytes:
    attributes = _parts(message[_SOCKET.size :], _ATTRIBUTE)
    return next((bytes(body) for kind, body in attributes if kind == _INET_DIAG_INFO), b"")


def _health(message: memoryview) -> Health:
    family, state, local, remote, unread, queued = _ENDS.unpack_from(message)
    info = _info(message)
    fields = _HEALTH.unpack_from(info.ljust(_HEALTH.size, b"\0"))
    resends, probes, segment, in_flight, rtt_us, sent, arrived, busy_us, held_us, window = fields
    no_room = window < segment if len(info) >= _HEALTH.size else not in_flight
    return Health(
        state,
        _address(family, local),
        _address(family, remote),
        _PORTS.unpack_from(message)[1],
        unread,
        queued,
        retries=max(resends, probes),
        window_closed=no_room and probes < 2,
        backlog=bool(resends) or (queued > 2 * segment and not no_room),
        sent=sent,
        received=arrived - unread,
        busy_s=(busy_us - held_us) / 1e6,
        rtt_s=rtt_us / 1e6,
    )


def _address(family: int, packed: bytes) -> str:
    if family == socket.AF_INET6 and not packed.startswith(_MAPPED_IPV4):
        return socket.inet_ntop(family, packed)
    return socket.inet_ntoa(packed[:4] if family == socket.AF_INET else packed[12:])


def _parts(data: memoryview, header: struct.Struct) -> Iterator[tuple[int, memoryview]]:
    """Split netlink's messages, or a message's attributes, into their types and bodies."""
    at = 0
    while at + header.size <= len(data):
        size, kind, *_ = header.unpack_from(data, at)
        yield kind, data[at + header.size : at + size]
        at += max(size, header.size) + 3 & ~3
