"""Asks torch's Flight Recorder how far a rank's NCCL calls have come.

An NCCL call returns as soon as it is enqueued, so the stack does not show whether a rank waits.
Gloo's status is not used: its threads finish calls out of order, so the number of the last
completed call says nothing about the others.
"""

from __future__ import annotations

import os
import sys

from .queues import CallQueue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .queues import Row, Status

# The variable's name before torch 2.8, and its name since.
_BUFFER_SIZES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
LEGACY = "nccl"  # The recorder of `ProcessGroupNCCL`. From torch 2.16 the default is "nccl2".


def recorder_of(backend: Any) -> str:
    """Return the name of the Flight Recorder that a backend writes to."""
    return str(backend.name()) if hasattr(backend, "name") else LEGACY


def is_on(name: str) -> bool:
    """Return whether torch takes its variable `TORCH_NCCL_<name>` to be true.

    As in torch's `getCvarBool`, the older name without `TORCH_` counts only if the newer is unset.
    """
    value = os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", ""))
    return value.lower() in ("y", "yes", "1", "t", "true")


class GroupOptions:
    """What is set for a group. torch reads its variables once, as it makes the group."""

    def __init__(self) -> None:
        # In blocking-wait mode torch does not update the status, but the stack shows the wait.
        self.blocking = is_on("BLOCKING_WAIT")
        self.timed = is_on("ENABLE_TIMING") or is_on("DESYNC_DEBUG")
        self.row: int | None = None  # Its key in `pg_status`, if a hook feeds the recorder.
        self.batching = False  # Whether a batch is open.


class NcclGroup:
    """An NCCL group's queue of calls, and where to find its status."""

    def __init__(self, queue: CallQueue, backend: Any, options: GroupOptions) -> None:
        self.queue, self.options = queue, options
        self.recorder = recorder_of(backend)
        self.row = getattr(backend, "uid", None) if self.recorder == LEGACY else options.row
        self._count = getattr(backend, "_get_sequence_number_for_group", lambda: None)

    def reject(self, channel: int) -> None:
        """Note that torch has rejected the call on `channel` in which the host stands."""
        self.queue.reject(channel, self._count())

    def rows(self, statuses: dict[str, Status]) -> list[Row]:
        """Return how far each of its channels has come, given its recorder's status rows."""
        queue, status = self.queue, statuses.get(str(self.row))
        if self.options.blocking:
            return queue.rows(None)
        if self.recorder != LEGACY:
            return self._hooked_rows(status)
        if status is not None and status[1] > 0:
            self.options.timed = True
        queue.infer_connecting(status)
        return queue.rows(status)

    def _hooked_rows(self, status: Status | None) -> list[Row]:
        """Read the newer recorder, which has no start events, and numbers calls from 0.

        A call gets its number as it begins. So does one on the group's other backend, as with
        "cpu:gloo,cuda:nccl". From then on, the status shows only whether all calls have finished.
        """
        queue = self.queue
        rows = queue.rows(None)
        # It marks the calls of a batch complete as soon as they are issued.
        if status is None or queue.batched or queue.captured or queue.lost:
            return rows
        count, numbered, completed = queue.issued[queue.channel], status[0] + 1, status[2] + 1
        if len(queue.issued) > 1 or not (numbered == count or count < numbered == completed):
            return rows
        unfinished = max(numbered - completed, queue.inside is not None)
        return [(queue.channel, count, count - unfinished, None)]


nccl_groups: dict[str, NcclGroup] = {}  # By name.
by_channel: dict[int, NcclGroup] = {}  # It includes the channels of messages.
_options: dict[str, GroupOptions] = {}  # By the group's name.
_hooks_attached = 0


def options_of(name: str) -> GroupOptions:
    """Return the options of a group. The first call for a group reads torch's variables."""
    if name not in _options:
        _options[name] = GroupOptions()
    return _options[name]


def hook_attached(handle: Any, *args: Any, **kwargs: Any) -> None:
    """Note a group's row. Since torch 2.16 that is the number of its recorder hook."""
    global _hooks_attached
    options_of(str(handle.group_name)).row = _hooks_attached
    _hooks_attached += 1


