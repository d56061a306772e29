"""Keeps the hook's cost within a budget, by handing frequent operators over to Flight Recorder.

The rank looks at its cost at the end of a step. If it is over the budget, a poller is put on trial.
If it is still over at the next look, and the poller has counted as the hook does, the frequent
operators lose their kernels.
"""

from __future__ import annotations

import _thread
import os
import sys
from time import monotonic

from .. import discovery, flight, recorded
from . import dispatcher
from .collectives import RARE
from .polling import TorchPoller

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..rank import RankAgent
    from .collectives import CollectiveRecorder

MAX_CALLS_PER_S = 200
MAX_SHARE = 0.01
LOOK_EVERY_S = 1.5
_FREQUENT_PER_S = 10
_FIRST_CALL_S = 5.0  # How long the hook waits for a new group's first call.
# The hook can time only its own code. torch takes about as long again to call it.
_DISPATCH_FACTOR = 2


class Budget:
    """Decides which operators stay hooked, for `--collectives auto`."""

    def __init__(self, c10d: Any, rank: RankAgent, hook: CollectiveRecorder) -> None:
        self._c10d, self._rank, self._hook = c10d, rank, hook
        self._since: float | None = None
        self._group_made_at = 0.0
        self._hook_s = self._total_s = 0.0  # The hook's time and the job's, over all looks.
        self._obstacle: str | None = None  # At the last look that was over the budget.
        self._misnumbered = False  # Whether torch has ever counted otherwise than the hook.

    def group_made(self) -> None:
        """Hook everything again, since a group's first call can hang before Flight Recorder."""
        self._group_made_at, self._since = monotonic(), None
        if self._rank.poller is not None and dispatcher.quiet_moment() is not None:
            self._hook.install()

    def stepped(self) -> None:
        """Compare the hook's cost with the budget, if it is time to."""
        now = monotonic()
        if self._since is not None and now - self._since < LOOK_EVERY_S:
            return
        since, self._since = self._since, now
        calls, call_s = self._hook.take_tally()
        if since is None or now <= since:
            return
        rates = {name: count / (now - since) for name, count in calls.items()}
        rate = sum(rates.values())
        share = rate * call_s * _DISPATCH_FACTOR
        self._hook_s += share * (now - since)
        self._total_s += now - since
        if rate > MAX_CALLS_PER_S and share > MAX_SHARE:
            self._obstacle = self._hand_over(rates, now)
        elif self._rank.poller is None:
            self._hook.poller = None
        self._publish_cost()

    def _publish_cost(self) -> None:
        """Tell the hook's share of all steps so far, if an obstacle has kept it over the budget."""
        share, cost = min(self._hook_s / self._total_s, 1.0), None
        if self._obstacle is not None and share > MAX_SHARE:
            cost = (round(share, 2), self._obstacle)
        if cost != self._rank.over_budget:
            self._rank.over_budget = cost
            self._rank.publish()

    def _lasting_obstacle(self) -> str | None:
        """Return why Flight Recorder cannot take over any of this job's calls, if it cannot."""
        poller = self._hook.poller
        if poller is not None:
            poller.poll(self._rank)
            self._misnumbered |= not poller.agrees
        if not _has_recorder(self._c10d):
            return "recorder"
        if flight.nccl_groups and discovery.wants_start_events():
            return "timing"
        batched = any(group.queue.batches_collectives for group in [*flight.nccl_groups.values()])
        return "numbering" if batched or self._misnumbered else None

    def _hand_over(self, rates: dict[str, float], now: float) -> str | None:
        """Take the next step towards unhooking frequent operators, or return what prevents it."""
        rank, hook = self._rank, self._hook
        if obstacle := self._lasting_obstacle():
            if rank.poller is None:
                hook.poller = None  # A trial adds to the cost of every call.
            return obstacle
        frequent = {name for name, rate in rates.items() if rate >= _FREQUENT_PER_S}
        names = [name for name in hook.removable() if name in frequent]
        if not names:
            return "threads" if frequent.difference(RARE) & hook.pinned else "kinds"
        moment = dispatcher.quiet_moment()
        if moment is None or _thread.get_ident() != rank.endpoint.main_thread:
            return "threads"
        poller = hook.poller
        if poller is None:
            hook.poller = TorchPoller(self._c10d, alone=False)
            return None
        unused = any(not counter.seen for counter in poller.counters.values())
        if not (unused and now - self._group_made_at < _FIRST_CALL_S):
            rank.poller = poller
            rank.recorded = rank.recorded or recorded.RecorderReader(rank)
            hook.remove(names, moment)
            rank.unhooked = sorted({*rank.unhooked, *hook.unhooked()})
            rank.publish()
        return None


def _has_recorder(c10d: Any) -> bool:
    """Return whether Flight Recorder is on for all groups, in a torch that lets kernels go."""
    torch = sys.modules["torch"]
    backends = {
        pair.rpartition(":")[2]
        for config in list(c10d._world.pg_backend_config.values())
        for pair in config.split(",")
    }
    default = "2000" if flight.release(torch) >= (2, 11) else "0"
    size = os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", default)
    size = os.environ.get("TORCH_FR_BUFFER_SIZE", size).strip()
    known = backends <= {"gloo", "nccl", "nccl2", "fake"}
    readable = size.isdecimal() and 0 < int(size) <= recorded.MAX_ENTRIES
    # With DETAIL, a rank waits in torch's own check of a call, before that call is counted.
    checked = c10d.get_debug_level() == c10d.DebugLevel.DETAIL
    return (
        known and readable and recorded.keeps_events() and not checked and dispatcher.can_remove()
    )
