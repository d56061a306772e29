"""Measures work that takes no CPU and no disk: a transfer on a socket, or a child's output."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hangwatch.agent import phases
from hangwatch.node.activity import Activity
from hangwatch.node.main_wait import MainWait, WaitFinder
from hangwatch.node.transfers import TransferWatch
from hangwatch.probes import families, procfs, records, tcp

_WAKE_UP_BYTES = 8  # An event loop wakes itself by writing this much to an eventfd.


class _Writes(NamedTuple):
    """What a process and the children that it has reaped have written so far."""

    size: int
    calls: int
    sent: int  # on its TCP connections, which is part of `size` if it sends by `write`


class TrafficMeter:
    """Follows one rank that is making no progress."""

    def __init__(self, run_dir: Path, pid: int, transfers: TransferWatch, now: float) -> None:
        self._run_dir = run_dir
        self._pid = pid
        self._transfers = transfers
        self._finder = WaitFinder(pid)
        self.restart(now)

    def restart(self, now: float) -> None:
        """Note that the rank has made progress, so that earlier traffic is ignored."""
        self._progress_at = self._read_at = now
        self._writes: dict[int, _Writes] = {}

    def add_to(
        self,
        activity: Activity,
        now: float,
        identity: records.IdentityRecord,
        sample: records.SampleRecord,
        other_ranks: frozenset[int],
    ) -> Activity:
        """Return `activity` with the traffic since the last reading added to it."""
        then, self._read_at = self._read_at, now
        if phases.COMMUNICATING in sample.flags or activity.held_in:
            return activity  # It waits for its peers or its GPU, so any traffic is the backend's.
        wait = self._finder.find(sample.place, now - self._progress_at, other_ranks)
        prints = self._prints(wait.children)
        if self._transfers_data(wait, then, now, _store_ports(identity), other_ranks):
            return activity._replace(busy=True, bytes_flow=True)
        return activity._replace(busy=activity.busy or prints)

    def _transfers_data(
        self, wait: MainWait, then: float, now: float, store: set[int], others: frozenset[int]
    ) -> bool:
        if not (wait.threads or wait.children):
            return False
        seen = self._transfers.since(then, now, but_ports=store)
        inodes = {inode for inode, transfer in seen.items() if transfer.bulk or wait.socket}
        if not inodes:
            return False
        # A thread may in turn wait for a child, as a loader's does for its workers.
        family = (self._pid, *families.descendants(self._pid, others))
        return any(
            inodes & tcp.socket_inodes(p) for p in (family if wait.threads else wait.children)
        )

    def _prints(self, children: Collection[int]) -> bool:
        """Return whether one of the children has written more than wake-ups and keep-alives."""
        self._writes = {pid: old for pid, old in self._writes.items() if procfs.alive(pid)}
        sent = functools.cache(self._transfers.sent)
        prints = False
        for pid in children:
            old, (size, calls) = self._writes.get(pid), self._read_writes(pid)
            if old is None or size != old.size:
                on_sockets = sum(sent().get(inode, 0) for inode in tcp.socket_inodes(pid))
                self._writes[pid] = _Writes(size, calls, on_sockets)
                if old is not None and size > old.size:
                    wake_ups = _WAKE_UP_BYTES * (calls - old.calls) if _has_eventfd(pid) else 0
                    prints |= size - old.size not in (wake_ups, on_sockets - old.sent)
        return prints

    def _read_writes(self, pid: int) -> tuple[int, int]:
        """Return the bytes and the calls that a process has written, without its agent's."""
        size, calls = _written(procfs.read(pid, "io"))
        endpoint = records.read_endpoint(self._run_dir, pid)
        own = _written(procfs.read(pid, f"task/{endpoint.thread_id}/io") if endpoint else "")
        return size - own[0], calls - own[1]


def _has_eventfd(pid: int) -> bool:
    return "anon_inode:[eventfd]" in procfs.open_files(pid).values()


def _written(io: str) -> tuple[int, int]:
    found = re.search(r"wchar: (\d+).*syscw: (\d+)", io, re.DOTALL)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _store_ports(identity: records.IdentityRecord) -> set[int]:
    """Return the port of the rank's rendezvous, where torch's store is, if it has one."""
    found = re.search(r":(\d{1,5})$", identity.asked[0]) if identity.asked else None
    return {int(found[1])} if found else set()
