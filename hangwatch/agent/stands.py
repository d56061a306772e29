"""Finds out whether the main thread stands in one native call, and whether that awaits the GPU.

A *stand* is a stretch of time in which that thread runs no Python code. Samples of the stack cannot
tell one endless `.item()` from a loop of long ones, since all of them land on the same instruction.
The first is a hang, and the second a GPU at work.
"""

from __future__ import annotations

import _thread
import sys
import time

from . import backward, instructions
from .safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# A flag of the sample: the main thread was calling a method that waits for the GPU.
SYNCHRONISING = "synchronising"
_MAX_THREADS = 64
_SEMAPHORE_BYTES = 128  # more than any `sem_t`
_WRAPPERS = ("item", "synchronize")  # Python functions that do nothing but wait for a GPU


class ReturnProbe:
    """Tells whether the main thread has run any Python code since it was asked.

    It leaves a pending call with the interpreter, which the main thread makes at its next
    instruction. The call is libc's `sem_post`, so it runs no Python code, sends no signal and
    cannot raise. At most one is pending at a time.
    """

    def __init__(self, ctypes: Any) -> None:
        # This library keeps the GIL, so the job cannot fork while the interpreter's list is locked.
        library, pointer = ctypes.PyDLL(None), ctypes.c_void_p
        self._add_pending_call = library.Py_AddPendingCall
        library.malloc.restype = pointer
        # It is never freed, since the call may still be made while the interpreter shuts down.
        self._semaphore = pointer(library.malloc(ctypes.c_size_t(_SEMAPHORE_BYTES)))
        if not self._semaphore or library.sem_init(self._semaphore, 0, 0):
            raise OSError("no semaphore")
        self._library = library
        self._asked = False

    def ask(self) -> None:
        """Leave the call, unless the last one is still pending."""
        if self.has_returned():
            self._asked = not self._add_pending_call(self._library.sem_post, self._semaphore)

    def has_returned(self) -> bool:
        """Return whether the thread has run since `ask`. If asking failed, assume that it has."""
        if self._asked and not self._library.sem_trywait(self._semaphore):
            self._asked = False
        return not self._asked


class StandWatch:
    """Follows the main thread from sample to sample."""

    def __init__(self, main_thread: int) -> None:
        self.main_thread = main_thread
        self._probe: ReturnProbe | None = None
        self._position: object = None
        self._since: float | None = None

    def sample(self, frames: dict[int, FrameType], progress: int) -> dict[str, object] | None:
        """Return a `StandRecord` if the thread has been in one call since the last sample.

        `frames` has each thread's innermost frame. The interpreter is asked only once two samples
        in a row have had the same instruction and the same `progress`.
        """
        main = frames.get(self.main_thread)
        if main is None:
            return None
        in_backward = backward.waits_for_pass(main)
        acting = self._native_threads(frames) if in_backward else [main]
        position = [progress, *((id(f.f_code), f.f_lasti) for f in (main, *acting))]
        moved, self._position = position != self._position, position
        if moved or (probe := self._probe or self._make_probe()) is None:
            self._since = None
            return None
        if self._since is None or probe.has_returned():
            self._since = time.monotonic()
            probe.ask()
            return None
        return {
            "since": self._since,
            "in_backward": in_backward,
            "on_gpu": all(map(_awaits_gpu, acting)),
            "python_threads": _python_threads(),
        }

    def _make_probe(self) -> ReturnProbe | None:
        """Make the probe if the job has imported ctypes, and this is Python's own main thread."""
        ctypes = sys.modules.get("ctypes")
        first = getattr(module_attribute("threading", "_main_thread"), "ident", None)
        if hasattr(ctypes, "pythonapi") and first == self.main_thread:
            try:
                self._probe = ReturnProbe(ctypes)
            except (AttributeError, OSError):
                return None  # This Python hides its symbols.
        return self._probe

    def _native_threads(self, frames: dict[int, FrameType]) -> list[FrameType]:
        """Return the frames of the threads that C++ has started, as autograd does for each GPU."""
        own = (self.main_thread, _thread.get_ident())
        others = (frame for ident, frame in frames.items() if ident not in own)
        return list(filter(backward.is_native_thread, others))


def _awaits_gpu(frame: FrameType) -> bool:
    named = frame.f_code.co_name in _WRAPPERS
    return named or instructions.synchronises(frame) or instructions.converts(frame)


def _python_threads() -> list[int] | None:
    """Return the kernel's ids of the threads that run Python, or None if they are too many."""
    threads = list((module_attribute("threading", "_active") or {}).values())
    ids = [getattr(thread, "_native_id", None) for thread in threads]
    return [number for number in ids if number] if len(ids) <= _MAX_THREADS else None
