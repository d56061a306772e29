"""Decides what to report when a world has ended: a crash, an early exit, or nothing."""

from collections.abc import Mapping

from msgspec.structs import replace

from hangwatch.coordinator.core.effects import SavePositions
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import early_exit
from hangwatch.diagnosis.endings import was_told_to_stop
from hangwatch.model import RankHeartbeat, Snapshot
from hangwatch.model.findings import Verdict
from hangwatch.model.notices import EndedUnresolved


def close_incident(
    job: Job,
    incident: OpenIncident,
    beats: Mapping[int, RankHeartbeat],
    interrupted: bool,
    now: float,
) -> None:
    """Settle a hang that was still open when its world ended.

    A job that has died of the hang counts as hung for `restart` and `requeue`.
    """
    crashed = any(beat.failed for beat in beats.values())
    recovers = any(beat.recovers for beat in beats.values())
    if beats and incident.has_moved(beats, now) and not interrupted:
        incident.resolve(now)
    elif not crashed or recovers or not job.reruns_after_hang:
        incident.note(EndedUnresolved())
    elif not interrupted:
        job.act(incident)


def needs_explaining(world: World, beats: Mapping[int, RankHeartbeat]) -> bool:
    """Return whether the last heartbeats suggest a crash or an early exit."""
    if any(beat.failed for beat in beats.values()):
        # The traceback of a script that runs alone has already said everything.
        return not (world.size == 1 and all(beat.left for beat in beats.values()))
    if any(beat.is_ray_worker for beat in beats.values()):
        return False  # Ray ends its workers wherever they are.
    steps = {beat.step for beat in beats.values()}
    return len(steps) > 1 or any(beat.short for beat in beats.values())


def report_end(
    job: Job, world: World, verdict: Verdict | None, snapshot: Snapshot, taken_at: float
) -> None:
    """Report the crash that the verdict explains, or else an early exit, if there was one.

    A scheduler or an elastic launcher stops ranks one by one, and the last ones then fail for the
    loss of their peers. That is no crash.
    """
    stopped = {r for r, s in snapshot.ranks.items() if s.ending and was_told_to_stop(s.ending)}
    blamed = {suspect.rank for suspect in verdict.suspects} if verdict else set()
    if stopped and (verdict is None or (verdict.kind == "rank_exited" and blamed <= stopped)):
        if job.plan.scheduler.stops_by_signal and len(stopped) > len(snapshot.ranks) / 2:
            job.emit(SavePositions(snapshot))
            return
        if any(beat.recovers for beat in snapshot.beats.values()):
            return
    if verdict is not None:
        verdict = replace(verdict, crashed=True)
    elif not job.failed:
        verdict = early_exit(snapshot)
    if verdict is not None:
        job.incidents.report(world.audit.take_incident(verdict), verdict, snapshot, taken_at)
