"""Collects what is kept of every job: its record for `job.json`, and its closing summary."""

from collections import Counter

from hangwatch.agent.layout import PHASES
from hangwatch.coordinator.core.effects import SaveRecord
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.model.notices import ClosingSummary, OutOfSight
from hangwatch.model.record import Record

_SAVE_EVERY_S = 60.0


class JobHistory:
    """Follows the world that has come furthest, and adds up the time that it spends by phase."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._phases_ms: Counter[str] = Counter()
        self._ticked_at: float | None = None
        self._saved_at: float | None = None
        self._main: World | None = None
        self._steps = self._size = 0
        self._saw_training = self._has_ranks = False
        self._left_running: int | None = None  # counted when the job ends

    def tick(self, now: float) -> None:
        job = self._job
        elapsed_s, self._ticked_at = now - (self._ticked_at or now), now
        firsts = {world: next(iter(world.members.values())).beat for world in job.worlds.all}
        if not firsts:
            return
        self._saw_training = self._saw_training or any(map(_shows_training, firsts))
        if job.is_finishing and self._left_running is None:
            self._left_running = 0 if job.failed or job.interrupted else _running_ranks(job)
        world, beat = max(firsts.items(), key=lambda item: (item[1].step, item[0].size))
        if self._main in (None, world) or (beat.step, world.size) >= (self._steps, self._size):
            self._main, self._steps, self._size = world, beat.step, world.size
            self._has_ranks = beat.has_rank
        if not beat.dead:
            self._phases_ms[beat.phase] += round(1000 * elapsed_s)
        if job.in_charge and (self._saved_at is None or now - self._saved_at >= _SAVE_EVERY_S):
            self._saved_at = now
            job.emit(SaveRecord())

    def _phases_s(self) -> dict[str, float]:
        return {phase: ms / 1000 for phase in PHASES if (ms := self._phases_ms[phase])}

    def record(self) -> Record:
        """Return the job's record so far, without the dates and file numbers that need I/O."""
        job, world = self._job, self._main
        return Record(
            name=job.plan.name,
            host=job.plan.node,
            failed=job.failed,
            size=self._size,
            steps=self._steps,
            nodes=world.ranks_by_host() if world else {},
            points=world.trends.history.points() if world else [],
            phases_s=self._phases_s(),
            setup=job.setup,
        )

    def closing_summary(self) -> ClosingSummary | None:
        """Return the figures of the whole job, or None if it never had a rank."""
        if self._main is None:
            return None
        trends = self._main.trends
        in_actors = self._job.worlds.furthest_step if self._job.actors.has_workers else 0
        return ClosingSummary(
            max(self._steps, in_actors),
            self._size if self._has_ranks else 0,
            self._phases_s(),
            [incident.verdict.kind for incident in self._job.incidents.all],
            trends.step_times(),
            trends.data_s / trends.steps_s if trends.data_s else None,
            trends.lateness.waiting_share,
            tuple(sorted(self._main.unhooked)),
            max(self._main.over_budget.values(), default=None),
            self._out_of_sight(self._main),
        )

    def _out_of_sight(self, main: World) -> OutOfSight:
        unheard = set(range(main.size)).difference(main.hosts) if self._steps else ()
        actors = self._job.actors
        return OutOfSight(
            training=not (self._saw_training or actors.has_workers or self._job.incidents.all),
            unjudged=self._job.unjudged,
            ranks=tuple(sorted(unheard)),
            left_running=self._left_running or 0,
            ray_workers=actors.has_submitted and not actors.has_workers,
            actors=actors.unreached(self._ticked_at or 0.0),
        )


def _shows_training(world: World) -> bool:
    beats = (member.beat for member in world.members.values())
    return any(beat.asked or beat.step or beat.phase in ("train", "eval") for beat in beats)


def _running_ranks(job: Job) -> int:
    """Count the ranks that are still in their scripts, apart from helpers such as tensorboard."""
    worlds = (world for world in job.worlds.all if world.size > 1 or _shows_training(world))
    beats = (member.beat for world in worlds for member in world.ranks().values())
    return sum(not (beat.dead or beat.left or beat.is_ray_worker) for beat in beats)
