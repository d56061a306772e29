"""Asks Flight Recorder how many of a rank's NCCL collectives are enqueued and not yet complete.

On NCCL the stack cannot tell, since a call returns at once. Gloo's status is not used: its
threads finish calls out of order, so the last completed number may be any of them.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BUFFER_SIZES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")  # before 2.8, and since
_BLOCKING_WAITS = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class NcclGroup:
    """An NCCL group: its recorder, and its row in that recorder's status."""

    def __init__(self, recorder: str, row: int | None) -> None:
        self.recorder, self.row = recorder, row
        self.messages = False  # Sends and receives put numbers of their own into the row.


nccl_groups: dict[int, NcclGroup] = {}  # by channel
# Since torch 2.16 a hook feeds the recorder, and a group's row is the number of its hook.
_hooked: dict[str, int] = {}
_hooks = 0


def hook_attached(handle: Any, *args: Any) -> None:
    global _hooks
    _hooked[str(handle.group_name)], _hooks = _hooks, _hooks + 1


def release(torch: Any) -> tuple[int, int]:
    major, minor, *_ = str(torch.__version__).split(".")
    return int(major), int("".join(filter(str.isdecimal, minor[:2])))


def turn_on(torch: Any) -> None:
    """Before 2.11 the recorder is off unless asked for. A size that the user has set stands."""
    if release(torch) < (2, 11) and not any(name in os.environ for name in _BUFFER_SIZES):
        os.environ[_BUFFER_SIZES[release(torch) >= (2, 8)]] = "2000"


def add_group(channel: int, group_name: str, backend: Any) -> None:
    recorder = str(backend.name()) if hasattr(backend, "name") else "nccl"
    row = getattr(backend, "uid", None) if recorder == "nccl" else _hooked.get(group_name)
    nccl_groups.setdefault(channel, NcclGroup(recorder, row))


def outstanding() -> dict[int, int | None]:
    """By channel. None is unknown."""
    # In blocking-wait mode the status is not updated, and the stack tells.
    if any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAITS):
        return {}
    groups = dict(nccl_groups)
    status = {name: _status(name) for name in {group.recorder for group in groups.values()}}
    return {
        channel: count(status[group.recorder].get(str(group.row)), group)
        for channel, group in groups.items()
    }


def count(row: dict[str, Any] | None, group: NcclGroup) -> int | None:
    """At most this many: a coalesced batch or a captured call has a number too."""
    legacy = group.recorder == "nccl"
    if row is None or (group.messages and not legacy):  # There a batch is complete once issued.
        return None
    enqueued, completed = (int(row[f"last_{end}_collective"]) for end in ("enqueued", "completed"))
    if enqueued == completed:
        return 0
    if group.messages or completed > enqueued:
        return None
    return enqueued - max(completed, 0 if legacy else -1)  # The first call is 1, or else 0.


def _status(recorder: str) -> dict[str, Any]:
    try:
        status = sys.modules["pickle"].loads(dump(recorder, entries=False))["pg_status"]
    except (AttributeError, KeyError, TypeError):
        return {}  # Before torch 2.5 there is none.
    return {str(row): values for row, values in status.items()}


def dump(recorder: str, entries: bool) -> bytes:
    """With `entries` it holds the GIL for tens of milliseconds, so never of a healthy rank.

    Their stacks are left out: to name the frames, torch would import Inductor in this thread.
    """
    torch = sys.modules["torch"]
    c10d = torch._C._distributed_c10d
    if recorder == "nccl":
        return bytes(c10d._dump_nccl_trace(entries, False, False))  # a TypeError in torch 2.3
    try:
        return bytes(c10d._dump_fr_trace(entries, False, False, backend=recorder))
    except TypeError:  # one recorder for all the other backends
        return bytes(c10d._dump_fr_trace(entries, False, False))
