"""Remembers what each thread and child process was started with, and what errors have ended them.

Python forgets a thread's function and arguments when it ends, and a child's as soon as it starts.
They are what tells later which queue it should have filled. The job's objects are held weakly.
"""

from __future__ import annotations

import os
import sys
import time
from _weakref import ref

from .objects import attributes, field, is_a, items, local_values, traceback_frames, unwrap
from .places import traceback_rows

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

MAX_ORIGINS = 256
_MAX_VALUES = 32
_MAX_TEXT = 400
# torch refuses to swap a tensor that has a weak reference, and NumPy to resize such an array.
_NEVER_HELD = ("torch.Tensor", "ndarray")


class Origin:
    """The function and the arguments of a thread, of a child process or of an executor's job."""

    def __init__(self, kind: str, name: object, values: list[Any]) -> None:
        self.kind = kind
        self.name = name if type(name) is str else "?"
        self.code: CodeType | None = None
        self.module: str | None = None
        self.runner: ref[Any] | None = None  # Its Thread or Process.
        # The attributes of a child's Popen, which get its status when the job reaps it.
        self.child: dict[str, Any] = {}
        self.error: dict[str, object] | None = None
        self.started_at, self.failed_at = time.monotonic(), float("inf")
        self.parent = os.getpid()
        values = values[:_MAX_VALUES]
        values += [item for value in values for item in items(value, 8)]
        self._values = [
            ref(value)
            for value in values[:_MAX_VALUES]
            if field(type(value), "__weakrefoffset__") and not is_a(value, *_NEVER_HELD)
        ]

    def values(self) -> list[Any]:
        """Return those of the values that it was given which still exist."""
        return [value for weak in self._values if (value := weak()) is not None]

    def replaces(self, other: Origin) -> bool:
        """Return whether this runs the same function as `other`, and began after that failed."""
        return self.code is other.code and self.started_at > other.failed_at

    def is_over(self) -> bool:
        """Return whether it is known to have ended."""
        if self.kind == "process":
            return self.child.get("returncode") is not None
        thread = self.runner() if self.runner else None
        running = field(sys.modules.get("threading"), "_active") or {}
        return thread is None or running.get(field(thread, "_ident")) is not thread


_known: list[Origin] = []  # The oldest is first.


def remembered() -> list[Origin]:
    """Return this process's children, and its threads and jobs that have ended, newest first."""
    own = [one for one in _known[::-1] if one.parent == os.getpid()]
    return [one for one in own if one.child or (one.kind != "process" and one.is_over())]


def call_of(runner: object) -> tuple[object, list[Any]]:
    """Return what a Thread or Process calls, and with what. A subclass may have its own `run`."""
    if is_a(runner, "threading.Timer"):
        return field(runner, "function"), items(field(runner, "args"))
    target = field(runner, "_target")
    if target is None:
        return field(runner, "run"), [runner]
    return target, items(field(runner, "_args")) + items(field(runner, "_kwargs"))


def _add(origin: Origin) -> None:
    if len(_known) >= MAX_ORIGINS:
        # Forget half of them: first the oldest that have ended well, and last those that run.
        ranked = sorted(_known, key=lambda o: (not o.is_over(), _has_failed(o)))
        dropped = set(ranked[: MAX_ORIGINS // 2])
        _known[:] = [one for one in _known if one not in dropped]
    _known.append(origin)


def _has_failed(origin: Origin) -> bool:
    return bool(origin.error or origin.child.get("returncode"))


def of(runner: object) -> Origin | None:
    """Return the origin of a Thread or a Process, if it is remembered."""
    return next((one for one in _known[::-1] if one.runner and one.runner() is runner), None)


def starts(runner: object) -> None:
    """Note a Thread or a Process that is about to run."""
    target, arguments = call_of(runner)
    function, given = unwrap(target)
    kind = "thread" if is_a(runner, "threading.Thread") else "process"
    origin = Origin(kind, field(runner, "_name"), [*given, *arguments])
    origin.runner = ref(runner)
    if function is not None:
        origin.code, origin.module = function.__code__, function.__globals__.get("__name__")
    _add(origin)


def child_started(runner: object) -> None:
    """Note the Popen that a Process has just got."""
    if origin := of(runner):
        origin.child = attributes(field(runner, "_popen"))


def thread_died(thread: object, error: BaseException) -> None:
    """Note the exception that has ended a thread."""
    if origin := of(thread):
        origin.error, origin.failed_at = describe_quietly(error), time.monotonic()


def future_failed(future: object, exception: BaseException) -> None:
    """Note the error of a ThreadPoolExecutor's job. Its future keeps it, and nobody may ask."""
    frames = traceback_frames(exception)
    own = [f for f in frames if not f.f_code.co_filename.endswith("/concurrent/futures/thread.py")]
    if own and own[0] is not frames[0]:
        origin = Origin("job", own[0].f_code.co_name, local_values(own[0]))
        origin.code, origin.module = own[0].f_code, own[0].f_globals.get("__name__")
        origin.error, origin.failed_at = describe_quietly(exception), time.monotonic()
        _add(origin)


def describe_quietly(error: BaseException) -> dict[str, object]:
    """Describe an exception by its arguments, since its `__str__` may be the job's own code."""
    arguments = [*items(field(error, "args")), field(error, "filename")]
    plain = (str(one)[:_MAX_TEXT] for one in arguments if type(one) is str or type(one) is int)
    message, name = " ".join(", ".join(plain).split())[:_MAX_TEXT], field(type(error), "__name__")
    stack = traceback_rows(field(error, "__traceback__"))[-60:]
    return {"text": f"{name}: {message}" if message else name, "causes": [], "stack": stack}
