"""Follows the creation and destruction of torch's process groups.

A rendezvous can hang like a collective, so each is recorded as a call.
"""

from __future__ import annotations

import os
import sys

from .. import callers, discovery, flight, identity, layout, process
from ..recorded import RecorderReader
from ..safety import module_attribute, observe, warn
from . import batches, failures, subgroups
from .budget import Budget
from .collectives import RARE, CollectiveRecorder
from .polling import TorchPoller

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..rank import RankAgent

OLDEST, NEWEST = (2, 3), (2, 16)  # The releases of torch on which the kernel has been tested.


def _url_parameter(url: str, name: str) -> int | None:
    """Return a number from an init_method such as tcp://host:1234?rank=0&world_size=2."""
    for pair in url.partition("?")[2].split("&"):
        key, _, value = pair.partition("=")
        if key == name and value.isdecimal():
            return int(value)
    return None


class _GroupHooks:
    """The observers of torch's functions for groups. Their arguments mirror torch's."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._recorder = CollectiveRecorder(c10d)
        self._initialising = 0  # The channel of the rendezvous in progress, or 0.
        self._asked: tuple[str, int, int] | None = None  # Its address, rank and size, until then.
        self._fake_backend = False
        self._recording: RankAgent | None = None  # The rank whose collectives are recorded.
        self._budget: Budget | None = None

    def _enter(self, key: str, number: int, size: int, timeout_s: float | None) -> None:
        process.find_job(identity.RankIdentity(key, number, size))
        rank = process.become_rank()
        if rank is not None:
            self._initialising = rank.begin_rendezvous(key, number, size, timeout_s)

    def forget_groups(self) -> None:
        self._recorder.forget_groups()
        if process.rank is not None and self._recorder.poller is not None:
            self._recorder.poller.forget_groups()

    def group_made(self) -> None:
        self.forget_groups()
        if process.rank is not None and self._budget is not None:
            self._budget.group_made()

    def _record_collectives(self, rank: RankAgent) -> None:
        """Start recording collectives with the kernel, or by polling if it is not to be used."""
        if self._recording is rank:
            return
        self._recording, self._budget = rank, None
        torch, hook = sys.modules["torch"], self._recorder
        choice = os.environ.get(layout.COLLECTIVES_VARIABLE, "auto")
        cause = hook.poller = None
        if choice != "hook" and not OLDEST <= flight.release(torch) <= NEWEST:
            cause = f"torch {torch.__version__} is unknown to this hangwatch"
        else:
            try:
                hook.install(RARE) if choice == "recorder" else hook.install()
            except Exception as error:
                cause = f"cannot hook the collectives of torch {torch.__version__} ({error!r})"
        if cause is not None or choice == "recorder":
            rank.poller = hook.poller = poller = TorchPoller(self._c10d, alone=True)
            rank.recorded = RecorderReader(rank)
            rank.unhooked = sorted(hook.unhooked())
            rank.publish()
            if cause is not None:
                poller.do_without_hook()
        elif choice == "auto":
            self._budget = Budget(self._c10d, rank, hook)
            rank.tracker.on_step = self._budget.stepped
        if cause and choice != "recorder" and rank.identity and rank.identity.rank == 0:
            warn(f"{cause}, so Flight Recorder is used alone; see --collectives", "torch")

    def init_begins(
        self,
        backend: Any = None,
        init_method: Any = None,
        timeout: Any = None,
        world_size: Any = -1,
        rank: Any = -1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Find the address, rank and size for `init_process_group`, as torch does."""
        self._fake_backend = backend == "fake"  # One process simulates a whole world.
        if self._fake_backend or self._c10d.is_initialized():
            return
        url = str(init_method or "env://")
        if not isinstance(rank, int) or rank < 0:
            rank = _url_parameter(url, "rank")
        if not isinstance(world_size, int) or world_size < 0:
            world_size = _url_parameter(url, "world_size")
        rank = identity.number("RANK") if rank is None else rank
        world_size = identity.number("WORLD_SIZE") if world_size is None else world_size
        if rank is not None and world_size is not None and rank < world_size:
            key = identity.address() if url.startswith("env:") else url.partition("?")[0]
            self._asked = (key, int(rank), int(world_size))
            if not hasattr(self._c10d, "_check_valid_timeout"):
                self.timeout_chosen(timeout)

    def timeout_chosen(self, timeout: Any) -> None:
        """Record the start of the rendezvous, which follows once torch has settled its timeout.

        The default depends on the backend, and on rules for choosing that which vary by release.
        """
        asked, self._asked = self._asked, None
        if asked is not None:
            self._enter(*asked, subgroups.seconds(timeout))

    def init_failed(self) -> None:
        self._asked = None
        if self._initialising and process.rank is not None:
            process.rank.journal.retract(self._initialising)
        self._initialising = 0

    def default_changed(self, group: Any) -> None:
        """Record a completed rendezvous, or the default group's destruction if `group` is None.

        torch sets the default group even when `init_process_group` was reached without its hook.
        """
        self.forget_groups() if group is None else self.group_made()
        if group is None:
            flight.forget()
        if group is None or self._fake_backend:
            return
        self.timeout_chosen(None)
        if not self._initialising:
            self._enter(identity.address(), group.rank(), group.size(), None)
        rank = process.rank
        if rank is not None:
            rank.end_rendezvous(self._initialising, group.rank())
            self._record_collectives(rank)
        self._initialising = 0

    def adopt(self, group: Any) -> None:
        """Take over a default group that was created before `hangwatch.start()` was called."""
        self.default_changed(group)
        if discovery.wants_start_events():
            for handle in self._c10d._world.pg_map:
                try:
                    handle._get_backend(
                        sys.modules["torch"].device("cuda")
                    )._enable_collectives_timing()
                except (AttributeError, RuntimeError):
                    continue  # It is not an NCCL group.
                flight.options_of(str(handle.group_name)).timed = True
        used = [g for g in self._c10d._world.pg_map if g._get_sequence_number_for_group()]
        if used and process.rank is not None and process.rank.poller is None:
            process.rank.journal.counters[layout.BROKEN] = 1
            warn("collectives cannot be matched: call hangwatch.start() before the first one")

    def destroying(self, group: Any = None) -> None:
        """Record that a group is being destroyed or aborted. None means the default group."""
        rank, poller = process.rank, self._recorder.poller
        default = group is None or group is self._c10d.GroupMember.WORLD
        if rank is not None and poller is not None:
            poller.release(rank, None if default else str(getattr(group, "group_name", "")))
        if rank is not None and default:
            rank.exits.group_closed(sys._getframe())
            rank.tracker.counters[layout.CLOSED] = 1
            rank.tracker.progress()
        elif rank is not None and hasattr(group, "group_name"):
            rank.close_group(str(group.group_name))
            flight.forget(str(group.group_name))


