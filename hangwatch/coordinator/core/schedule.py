"""When to look at a world, and what is kept from one look to the next.

A look at a small world costs next to nothing. One at a very large world takes seconds, so there
they are spaced out, and the stacks are sent for before the deadline.
"""

import math
from collections.abc import Iterable, Mapping

from hangwatch.coordinator.core.focus import WHOLE_WORLD
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat, Snapshot, Verdict

# A look is followed by a pause of this many times what it cost.
_HEALTHY_PAUSE, _STILL_PAUSE, _CHANGED_PAUSE = 100, 20, 3
_LEAD_S_A_RANK = 20 / 2**17
_LEAST_LEAD_S, _LONGEST_LEAD_S = 1.0, 20.0
_SETTLED_S, _NEEDED_S = 10.0, 30.0


class Looks:
    def __init__(self, world: World, nodes: Nodes) -> None:
        self._world, self._nodes = world, nodes
        self.large = world.size > WHOLE_WORLD
        lead_s = min(_LEAD_S_A_RANK * world.size, _LONGEST_LEAD_S)
        self.lead_s = lead_s if lead_s >= _LEAST_LEAD_S else 0.0
        self.at = self.cost_s = 0.0  # of the last
        self.hung_at = math.inf  # if nothing moves
        self.graph: Graph | None = None
        self.prepared: tuple[Verdict, Snapshot] | None = None  # for that deadline
        self._needed_since = math.inf

    def is_due(self, now: float, hung: bool, on_a_lead: bool) -> bool:
        if self.large and not (self._nodes.quiet or hung):
            return now >= self.at + _HEALTHY_PAUSE * self.cost_s
        if self.prepared is not None:
            return now >= self.hung_at or self._world.changed
        pause = _CHANGED_PAUSE if self._world.changed or on_a_lead else _STILL_PAUSE
        moments = (self.hung_at - self.lead_s, self.hung_at)
        return now >= self.at + pause * self.cost_s or any(self.at < at <= now for at in moments)

    def begin(self, now: float) -> None:
        self.at, self.cost_s = now, 0.0
        if self.kept_graph is None:
            self.graph = self.prepared = None
        self._world.changed = False

    @property
    def kept_graph(self) -> Graph | None:
        """That of the last look, in a large world in which no count has changed since."""
        return self.graph if self.large and not self._world.changed else None

    def are_needed(self, now: float) -> bool:
        """Whether a very large world has just come to a stand, so that all else must wait.

        Not for long: an idle helper on each node makes them all quiet too.
        """
        if not (self.lead_s and len(self._nodes.quiet) > len(self._nodes.all) / 2):
            self._needed_since = math.inf
            return False
        self._needed_since = min(self._needed_since, now)
        return now - self._needed_since < _NEEDED_S

    def have_settled(
        self, beats: Mapping[int, RankHeartbeat], ranks: Iterable[int], now: float
    ) -> bool:
        """These have stood since before the snapshot was asked for, and another would be dear."""
        least_s = max(_SETTLED_S, now - self.at + self._nodes.rhythm.keepalive_s)
        quiet_s = min((beats[rank].quiet_s for rank in ranks if rank in beats), default=0.0)
        return bool(self.lead_s) and quiet_s >= least_s

    def is_imminent(self, beats: Mapping[int, RankHeartbeat], now: float) -> bool:
        """Under a short timeout a deadline is always near, so the ranks must be quiet too."""
        left_s, rhythm = self.hung_at - now, self._nodes.rhythm
        if left_s > self.lead_s or not self.lead_s:
            return False
        least_s = max(left_s / 3, rhythm.quiet_s + rhythm.keepalive_s)
        return any(beat.progress_age_s > least_s for beat in beats.values())

    def quiet_ranks(self, aged: Mapping[int, RankHeartbeat]) -> list[int]:
        """A relay without pulses tells at once of a quiet rank. An aged beat only seems quiet."""
        rhythm = self._nodes.rhythm
        beats = (
            aged if rhythm.heartbeat_s > 1 else {r: m.beat for r, m in self._world.seats().items()}
        )
        quiet = (beat for beat in beats.values() if beat.quiet_s >= rhythm.quiet_s)
        return [beat.rank for beat in quiet if beat.counts and not beat.dead]
