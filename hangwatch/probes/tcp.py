"""Reads the kernel's counters of TCP connections, which /proc does not have.

It asks by netlink's sock_diag, as `ss -ti` does. That needs no privilege and does not touch the
sockets. It shows the connections of the caller's network namespace.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hangwatch.probes import procfs

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_DUMP = 0x301
_ERROR, _DONE = 2, 3
_INET_DIAG_INFO = 2
# The states in which data can flow: ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT.
_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
_TIMEOUT_S = 0.5

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type and flags
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions and states
_PORTS = struct.Struct("!4xHH")  # of inet_diag_msg
_SOCKET = struct.Struct("=56xI8xI")  # inet_diag_msg: unread bytes and inode
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length and type
# tcp_info as of Linux 4.6: bytes_acked, bytes_received, data_segs_in and data_segs_out.
_INFO = struct.Struct("=120xQQ16xII")


class Connection(NamedTuple):
    """One end of a TCP connection, with its totals so far."""

    local_port: int
    remote_port: int
    sent: int  # the bytes that the peer has acknowledged
    received: int  # the bytes that the process has read
    packets_sent: int  # only those with data
    packets_received: int


def connections() -> dict[int, Connection]:
    """Return the open connections by inode. Raise OSError if the kernel does not list them."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.settimeout(_TIMEOUT_S)
        found = dict(_dump(link, socket.AF_INET))
        with contextlib.suppress(FileNotFoundError):  # The kernel may have no IPv6.
            found.update(_dump(link, socket.AF_INET6))
    return found


def socket_inodes(pid: int) -> set[int]:
    """Return the inodes of the sockets that a process has open."""
    targets = procfs.open_files(pid).values()
    return {int(target[8:-1]) for target in targets if target.startswith("socket:[")}


def _dump(link: socket.socket, family: int) -> Iterator[tuple[int, Connection]]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _STATES)
    size = _HEADER.size + len(request)
    link.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP) + request)
    while True:
        for kind, body in _parts(memoryview(link.recv(2**16)), _HEADER):
            if kind in (_ERROR, _DONE):
                if number := -int(body[:4].cast("i")[0]):
                    raise OSError(number, os.strerror(number))
                return
            yield from _decode(body)


def _decode(message: memoryview) -> Iterator[tuple[int, Connection]]:
    """Yield the message's connection, unless no process has it open or the kernel is too old."""
    unread, inode = _SOCKET.unpack_from(message)
    for kind, info in _parts(message[_SOCKET.size :], _ATTRIBUTE):
        if inode and kind == _INET_DIAG_INFO and len(info) >= _INFO.size:
            sent, arrived, packets_in, packets_out = _INFO.unpack_from(info)
            local, remote = _PORTS.unpack_from(message)
            yield inode, Connection(local, remote, sent, arrived - unread, packets_out, packets_in)


def _parts(data: memoryview, header: struct.Struct) -> Iterator[tuple[int, memoryview]]:
    """Split netlink's messages, or a message's attributes, into their types and bodies."""
    at = 0
    while at + header.size <= len(data):
        size, kind, *_ = header.unpack_from(data, at)
        yield kind, data[at + header.size : at + size]
        at += max(size, header.size) + 3 & ~3
