"""Finds what a stuck thread is waiting for: a lock and its holder, a pipe, a socket or input."""

import os
import stat
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from hangwatch.agent import debuggers
from hangwatch.model import Awaited
from hangwatch.probes import procfs, records
from hangwatch.probes.mount_waits import is_stalled


class _Lock(NamedTuple):
    """One line of /proc/locks: a process that holds a file lock, or is waiting for it."""

    pid: int
    inode: int
    waiting: bool


class WaitResolver:
    """Describes the waits of one snapshot. It lists the node's locks and files at most once."""

    def __init__(self, ranks: dict[int, int]) -> None:
        self._ranks = ranks  # each rank's number, by pid

    @cached_property
    def _locks(self) -> list[_Lock]:
        found = []
        try:
            lines = Path("/proc/locks").read_text().splitlines()
        except OSError:
            lines = []
        for line in lines:
            pid, file = line.split()[-4:-2]
            if file.count(":") == 2:
                found.append(_Lock(int(pid), int(file.rpartition(":")[2]), "->" in line))
        return found

    @cached_property
    def _openers(self) -> dict[str, set[int]]:
        """The processes that have each file or pipe open."""
        found: dict[str, set[int]] = {}
        for pid in procfs.all_pids():
            for target in procfs.open_files(pid).values():
                found.setdefault(target, set()).add(pid)
        return found

    def of_thread(
        self, pid: int, thread: records.ThreadRecord | records.PartyRecord
    ) -> Awaited | None:
        """Return what the thread waits for, judging by its lock or its system call."""
        if found := _debugger(pid, thread):
            return found
        if thread.lock is not None:
            kind, path = thread.lock
            return (
                self._build_lock(pid, path)
                if kind == "build"
                else self._file_lock(path, _inode(path))
            )
        call = thread.syscall
        if call is None:
            return None
        if call.kind == "child":
            return Awaited("a child process to end", "child")
        for descriptor, target in call.files:
            if found := self._file(pid, call.kind, descriptor, target):
                return found
        return None

    def of_process(self, pid: int) -> Awaited | None:
        """Return the file lock that the process waits for. This needs no agent and no ptrace."""
        for lock in self._locks:
            if lock.waiting and lock.pid == pid:
                paths = [p for p in procfs.open_files(pid).values() if _inode(p) == lock.inode]
                return self._file_lock(paths[0] if paths else f"inode {lock.inode}", lock.inode)
        return None

    def _file(self, pid: int, kind: str, descriptor: int, target: str) -> Awaited | None:
        if kind == "lock":
            return self._file_lock(target, _inode(target))
        if descriptor == 0 and kind == "read":
            return Awaited("standard input", "stdin")
        if target.startswith("socket:"):
            return Awaited(_socket(pid, descriptor, kind), "socket")
        if target.startswith("pipe:") or _is_fifo(target):
            return self._pipe(pid, kind, descriptor, target)
        if target.startswith("/"):
            return Awaited(f"the file {target} ({kind})", "file")
        return None

    def _pipe(self, pid: int, kind: str, descriptor: int, target: str) -> Awaited:
        name = "a pipe" if target.startswith("pipe:") else f"the pipe {target}"
        name = {1: "its standard output", 2: "its standard error"}.get(descriptor, name)
        if kind == "open":
            return Awaited(f"the other end of {name} to be opened", "pipe")
        others = sorted(self._openers.get(target, set()) - {pid, os.getpid()})
        text = f"room in {name}, which is full" if kind == "write" else f"data from {name}"
        shared = (
            f"open in {self._list_processes(others)}" if others else "no other process has it open"
        )
        return Awaited(f"{text} ({shared})", "pipe", own_output=descriptor in (1, 2))

    def _file_lock(self, path: str, inode: int | None) -> Awaited:
        holders = sorted({k.pid for k in self._locks if k.inode == inode and not k.waiting})
        if not all(map(procfs.alive, holders)):
            # The process that took the lock has ended, but its forked children still hold it.
            waiting = {lock.pid for lock in self._locks if lock.waiting}
            holders = sorted(self._openers.get(path, set()) - waiting)
        if not holders:
            unknown = "no process on this node is seen to hold it"
            return Awaited(f"the file lock {path} ({unknown})", "lock", path=path)
        text = f"the file lock {path}, held by {self._list_processes(holders)}"
        return Awaited(text, "lock", tuple(holders), path)

    def _build_lock(self, pid: int, path: str) -> Awaited:
        real = path if is_stalled(path) else os.path.realpath(path)
        builders = sorted(self._openers.get(real, set()) - {pid})
        if builders:
            text = f"an extension build by {self._list_processes(builders)} (lock file {path})"
        else:
            text = f"the stale lock file {path} (no process on this node is building)"
        builder = (self._name(builders[0]) or f"pid {builders[0]}") if builders else None
        return Awaited(text, "build", tuple(builders), path, builder)

    def _list_processes(self, pids: list[int]) -> str:
        known = ((self._name(pid), pid) for pid in pids[:3])
        names = [f"pid {pid}" if name is None else f"{name} (pid {pid})" for name, pid in known]
        return ", ".join(names) + (f" and {len(pids) - 3} more" if len(pids) > 3 else "")

    def _name(self, pid: int) -> str | None:
        """Name a process by its rank, its parent's rank or its command. None if it has gone."""
        if pid in self._ranks:
            return f"rank {self._ranks[pid]}"
        found = procfs.stat(pid)
        if found is not None and found.parent in self._ranks:
            return f"a child of rank {self._ranks[found.parent]}"
        return found.name if found else None


def _debugger(pid: int, thread: records.ThreadRecord | records.PartyRecord) -> Awaited | None:
    """Describe the wait of a thread that has stopped at a debugger."""
    if (found := debuggers.find(thread.stack)) is None:
        return None
    name, answered_by = found
    reading = thread.syscall.files if thread.syscall and thread.syscall.kind == "read" else []
    if debuggers.is_attended(answered_by, pid, reading):
        return Awaited(f"a person to answer {name}", "debugger")
    why = "standard input is no terminal" if answered_by == debuggers.PROMPT else "no client"
    return Awaited(f"an answer at a forgotten breakpoint ({name}; {why})", "stdin")


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino if path.startswith("/") and not is_stalled(path) else None
    except (OSError, ValueError):
        return None


def _is_fifo(path: str) -> bool:
    try:
        return not is_stalled(path) and stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _socket(pid: int, descriptor: int, kind: str) -> str:
    """Describe what a call on this socket waits for, with the peer's address if that is known."""
    try:
        found = [c for c in psutil.Process(pid).net_connections("all") if c.fd == descriptor]
    except (psutil.Error, OSError):
        found = []
    if not found:
        return "a socket, whose peer is unknown"
    local, remote = _address(found[0].laddr), _address(found[0].raddr)
    if kind == "accept" or found[0].status == psutil.CONN_LISTEN:
        return f"a connection on {local}"
    if not remote:
        return f"the socket {local}" if local else "a Unix socket"
    if found[0].status == psutil.CONN_SYN_SENT:
        return f"a connection to {remote}"
    return (
        f"{remote} to read from its socket" if kind == "write" else f"data from {remote} (socket)"
    )


def _address(address: object) -> str:
    if isinstance(address, tuple) and address:
        return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"
    return address if isinstance(address, str) else ""
