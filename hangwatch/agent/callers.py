"""Names the thread on whose behalf a collective is made."""

from __future__ import annotations

from . import backward
from .safety import module_attribute

# Each named thread needs sites of its own in the journal. A job that starts a thread for every step
# would fill it, so after this many such sites a thread is only known not to be the main one.
MAX_NAMED_SITES = 512
UNNAMED = ""
_MAX_NAME = 200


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
    if thread is None:
        return None
    # Going through `name` could run the code of a subclass.
    name = object.__getattribute__(thread, "__dict__").get("_name")
    return name if type(name) is str and len(name) <= _MAX_NAME else UNNAMED
