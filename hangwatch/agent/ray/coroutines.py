"""Finds where each asynchronous task of Ray's is suspended.

A task of Ray's may have started several of asyncio's, which inherit its id. The one that tells most
stands for it.
"""

from __future__ import annotations

import gc
from types import AsyncGeneratorType, CoroutineType

from .. import places
from ..chains import futures, loops
from ..chains.parties import work_item
from ..objects import field
from ..safety import module_attribute
from .parking import LONGEST_POLL_S

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import FrameType
    from typing import Any


class Suspended:
    """The unfinished coroutines of one task of Ray's."""

    def __init__(self) -> None:
        self.count = 0
        self.parked = True
        self.stack: list[places.FrameRow] = []
        self.weight: tuple[bool, ...] = ()  # How much that stack tells.


class Countdown:
    """Counts as progress each fall in the number of a task's coroutines, as its rollouts finish.

    Only a new low since the highest number counts, so a loop that starts and ends some does not.
    """

    def __init__(self) -> None:
        self.moves = self._most = self._fewest = 0

    def note(self, count: int) -> None:
        if count > self._most:
            self._most = self._fewest = count
        elif 0 < count < self._fewest:
            self._fewest, self.moves = count, self.moves + 1


def read(is_user: Callable[[str], bool], threads: Iterable[FrameType]) -> dict[bytes, Suspended]:
    """Return the coroutines of each task, by its id.

    `threads` are innermost frames. The stack of a coroutine goes on in the one that it awaits.
    """
    variable = module_attribute("ray._raylet", "async_task_id")
    context_type = module_attribute("contextvars", "Context")
    jobs = dict(filter(None, map(_executor_job, threads)))
    found: dict[bytes, Suspended] = {}
    for task in loops.all_tasks():
        contexts = (one for one in gc.get_referents(task) if type(one) is context_type)
        ray_task = next(contexts, {}).get(variable)
        if ray_task is None or not (frames := _suspended_frames(field(task, "_coro"))):
            continue
        awaited = field(task, "_fut_waiter")
        sources = futures.sources([awaited]) if jobs else ()
        job = next((jobs[id(one)] for one in sources if id(one) in jobs), [])
        rows = [places.row(frame) for frame in frames + job]
        sleeps = _sleeps_long(frames[-1])
        gathers = type(awaited).__name__ == "_GatheringFuture"
        is_leaf = not gathers and rows[-1][2] not in ("_wait", "wait_for")
        takes_turns = rows[-1][0].endswith(("/asyncio/locks.py", "/asyncio/queues.py"))
        in_user_code = any(is_user(row[0]) for row in rows)
        weight = (sleeps, bool(job), in_user_code, is_leaf, not takes_turns)
        own = found.setdefault(ray_task.binary(), Suspended())
        own.count += 1
        if weight > own.weight:
            own.weight, own.parked, own.stack = weight, not sleeps, places.trimmed(rows)
    return found


def _executor_job(frame: FrameType | None) -> tuple[int, list[FrameType]] | None:
    """Return the id of the future that an executor's thread works on, and the work's frames."""
    frames: list[FrameType] = []
    while frame is not None:
        if (item := work_item(frame)) is not None:
            return id(field(item, "future")), frames[::-1]
        frames.append(frame)
        frame = frame.f_back
    return None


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
    return isinstance(delay, (int, float)) and delay > LONGEST_POLL_S
