"""Decides from heartbeats whether a wait in a Ray job has outlasted its deadline."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.coordinator.core import deadlines
from hangwatch.coordinator.core.call_pace import CallPace
from hangwatch.coordinator.core.pace import UNTIMED_S, Pace
from hangwatch.diagnosis.actors import holds
from hangwatch.diagnosis.actors.graph import ActorGraph, Runner
from hangwatch.diagnosis.actors.holds import Hold
from hangwatch.model import RankHeartbeat, Stall
from hangwatch.model.actors import CREATION, Work
from hangwatch.model.settings import Settings

_OWN_PHASES = ("data", "checkpoint")  # An actor's stack shows these, whatever its job is doing.
_MAX_STARTS = 64
_SETTLED_S = 2.5  # Until then a cycle may be pieced together from samples of different moments.


class Paces(NamedTuple):
    """What the `auto` timeouts are learned from."""

    steps: list[Pace]  # of each world, and of each worker that steps alone. The slowest counts.
    calls: CallPace


class Judgement(NamedTuple):
    """What one wait ends at, and how it stands against its deadline."""

    start: list[Runner]
    hold: Hold
    stall: Stall | None
    left_s: float
    still_s: float  # since the last progress that counts
    unjudged: bool = False  # It would be a stall, but the work may go on where it cannot be seen.

    @property
    def is_fault(self) -> bool:
        return self.stall is not None or (self.hold.is_proven and self.still_s >= _SETTLED_S)


def judge_all(graph: ActorGraph, settings: Settings, paces: Paces) -> list[Judgement]:
    """Judge the waits that have been still for longest. Those with a definite end come first."""
    starts = sorted(graph.starts(), key=lambda start: -min(one.moved_age_s for one in start))
    found = [judge(graph, start, settings, paces) for start in starts[:_MAX_STARTS]]
    found.sort(key=lambda one: not one.start[0].is_driver)  # Its wait tells the most.
    return sorted(found, key=lambda one: (one.hold.whole_job, one.hold.is_among_ranks))


def judge(graph: ActorGraph, start: list[Runner], settings: Settings, paces: Paces) -> Judgement:
    """Judge the wait of the runners in `start`."""
    hold = holds.find(graph, start)
    involved = {*start, *hold.path, *hold.suspects}
    if hold.whole_job:
        involved.update(graph.processes.values(), graph.all_tasks())
    working = hold.kind == "stuck" or hold.is_among_ranks
    deciding = {*hold.suspects, *(one for one in hold.path if one.is_parked)}
    beats = {id(one): replace(one.beat, progress_age_s=one.moved_age_s) for one in involved}
    for one in () if working else deciding:
        # It only waits, however busily. A worker that may be starting is busy where nobody sees.
        beats[id(one)].active_age_s = 0.0 if any(map(_may_be_starting, hold.work)) else None
    # A waiter's `hangwatch.phase(..., timeout=...)` also holds for the work that it waits for.
    declared = max((one.beat.timeout_s or 0.0 for one in hold.path), default=0.0) or None
    starting = _is_starting(hold)
    calls_s = (paces.calls.least_timeout_s(one.beat, one.task) for one in deciding if one.task)
    least_s = max(calls_s, default=0.0)

    def timeout(beat: RankHeartbeat) -> tuple[float, bool]:
        beat = replace(beat, idle=False, timeout_s=declared or beat.timeout_s)
        views = [beat, replace(beat, phase="startup")] if starting else [beat]
        timed = [pace for pace in paces.steps if pace.has_timed(beat.phase)] or [Pace()]
        timeout_s, explicit = max(
            deadlines.timeout_of(view, settings, pace) for view in views for pace in timed
        )
        return timeout_s if explicit else max(timeout_s, least_s), explicit

    stall, left_s = deadlines.judge(beats, set(beats), set(map(id, deciding)), timeout)
    still_s = min(beat.quiet_s for beat in beats.values())
    if stall is not None and not stall.explicit:
        guess = not any(pace.has_timed(hold.suspects[0].beat.phase) for pace in paces.steps)
        if hold.kind == "unseen" or (working and guess and _works_unseen(hold.suspects)):
            return Judgement(start, hold, None, math.inf, still_s, unjudged=True)
    return Judgement(start, hold, stall, left_s, still_s)


def _is_starting(hold: Hold) -> bool:
    """Return whether the wait may be for a worker to start, which takes as long as a job does.

    A worker that is starting already holds its resources, so others may be queued behind it.
    """
    unexplained = hold.kind in ("queued", "unseen") and not any(w.is_infeasible for w in hold.work)
    creating = any(one.task is not None and one.task.id == CREATION for one in hold.suspects)
    return unexplained or creating


def _may_be_starting(work: Work) -> bool:
    needs_worker = work.kind == "actor" or (work.kind == "task" and not work.actor)
    return needs_worker and not (work.lacks or work.bundles)


def _works_unseen(suspects: list[Runner]) -> bool:
    ages_s = (one.beat.worked_age_s for one in suspects if one.beat.unseen and not one.is_parked)
    return any(age_s is not None and age_s < UNTIMED_S for age_s in ages_s)


def job_phase(beats: Iterable[RankHeartbeat], has_stepped: bool) -> str:
    """Return the phase of a Ray job: one that its driver is in on purpose, or else the ranks'."""
    drivers = (beat for beat in beats if beat.ray and not (beat.ray.is_worker or beat.dead))
    named = (beat.phase for beat in drivers if beat.phase != "startup" and beat.looped_s is None)
    return next(named, "train" if has_stepped else "startup")


def aged(beat: RankHeartbeat, phase: str, gone_s: float, longest_s: float) -> RankHeartbeat:
    """Return a heartbeat as it would be `gone_s` later, with no age above `longest_s`.

    A process without a rank gets the `phase` of its job.
    """

    def age(age_s: float) -> float:
        return min(age_s + gone_s, longest_s)

    beat = replace(
        beat,
        progress_age_s=age(beat.progress_age_s),
        call_age_s=None if beat.call_age_s is None else age(beat.call_age_s),
        active_age_s=None if beat.active_age_s is None else age(beat.active_age_s),
    )
    if ray := beat.ray:
        tasks = tuple(replace(task, age_s=age(task.age_s)) for task in ray.tasks)
        beat.ray = replace(ray, tasks=tasks, turnover_age_s=age(ray.turnover_age_s))
        if not (beat.has_rank or beat.phase in _OWN_PHASES):
            beat.phase, beat.looped_s = phase, None
    return beat
