"""Decides what to report when a world has ended: a crash, an early exit, or nothing."""

from collections.abc import Mapping

from msgspec.structs import replace

from hangwatch.coordinator.core import deadlines
from hangwatch.coordinator.core.effects import SavePositions
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import early_exit
from hangwatch.diagnosis.endings import was_told_to_stop
from hangwatch.model import RankHeartbeat, Snapshot
from hangwatch.model.findings import Verdict
from hangwatch.model.notices import EndedUnresolved

# A world that is told to stop counts as stalled after this long without progress, or else after
# this many steps' time. A script that has neither peers nor steps may idle for longer.
_STALLED_S, _STALLED_STEPS, _LONE_STALLED_S = 2.0, 3, 30.0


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


def is_stalled(job: Job, world: World) -> bool:
    """Return whether the world has stopped moving, although no deadline need have passed."""
    beats = {rank: member.beat for rank, member in world.ranks().items()}
    if not beats or deadlines.may_idle(world, job.worlds, beats):
        return False
    least_s = _STALLED_S if world.stepped or world.size > 1 else _LONE_STALLED_S
    limit_s = max(least_s, _STALLED_STEPS * world.pace.longest_step_s())
    still = [beat for beat in beats.values() if beat.progress_age_s >= limit_s]
    return len(still) == len(beats) or any(beat.communicating for beat in still)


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
        # Without a wrapper, only the ranks' endings show that the job was told to stop.
        by_scheduler = job.plan.scheduler.stops_by_signal
        if (by_scheduler or not job.plan.wrapped) and len(stopped) > len(snapshot.ranks) / 2:
            world.interrupted = True
            by_hand = any(s.ending and s.ending.how == "exception" for s in snapshot.ranks.values())
            if by_scheduler or (not by_hand and is_stalled(job, world)):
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
