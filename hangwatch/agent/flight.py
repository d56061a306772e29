"""Asks torch's Flight Recorder how many of a rank's NCCL collectives are still unfinished.

An NCCL call returns as soon as it is enqueued, so the stack does not show whether a rank waits.
Gloo's status is not used: its threads finish calls out of order, so the number of the last
completed call says nothing about the others.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The variable's name before torch 2.8, and its name since.
_BUFFER_SIZES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
_BLOCKING_WAITS = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class NcclGroup:
    """Where to find an NCCL group's status: the name of its recorder, and its row there."""

    def __init__(self, recorder: str, row: int | None) -> None:
        self.recorder, self.row = recorder, row
        # Whether it has had a send or receive, which disturbs the row's numbers.
        self.messages = False


nccl_groups: dict[int, NcclGroup] = {}  # Keyed by channel.
# Since torch 2.16 each group feeds the recorder through a hook, and its row is the number of that
# hook. This maps group names to those numbers.
_hooked: dict[str, int] = {}
_hooks = 0


def hook_attached(handle: Any, *args: Any) -> None:
    """Note the row of a group to which torch has just attached its recorder hook."""
    global _hooks
    _hooked[str(handle.group_name)], _hooks = _hooks, _hooks + 1


def release(torch: Any) -> tuple[int, int]:
    """Return torch's major and minor version."""
    major, minor, *_ = str(torch.__version__).split(".")
    return int(major), int("".join(filter(str.isdecimal, minor[:2])))


def turn_on(torch: Any) -> None:
    """Enable Flight Recorder before torch 2.11, where it is off, unless the user set its size."""
    if release(torch) < (2, 11) and not any(name in os.environ for name in _BUFFER_SIZES):
        os.environ[_BUFFER_SIZES[release(torch) >= (2, 8)]] = "2000"


def add_group(channel: int, group_name: str, backend: Any) -> None:
    """Include an NCCL group in the results of `outstanding`."""
    recorder = str(backend.name()) if hasattr(backend, "name") else "nccl"
    row = getattr(backend, "uid", None) if recorder == "nccl" else _hooked.get(group_name)
    nccl_groups.setdefault(channel, NcclGroup(recorder, row))


def outstanding() -> dict[int, int | None]:
    """Return the number of unfinished calls on each NCCL channel, or None where it is unknown."""
    # In blocking-wait mode torch does not update the status, but the stack shows the wait.
    if any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAITS):
        return {}
    groups = dict(nccl_groups)
    status = {name: _status(name) for name in {group.recorder for group in groups.values()}}
    return {
        channel: count(status[group.recorder].get(str(group.row)), group)
        for channel, group in groups.items()
    }


def count(row: dict[str, Any] | None, group: NcclGroup) -> int | None:
    """Return an upper bound on a group's unfinished calls from its status row, or None.

    It is only a bound, because coalesced batches and calls captured in a graph are numbered too.
    """
    legacy = group.recorder == "nccl"
    # The newer recorder marks a batch of messages complete as soon as it is issued.
    if row is None or (group.messages and not legacy):
        return None
    enqueued, completed = (int(row[f"last_{end}_collective"]) for end in ("enqueued", "completed"))
    if enqueued == completed:
        return 0
    if group.messages or completed > enqueued:
        return None
    # The older recorder numbers calls from 1, and the newer from 0.
    return enqueued - max(completed, 0 if legacy else -1)


def _status(recorder: str) -> dict[str, Any]:
    try:
        status = sys.modules["pickle"].loads(dump(recorder, entries=False))["pg_status"]
    except (AttributeError, KeyError, TypeError):
        return {}  # There is no status before torch 2.5.
    return {str(row): values for row, values in status.items()}


def dump(recorder: str, entries: bool) -> bytes:
    """Return a recorder's pickled state, with its list of calls if `entries` is true.

    Listing the calls holds the GIL for tens of milliseconds, so never ask that of a healthy rank.
    Their stacks are left out, because torch would import Inductor in this thread to name the
    frames.
    """
    torch = sys.modules["torch"]
    c10d = torch._C._distributed_c10d
    if recorder == "nccl":
        # This raises TypeError in torch 2.3.
        return bytes(c10d._dump_nccl_trace(entries, False, False))
    try:
        return bytes(c10d._dump_fr_trace(entries, False, False, backend=recorder))
    except TypeError:  # In this release, all other backends share one recorder.
        return bytes(c10d._dump_fr_trace(entries, False, False))