def _thread_starts(thread: object, *args: Any, **kwargs: Any) -> None:
    if process.rank is not None:
        callers.note_start(thread, process.rank.code.is_user)


def watch_groups(c10d: Any) -> None:
    """Hook the functions of `torch.distributed.distributed_c10d` that create and end groups."""
    groups = _GroupHooks(c10d)
    observe(c10d, "init_process_group", groups.init_begins, failed=groups.init_failed)
    observe(c10d, "_check_valid_timeout", groups.timeout_chosen)
    observe(c10d, "_update_default_pg", after=groups.default_changed)
    # A new group may reuse an old group's name.
    subgroups.watch_subgroups(c10d, groups.group_made)
    observe(c10d, "destroy_process_group", groups.destroying)
    observe(c10d, "_abort_process_group", groups.destroying)
    observe(c10d, "_set_pg_timeout", after=lambda *_, **__: groups.forget_groups())
    failures.watch_failures(c10d)
    batches.watch_batches(c10d.ProcessGroup)
    observe(module_attribute("threading", "Thread"), "start", _thread_starts)
    # Before torch 2.16 this hook marked a call complete as soon as it was issued. Its rows are
    # found by counting the hooks, which is too late once a group exists.
    if flight.release(sys.modules["torch"]) >= (2, 16) and not c10d.is_initialized():
        observe(getattr(c10d, "FlightRecorderHook", None), "attach", after=flight.hook_attached)
    package = sys.modules["torch.distributed"]
    for name in ("init_process_group", "destroy_process_group", "split_group", "shrink_group"):
        # If torch was imported before the agent, the package still has the unhooked function.
        if hasattr(package, name):
            setattr(package, name, getattr(c10d, name))
    if c10d.is_initialized():
        groups.adopt(c10d.GroupMember.WORLD)
