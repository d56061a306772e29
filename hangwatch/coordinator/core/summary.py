"""What is kept of every job: the few lines that close it, and its record."""

from collections import Counter

from hangwatch.agent.layout import PHASES
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.model.record import Record
from hangwatch.runtime import words
from hangwatch.runtime.clock import timestamp

_SAVE_EVERY_S = 60.0


class Summary:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._started = timestamp()
        self._phases_ms: Counter[str] = Counter()
        self._ticked_at: float | None = None
        self._saved_at: float | None = None
        self._main: World | None = None  # the world that got furthest
        self._steps = self._size = 0

    def tick(self, now: float) -> None:
        job = self._job
        gone_s, self._ticked_at = now - (self._ticked_at or now), now
        firsts = {world: next(iter(world.members.values())).beat for world in job.worlds.all}
        if not firsts:
            return
        world, beat = max(firsts.items(), key=lambda item: (item[1].step, item[0].size))
        if self._main in (None, world) or (beat.step, world.size) >= (self._steps, self._size):
            self._main, self._steps, self._size = world, beat.step, world.size
        if not beat.dead:
            self._phases_ms[beat.phase] += round(1000 * gone_s)
        if job.in_charge and (self._saved_at is None or now - self._saved_at >= _SAVE_EVERY_S):
            self._saved_at = now
            job.output.file_record(self.record())

    def record(self) -> Record:
        job, world = self._job, self._main
        return Record(
            name=job.plan.name,
            host=job.plan.node,
            slurm=job.plan.scheduler.name == "slurm",
            started=self._started,
            failed=job.failed,
            size=self._size,
            steps=self._steps,
            nodes=world.ranks_by_host() if world else {},
            points=world.trends.course.points() if world else [],
            phases_s={p: ms / 1000 for p in PHASES if (ms := self._phases_ms[p])},
            setup=job.setup,
        )

    def close(self) -> None:
        if self._main is not None:
            record = self.record()
            record.ended = timestamp()
            self._job.output.file_record(record)
            if not self._job.settings.quiet:
                self._job.output.write(self._text(self._main))

    def _text(self, world: World) -> str:
        trends = world.trends
        total = words.duration(sum(self._phases_ms.values()) / 1000)
        ranks = f"{self._size} rank{'s' * (self._size != 1)}"
        found = ", ".join(notice.kind for notice in self._job.output.notices) or "none"
        lines = [
            f"hangwatch: summary: {self._steps} steps on {ranks} in {total}; incidents: {found}"
        ]
        spent = (f"{p} {words.duration(ms / 1000)}" for p in PHASES if (ms := self._phases_ms[p]))
        lines += [f"  time: {', '.join(spent)}"] if any(self._phases_ms.values()) else []
        if paces := trends.paces_s():
            start, end = map(words.brief_duration, paces)
            lines.append(f"  a step: {start} at the start, {end} at the end")
            waits = [f"{trends.data_s / trends.steps_s:.0%} for data"] if trends.data_s else []
            if (share := trends.lateness.waiting_share) is not None:
                waits.append(f"{share:.0%} for other ranks")
            lines += [f"  waiting, of the time in steps: {', '.join(waits)}"] if waits else []
        return "\n".join(lines) + "\n"
