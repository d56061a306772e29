"""Finds the threads that sleep in a network or FUSE file system, from /proc alone.

Whoever touches a stalled mount hangs too, so the other readers ask `is_stalled` before they open
one of the job's files.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hangwatch.agent import syscalls
from hangwatch.model import Evidence
from hangwatch.model.host import MountWait
from hangwatch.probes import procfs
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.mounts import Mount, MountTable

# The kernel's functions in which a file system sleeps, by the beginning of its type.
_OWN_WAITS = {
    "fuse": re.compile(r"request_wait_answer|_*fuse_(?!dev_)"),
    "nfs": re.compile(r"_*(rpc_(wait|exec)|nfs\d?_)"),
    "lustre": re.compile(r"ptlrpc_|cl_sync_io|ldlm_|ll_|osc_|mdc_|obd_"),
    "gpfs": re.compile(r"cxi[A-Z]|gpfs_"),
}
# Any file system sleeps in these, for a page, a name or an inode that is still being fetched.
_PAGE_WAITS = re.compile(r"_*(folio_(wait|lock)|wait_on_page|lock_page|filemap_)")
_SETTLE_S = 0.1  # A thread that wakes within this time only does ordinary I/O.
_MAX_THREADS, _MAX_CHILD_THREADS = 256, 16
_AT_FDCWD, _MAX_DESCRIPTOR = 2**32 - 100, 2**20
_MAX_WAITS = 8  # for each rank


class _Sleeper(NamedTuple):
    pid: int
    tid: int
    function: str
    switches: tuple[str, ...]  # how often it has given up its core


class _Wait(NamedTuple):
    sleeper: _Sleeper
    file_system: str
    mount: Mount | None
    path: str | None = None
    guessed: bool = False


class MountProbe(Probe):
    """Returns a `MountWait` for each process of a rank that sleeps on a mount."""

    name = "mount"

    def collect(self, targets: Sequence[ProbeTarget], timeout_s: float) -> list[Evidence]:
        own = frozenset(target.pid for target in targets)
        found: dict[int, dict[tuple[int, str], MountWait]] = {}
        ranks = {
            pid: target
            for target in targets
            for pid in (target.pid, *procfs.descendants(target.pid, own)[: procfs.MAX_CHILDREN])
        }
        for (pid, tid, function, _), file_system, mount, path, guessed in _waits(ranks, own):
            wait = MountWait(
                host=self.host,
                rank=ranks[pid].rank,
                pid=pid,
                main=tid in own,
                file_system=file_system,
                mount=mount.point if mount else None,
                path=path,
                guessed=guessed,
                function=function,
            )
            found.setdefault(wait.rank, {}).setdefault((pid, wait.mount or ""), wait)
        return [wait for waits in found.values() for wait in list(waits.values())[:_MAX_WAITS]]


_stalled: tuple[MountTable, set[str]] | None = (
    None  # this process's mounts, and the stalled devices
)


def note_stalled(pids: Iterable[int], ranks: frozenset[int]) -> None:
    """Find the mounts on which these processes sleep, which `is_stalled` then goes by."""
    global _stalled
    waits = _waits(pids, ranks)
    if not waits:
        _stalled = None
        return
    table = MountTable(os.getpid())
    devices = {wait.mount.device for wait in waits if wait.mount}
    kinds = tuple(wait.file_system for wait in waits if wait.mount is None)
    _stalled = (
        table,
        devices | {m.device for m in table.mounts.values() if m.type.startswith(kinds)},
    )


def is_stalled(path: str) -> bool:
    """Return whether the path lies on a mount on which the job was last seen to sleep."""
    if (known := _stalled) is None:
        return False
    mount = known[0].holding(os.path.abspath(path))
    return mount is not None and mount.device in known[1]


def runs_from_stalled(pid: int) -> bool:
    """Return whether the process's folder, its program or its script lies on a stalled mount."""
    if _stalled is None:
        return False
    program, *arguments = procfs.read(pid, "cmdline").split("\0")
    script = next((word for word in arguments if word.endswith(".py")), "")
    paths = (os.path.join(f"/proc/{pid}/cwd", name) for name in ("", program, script))
    return any(map(is_stalled, paths))


