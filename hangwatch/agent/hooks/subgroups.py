"""Records the creation of a group out of an existing one, as a call that its ranks make together.

The ranks that must take part are not always the new group's members. NCCL splits a new communicator
off an old one only if every member of the old one asks for that.
"""

from __future__ import annotations

import sys

from .. import flight, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..rank import RankAgent


def seconds(timeout: Any) -> float | None:
    return float(timeout.total_seconds()) if hasattr(timeout, "total_seconds") else None


class _SubgroupHooks:
    """The observers of torch's functions that make groups. Their arguments mirror torch's."""

    def __init__(self, c10d: Any, made: Callable[[], None]) -> None:
        self._c10d = c10d
        self._made = made
        self._creating = 0  # The channel of the call in progress, or 0.

    def _enter(self, op: str, on: str, ranks: list[int], timeout: Any, ordinal: int = -1) -> None:
        """Record a call that `ranks` make together, in order with their others `on` one group."""
        rank = process.rank
        if rank is not None and rank.identity is not None and rank.identity.rank in ranks:
            self._settle(rank)
            channel = rank.channel("setup", on, ranks, label="new", timeout_s=seconds(timeout))
            rank.journal.issue(channel, rank.site(sys._getframe()), rank.journal.name(op), ordinal)
            self._creating = channel

    def _settle(self, rank: RankAgent | None) -> None:
        if self._creating and rank is not None:
            rank.journal.settle(self._creating)
        self._creating = 0

    def _parent(self, group: Any) -> tuple[str, list[int]]:
        """Return a group's name, which is empty for the default group, and its members in order."""
        default = self._c10d.GroupMember.WORLD
        group = default if group is None else group
        places = self._c10d._world.pg_group_ranks.get(group, {})
        name = "" if group is default or not places else str(group.group_name)
        return name, sorted(places, key=places.get)

    def _splits_default_group(self) -> bool:
        """Return whether torch splits new groups off the default one, as it does with device_id."""
        default = self._c10d.GroupMember.WORLD
        bound = getattr(default, "bound_device_id", None) is not None
        return bound and self._c10d._get_split_source(default) is not None

    def new_begins(
        self,
        size: Any,
        number: Any,
        members: Any,
        backend: Any = None,
        store: Any = None,
        group_name: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        name, timeout = str(group_name), kwargs.get("timeout")
        flight.forget(name)
        flight.options_of(name)
        # torch names a group after the number of groups created so far, and members find each
        # other by that name. Recording it as the call's size reveals ranks that disagree.
        ordinal = int(name) if name.isdecimal() and len(name) < 9 else -1
        on_nccl = "nccl" in str(backend) or backend == "undefined"
        if members and (on_nccl or ordinal >= 0) and self._splits_default_group():
            self._enter("new_group", *self._parent(None), timeout, ordinal)
            if on_nccl or len(members) == self._c10d.get_world_size():
                return
        self._enter("new_group", "", list(members), timeout, ordinal)

    def split_begins(
        self,
        parent_pg: Any = None,
        split_ranks: Any = None,
        timeout: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._enter("split_group", *self._parent(parent_pg), timeout)

    def shrink_begins(
        self, ranks_to_exclude: Any = None, group: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Record a call of `shrink_group`, which only the ranks that stay make."""
        if isinstance(ranks_to_exclude, list):
            name, members = self._parent(group)
            staying = [rank for at, rank in enumerate(members) if at not in ranks_to_exclude]
            self._enter("shrink_group", name, staying, None)

    def over(self, *args: Any, **kwargs: Any) -> None:
        """Record the end of a group's creation, whether or not it succeeded."""
        self._made()
        self._settle(process.rank)


def watch_subgroups(c10d: Any, made: Callable[[], None]) -> None:
    """Hook the functions that make groups. `made` is called after each."""
    hooks = _SubgroupHooks(c10d, made)
    observe(c10d, "_new_process_group_helper", hooks.new_begins, hooks.over, hooks.over)
    observe(c10d, "split_group", hooks.split_begins, hooks.over, hooks.over)
    observe(c10d, "shrink_group", hooks.shrink_begins, hooks.over, hooks.over)
