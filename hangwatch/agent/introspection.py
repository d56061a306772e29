"""Describes this process's threads and exceptions from the inside, for the relay.

Unlike reading a process from the outside, this needs no permission to ptrace. It does need the GIL.
"""

from __future__ import annotations

import os
import sys

from . import backward, handling, places, syscalls, timeouts
from .safety import module_attribute, thread_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

MAX_THREADS = 256


def describe_threads(main_thread: int) -> list[dict[str, object]]:
    """Return the stack and state of each thread but the calling one."""
    # The hooks for torch load that module, and only then are there calls to tell apart.
    current_call = module_attribute(f"{__package__}.instructions", "current_call")
    frames = places.current_frames()
    del frames[thread_ident()]
    worker = backward.take_worker(frames, main_thread)
    known = dict(getattr(sys.modules.get("threading"), "_active", {}))
    handled: dict[int, object] = getattr(sys, "_current_exceptions", dict)()
    threads: list[dict[str, object]] = []
    for ident in sorted({main_thread, *frames}, key=lambda i: i != main_thread)[:MAX_THREADS]:
        main = ident == main_thread
        native_id = getattr(known.get(ident), "native_id", os.getpid() if main else None)
        inner = worker if main else None
        innermost = inner or frames.get(ident)
        error = handled.get(ident)
        error = error[1] if isinstance(error, tuple) else error
        threads.append(
            {
                "name": str(getattr(known.get(ident), "name", "MainThread" if main else ident)),
                "main": main,
                "daemon": bool(getattr(known.get(ident), "daemon", not main)),
                "stack": places.rows(frames.get(ident)) + places.rows(inner),
                "lock": awaited_lock(innermost),
                "timeout_s": timeouts.given_timeout(frames.get(ident)),
                "calling": current_call(innermost) if main and innermost and current_call else None,
                "syscall": syscalls.describe("self", native_id) if native_id else None,
                "handling": describe_handled(error),
            }
        )
    return threads


def describe_handled(error: object) -> dict[str, object] | None:
    """Describe an exception that is being handled, with the stack of the block that handles it.

    The result is None unless the exception is a failure, and no step has been made since.
    """
    if not isinstance(error, BaseException) or not handling.is_fresh_failure(error):
        return None
    entry = error.__traceback__
    return {**describe_error(error), "handler": places.rows(entry and entry.tb_frame)[-40:]}


def describe_error(error: BaseException) -> dict[str, object]:
    """Return an exception's text, its first few causes and the inner end of its traceback."""
    causes: list[str] = []
    cause = error.__cause__ or error.__context__
    while cause is not None and len(causes) < 5:
        causes.append(_error_text(cause))
        cause = cause.__cause__ or cause.__context__
    return {
        "text": _error_text(error),
        "causes": causes,
        "stack": places.traceback_rows(error.__traceback__)[-60:],
    }


def _error_text(error: BaseException) -> str:
    try:
        lines = str(error).strip().splitlines()
    except Exception:
        lines = []
    # An error re-raised from a worker holds the worker's traceback, and ends with the real message.
    message = " ".join(lines if len(lines) < 3 else (lines[0], "...", lines[-1]))
    return f"{type(error).__name__}: {message[:400]}" if message else type(error).__name__


def awaited_lock(frame: FrameType | None) -> tuple[str, str] | None:
    """Return the kind and path of the file lock that a stack is waiting for, if any.

    torch's build lock and `filelock` wait by polling, so the kernel does not list them as waiters.
    Only the frame's local variables have the path.
    """
    while frame is not None:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.endswith("/file_baton.py") and function == "wait":
            kind, path = "build", getattr(frame.f_locals.get("self"), "lock_file_path", None)
        elif "/filelock/" in file and function == "acquire":
            kind, path = "file", getattr(frame.f_locals.get("self"), "lock_file", None)
        else:
            kind, path = "", None
        if path is not None:
            return kind, os.path.abspath(os.fsdecode(path))
        frame = frame.f_back
    return None
