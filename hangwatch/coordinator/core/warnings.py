"""Decides on the one-line warnings about a world that is not hung. Each is given only once."""

from collections.abc import Mapping

from hangwatch.coordinator.core.effects import Warn
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis.waits import Graph, Wait
from hangwatch.model import RankHeartbeat
from hangwatch.model.notices import GroupTimeoutAhead, JobWarning, RanksUnwatched, RerunFromStart
from hangwatch.transport import wire

_WRONG_KEY_S = 2.0
_WORKING_S = 5.0
# A progress bar's estimate is trusted after this share of the group's timeout.
_ESTIMATE_AFTER = 0.1
_WARN_AFTER = 0.6  # Without a bar, a wait of this share is warned of.


class WorldWarnings:
    """Looks for unwatched ranks, a rerun without a checkpoint, and a group about to time out."""

    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        self._world = world
        self._given: set[str] = set()
        self._joined_at: float | None = None
        self._heard = 0

    def check_ranks(self, beats: Mapping[int, RankHeartbeat], now: float) -> None:
        self._give("unwatched", self._unwatched(beats, now))
        self._give("rerun", self._rerun_from_start(beats))

    def check_waits(self, beats: Mapping[int, RankHeartbeat], graph: Graph) -> None:
        for wait in graph.waits:
            if wait.channel.key not in self._given:
                self._give(wait.channel.key, _group_timeout(beats, graph, wait))

    def _give(self, topic: str, warning: JobWarning | None) -> None:
        if warning is not None and topic not in self._given:
            self._given.add(topic)
            self._job.emit(Warn(warning))

    def _unwatched(self, beats: Mapping[int, RankHeartbeat], now: float) -> RanksUnwatched | None:
        nodes, world = self._job.nodes, self._world
        if len(beats) > self._heard and any(beat.epoch for beat in beats.values()):
            self._joined_at, self._heard = now, len(beats)  # Thousands of nodes take a while.
        if self._joined_at is None or len(world.members) >= world.size:
            return None
        wrong_key = nodes.has_wrong_key(now)
        if now - self._joined_at < (_WRONG_KEY_S if wrong_key else wire.LOST_S):
            return None
        if nodes.isolation is not None or nodes.cannot_listen:
            return None  # The user has been told why already.
        missing = set(range(world.size)) - {member.beat.rank for member in world.members.values()}
        return RanksUnwatched(missing, wrong_key)

    def _rerun_from_start(self, beats: Mapping[int, RankHeartbeat]) -> RerunFromStart | None:
        reruns = self._job.plan.reruns
        # Two steps, since some checkpoint loaders take one step to set the optimizer up.
        if not reruns.step or not any(beat.step >= 2 for beat in beats.values()):
            return None
        resumed = any(beat.loaded_at >= reruns.since for beat in beats.values())
        return None if resumed or len(beats) < self._world.size else RerunFromStart(reruns.step)


def _group_timeout(
    beats: Mapping[int, RankHeartbeat], graph: Graph, wait: Wait
) -> GroupTimeoutAhead | None:
    """Foresee a process group's own timeout, which ends healthy jobs that prepare data for long."""
    limit_s = wait.channel.timeout_s
    waited_s = max(beats[rank].quiet_s for rank in wait.waiters)
    if limit_s is None or not min(_ESTIMATE_AFTER * limit_s, 60.0) <= waited_s < limit_s:
        return None
    roots = graph.roots(graph.downstream(wait.laggards))
    working = [beats[r] for r in sorted(roots) if r in beats and _is_working(beats[r], waited_s)]
    if not working:
        return None
    beat = max(working, key=lambda beat: beat.bar.left_s if beat.bar else 0.0)
    if not (waited_s + beat.bar.left_s > limit_s if beat.bar else waited_s > _WARN_AFTER * limit_s):
        return None
    return GroupTimeoutAhead(
        beat.rank,
        beat.bar,
        wait.waiters,
        left_s=limit_s - waited_s,
        timeout_s=limit_s,
        default_group=wait.channel.label == "default",
        frameworks=beats[wait.waiters[0]].frameworks,
    )


def _is_working(beat: RankHeartbeat, waited_s: float) -> bool:
    ages = (beat.progress_age_s, beat.active_age_s)
    return any(age is not None and age < min(_WORKING_S, waited_s / 2) for age in ages)