def _waits(pids: Iterable[int], ranks: frozenset[int]) -> list[_Wait]:
    tables: dict[str, MountTable | None] = {}  # by namespace; None if it has no remote mount
    found: list[_Wait] = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if (namespace := os.readlink(f"/proc/{pid}/ns/mnt")) not in tables:
                seen = MountTable(pid)
                tables[namespace] = seen if any(m.remote for m in seen.mounts.values()) else None
            if table := tables[namespace]:
                tids = procfs.thread_ids(pid)[
                    : _MAX_THREADS if pid in ranks else _MAX_CHILD_THREADS
                ]
                sleepers = filter(None, (_sleeper(pid, tid) for tid in tids))
                found += filter(None, (_wait_of(sleeper, table) for sleeper in sleepers))
    if found:
        time.sleep(_SETTLE_S)
    return [wait for wait in found if _sleeper(*wait.sleeper[:2]) == wait.sleeper]


def _sleeper(pid: int, tid: int) -> _Sleeper | None:
    """Describe the thread, if it sleeps where a file system may have put it to sleep."""
    function = procfs.read(pid, f"task/{tid}/wchan").strip()
    if not _file_system_of(function):
        state = procfs.read(pid, f"task/{tid}/stat").rpartition(") ")[2][:1]
        if state != "D":
            return None
    switches = re.findall(r"ctxt_switches:\s*(\d+)", procfs.read(pid, f"task/{tid}/status"))
    return _Sleeper(pid, tid, "" if function == "0" else function, tuple(switches))


def _file_system_of(function: str) -> str | None:
    return next((kind for kind, names in _OWN_WAITS.items() if names.match(function)), None)


def _wait_of(sleeper: _Sleeper, table: MountTable) -> _Wait | None:
    """Find the mount by the thread's system call, or else by what its process has in use."""
    kind = _file_system_of(sleeper.function)
    path = _file_of_call(sleeper.pid, sleeper.tid, about_a_file=kind is not None)
    if (
        path
        and (mount := table.holding(path))
        and mount.remote
        and mount.type.startswith(kind or "")
    ):
        return _Wait(sleeper, mount.type, mount, path)
    if kind is None and (path or not _PAGE_WAITS.match(sleeper.function)):
        return None
    mounts = {m for m in table.mounts.values() if m.remote and m.type.startswith(kind or "")}
    if kind is None or len(mounts) > 1:
        mounts &= set(map(table.holding, set(_files_in_use(sleeper.pid, mapped=kind is None))))
    if len({mount.device for mount in mounts}) == 1:
        return _Wait(sleeper, min(mounts).type, min(mounts), guessed=True)
    return _Wait(sleeper, kind, None) if kind else None


def _file_of_call(pid: int, tid: int, about_a_file: bool) -> str | None:
    """Return the file of the thread's system call. Reading that needs permission to ptrace.

    A call on a file takes first a descriptor, or AT_FDCWD and a name, or else just a name. Only if
    the call is known to be `about_a_file` is a pointer in first place taken for a name.
    """
    _, arguments = syscalls.blocked_in(pid, tid) or ("", [])
    if len(arguments) < 6:  # It is in a page fault.
        return None
    first = arguments[0]
    with contextlib.suppress(OSError, ValueError, OverflowError):
        if first < _MAX_DESCRIPTOR:
            target = os.readlink(f"/proc/{pid}/fd/{first}")
            return target if first and target.startswith("/") else None
        if (relative := first & 0xFFFFFFFF == _AT_FDCWD) or about_a_file:
            text = syscalls.memory(pid, arguments[1] if relative else first, 1024)
            name = text.partition(b"\0")[0].decode()
            return (
                os.path.join(os.readlink(f"/proc/{pid}/cwd"), name) if name.isprintable() else None
            )
    return None


def _files_in_use(pid: int, mapped: bool) -> Iterator[str]:
    """Yield the folders of the open files, and of the mapped ones other than libraries."""
    paths = list(procfs.open_files(pid).values())
    if mapped:
        lines = (line.split(maxsplit=5) for line in procfs.read(pid, "maps").splitlines())
        rows = [(line[1], line[5]) for line in lines if len(line) > 5]
        paths += {path for _, path in rows} - {path for mode, path in rows if "x" in mode}
    return (os.path.dirname(path) for path in paths if path.startswith("/"))
