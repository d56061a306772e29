"""Hooks the ways in which a Python script or one of its threads can end."""

from __future__ import annotations

import _sitebuiltins
import os
import sys

from .. import process
from ..safety import attempt, copy_metadata, hide_frame, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _ExitFunction:
    """Replaces `sys.exit` or `os._exit`, and records each call before passing it on.

    It is an object because, like the built-in and unlike a Python function, it must not become a
    method when a class stores it. It is pickled by name, so it can be loaded without the agent.
    """

    def __init__(self, how: str, original: Any) -> None:
        copy_metadata(self, original)
        self._how, self._original = how, original

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        attempt(_exit_called, self._how, args[0] if args else kwargs.get("status"))
        try:
            self._original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        module, _, name = self._how.partition(".")
        return __import__("pkgutil").resolve_name, (f"{module}:{name}",)


def _exit_called(how: str, code: object) -> None:
    if process.rank is not None:
        process.rank.exits.exit_called(how, code, sys._getframe())


def watch_exits() -> None:
    """Hook `sys.exit`, `os._exit`, and the built-in `exit` and `quit`."""
    sys.exit = _ExitFunction("sys.exit", sys.exit)  # type: ignore[assignment]
    os._exit = _ExitFunction("os._exit", os._exit)  # type: ignore[assignment]
    observe(_sitebuiltins.Quitter, "__call__", lambda _, code=None: _exit_called("exit", code))


def _script_over() -> None:
    if process.rank is not None:
        process.rank.exits.script_over()


def _thread_died(args: Any) -> None:
    if process.rank is not None and isinstance(args.exc_value, Exception):
        process.rank.exits.thread_died(str(getattr(args.thread, "name", "?")), args.exc_value)


def watch_threads(threading: Any) -> None:
    """Hook the end of the script, and the uncaught exceptions of threads."""
    # The interpreter calls this as soon as the script is over, before it joins any thread.
    observe(threading, "_shutdown", _script_over)
    observe(threading, "excepthook", _thread_died)
