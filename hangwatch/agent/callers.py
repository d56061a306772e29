"""Knows on whose behalf a collective is made: the thread's name, and the line that started it."""

from __future__ import annotations

import sys

from . import backward
from .safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from .places import FrameRow

# Each named thread needs sites of its own in the journal. A job that starts a thread for every step
# would fill it, so after this many such sites a thread is only known not to be the main one.
MAX_NAMED_SITES = 512
UNNAMED = ""
_MAX_NAME = 200
_MAX_ORIGINS = 1024

# The user's line that last started a thread of each name. A thread that runs only a library's code,
# as that of an asynchronous checkpoint does, has no other line of the user's to show.
origins: dict[str, FrameRow] = {}


def name_of(ident: int, main_thread: int) -> str | None:
    """Return the name of the thread that owns the calls of `ident`, or None for the main one.

    A thread that `threading` did not start is autograd's or a backend's. It works for the thread
    that asked for the backward pass, or else for the main one.
    """
    started = module_attribute("threading", "_active") or {}
    thread = started.get(ident)
    if thread is None or type(thread).__name__ == "_DummyThread":
        asker = backward.asker()
        thread = None if asker == main_thread else started.get(asker)
    return None if thread is None else _name(thread)


def note_start(thread: object, is_user: Callable[[str], bool]) -> None:
    """Remember the innermost line of the user's code from which `thread` is being started."""
    frame: FrameType | None = sys._getframe(1)  # Its own frame would make a cycle.
    name = _name(thread)
    origins.pop(name, None)
    while frame is not None and name != UNNAMED:
        if is_user(frame.f_code.co_filename):
            if len(origins) >= _MAX_ORIGINS:
                origins.clear()
            origins[name] = (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
            return
        frame = frame.f_back


def _name(thread: object) -> str:
    # Going through `name` could run the code of a subclass.
    name = object.__getattribute__(thread, "__dict__").get("_name")
    return name if type(name) is str and len(name) <= _MAX_NAME else UNNAMED
