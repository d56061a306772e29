"""Joins the two halves of a backward pass: the thread that asked for it, and the one that runs it.

On a GPU, autograd runs the pass on a thread of its own while the caller waits. That thread has no
Python frames except those of the hooks that it calls, so its stack alone lacks the user's line, and
the caller's alone lacks whatever the hooks do. Joined, they read as they do on the CPU.
"""

from __future__ import annotations

from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

_ENGINE = "_engine_run_backward"  # The function in which torch's caller waits.

_callers: list[tuple[int, FrameType]] = []  # The thread and frame of each pass, oldest first.
# The threads that ran Python code outside a pass, and so are not autograd's.
_bystanders: set[int] = set()


def begins(caller: FrameType) -> None:
    """Note that this thread begins a pass from the frame `caller`.

    A Ctrl-C can make a pass end without a call of `ends`. Its frame is dropped here, because it
    keeps the job's tensors alive.
    """
    for entry in _own_passes():
        if not any(frame is entry[1] for frame in _outwards(caller)):
            _callers.remove(entry)
    _callers.append((get_ident(), caller))


def ends() -> None:
    """Note that this thread's innermost pass is over."""
    if own := _own_passes():
        _callers.remove(own[-1])


def _own_passes() -> list[tuple[int, FrameType]]:
    # Read a copy, or an entry would be skipped if another thread ended its pass meanwhile.
    return [entry for entry in _callers[:] if entry[0] == get_ident()]


def forget() -> None:
    """Drop the passes of a parent process, in its forked child."""
    _callers.clear()


def caller_for(outermost: FrameType | None) -> FrameType | None:
    """Return the frame that waits for a pass, if a thread with this outermost frame may run it."""
    oldest = _callers[:1]
    return oldest[0][1] if oldest and is_native_thread(outermost) else None


def asker() -> int | None:
    """Return the thread that waits for the pass which autograd's threads are running, if any."""
    oldest = _callers[:1]
    return oldest[0][0] if oldest else None


def take_worker(frames: dict[int, FrameType], main_thread: int) -> FrameType | None:
    """Remove from `frames`, and return, the stack that runs the main thread's backward pass."""
    global _bystanders
    top = frames.get(main_thread)
    if top is None or not waits_for_pass(top):
        if not _callers:
            _bystanders = set(frames)
        return None
    others = frames.keys() - _bystanders - {main_thread, get_ident()}
    workers = [thread for thread in others if is_native_thread(frames[thread])]
    return frames.pop(workers[0]) if len(workers) == 1 else None


def waits_for_pass(innermost: FrameType) -> bool:
    """Return whether the thread with this innermost frame is inside autograd's engine."""
    return innermost.f_code.co_name == _ENGINE


def is_native_thread(frame: FrameType | None) -> bool:
    """Return whether a frame's thread may be autograd's, since `threading` did not start it."""
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    return frame is None or not frame.f_code.co_filename.endswith("/threading.py")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
