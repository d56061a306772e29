"""Counts the collectives that no hook sees, from torch's own sequence numbers.

Each rank decides for itself which operators it hooks, and when. So a channel's count must come out
the same either way. The hook numbers a collective as torch does, and tells the poller which of
torch's numbers its calls have taken. Every other number is an unhooked collective.
"""

from __future__ import annotations

import _thread
import sys

from .. import flight, process
from ..safety import observe
from . import c10d as c10d_info
from . import graphs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..rank import GroupChannels, RankAgent


class Counter:
    """torch's count of the calls on one backend of one group."""

    def __init__(self, handle: Any, device: Any, backend: str) -> None:
        self.handle, self.device, self.backend = handle, device, backend
        self.name = str(handle.group_name)
        worker = handle._get_backend(device)
        self.read = getattr(worker, "wrapped_pg", worker)._get_sequence_number_for_group
        self.seen = 0  # The last of torch's numbers that is accounted for.
        self.hooked_calls = 0  # Those in progress, which have yet to account for their numbers.
        self.channels: GroupChannels | None = None


class TorchPoller:
    """The `CallPoller` for torch.

    It is on trial until it becomes `rank.poller`. It then counts nothing, and only checks that the
    hook and torch agree. `alone` says that no rank ever hooks the operators that this one does not.
    """

    def __init__(self, c10d: Any, alone: bool) -> None:
        self._c10d, self._alone = c10d, alone
        self.counters: dict[tuple[str, str], Counter] = {}  # By the group's name and backend.
        self.agrees = True  # Whether torch has numbered all calls as the hook has.
        self._blind: set[str] = set()  # The groups whose messages no hook has seen.
        self._lock = _thread.RLock()  # A signal handler may make a call in the middle of another.
        self.forget_groups()
        for counter in () if alone else self.counters.values():
            counter.seen = counter.read()

    def do_without_hook(self) -> None:
        """Notice the calls that take numbers on some ranks only, where no kernel can be used."""

        def message(handle: Any, *args: Any, **kwargs: Any) -> None:
            self._blind.add(handle.group_name)
            process.tracker.progress()

        for name in ("send", "recv", "recv_anysource", "monitored_barrier"):
            observe(self._c10d.ProcessGroup, name, message)

    def forget_groups(self) -> None:
        """Find the groups again, after one has been made or changed."""
        found: dict[tuple[str, str], Counter] = {}
        for handle in list(self._c10d._world.pg_map) if self._c10d.is_initialized() else ():
            for device, backend in c10d_info.backends_of(self._c10d, handle).items():
                key = _key(str(handle.group_name), backend)
                counter = self.counters.get(key)
                try:
                    if counter is None or counter.handle is not handle:
                        counter = Counter(handle, sys.modules["torch"].device(device), backend)
                        counter.read()
                except (AttributeError, RuntimeError):
                    self.agrees &= backend == "fake"  # It keeps no count.
                    continue
                counter.channels = None
                found.setdefault(key, counter)
        self.counters = found

    def release(self, rank: RankAgent, name: str | None) -> None:
        """Take the last count of a group that is being destroyed, or of all, and let go of it."""
        with self._lock:
            self.poll(rank)
            self.counters = {k: c for k, c in self.counters.items() if name not in (None, c.name)}

    def poll(self, rank: RankAgent) -> None:
        """Add to the journal the collectives that have gone unhooked since the last poll."""
        with self._lock:
            for counter in self.counters.values():
                number = counter.read()
                if number > counter.seen and not counter.hooked_calls:
                    calls, counter.seen = number - counter.seen, number
                    if rank.poller is self:
                        self._count(rank, counter, calls)
                    else:
                        self.agrees = False

    def _count(self, rank: RankAgent, counter: Counter, calls: int) -> None:
        channel = self._channel(rank, counter)
        if not channel:
            return
        blind = counter.name in self._blind
        # The hook counts each collective of a batch, and torch only the batch.
        batched = not self._alone and flight.options_of(counter.name).batching
        if blind or batched or graphs.capturing:
            rank.journal.distrust(channel)
        nccl = flight.by_channel.get(channel)
        if nccl is not None:
            # A group that has the name and members of a destroyed one continues its channel.
            nccl.queue.issued[channel] = rank.journal.issued(channel)
            nccl.queue.lost |= blind
            nccl.queue.captured |= graphs.capturing
            nccl.queue.catch_up(calls)
        rank.journal.skip(channel, calls)

    def _channel(self, rank: RankAgent, counter: Counter) -> int:
        channels = counter.channels
        if channels is None:
            channels = c10d_info.describe(rank, self._c10d, counter.handle, counter.device)
            counter.channels = channels
        return channels.channel

    def enter(self, group: GroupChannels, message: bool) -> Counter | None:
        """Note that a hooked call goes to torch. Return what to pass to `leave`, if anything."""
        counter = self.counters.get(_key(group.name, group.backend))
        if counter is None or (message and group.backend == "nccl"):
            return None  # NCCL numbers its messages apart.
        with self._lock:
            counter.hooked_calls += 1
        return counter

    def leave(self, rank: RankAgent, counter: Counter, calls: int | None) -> None:
        """Account for the numbers of a hooked call, which the hook has counted as `calls`.

        That is 0 for a message, and None for a call that may have taken any number of them.
        """
        with self._lock:
            counter.hooked_calls -= 1
            taken = counter.read() - counter.seen
            counter.seen += min(taken, 1) if calls == 0 else taken
            if calls and taken != calls:
                self.agrees = False
                # It was part of a batch, or another thread has made a call meanwhile.
                if rank.poller is self and self._channel(rank, counter):
                    rank.journal.distrust(self._channel(rank, counter))

    def anchors(self) -> list[tuple[int, str, str, int]]:
        """Return each used group's channel, name and recorder, and torch's number at the last poll.

        That number belongs to the channel's last call, or on gloo to a message that followed it.
        """
        found, rank = [], process.rank
        for counter in self.counters.values():
            if rank is not None and counter.seen and (channel := self._channel(rank, counter)):
                nccl = flight.by_channel.get(channel)
                recorder = counter.backend if nccl is None else nccl.recorder
                found.append((channel, counter.name, recorder, counter.seen))
        return found


def _key(name: str, backend: str) -> tuple[str, str]:
    return name, "nccl" if backend.startswith("nccl") else backend
