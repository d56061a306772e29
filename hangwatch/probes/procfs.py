"""Reads facts about processes from /proc.

These functions run several times a second, which would cost too much CPU through psutil.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

MAX_CHILDREN = 64  # A snapshot describes at most this many descendants of each rank.
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that hangwatch uses."""

    name: str
    state: str
    parent: int
    cpu_s: float  # including that of the children it has reaped
    started: int  # in ticks since boot; it tells a process from a later one with the same pid
    threads: int
    wait_status: int

    @property
    def stopped(self) -> bool:
        return self.state in "Tt"

    @property
    def dead(self) -> bool:
        # A process also shows as a zombie if its main thread has ended and other threads run on.
        return self.state in "ZX" and self.threads <= 1


def read(pid: int, name: str) -> str:
    """Return the content of /proc/PID/NAME, or "" if the process is gone or may not be read."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)  # half the cost of open()
        try:
            data = b""
            while more := os.read(descriptor, 16384):
                data += more
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return data.decode(errors="replace")


def stat(pid: int) -> Stat | None:
    """Return the state of a process or thread, or None if it is gone."""
    head, _, tail = read(pid, "stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Stat(
        name=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        cpu_s=sum(map(int, fields[11:15])) / _TICKS_PER_S,
        started=int(fields[19]),
        threads=int(fields[17]),
        wait_status=int(fields[49]) if len(fields) > 49 else 0,
    )


def alive(pid: int) -> bool:
    found = stat(pid)
    return found is not None and not found.dead


def runnable_s(pid: int) -> float:
    """Return how long a thread, or a process's main thread, has run or waited for a core."""
    return sum(map(int, read(pid, "schedstat").split()[:2])) / 1e9


class ThreadUse(NamedTuple):
    """One thread's state, and its counters so far."""

    name: str
    state: str
    cpu_s: float
    kernel_s: float  # the part of `cpu_s` that it spent in the kernel
    faults: int
    runnable_s: float | None  # read only while it runs or waits for a core


def thread_ids(pid: int) -> list[int]:
    """Return the ids of the process's threads, oldest first."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def threads(pid: int, ids: Iterable[int]) -> dict[int, ThreadUse]:
    """Return those of the process's threads that still exist, by id."""
    found = {}
    for tid in ids:
        head, _, tail = read(pid, f"task/{tid}/stat").rpartition(") ")
        fields = tail.split(maxsplit=13)
        if len(fields) > 13:
            user_s, kernel_s = int(fields[11]) / _TICKS_PER_S, int(fields[12]) / _TICKS_PER_S
            faults = int(fields[7]) + int(fields[9])
            runnable = runnable_s(tid) if fields[0] == "R" else None
            name = head.partition("(")[2]
            found[tid] = ThreadUse(name, fields[0], user_s + kernel_s, kernel_s, faults, runnable)
    return found


def bytes_moved(pid: int) -> int:
    """Return the bytes read and written, by system calls or on disk, whichever is more."""
    io = {k: int(v) for k, _, v in (row.partition(": ") for row in read(pid, "io").splitlines())}
    reads = max(io.get("rchar", 0), io.get("read_bytes", 0))
    return reads + max(io.get("wchar", 0), io.get("write_bytes", 0))


class Usage(NamedTuple):
    """A process's memory, and the counters that show paging and disk reads."""

    resident_bytes: int
    major_faults: int
    disk_bytes: int  # read from disk


def usage(pid: int) -> Usage:
    fields = read(pid, "stat").rpartition(") ")[2].split()
    disk = re.search(r"^read_bytes: (\d+)", read(pid, "io"), re.MULTILINE)
    if len(fields) < 22:
        return Usage(0, 0, 0)
    return Usage(int(fields[21]) * _PAGE_BYTES, int(fields[9]), int(disk[1]) if disk else 0)


def resident_bytes(pid: int) -> int:
    """Return the process's memory, or 0 if it has ended. This costs less than `usage`."""
    fields = read(pid, "statm").split()
    return int(fields[1]) * _PAGE_BYTES if fields else 0


def environment(pid: int) -> dict[str, str]:
    """Return the process's environment as it was when the process started."""
    return dict(entry.partition("=")[::2] for entry in read(pid, "environ").split("\0"))


def has_signal(pid: int, mask: str, number: int) -> bool:
    """Return whether a signal is set in a mask of /proc/PID/status, such as "SigIgn"."""
    found = re.search(rf"{mask}:\s*(\w+)", read(pid, "status"))
    return found is not None and bool(int(found[1], 16) >> (number - 1) & 1)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def children(pid: int) -> list[int]:
    if not _HAS_CHILDREN:
        return [other for other in all_pids() if (s := stat(other)) and s.parent == pid]
    lists = (read(pid, f"task/{tid}/children") for tid in thread_ids(pid))
    return [int(child) for listed in lists for child in listed.split()]


def descendants(
    pid: int, but: frozenset[int] = frozenset(), children: Callable[[int], list[int]] = children
) -> list[int]:
    """Return all descendants, parents first, leaving out the subtrees of the pids in `but`."""
    found = [pid]
    for parent in found:
        found += [child for child in children(parent) if child not in but and child not in found]
    return found[1:]


def open_files(pid: int) -> dict[int, str]:
    """Return the target of each of the process's descriptors."""
    found = {}
    try:
        for name in os.listdir(f"/proc/{pid}/fd"):
            try:
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
            except OSError:
                continue
    except OSError:
        pass
    return found


_HAS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()