def release(torch: Any) -> tuple[int, int]:
    """Return torch's major and minor version."""
    major, minor, *_ = str(torch.__version__).split(".")
    return int(major), int("".join(filter(str.isdecimal, minor[:2])))


def turn_on(torch: Any) -> None:
    """Enable Flight Recorder before torch 2.11, where it is off, unless the user set its size.

    Also have NCCL name its threads, so that the relay can tell their spinning from work.
    """
    os.environ.setdefault("NCCL_SET_THREAD_NAME", "1")
    if release(torch) < (2, 11) and not any(name in os.environ for name in _BUFFER_SIZES):
        os.environ[_BUFFER_SIZES[release(torch) >= (2, 8)]] = "2000"


def buffer_size() -> int:
    """Return how many calls each Flight Recorder keeps, if it is on."""
    sizes = (os.environ.get(name, "").strip() for name in reversed(_BUFFER_SIZES))
    return next((int(size) for size in sizes if size.isdecimal()), 2000)


def add_group(channel: int, name: str, backend: Any, eager: bool = False) -> None:
    """Follow an NCCL group's calls. `eager` says that its messages share its communicator."""
    if name not in nccl_groups:
        options = options_of(name)
        queue = CallQueue(channel, options.timed, eager)
        if options.batching:
            queue.open_batch()
        nccl_groups[name] = by_channel[channel] = NcclGroup(queue, backend, options)


def add_pair(group_channel: int, channel: int, peer: int) -> None:
    """Follow the messages to or from `peer`, if their group is an NCCL group."""
    group = by_channel.get(group_channel)
    if group is not None:
        # Before torch 2.7, messages and batches were numbered in other ways.
        group.queue.lost |= not channel or release(sys.modules["torch"]) < (2, 7)
        if channel:
            group.queue.add_pair(channel, peer)
            by_channel[channel] = group


def forget(name: str | None = None) -> None:
    """Stop following a destroyed group, or all groups, since a name may be used again."""
    for gone in [*_options] if name is None else [name]:
        _options.pop(gone, None)
        group = nccl_groups.pop(gone, None)
        for channel in group.queue.issued if group else ():
            by_channel.pop(channel, None)


def read() -> tuple[list[Row], tuple[int, int] | None]:
    """Return how far each NCCL channel has come, and the call in which the host stands.

    Raises RuntimeError if the job enters or leaves a call meanwhile.
    """
    groups = list(nccl_groups.values())
    before = [(group.queue.inside, *group.queue.issued.values()) for group in groups]
    found = {name: statuses(name) for name in {group.recorder for group in groups}}
    rows = [row for group in groups for row in group.rows(found[group.recorder])]
    for group, mark in zip(groups, before):
        if mark != (group.queue.inside, *group.queue.issued.values()):
            raise RuntimeError("the status is older than the queue")
    return rows, next(filter(None, (group.queue.blocked_in for group in groups)), None)


def statuses(recorder: str) -> dict[str, Status]:
    """Return the numbers of each group's last enqueued, started and completed call, by its row."""
    try:
        status = sys.modules["pickle"].loads(dump(recorder, entries=False))["pg_status"]
    except (AttributeError, KeyError, TypeError):
        return {}  # There is no status before torch 2.5.
    return {
        str(row): (
            int(numbers["last_enqueued_collective"]),
            int(numbers.get("last_started_collective", -1)),
            int(numbers["last_completed_collective"]),
        )
        for row, numbers in status.items()
    }


def dump(recorder: str, entries: bool, stacks: bool = False) -> bytes:
    """Return a recorder's pickled state, with its list of calls if `entries` is true.

    Listing the calls holds the GIL for tens of milliseconds, and naming the frames of their
    `stacks` can import Inductor. So leave both to `recorded`.
    """
    torch = sys.modules["torch"]
    c10d = torch._C._distributed_c10d
    if recorder == LEGACY:
        # This raises TypeError in torch 2.3.
        return bytes(c10d._dump_nccl_trace(entries, stacks, False))
    try:
        return bytes(c10d._dump_fr_trace(entries, stacks, False, backend=recorder))
    except TypeError:  # In this release, all other backends share one recorder.
        return bytes(c10d._dump_fr_trace(entries, stacks, False))
