"""Keeps the last states of Ray's dead workers, and reports one if the driver has failed for it.

Ray ends workers all the time, and restarts those that crash. So a death alone is no incident.
"""

from collections import deque

from msgspec.structs import replace

from hangwatch.coordinator.core.effects import Send
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import diagnose
from hangwatch.model import RankState, Snapshot
from hangwatch.transport import wire

_KEPT = 32


class DeathWatch:
    """Collects the states of the workers that die at work, and lets the relays forget the rest."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._seen: set[str] = set()
        self._states: deque[tuple[RankState, float]] = deque(maxlen=_KEPT)  # and when each died
        self._failed_at: float | None = None  # when a driver raised the error for a dead worker
        self._phase = "startup"  # the job's, while its driver still ran
        self._number = 0
        self.is_done = False

    def collect(self, now: float) -> None:
        """Ask for the states of the workers that have died since the last call."""
        job, reported = self._job, list(self._job.actors.reported())
        ended = {b.id: b for _, b in reported if b.ray and (b.dead or b.ray.lost_worker)}
        new = [beat for id, beat in ended.items() if id not in self._seen]
        if not any(b.left for _, b in reported if not b.is_ray_worker and b.ray):
            self._phase = job.actors.phase()
        if wanted := {b.id for b in new if b.ray and (b.ray.busy or b.failed)}:
            job.actors.request(wanted, self._keep, now, stacks=False)
        unneeded: dict[str, list[str]] = {}
        for node, beat in reported:
            if beat.dead and beat.id in self._seen and beat.is_ray_worker and not beat.has_rank:
                unneeded.setdefault(node, []).append(beat.id)
        for node, ids in unneeded.items():
            job.emit(Send(job.nodes.all[node].peer, wire.ForgetRanks(ids)))
        self._seen = set(ended)

    def _keep(self, states: list[RankState], now: float) -> None:
        for state in states:
            at = now - (state.ending.age_s if state.ending else 0.0)
            if state.beat.ray and state.beat.ray.lost_worker:
                self._failed_at, self._number = at, self.world_number(None)
            elif state.beat.is_ray_worker and (self._failed_at is None or at <= self._failed_at):
                self._states.append((state, at))

    def conclude(self, now: float) -> None:
        """Report the crash, if there was one, once the job has ended and all answers are in."""
        job = self._job
        if self.is_done:
            return
        self.collect(now)
        self.is_done = not job.actors.awaits_answers and not job.worlds.all
        if not self.is_done or self._failed_at is None or job.interrupted:
            return
        crashed = [(s, at) for s, at in self._states if at <= self._failed_at and self._crashed(s)]
        state = max(crashed, key=lambda death: death[1])[0] if crashed else None
        named = {(s.host, s.pid) for one in job.incidents.all for s in one.verdict.suspects}
        if state is None or state.beat.id in job.rank_kills.ended:
            return
        if (state.beat.host, state.beat.pid) not in named:
            beat = replace(state.beat, phase=self._phase, step=job.worlds.furthest_step)
            snapshot = Snapshot(self._number, 0, {}, over=True, actors=[replace(state, beat=beat)])
            if verdict := diagnose(snapshot):
                job.incidents.report(None, verdict, snapshot, now)

    def _crashed(self, state: RankState) -> bool:
        ray = state.beat.ray
        told = ray is not None and (ray.kind == "task" or ray.actor in self._job.worlds.dead_actors)
        return state.beat.failed or told

    def world_number(self, world: World | None) -> int:
        """Return the number of this world, or else of the driver's, for an incident."""
        worlds = self._job.worlds
        of_drivers = (
            worlds.of_member(beat.id)
            for _, beat in self._job.actors.reported()
            if beat.ray and not beat.ray.is_worker
        )
        world = world or next(filter(None, of_drivers), None)
        return worlds.number(world) if world else 0
