"""Decides when a world is checked, and keeps the wait-for graph from one check to the next.

A check of a small world costs almost nothing, and happens on every tick. A check of a very large
world takes seconds, so there checks are spaced out, and stacks are requested before the deadline.
When such a world stalls, its one check waits until the nodes have said so.
"""

import math
from collections.abc import Iterable, Mapping

from hangwatch.coordinator.core.focus import SMALL_WORLD, recent_dissenters
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.states import (
    AwaitingDeadline,
    Hung,
    Recovering,
    Running,
    WorldState,
)
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat

# A check is followed by a pause of this many times its cost.
_HEALTHY_PAUSE, _UNCHANGED_PAUSE, _URGENT_PAUSE = 100, 20, 3
_LEAD_S_PER_RANK = 20 / 2**17
_LEAST_LEAD_S, _LONGEST_LEAD_S = 1.0, 20.0
_ONE_SNAPSHOT_QUIET_S, _PRIORITY_S = 10.0, 30.0
_LONGEST_SPREAD_S, _JITTER_S = 10.0, 0.5


class _Spread:
    """Follows how the nodes of a very large world report a stall, one after the other."""

    def __init__(self) -> None:
        self.is_news = False  # Most nodes have gone quiet since the last check.
        self._most = 0  # the most nodes that have been quiet at once in this stall
        self._began_at, self._until = math.inf, -math.inf

    def note(self, quiet: int, nodes: int, keepalive_s: float, now: float) -> None:
        if quiet > self._most:
            self.is_news |= self._most <= nodes / 2 < quiet
            self._most, self._began_at = quiet, min(self._began_at, now)
            next_by = now + keepalive_s + _JITTER_S if quiet < nodes else now
            self._until = min(next_by, self._began_at + _LONGEST_SPREAD_S)
        elif quiet <= self._most / 2 and not self.goes_on(now):
            self.is_news, self._most, self._began_at = False, quiet, math.inf

    def goes_on(self, now: float) -> bool:
        """Return whether more nodes are expected, so that a check would soon be out of date."""
        return now < self._until


class CheckSchedule:
    """The times and the cost of one world's checks."""

    def __init__(self, world: World, nodes: Nodes) -> None:
        self._world, self._nodes = world, nodes
        self.large = world.size > SMALL_WORLD
        lead_s = min(_LEAD_S_PER_RANK * world.size, _LONGEST_LEAD_S)
        # How long before a deadline the stacks are requested. It is 0 unless the world is huge.
        self.lead_s = lead_s if lead_s >= _LEAST_LEAD_S else 0.0
        self.checked_at = self.cost_s = 0.0
        self.deadline_at = math.inf  # if nothing moves until then
        self.graph: Graph | None = None
        self._priority_since = math.inf
        self._spread = _Spread()

    def is_due(self, state: WorldState, proving: bool, now: float) -> bool:
        """Return whether to check the world now. `proving` means that a proof is at hand."""
        spreading = self._is_spreading(now) and not isinstance(state, (Hung, Recovering))
        if self.large and not (self._nodes.quiet or isinstance(state, (Hung, Recovering))):
            return now >= self.checked_at + _HEALTHY_PAUSE * self.cost_s
        if isinstance(state, AwaitingDeadline):
            return now >= self.deadline_at or self._world.changed
        if spreading:  # The deadline of a running world is from before its latest progress.
            return not isinstance(state, Running) and self.checked_at < self.deadline_at <= now
        pause = _URGENT_PAUSE if self._world.changed or proving else _UNCHANGED_PAUSE
        moments = (self.deadline_at - self.lead_s, self.deadline_at)
        passed = any(self.checked_at < moment <= now for moment in moments)
        return passed or self._spread.is_news or now >= self.checked_at + pause * self.cost_s

    def _is_spreading(self, now: float) -> bool:
        if self.lead_s:
            nodes = self._nodes  # The head node may have no ranks, and so never be quiet.
            self._spread.note(len(nodes.quiet), len(nodes.all) - 1, nodes.policy.keepalive_s, now)
        return self._spread.goes_on(now)

    def begin(self, now: float) -> None:
        """Start a check, and drop the graph if it may be out of date."""
        self.checked_at, self.cost_s = now, 0.0
        self.graph = self.reusable_graph
        self._world.changed = self._spread.is_news = False

    @property
    def reusable_graph(self) -> Graph | None:
        """The graph of the last check, if the world is large and no count has changed since."""
        return self.graph if self.large and not self._world.changed else None

    def has_priority(self, now: float) -> bool:
        """Return whether a very large world has just gone quiet, so that audits must wait.

        The priority is limited in time, since one idle process on each node looks the same.
        """
        if not (self._is_mostly_quiet or self._is_spreading(now)):
            self._priority_since = math.inf
            return False
        self._priority_since = min(self._priority_since, now)
        return now - self._priority_since < _PRIORITY_S

    @property
    def _is_mostly_quiet(self) -> bool:
        return bool(self.lead_s) and len(self._nodes.quiet) > len(self._nodes.all) / 2

    def digests_differ(self, graph: Graph, quiet: Iterable[int]) -> bool:
        """Return whether a very large world has stopped just after a call that was not alike.

        That is reason enough to take stacks, without reading the journals first.
        """
        return self._is_mostly_quiet and not set(recent_dissenters(graph)).isdisjoint(quiet)

    def one_snapshot_proves(
        self, beats: Mapping[int, RankHeartbeat], ranks: Iterable[int], now: float
    ) -> bool:
        """Return whether one snapshot is proof enough.

        It is if the world is very large, and these ranks stalled well before the request.
        """
        since_request_s = now - self.checked_at + self._nodes.policy.keepalive_s
        quiet_s = min((beats[rank].quiet_s for rank in ranks if rank in beats), default=0.0)
        return bool(self.lead_s) and quiet_s >= max(_ONE_SNAPSHOT_QUIET_S, since_request_s)

    def is_deadline_near(self, beats: Mapping[int, RankHeartbeat], now: float) -> bool:
        """Return whether to request the stacks ahead of the deadline.

        Under a short timeout the deadline is always near, so some rank must also be quiet.
        """
        left_s, policy = self.deadline_at - now, self._nodes.policy
        if left_s > self.lead_s or not self.lead_s:
            return False
        least_s = max(left_s / 3, policy.quiet_s + policy.keepalive_s)
        return any(beat.progress_age_s > least_s for beat in beats.values())

    def quiet_ranks(self, aged: Mapping[int, RankHeartbeat]) -> list[int]:
        """Return the live ranks that have made collective calls, and have now stopped.

        In a small job a relay reports a quiet rank at once, so its last heartbeat decides. The
        `aged` heartbeat of a healthy rank would only seem quiet until the next one arrives.
        """
        policy = self._nodes.policy
        beats = aged
        if policy.heartbeat_s <= 1:
            beats = {rank: member.beat for rank, member in self._world.ranks().items()}
        quiet = (beat for beat in beats.values() if beat.quiet_s >= policy.quiet_s)
        return [beat.rank for beat in quiet if beat.counts and not beat.dead]
