"""Makes ranks of the processes that `torch.multiprocessing.spawn` starts.

They get no rank variables, so the parent passes on their number, and each takes its index as its
rank.
"""

from __future__ import annotations

import os

from .. import identity, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIZE_VARIABLE = "_HANGWATCH_SPAWNED"


def _spawning(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> None:
    # Processes that a real rank spawns are its helpers, not ranks.
    rank = process.rank
    os.environ[_SIZE_VARIABLE] = "" if rank and (rank.asked or rank.launched) else str(nprocs)


def _spawned(fn: Any, index: int, *rest: Any) -> None:
    size = identity.number(_SIZE_VARIABLE)
    if size:
        process.become_rank(identity.RankIdentity(f"spawn:{os.getppid()}", index, size))


def watch_spawn(module: Any) -> None:
    """Hook both sides of a spawn: `start_processes` in the parent and `_wrap` in each child."""
    observe(module, "start_processes", _spawning)
    observe(module, "_wrap", _spawned)
