"""Finds the lock or SimpleQueue that a thread is blocked on, and who holds that lock.

These are written in C, so the thread has no frame in them. But the kernel knows the address that
the thread sleeps on, and up to Python 3.12 that address is the first field of the object.
"""

from __future__ import annotations

import _thread
import sys

from .. import syscalls
from ..objects import field, is_a
from ..safety import module_attribute
from .parties import Wait

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .census import Census
    from .parties import Party


def wait_of(census: Census, thread: Party) -> Wait | None:
    """Return the thread's wait, if it is on a lock or a SimpleQueue that some party uses."""
    if not thread.frames or not _may_wait_in_c(thread.frames[-1]):
        return None
    if (address := _address(thread)) is None:
        return None
    everyone = [*census.threads.values(), *census.remembered]
    everyone = [party for party in everyone if party.kind != "process"]
    for party in everyone:
        if census.is_out_of_time():
            break
        for value in census.reach(party).objects.values():
            is_lock = type(value) is _thread.LockType or type(value) is _thread.RLock
            if (is_lock or is_a(value, "SimpleQueue")) and _sleeps_on(value, address):
                if not is_lock:
                    return Wait("item", subject=value)
                return _holders(census, value, [p for p in everyone if _address(p) != address])
    return None


def _may_wait_in_c(frame: FrameType) -> bool:
    """Rule out most other frames cheaply, such as those that wait in a collective."""
    code, names = frame.f_code, module_attribute("dis", "opname")
    enters = names is None or "WITH" in names[code.co_code[frame.f_lasti]]
    return enters or not {"acquire", "get", "__enter__"}.isdisjoint(code.co_names)


def _address(thread: Party) -> int | None:
    thread_id = field(thread.subject, "_native_id")
    return syscalls.futex_address(thread_id) if thread_id else None


def _sleeps_on(value: object, address: int) -> bool:
    first_field = syscalls.memory("self", id(value) + object.__basicsize__, 8)
    return int.from_bytes(first_field, sys.byteorder) == address


def _holders(census: Census, lock: Any, others: list[Party]) -> Wait:
    if type(lock) is _thread.RLock:
        owner = int(repr(lock).partition("owner=")[2].split()[0])
        if owner in census.threads:
            return Wait("lock", [census.threads[owner]])
    users = [party for party in others if id(lock) in census.reach(party).objects]
    holders = [
        party
        for party in users
        if any(_is_in_with(frame, lock, census, party) for frame in party.frames)
        or (party is not census.main and any("acquire" in c.co_names for c, _ in party.codes))
    ]
    return Wait("lock", holders, inferred=True)


def _is_in_with(frame: FrameType, lock: object, census: Census, party: Party) -> bool:
    """Return whether a frame is inside a `with` block on a name that can mean this lock.

    This needs the job to have loaded `dis`, as torch does. Importing it could run a `dis.py` of the
    job's own.
    """
    instructions = module_attribute("dis", "get_instructions")
    name, line = "", None
    opened: dict[int | None, str] = {}  # The name after each `with`, by line.
    for step in instructions(frame.f_code) if instructions else ():
        if step.offset >= frame.f_lasti:
            break
        if step.starts_line:
            line = step.starts_line
            opened.pop(line, None)  # The code that leaves a block has the line of its `with`.
        if step.opname == "BEFORE_WITH" or (
            step.opname == "SETUP_WITH" and frame.f_lasti < step.argval
        ):
            opened[line] = name
        name = step.argval if type(step.argval) is str else ""
    code, owners = frame.f_code, census.reach(party).objects.values()
    return any(
        name in (*code.co_varnames, *code.co_freevars)
        or dict.get(frame.f_globals, name) is lock
        or any(field(owner, name) is lock for owner in owners)
        for name in opened.values()
    )
