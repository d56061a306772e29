"""Keeps the last states of Ray's failed workers, and reports one if the driver has failed for it.

Ray ends workers all the time, and restarts those that crash. So a death alone is no incident.
"""

from collections import deque

from msgspec.structs import replace

from hangwatch.coordinator.core.effects import Send
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import diagnose
from hangwatch.model import Ending, Error, RankState, Snapshot
from hangwatch.model.actors import DEATH_ERRORS
from hangwatch.transport import wire

_KEPT = 32


class DeathWatch:
    """Collects the states of the workers that fail at work, and lets the relays forget the rest."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._seen: set[str] = set()
        self._states: deque[tuple[RankState, float]] = deque(maxlen=_KEPT)  # and when each died
        # The error of a worker's that has ended a driver, and when.
        self._failure: tuple[Error, float] | None = None
        self._phase = "startup"  # the job's, while its driver still ran
        self._number = 0
        self.is_done = False

    def collect(self, now: float) -> None:
        """Ask for the states of the workers that have failed since the last call."""
        job, reported = self._job, list(self._job.actors.reported())
        processes = [(beat, beat.ray) for _, beat in reported if beat.ray]
        if not any(beat.left for beat, ray in processes if not ray.is_worker):
            self._phase = job.actors.phase()
        lost = any(ray.lost_worker for _, ray in processes)
        ended = [(b, r) for b, r in processes if b.dead or r.lost_worker or (lost and r.raised)]
        wanted = {beat.id for beat, ray in ended if ray.busy or ray.raised or beat.failed}
        if wanted := wanted - self._seen:
            job.actors.request(wanted, self._keep, now, stacks=False)
        unneeded: dict[str, list[str]] = {}
        for node, beat in reported:
            if beat.dead and beat.id in self._seen and beat.is_ray_worker and not beat.has_rank:
                unneeded.setdefault(node, []).append(beat.id)
        for node, ids in unneeded.items():
            job.emit(Send(job.nodes.all[node].peer, wire.ForgetRanks(ids)))
        self._seen = {beat.id for beat, _ in ended}

    def _keep(self, states: list[RankState], now: float) -> None:
        for state in states:
            ending = state.ending
            at = now - (ending.age_s if ending else 0.0)
            if state.beat.ray and state.beat.ray.lost_worker and ending and ending.error:
                self._failure, self._number = (ending.error, at), self.world_number(None)
            # When the driver fails, its other workers die too, and must not crowd out the cause.
            elif state.task_error or self._failure is None or at <= self._failure[1]:
                self._states.append((state, at))

    def conclude(self, now: float) -> None:
        """Report the crash, if there was one, once the job has ended and all answers are in."""
        job = self._job
        if self.is_done:
            return
        self.collect(now)
        self.is_done = not job.actors.awaits_answers and not job.worlds.all
        if not self.is_done or self._failure is None or job.interrupted:
            return
        state = self._cause(*self._failure)
        if state is None or state.beat.id in job.rank_kills.ended:
            return
        told = (s for one in job.incidents.all if not one.resolved for s in one.verdict.suspects)
        if not any((one.host, one.pid) == (state.beat.host, state.beat.pid) for one in told):
            beat = replace(state.beat, dead=True, phase=self._phase, step=job.worlds.furthest_step)
            actors, known = [replace(state, beat=beat)], job.nodes.known_evidence(now)
            snapshot = Snapshot(self._number, 0, {}, over=True, evidence=known, actors=actors)
            if verdict := diagnose(snapshot):
                job.incidents.report(None, verdict, snapshot, now)

    def _cause(self, error: Error, failed_at: float) -> RankState | None:
        """Return the worker whose exception the driver has passed on, or else the last to crash."""
        for state, _ in reversed(self._states):
            own = state.task_error
            if own and any(own.text[:80] in text for text in (error.text, *error.causes)):
                return replace(state, ending=Ending("exception", 0.0, "", 1, None, own.stack, own))
        if not any(name in text for name in DEATH_ERRORS for text in (error.text, *error.causes)):
            return None
        crashed = [(s, at) for s, at in self._states if at <= failed_at and self._crashed(s)]
        return max(crashed, key=lambda death: death[1])[0] if crashed else None

    def _crashed(self, state: RankState) -> bool:
        ray = state.beat.ray
        told = ray is not None and (ray.kind == "task" or ray.actor in self._job.worlds.dead_actors)
        return state.beat.is_ray_worker and state.beat.dead and (state.beat.failed or told)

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
