"""Follows what changes an NCCL group's queue outside the dispatcher: batches and start events."""

from __future__ import annotations

import _thread

from .. import flight, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_submitting: dict[int, str] = {}  # The name of the group whose batch a thread submits, by thread.


def _opened(handle: Any, *args: Any, **kwargs: Any) -> None:
    name = str(handle.group_name)
    if process.rank is not None:
        process.rank.count_calls()
    flight.options_of(name).batching = True  # The group's first call may be in this batch.
    if name in flight.nccl_groups:
        flight.nccl_groups[name].queue.open_batch()


def _submitted(handle: Any, *args: Any, **kwargs: Any) -> None:
    name = _submitting[_thread.get_ident()] = str(handle.group_name)
    if process.rank is not None:
        process.rank.count_calls()
    if name in flight.nccl_groups:
        flight.nccl_groups[name].queue.submit_batch()


def _closed(*args: Any, **kwargs: Any) -> None:
    name = _submitting.pop(_thread.get_ident(), "")
    flight.options_of(name).batching = False
    if name in flight.nccl_groups:
        flight.nccl_groups[name].queue.close_batch()


def _timing_enabled(handle: Any) -> None:
    flight.options_of(str(handle.group_name)).timed = True


def watch_batches(process_group: Any) -> None:
    """Hook the methods of torch's class `ProcessGroup`."""
    observe(process_group, "_start_coalescing", after=_opened)
    observe(process_group, "_end_coalescing", _submitted, _closed, _closed)
    observe(process_group, "_enable_collectives_timing", after=_timing_enabled)
