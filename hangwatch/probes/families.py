"""Lists a process's children again and again, within a fixed share of a core.

The kernel lists children by thread, so a process with thousands of threads is dear to ask. The main
thread's children are always up to date, and the others' are as recent as the share allows.
"""

import os
import time
from dataclasses import dataclass, field

from hangwatch.agent.core_share import CoreShare
from hangwatch.probes import procfs

_CORE_SHARE = 0.002  # for each process
_LONGEST_PAUSE_S = 15.0
_FEW_THREADS = 64  # Up to this many are read each time.
_MAX_PROCESSES = 256


@dataclass
class _Listing:
    children: list[int] = field(default_factory=list)
    at: float = 0.0
    share: CoreShare = field(default_factory=lambda: CoreShare(_CORE_SHARE, _LONGEST_PAUSE_S))


_listings: dict[int, _Listing] = {}  # by pid


def _thread_count(pid: int) -> int:
    try:
        return os.stat(f"/proc/{pid}/task").st_nlink - 2  # Reading `stat` would visit each thread.
    except OSError:
        return 0


def children(pid: int) -> list[int]:
    """Return the process's children. One that another thread has just started may be missing."""
    if _thread_count(pid) <= _FEW_THREADS:
        return procfs.children(pid)
    if len(_listings) > _MAX_PROCESSES:
        _listings.clear()
    listing = _listings.setdefault(pid, _Listing())
    if time.monotonic() - listing.at >= listing.share.pause_s:
        began = time.thread_time()
        listing.children, listing.at = procfs.children(pid), time.monotonic()
        listing.share.spend(time.thread_time() - began)
        return list(listing.children)
    earlier = (c for c in listing.children if (s := procfs.stat(c)) and s.parent == pid)
    own = map(int, procfs.read(pid, f"task/{pid}/children").split())
    return list(dict.fromkeys((*own, *earlier)))


def descendants(pid: int, but: frozenset[int] = frozenset()) -> list[int]:
    """Return all descendants, parents first, leaving out the subtrees of the pids in `but`."""
    return procfs.descendants(pid, but, children)
