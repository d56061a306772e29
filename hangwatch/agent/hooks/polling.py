"""Follows torch's collectives by polling, where the kernel in `collectives` is not used.

The counts come from torch's own sequence numbers, so no code of the agent runs in a collective. The
calls themselves are read from Flight Recorder, and only once the job has stalled.
"""

from __future__ import annotations

import sys

from .. import flight, process
from ..safety import observe
from . import c10d as c10d_info
from . import graphs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..rank import GroupChannels, RankAgent


class TorchPoller:
    """The `CallPoller` for torch."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._groups: dict[str, GroupChannels] = {}
        self._with_messages: set[str] = set()
        for name in ("send", "recv", "recv_anysource"):
            observe(c10d.ProcessGroup, name, self._message)

    def _message(self, handle: Any, *args: Any, **kwargs: Any) -> None:
        """Note a send or receive, after which a group's count can differ between healthy ranks."""
        self._with_messages.add(handle.group_name)
        process.tracker.progress()

    def forget_groups(self) -> None:
        self._groups = {}

    def poll(self, rank: RankAgent) -> None:
        """Copy each group's count of collectives into the journal."""
        groups = self._groups
        for handle in list(self._c10d._world.pg_map):
            try:
                issued = handle._get_sequence_number_for_group()
            except RuntimeError:
                continue  # Its backend keeps no count.
            if issued and handle.group_name not in groups:
                on_gpu = (
                    c10d_info.backends_of(self._c10d, handle).get("cuda", "").startswith("nccl")
                )
                device = sys.modules["torch"].device("cuda" if on_gpu else "cpu")
                groups[handle.group_name] = c10d_info.describe(rank, self._c10d, handle, device)
            group = groups.get(handle.group_name)
            if group is not None and group.channel:
                if group.name in self._with_messages:
                    rank.journal.distrust(group.channel)
                rank.journal.set_count(group.channel, issued)
                nccl = flight.by_channel.get(group.channel)
                if nccl is not None:
                    nccl.polled = True
                    nccl.queue.lost |= group.name in self._with_messages
                    nccl.queue.captured = graphs.has_captured
                    nccl.queue.catch_up(issued)

    def dumps(self) -> list[bytes]:
        """Return a full dump from each Flight Recorder that the rank's groups use."""
        recorders = {g.backend for g in self._groups.values() if g.channel not in flight.by_channel}
        found = []
        for recorder in recorders | {group.recorder for group in flight.nccl_groups.values()}:
            try:
                found.append(flight.dump(recorder, entries=True))
            except (AttributeError, RuntimeError, TypeError):
                continue  # Before torch 2.8, gloo has no recorder.
        return found
