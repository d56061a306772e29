"""Notes when a rank loads a checkpoint, to tell a rerun that resumed from one that began afresh."""

from __future__ import annotations

import os
import sys
import time

from .. import layout, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _note(written_at: float) -> None:
    counters = process.tracker.counters
    counters[layout.LOADED] = max(counters[layout.LOADED], int(written_at))


def _opening(source: Any, mode: str) -> None:
    """Note the modification time of a file that `torch.load` opens.

    Pretrained weights are loaded this way too, and only their age sets them apart from a checkpoint
    of this job.
    """
    if "r" in mode:
        try:
            _note(os.stat(source.fileno() if hasattr(source, "fileno") else source).st_mtime)
        except (OSError, TypeError, ValueError):
            pass  # It is a buffer, or a missing file that torch is about to report.


def _restoring(optimizer: Any, state_dict: Any) -> None:
    if state_dict.get("state"):  # accelerate loads an empty state into every new optimizer.
        _note(time.time())


def watch_torch(torch: Any) -> None:
    """Hook `torch.load` and the restoring of an optimizer's state."""
    observe(torch.serialization, "_open_file_like", _opening)
    observe(sys.modules["torch.optim.optimizer"].Optimizer, "load_state_dict", _restoring)


def watch_sharded(loader: Any) -> None:
    """Hook the loading of a `torch.distributed.checkpoint`."""
    observe(loader, "_load_state_dict", lambda *args, **kwargs: _note(time.time()))
