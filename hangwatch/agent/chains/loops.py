"""Finds the event loop that each thread runs.

asyncio's own loop has Python frames. uvloop has none, so it is found through its tasks.
"""

from __future__ import annotations

import sys

from ..objects import field, is_a, items
from .parties import local, where

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .parties import Party

_RUNS = {"run_until_complete", "run_forever"}


def all_tasks() -> list[Any]:
    """Return the Task objects of every event loop, with the finished ones that still exist."""
    module = sys.modules.get("asyncio.tasks")
    registries = (field(module, name, "data") for name in ("_all_tasks", "_scheduled_tasks"))
    return [task for one in registries for weak in items(one) if (task := weak()) is not None]


def running(threads: list[Party]) -> dict[Party, tuple[Any, bool]]:
    """Return the loop of each thread that runs one, and whether it is in a task or a callback."""
    found: dict[Party, tuple[Any, bool]] = {}
    tasks = all_tasks() if "uvloop" in sys.modules else []
    used = {id(loop): loop for loop in (field(task, "_loop") for task in tasks)}
    native = {key: loop for key, loop in used.items() if is_a(loop, "uvloop.Loop")}
    current = items(field(sys.modules.get("asyncio.tasks"), "_current_tasks"))
    for thread in threads:
        for frame in thread.frames:
            if where(frame) == ("asyncio.base_events", "run_forever"):
                found[thread] = local(frame, "self"), where(thread.frames[-1])[0] != "selectors"
            for task in current:
                if field(task, "_coro", "cr_frame") is frame:
                    found[thread] = field(task, "_loop"), True
    for loop, _ in found.values():
        native.pop(id(loop), None)
    idle = [t for t in threads if t not in found and _may_idle_in_uvloop(t)] if native else []
    for thread in idle[:]:
        runners = [local(f, "self") for f in thread.frames if where(f)[0] == "asyncio.runners"]
        for loop in (*(field(runner, "_loop") for runner in runners), *thread.values):
            if native.pop(id(loop), None) is not None:
                found[thread] = loop, False
                idle.remove(thread)
                break
    left = [loop for loop in native.values() if _uvloop_runs(loop)]
    if len(idle) == len(left) == 1:
        found[idle[0]] = left[0], False
    return found


def _may_idle_in_uvloop(thread: Party) -> bool:
    if not thread.frames:
        return False
    top = thread.frames[-1]
    return where(top) == ("threading", "run") or not _RUNS.isdisjoint(top.f_code.co_names)


def _uvloop_runs(loop: object) -> bool:
    return bool(field(sys.modules.get("uvloop.loop"), "Loop").is_running(loop))
