"""Notes when a rank reads a checkpoint, so that a rerun which starts from nothing can be told."""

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
    """Pretrained weights are read this way too, so it is the file's age that counts."""
    if "r" in mode:
        try:
            _note(os.stat(source.fileno() if hasattr(source, "fileno") else source).st_mtime)
        except (OSError, TypeError, ValueError):
            pass  # a buffer, or a file whose absence torch is about to report


def _restoring(optimizer: Any, state_dict: Any) -> None:
    if state_dict.get("state"):  # accelerate loads an empty state into every new optimizer
        _note(time.time())


def watch_torch(torch: Any) -> None:
    observe(torch.serialization, "_open_file_like", _opening)
    observe(sys.modules["torch.optim.optimizer"].Optimizer, "load_state_dict", _restoring)


def watch_sharded(loader: Any) -> None:
    observe(loader, "_load_state_dict", lambda *args, **kwargs: _note(time.time()))
