"""Builds the rows of `hangwatch status` for the driver, the actors and the tasks of a Ray job."""

from typing import get_args

from hangwatch.coordinator.core.actor_monitor import ActorMonitor
from hangwatch.coordinator.core.job import Job
from hangwatch.diagnosis.actors.graph import ActorGraph, Runner
from hangwatch.model.status import ActorRow, ActorWord, JobWord
from hangwatch.model.suspects import RayName
from hangwatch.report import progress
from hangwatch.report.wording.phrases import ray_title

_QUIET_S = 3.0
_ORDER: tuple[ActorWord, ...] = get_args(ActorWord)


def rows(job: Job, now: float) -> list[ActorRow]:
    """Return one row for each set of processes that have the same name and do the same."""
    graph = ActorGraph(job.actors.beats(now))
    awaited = {other for one in graph.all_tasks() for other in (*one.awaited, *one.peers[:64])}
    suspects = {
        (s.host, s.pid) for one in job.incidents.all if one.is_open for s in one.verdict.suspects
    }
    found: dict[tuple[object, ...], ActorRow] = {}
    for process in graph.processes.values():
        beat = process.beat
        if beat.ray is None:
            continue
        tasks = graph.tasks[beat.id]
        runner = next((one for one in tasks if one in awaited), graph.main(beat))
        state = "suspect" if (beat.host, beat.pid) in suspects else _state(runner, awaited)
        moves = state in ("running", "idle")
        place = None if moves or beat.place is None else progress.place_text(beat.place)
        task = runner.task.name if runner.task and beat.ray.kind == "actor" else ""
        name, waits_for = ray_title(RayName.of(beat)), progress.awaited_text(runner)
        row = found.setdefault(
            (name, state, task, place, waits_for),
            ActorRow(name=name, state=state, task=task or None, place=place, waits_for=waits_for),
        )
        row.processes.append((beat.host, beat.pid))
        row.ranks += [beat.rank] if beat.has_rank else []
        row.since_progress_s = max(row.since_progress_s, round(runner.moved_age_s, 1))
        row.bar = row.bar or (progress.bar_text(beat.bar) if beat.bar else None)
    return sorted(found.values(), key=lambda row: (_ORDER.index(row.state), row.name))


def state(job: Job, monitor: ActorMonitor) -> tuple[JobWord, str]:
    """Return the state of a job that has no open hang, and the reason for it."""
    if job.paused or job.worlds.pause.active:
        return "suspended", progress.SUSPENDED
    soonest = min(monitor.judgements, key=lambda one: one.left_s, default=None)
    if soonest is not None and soonest.still_s >= _QUIET_S:
        return "quiet", progress.ray_summary(soonest.still_s, soonest.left_s)
    return "running" if job.worlds.furthest_step else "starting", progress.ray_summary()


def _state(runner: Runner, awaited: set[Runner]) -> ActorWord:
    if runner.is_idle:
        return "idle"
    if runner.waits:
        return "waiting"
    if runner.moved_age_s < _QUIET_S:
        return "running"
    return "awaited" if runner in awaited else "quiet"
