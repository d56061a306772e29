"""Finds out whose work a rank's main thread waits for, from its system call and its frames.

A rank has threads and children that it never waits for, such as loggers and monitors. What they
send or print says nothing about the rank.
"""

import os
import re
import time
from collections.abc import Collection
from typing import NamedTuple

from hangwatch.agent import syscalls
from hangwatch.model.stacks import POOL_PATHS
from hangwatch.probes import families, procfs, records

_SOCKET_PATHS = ("/socket.py", "/ssl.py")
_SLACK_S = 0.5  # The relay notices progress a little late.
_MAX_THREADS = 256


class MainWait(NamedTuple):
    """What the main thread of a rank is waiting for."""

    children: Collection[int] = ()  # with their descendants
    threads: bool = True  # It may be working itself, or waiting for another thread.
    socket: bool = False  # It is in a call on a socket.


class WaitFinder:
    """Follows the main thread of one rank."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._sleeps: str | None = None

    def find(
        self, place: list[records.FrameRow], stalled_s: float, other_ranks: frozenset[int]
    ) -> MainWait:
        """Return the present wait of a rank that last made progress `stalled_s` ago.

        If the wait names no child, as when the rank polls, it is for those started since then.
        """
        call = syscalls.blocked_in(self._pid, self._pid)
        kind, args = call or ("unknown", [])
        woke = self._has_woken()
        if _passes(place, _SOCKET_PATHS) or self._file(kind, args).startswith("socket:"):
            return MainWait(socket=True)
        children = [child for child in families.children(self._pid) if child not in other_ranks]
        if named := self._named(kind, args, children):
            return MainWait(_families(named), threads=False)
        new = [child for child in children if _age_s(child) <= stalled_s + _SLACK_S]
        if kind == "child" or _passes(place, ("/subprocess.py",)):
            return MainWait(_families(new or children), threads=False)
        if kind in ("sleep", "lock") and not woke:
            return MainWait(threads=False)
        if kind in ("sleep", "poll", "select", "events") or (call and _passes(place, POOL_PATHS)):
            return MainWait(_families(new))
        return MainWait(_families(self._named_by_other_threads(new)))

    def _has_woken(self) -> bool:
        """Return whether the thread has gone to sleep anew since the last call."""
        found = re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", procfs.read(self._pid, "status"))
        before, self._sleeps = self._sleeps, found[1] if found else None
        return before is None or before != self._sleeps

    def _file(self, kind: str, args: list[int]) -> str:
        """Return what a call reads or writes, unless that is a standard stream."""
        try:
            own = kind in ("read", "write") and args[0] > 2
            return os.readlink(f"/proc/{self._pid}/fd/{args[0]}") if own else ""
        except OSError:
            return ""

    def _named(self, kind: str, args: list[int], children: list[int]) -> list[int]:
        """Return the children whose end a call waits for, or with which it shares its pipe."""
        if kind == "child":
            return [child for child in children if child in args[:2]]
        if (pipe := self._file(kind, args)).startswith("pipe:"):
            return [child for child in children if pipe in procfs.open_files(child).values()]
        return []

    def _named_by_other_threads(self, children: list[int]) -> set[int]:
        threads = procfs.thread_ids(self._pid)[-_MAX_THREADS:] if children else ()
        calls = filter(None, (syscalls.blocked_in(self._pid, thread) for thread in threads))
        return {child for call in calls for child in self._named(*call, children)}


def _passes(place: list[records.FrameRow], paths: tuple[str, ...]) -> bool:
    return any(path in file for file, _, _ in place for path in paths)


def _families(children: Collection[int]) -> list[int]:
    return [pid for child in children for pid in (child, *families.descendants(child))]


def _age_s(pid: int) -> float:
    found = procfs.stat(pid)
    started_s = found.started / os.sysconf("SC_CLK_TCK") if found else 0.0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_s
