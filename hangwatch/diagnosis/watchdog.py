"""Recognises the abort by which a backend's watchdog gives up on a call.

The watchdog ends whichever rank times out first, so that abort is no evidence either way. But it
also aborts a rank at once when that rank's own GPU reports an error, and any other code can call
abort() too. In those cases the rank is the cause.
"""

import signal

from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Channel, Ending, RankState, Snapshot

# An abort that comes sooner than this after the calls stopped is not for a timeout. The group's own
# timeout cannot serve here, since a job can shorten it unseen, and a network error needs none.
_AT_ONCE_S = 2.5


class Watchdog:
    """Judges the aborts in one snapshot. `graph` counts the dead ranks as waiters."""

    def __init__(self, snapshot: Snapshot, graph: Graph) -> None:
        self._states, self._graph = snapshot.ranks, graph
        self._overdue_s: dict[str, float] = {}

    def gave_up(self, rank: int, ending: Ending) -> bool:
        """Return whether the rank may have been aborted only because a call did not finish."""
        if ending.signal != signal.SIGABRT or ending.error is not None or ending.thread == "python":
            return False
        state = self._states[rank]
        channels = [c for c in self._pending(state, ending) if c.traits.has_watchdog]
        if ending.how != "signal" or state.beat.call_age_s is None:
            return bool(channels)  # The time of the abort or of the calls is unknown.
        return any(self._overdue_for_s(channel) >= ending.age_s for channel in channels)

    def _pending(self, state: RankState, ending: Ending) -> list[Channel]:
        """Return the channels on which the rank had, or may have had, an unfinished call."""
        rank, channels = state.beat.rank, [count.channel for count in state.beat.counts]
        known = [wait.channel for wait in self._graph.of.get(rank, ())]
        known += [channel for channel in channels if state.outstanding.get(channel.key)]
        unknown = [c for c in channels if state.outstanding.get(c.key) is None]
        if known or (ending.how == "signal" and not self._graph.on([rank])):
            return known + unknown
        # It had left its script, or it is the one that the others wait for. But its host may only
        # have waited for an earlier call, if that has had the time to time out.
        waited_s = (state.beat.call_age_s or 0.0) - ending.age_s if ending.how == "signal" else 0.0
        return [c for c in unknown if waited_s >= (c.timeout_s or float("inf")) - _AT_ONCE_S]

    def _overdue_for_s(self, channel: Channel) -> float:
        """Return for how long the watchdog has had reason to give up on the channel.

        All members count, since the watchdog frees its own rank before the abort, and that rank may
        then make a few more calls.
        """
        if channel.key not in self._overdue_s:
            members = (self._states[rank] for rank in channel.members if rank in self._states)
            self._overdue_s[channel.key] = max(
                (_overdue_for_s(one, channel) for one in members), default=0.0
            )
        return self._overdue_s[channel.key]


def _overdue_for_s(state: RankState, channel: Channel) -> float:
    """A member with nothing pending may only be at work, until the group's timeout has passed."""
    patience_s = _AT_ONCE_S
    if state.outstanding.get(channel.key) == 0:
        patience_s = channel.timeout_s or float("inf")
    return (state.beat.call_age_s or 0.0) - patience_s
