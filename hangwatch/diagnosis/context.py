"""What a rule is given: the snapshot, and the results that several rules share."""

from functools import cached_property
from typing import Literal

from hangwatch.diagnosis.activity import SampledJob
from hangwatch.diagnosis.endings import Endings, has_left
from hangwatch.diagnosis.joining import never_joined
from hangwatch.diagnosis.logs.story import Story
from hangwatch.diagnosis.reading import enqueues, is_blocked
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankState, Snapshot

# How far the job has come. empty: no rank has reported. running: no deadline has passed.
# overdue: one has. exiting: every rank is on its way out after an error. ended: the job is over.
# sampled: there are no deadlines to go by, only a few seconds of samples.
Stage = Literal["empty", "running", "overdue", "exiting", "ended", "sampled"]


class RuleContext:
    """One snapshot under diagnosis. Each result is computed when a rule first asks for it."""

    def __init__(self, snapshot: Snapshot, graph: Graph | None = None) -> None:
        self.snapshot = snapshot
        self._graph = graph

    @cached_property
    def graph(self) -> Graph:
        """The wait-for graph of the living ranks."""
        if absent := never_joined(self.snapshot):
            return Graph(self.snapshot.beats, absent=absent)
        return self._graph or Graph(self.snapshot.beats)

    @cached_property
    def endings(self) -> Endings:
        return Endings(self.snapshot, self.graph)

    @cached_property
    def sampled(self) -> SampledJob:
        """What each rank did while it was sampled. Only for rules that need "samples"."""
        return SampledJob(self.snapshot)

    @cached_property
    def story(self) -> Story:
        """What the job's log tells. Only for rules that need "log"."""
        assert self.snapshot.log is not None
        return Story(self.snapshot.log)

    @cached_property
    def stage(self) -> Stage:
        snapshot = self.snapshot
        if not snapshot.ranks:
            return "empty"
        if snapshot.coverage.samples and not snapshot.coverage.timing:
            return "sampled"
        if self.endings.job_over:
            return "ended"
        if snapshot.stall is not None:
            return "overdue"
        leaving = self.endings.victims and snapshot.ranks.keys() <= self.endings.by_rank.keys()
        return "exiting" if leaving else "running"

    @cached_property
    def stalled(self) -> set[int]:
        """The ranks whose deadline has passed, or all ranks before any has."""
        stall = self.snapshot.stall
        return set(stall.ranks) if stall else set(self.snapshot.ranks)

    @cached_property
    def roots(self) -> set[int]:
        """The ranks at which the stalled ranks' waits end."""
        return self.graph.roots(self.graph.downstream(self.stalled))

    @cached_property
    def departed(self) -> list[int]:
        """The roots that have died or left their script, and not by the watchdog's abort."""
        ended = sorted(self.roots & self.endings.by_rank.keys() - self.endings.aborted)
        return [rank for rank in ended if has_left(self.snapshot.ranks[rank])]

    @cached_property
    def cycle(self) -> set[int]:
        """The stalled ranks that wait for each other."""
        return self.graph.cycle(self.stalled)

    @cached_property
    def live(self) -> set[int]:
        return {rank for rank, state in self.snapshot.ranks.items() if not state.beat.dead}

    @cached_property
    def held_up(self) -> set[int]:
        """The ranks that may be waiting for another rank, or that failed while they did."""
        states = self.snapshot.ranks
        return self.endings.victims | {rank for rank in self.live if _may_wait(states[rank])}

    def on_host(self, host: str) -> list[RankState]:
        """Return the states of the ranks on one node."""
        return self._by_host.get(host, [])

    @cached_property
    def _by_host(self) -> dict[str, list[RankState]]:
        found: dict[str, list[RankState]] = {}
        for state in self.snapshot.ranks.values():
            found.setdefault(state.beat.host, []).append(state)
        return found

    @property
    def has_unheard_ranks(self) -> bool:
        """Whether some ranks should have reported, and have not."""
        snapshot = self.snapshot
        return snapshot.coverage.missing_rank == "unheard" and len(snapshot.ranks) < snapshot.size

    @property
    def out_of_time(self) -> bool:
        """Whether waiting any longer is pointless: a deadline has passed, or the ranks are gone."""
        return self.snapshot.stall is not None or self.snapshot.over or not self.live


def _may_wait(state: RankState) -> bool:
    """On NCCL a stack does not show a wait, so only Flight Recorder's status can rule one out."""
    unsure = enqueues(state) and state.in_flight is None and state.process.state != "stopped"
    return unsure or is_blocked(state)
