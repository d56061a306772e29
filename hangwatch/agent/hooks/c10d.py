"""Reads from torch the members, backend and timeout of a process group, and the rank's GPU."""

from __future__ import annotations

import sys

from .. import flight
from ..rank import GroupChannels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..rank import RankAgent


def describe(rank: RankAgent, c10d: Any, handle: Any, device: Any) -> GroupChannels:
    """Define the channels of torch's process group `handle`, for tensors on `device`."""
    name = str(handle.group_name)
    places = c10d._world.pg_group_ranks.get(handle, {})
    label = str(getattr(handle, "group_desc", "undefined"))
    label = {"default_pg": "default", "undefined": name}.get(label, label)
    label = "default" if handle is c10d.GroupMember.WORLD else label
    backend, timeout_s = backends_of(c10d, handle).get(device.type, ""), None
    try:
        worker = handle._get_backend(device)
    except (AttributeError, RuntimeError):
        worker = None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around the real backend.
    worker = getattr(worker, "wrapped_pg", worker)
    if hasattr(getattr(worker, "options", None), "_timeout"):
        timeout_s = worker.options._timeout.total_seconds()
    on_nccl = backend.startswith("nccl")
    if on_nccl:  # What the user calls "nccl" is one of two backends, depending on the release.
        backend = "nccl" if flight.recorder_of(worker) == "nccl" else "nccl2"
    group = GroupChannels(rank, name, sorted(places, key=places.get), label, backend, timeout_s)
    if on_nccl and group.channel:
        # From torch 2.9, a group that was connected at once makes no communicators for pairs.
        bound = getattr(handle, "bound_device_id", None) is not None
        eager = bound and flight.release(sys.modules["torch"]) >= (2, 9)
        flight.add_group(group.channel, name, worker, eager)
    return group


def backends_of(c10d: Any, handle: Any) -> dict[str, str]:
    """Return the names of a group's backends, by device type."""
    try:
        config = str(c10d.get_backend_config(handle))
    except (RuntimeError, ValueError):
        return {}  # The group was not created through torch.distributed.
    found = dict(pair.rpartition(":")[::2] for pair in config.split(","))
    return dict.fromkeys(("cpu", "cuda"), found[""]) if "" in found else found


def note_gpu(rank: RankAgent, device: Any = None) -> None:
    """Record the UUID of the rank's GPU, once CUDA has been initialised.

    Call it from the job's own thread, since each thread has its own current device. It never
    initialises CUDA itself.
    """
    cuda = sys.modules["torch"].cuda
    if rank.gpu is None and cuda.is_initialized():
        rank.gpu = str(getattr(cuda.get_device_properties(device), "uuid", ""))
        rank.publish()
