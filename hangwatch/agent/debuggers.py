"""Recognises a thread that has stopped at a debugger, and whether anybody can answer it."""

from __future__ import annotations

import _thread
import os

from . import syscalls
from .safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    from .places import FrameRow

# Who answers a debugger. PROMPT: whoever types, at a terminal or over a connection. CLIENT: an
# editor, without which the thread would not stay there. NOBODY: it still waits for a client.
PROMPT, CLIENT, NOBODY = "prompt", "client", "nobody"

# By the name of a function: the end of its file's path, the debugger, and who answers it. ipdb,
# dist.breakpoint() and the debuggers that serve a socket are all subclasses of pdb.
_STOPS = {
    "interaction": (
        ("/pdb.py", "pdb", PROMPT),
        ("/pdbpp.py", "pdb", PROMPT),
        ("/pudb/debugger.py", "pudb", PROMPT),
    ),
    "interact": (("/code.py", "a Python console", PROMPT),),
    "mainloop": (("/IPython/terminal/embed.py", "IPython", PROMPT),),
    "do_wait_suspend": (("/pydevd.py", "debugpy or pydevd", CLIENT),),
    "_wait_for_attach": (("/pydevd.py", "debugpy", NOBODY),),
    "listen": (("/ray/util/rpdb.py", "Ray's debugger", NOBODY),),
    "__init__": (("/remote_pdb.py", "remote-pdb", NOBODY),),
}
_TERMINALS = ("/dev/pts/", "/dev/tty", "/dev/console")


def find(stack: Sequence[FrameRow]) -> tuple[str, str] | None:
    """Return the debugger at which a stack has stopped and who answers it, or None."""
    for file, _, function in stack:
        for path, name, answered_by in _STOPS.get(function, ()):
            if file.endswith(path):
                return name, answered_by
    return None


def spare_this_thread() -> None:
    """Keep pydevd from stopping the calling thread, once it has made an object for it."""
    thread = (module_attribute("threading", "_active") or {}).get(_thread.get_ident())
    if thread is not None:
        thread.pydev_do_not_trace = True


def attended(stacks: Mapping[int, Sequence[FrameRow]]) -> str | None:
    """Return the debugger that a person is at in this process, given its stacks by thread."""
    for ident, stack in stacks.items():
        if (found := find(stack)) is not None:
            thread = (module_attribute("threading", "_active") or {}).get(ident)
            call: Any = syscalls.describe(
                "self", getattr(thread, "_native_id", None) or os.getpid()
            )
            reading = call["files"] if call and call["kind"] == "read" else ()
            if is_attended(found[1], "self", reading):
                return found[0]
    return None


def is_attended(answered_by: str, pid: int | str, reading: Sequence[tuple[int, str]]) -> bool:
    """Return whether a person can answer a debugger, whose thread is `reading` these files."""
    if answered_by != PROMPT:
        return answered_by == CLIENT
    if any(fd and path.startswith(("socket:", *_TERMINALS)) for fd, path in reading):
        return True
    try:
        path = os.readlink(f"/proc/{pid}/fd/0")
    except OSError:
        return False
    return path.startswith(_TERMINALS) and not path.endswith(" (deleted)")  # It has hung up.
