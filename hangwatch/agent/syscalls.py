"""Finds the system call in which a thread is blocked, and the files that the call refers to.

A process can always read this about its own threads. Reading another process needs permission to
ptrace.
"""

from __future__ import annotations

import os
import sys

_SYSCALLS = {  # The system call numbers for each kind of wait, by CPU architecture.
    "x86_64": {
        "read": (0, 17, 19, 45, 47),
        "write": (1, 18, 20, 44, 46),
        "connect": (42,),
        "accept": (43, 288),
        "lock": (72, 73),
        "poll": (7, 271),
        "select": (23, 270),
        "open": (257,),
        "child": (61, 247),
        "sleep": (34, 35, 230),
        "events": (232, 281, 441),
        "futex": (202,),
    },
    "aarch64": {
        "read": (63, 65, 67, 207, 212),
        "write": (64, 66, 68, 206, 211),
        "connect": (203,),
        "accept": (202, 242),
        "lock": (25, 32),
        "poll": (73,),
        "select": (72,),
        "open": (56,),
        "child": (95, 260),
        "sleep": (101, 115),
        "events": (22, 441),
        "futex": (98,),
    },
}
_MAX_FILES = 8
_POLLOUT = 4


def blocked_in(pid: int | str, thread_id: int) -> tuple[str, list[int]] | None:
    """Return the kind of call and its arguments, or None if the thread runs or cannot be read."""
    try:
        with open(f"/proc/{pid}/task/{thread_id}/syscall") as file:
            words = file.read().split()
        number, args = int(words[0]), [int(word, 16) for word in words[1:7]]
    except (OSError, ValueError, IndexError):
        return None
    known = _SYSCALLS.get(os.uname().machine, {})
    kind = next((kind for kind, numbers in known.items() if number in numbers), "other")
    # Before Python 3.11, `time.sleep` is a select on no files.
    return "sleep" if kind == "select" and not args[0] else kind, args


def describe(pid: int | str, thread_id: int) -> dict[str, object] | None:
    """Return the kind of call and its files, as (descriptor, path) pairs, or None if unknown."""
    call = blocked_in(pid, thread_id)
    if call is None or call[0] in ("sleep", "events", "futex", "other"):
        return None
    try:
        return _with_files(pid, *call)
    except (OSError, ValueError, IndexError, OverflowError):
        return None


def futex_address(thread_id: int) -> int | None:
    """Return the address of the lock on which a thread of this process sleeps, if it does."""
    call = blocked_in("self", thread_id)
    return call[1][0] if call and call[0] == "futex" else None


def _with_files(pid: int | str, kind: str, args: list[int]) -> dict[str, object]:
    """Decode a call's arguments into files. A poll or select is reported as a read or write."""
    if kind == "child":
        return {"kind": kind, "files": []}
    if kind == "open":
        name = os.fsdecode(memory(pid, args[1], 1024).partition(b"\0")[0])
        return {"kind": kind, "files": [(-1, os.path.join(os.readlink(f"/proc/{pid}/cwd"), name))]}
    if kind == "poll":
        data = memory(pid, args[0], 8 * min(args[1], _MAX_FILES))
        descriptors = list(memoryview(data).cast("i")[::2])
        kind = "write" if data and memoryview(data).cast("h")[2] & _POLLOUT else "read"
    elif kind == "select":
        count = min(args[0], 1024)
        bits = int.from_bytes(memory(pid, args[1], (count + 7) // 8), sys.byteorder)
        descriptors = [fd for fd in range(count) if bits >> fd & 1][:_MAX_FILES]
        kind = "read"
    else:
        descriptors = [args[0]]
    files = [(fd, os.readlink(f"/proc/{pid}/fd/{fd}")) for fd in descriptors if fd >= 0]
    return {"kind": kind, "files": files}


def memory(pid: int | str, address: int, size: int) -> bytes:
    """Return some bytes of a process's memory. A bad address raises OSError."""
    if not address or not size:
        return b""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
