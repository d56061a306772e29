"""Tells a task that is stuck by itself from one that is parked.

A parked task waits for something that another call to its actor may bring about: it is in an
event, a queue or a future, or it polls with short sleeps.
"""

from __future__ import annotations

import gc
import time
from types import AsyncGeneratorType, CoroutineType

from .. import places
from ..chains.loops import all_tasks
from ..objects import field
from ..safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_PARKING = ("/threading.py", "/queue.py", "/selectors.py", "/asyncio/", "/concurrent/futures/")
_LONGEST_POLL_S = 10.0  # A longer sleep is taken as a standstill.
_LOOP_THREAD = "AsyncIO Thread"  # Ray gives this name to the threads of an actor's event loops.


def is_in_a_wait(frame: FrameType | None) -> bool:
    """Return whether a thread's innermost frame waits for another thread or a coroutine."""
    return frame is not None and any(part in frame.f_code.co_filename for part in _PARKING)


class PollWatch:
    """Finds out from a thread's CPU time whether it wakes up now and then, and does little."""

    def __init__(self, native_id: int) -> None:
        # This is Linux's clock for one thread. Unlike pthread_getcpuclockid, it is safe for a
        # thread that has ended.
        self._clock = ~native_id << 3 | 6
        self._last: tuple[float, float] | None = None
        self._woke_at = -_LONGEST_POLL_S

    def polls(self) -> bool:
        try:
            now, used_s = time.monotonic(), time.clock_gettime(self._clock)
        except OSError:
            return False
        last, self._last = self._last, (now, used_s)
        if last is not None and 0 < used_s - last[1] < (now - last[0]) / 20:
            self._woke_at = now
        return now - self._woke_at < _LONGEST_POLL_S


def loop_threads() -> list[int]:
    """Return the threads that run this actor's event loops."""
    known = dict(module_attribute("threading", "_active") or {})
    return [ident for ident, one in known.items() if str(one.name).startswith(_LOOP_THREAD)]


def running_callback(frame: FrameType | None) -> tuple[int, object] | None:
    """Return something that identifies what a loop's thread is running, or None if it is idle."""
    found = None
    while frame is not None:
        if not is_in_a_wait(frame) and frame.f_code.co_name != "<lambda>":
            found = (id(frame), frame.f_code)
        frame = frame.f_back
    return found


def coroutines(is_user: Callable[[str], bool]) -> dict[bytes, tuple[bool, list[places.FrameRow]]]:
    """Return whether each asynchronous task of Ray's is parked, and where it is suspended.

    A task of Ray's may have started several of asyncio's, which inherit its id. The one that tells
    most stands for it.
    """
    variable = module_attribute("ray._raylet", "async_task_id")
    context_type = module_attribute("contextvars", "Context")
    best: dict[bytes, tuple[tuple[bool, bool, bool], list[places.FrameRow]]] = {}
    for task in all_tasks():
        contexts = (one for one in gc.get_referents(task) if type(one) is context_type)
        ray_task = next(contexts, {}).get(variable)
        if ray_task is None or not (frames := _suspended_frames(field(task, "_coro"))):
            continue
        rows = [(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames]
        gathers = type(field(task, "_fut_waiter")).__name__ == "_GatheringFuture"
        is_leaf = not gathers and rows[-1][2] not in ("_wait", "wait_for")
        weight = (_sleeps_long(frames[-1]), any(is_user(row[0]) for row in rows), is_leaf)
        key = ray_task.binary()
        if key not in best or weight > best[key][0]:
            best[key] = (weight, places.trimmed(rows))
    return {key: (not weight[0], rows) for key, (weight, rows) in best.items()}


def _suspended_frames(awaited: Any) -> list[FrameType]:
    frames: list[FrameType | None] = []
    for _ in range(places.MAX_FRAMES):
        kind = type(awaited)
        if kind is AsyncGeneratorType:
            frames.append(awaited.ag_frame)
            awaited = awaited.ag_await
        elif kind.__name__ == "coroutine":  # Ray's own are Cython's, and have no real frame.
            frames += [awaited.cr_frame] if kind is CoroutineType else []
            awaited = awaited.cr_await
        elif kind.__name__ in ("async_generator_asend", "coroutine_wrapper"):
            awaited = gc.get_referents(awaited)[0]
        else:
            break
    return [frame for frame in frames if frame is not None]


def _sleeps_long(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name != "sleep" or not code.co_filename.endswith("/asyncio/tasks.py"):
        return False
    delay = frame.f_locals.get("delay")
    return isinstance(delay, (int, float)) and delay > _LONGEST_POLL_S
