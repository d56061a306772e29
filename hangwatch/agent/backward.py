"""Joins the two halves of a backward pass: the thread that asked for it, and the one that runs it.

On a GPU, autograd runs the pass on a thread of its own while the caller waits. That thread has no
Python frames except those of the hooks that it calls, so its stack alone lacks the user's line, and
the caller's alone lacks whatever the hooks do. Joined, they read as they do on the CPU.
"""

from __future__ import annotations

from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_ENGINE = "_engine_run_backward"  # The function in which torch's caller waits.

_callers: list[tuple[int, FrameType]] = []  # The thread and frame of each pass, oldest first.
_bystanders: set[int] = (
    set()
)  # Threads that ran Python code outside a pass, and are not autograd's.


def begins(caller: FrameType) -> None:
    _callers.append((get_ident(), caller))


def ends() -> None:
    own = [entry for entry in _callers if entry[0] == get_ident()]
    if own:
        _callers.remove(own[-1])


def forget() -> None:
    """Drop the passes of a parent process, in its forked child."""
    _callers.clear()


def caller_for(outermost: FrameType | None) -> FrameType | None:
    """Return the frame that waits for a pass, if a thread with this outermost frame may run it."""
    oldest = _callers[:1]
    return oldest[0][1] if oldest and not _is_pythons(outermost) else None


def take_worker(frames: dict[int, FrameType], main_thread: int) -> FrameType | None:
    """Remove from `frames`, and return, the stack that runs the main thread's backward pass."""
    global _bystanders
    top = frames.get(main_thread)
    if top is None or top.f_code.co_name != _ENGINE:
        if not _callers:
            _bystanders = set(frames)
        return None
    others = frames.keys() - _bystanders - {main_thread, get_ident()}
    workers = [thread for thread in others if not _is_pythons(_outermost(frames[thread]))]
    return frames.pop(workers[0]) if len(workers) == 1 else None


def _outermost(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _is_pythons(outermost: FrameType | None) -> bool:
    """Return whether a thread was started by `threading`, and so is not autograd's."""
    return outermost is not None and outermost.f_code.co_filename.endswith("/threading.py")
