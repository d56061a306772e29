"""`torch.multiprocessing.spawn` gives its ranks no variables, so they are claimed as they begin."""

from __future__ import annotations

import os

from .. import identity, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIZE_VARIABLE = "_HANGWATCH_SPAWNED"


def _spawning(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> None:
    # Where a rank spawns helpers, they are its children.
    rank = process.rank
    os.environ[_SIZE_VARIABLE] = "" if rank and (rank.asked or rank.launched) else str(nprocs)


def _spawned(fn: Any, index: int, *rest: Any) -> None:
    size = identity.number(_SIZE_VARIABLE)
    if size:
        process.become_rank(identity.RankIdentity(f"spawn:{os.getppid()}", index, size))


def watch_spawn(module: Any) -> None:
    observe(module, "start_processes", _spawning)
    observe(module, "_wrap", _spawned)
