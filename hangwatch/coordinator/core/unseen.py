"""Keeps the `auto` timeouts from a job that works, but whose steps hangwatch cannot see."""

from collections.abc import Mapping

from hangwatch.coordinator.core import deadlines
from hangwatch.coordinator.core.effects import Warn
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.pace import UNTIMED_S
from hangwatch.coordinator.core.worlds import World
from hangwatch.model import RankHeartbeat
from hangwatch.model.notices import CannotJudge

Beats = Mapping[int, RankHeartbeat]


def exemption(job: Job, world: World, beats: Beats, now: float) -> str | None:
    """Return why no deadline applies to the world, if that is so. Tell the user once.

    The work of any process of the job counts, since hangwatch cannot see who waits for whom.
    """
    idle_s = now - job.worlds.worked_unseen_at
    if idle_s >= UNTIMED_S or not _is_unseen(job, world, beats):
        return None
    worked_s = min(beat.quiet_s for beat in beats.values() if not beat.dead) - idle_s
    if worked_s >= UNTIMED_S and not job.unjudged:
        job.unjudged = True
        job.emit(Warn(CannotJudge(worked_s)))
    return "it works, but its steps cannot be seen"


def forbids_action(job: Job, world: World, beats: Beats) -> bool:
    """Return whether a stall may only be reported, since the job may await its accelerator."""
    return job.unjudged and _is_unseen(job, world, beats)


def _is_unseen(job: Job, world: World, beats: Beats) -> bool:
    """Return whether no hook sees the world's ranks, and their timeouts are mere guesses.

    Only timed steps are more than that. A checkpoint's clock would include the unseen work before.
    """
    live = [beat for beat in beats.values() if not beat.dead]
    if not (live and all(beat.unseen for beat in live)) or world.joined:
        return False
    timed = world.pace.has_timed("train") and any(beat.phase == "train" for beat in live)
    explicit = any(deadlines.timeout_of(beat, job.settings, world.pace)[1] for beat in live)
    return not (timed or explicit or deadlines.may_idle(world, job.worlds, beats))
