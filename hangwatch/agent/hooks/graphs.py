"""Follows the capture and replay of CUDA graphs.

A collective does not run when it is captured, and no other hook sees it when it is replayed.
"""

from __future__ import annotations

from .. import layout, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

capturing = False


def _begin(*args: Any, **kwargs: Any) -> None:
    global capturing
    if process.rank is not None:
        process.rank.count_calls()
    capturing = True


def _end(*args: Any, **kwargs: Any) -> None:
    global capturing
    if process.rank is not None:
        process.rank.count_calls()
    capturing = False


def _replayed(*args: Any, **kwargs: Any) -> None:
    process.tracker.counters[layout.REPLAYS] += 1
    process.tracker.progress()


def watch_graphs(torch: Any) -> None:
    """Keep `capturing` up to date, and count each replay, which is also progress."""
    neutral = getattr(getattr(torch, "accelerator", None), "Graph", None)
    for graph in (getattr(torch.cuda, "CUDAGraph", None), neutral):
        observe(graph, "capture_begin", _begin, failed=_end)
        observe(graph, "capture_end", _end)
        observe(graph, "replay", _replayed)
