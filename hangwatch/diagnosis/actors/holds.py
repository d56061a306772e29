"""Decides what holds up a wait in a Ray job, and whose progress would show that nothing does.

If the wait ends at something definite, only its own path counts. If it ends at a task that any
other could help on, the whole job counts, and the cause is looked for elsewhere in it.
"""

import math
from dataclasses import dataclass, field, replace

from hangwatch.diagnosis.actors.graph import ActorGraph, Path, Runner, cycle, follow
from hangwatch.model.actor_reasons import HoldKind
from hangwatch.model.actors import Work

_WENT_ON_S = 3.0  # Processes whose last progress lies closer than this have stopped together.


@dataclass
class Hold:
    """Where a wait ends. It is a fault only if the runners that count make no progress."""

    kind: HoldKind
    suspects: list[Runner]
    path: Path
    work: list[Work] = field(default_factory=list)  # that is queued or unseen
    idle: list[Runner] = field(default_factory=list)  # the ranks that nobody has called
    whole_job: bool = False  # Progress anywhere counts, and not only on the path.
    guessed: bool = False  # No wait is known to lead to the suspects.

    @property
    def is_proven(self) -> bool:
        """Whether it is a cycle that nothing can break, not even the driver that waits for it.

        Each task on the path is in a ray.get without a timeout, for calls that it has made itself.
        """
        if self.kind != "cycle" or not any(one.is_driver for one in self.path):
            return False
        tasks = [one.task for one in self.path if one.task is not None]
        known = all(work.name for task in tasks for work in task.awaits)
        return known and all(task.endless and not task.parked for task in tasks)

    @property
    def is_among_ranks(self) -> bool:
        """Whether the ranks' own waits explain it, so that the rules for a world know more."""
        if self.kind not in ("stuck", "cycle", "absent"):
            return False
        if not all(one.beat.has_rank and not one.awaited for one in self.suspects):
            return False
        worlds = {one.world for one in self.suspects}
        if len(worlds) > 1:
            return False
        laggards = [one for one in _laggards(self.path) if one.world in worlds]
        if any(one.is_idle or one.awaited or one.queued or one.unseen for one in laggards):
            return False  # Those rules would blame a rank that is idle, or waits in Ray.
        alone = len({one.beat.id for one in self.suspects}) == 1
        return bool(laggards) or not alone or self.suspects[0].communicates


def find(graph: ActorGraph, start: list[Runner]) -> Hold:
    """Return what the waits of `start` end at."""
    path = follow(start)
    if hold := _definite(path):
        cut_short = any(one.is_parked and one.waits for one in path)
        return replace(hold, whole_job=hold.whole_job or cut_short)
    return replace(_open_ended(graph, path), whole_job=True)


def _definite(path: Path) -> Hold | None:
    stuck = [one for one in path if one.is_stuck]
    # A plain task frees its resources when it ends, so others may just be queued behind it.
    may_free = any(one.is_plain_task for one in stuck)
    lacking = [
        (one, work)
        for one in path
        for work in one.queued
        if work.is_infeasible or (work.lacks and stuck and not may_free)
    ]
    if lacking:
        return _of_callers("queued", path, lacking)
    if stuck:
        return Hold("stuck", _not_communicating(stuck), path)
    members = [one for one in cycle(path) if one.task is not None or one.beat.ray is None]
    return Hold("cycle", members, path) if members else None


def _not_communicating(stuck: list[Runner]) -> list[Runner]:
    """Leave out the worlds in which all of these are in a collective, if that leaves anybody.

    Such a call may span worlds, as when learners send their weights to an engine that is stuck.
    """
    free = {one.world for one in stuck if not one.beat.communicating}
    return [one for one in stuck if one.world in free] or stuck


def _open_ended(graph: ActorGraph, path: Path) -> Hold:
    """Explain a path on which nothing is stuck by itself. The surest explanations come first."""
    drivers = graph.drivers()
    resting = [driver for driver in drivers if not driver.waits]
    from_drivers = follow(drivers)
    known = path | from_drivers  # A runner's waiter is on the way from a driver, if any is.
    everything = follow(graph.all_tasks()) | known
    idle = [peer for peer in _laggards(everything if resting else path) if peer.is_idle]
    if raised := [one for one in idle if one.beat.ray and one.beat.ray.raised]:
        return Hold("raised", raised, _with_waiters(everything, raised))
    if returned := _returned_early(everything, idle):
        return Hold("returned", returned, _with_waiters(everything, returned))
    if queued := [(one, work) for one in known for work in one.queued]:
        holders = [one for one in everything if one.is_stuck and one.is_plain_task]
        if holders and all(work.lacks and not work.is_infeasible for _, work in queued):
            return Hold("stuck", holders, known, [work for _, work in queued], guessed=True)
        return _of_callers("queued", known, queued)
    if unseen := [(one, work) for one in path for work in one.unseen]:
        return _of_callers("unseen", path, unseen)
    if hold := _definite(from_drivers):
        return hold
    if idle and not resting:
        return _uncalled(drivers, known, idle)
    parked = [one for one in path if one.is_parked and not (one.is_builtin or one.is_driver)]
    steppers = [one for one in graph.processes.values() if one.beat.step]
    if hold := _elsewhere(everything, parked + resting, steppers):
        return hold
    if parked or resting:
        return Hold("stuck", resting + parked, _with_waiters(everything, idle) | path, idle=idle)
    if absent := [one for one in path if one.misses_peers]:
        spare = any(
            p.is_idle and p.is_actor and not p.beat.has_rank for p in graph.processes.values()
        )
        if spare and absent[0].beat.is_ray_worker:
            return _uncalled(drivers, known, [])
        return Hold("absent", absent, path)
    unused = [one for one in everything if one.is_parked and not one.is_builtin]
    ends = [one for one in path if not one.waits]
    return Hold("stuck", unused or _callers(path, ends), path, guessed=bool(unused))


def _returned_early(path: Path, idle: list[Runner]) -> list[Runner]:
    """Return the idle ranks that have finished the very call in which their peers wait for them."""
    waiting = {
        (one.beat.key, (one.task.name, one.task.number))
        for one in path
        if one.peers and one.task and one.task.number
    }
    return [
        one for one in idle if one.beat.ray and (one.beat.key, one.beat.ray.last_ended) in waiting
    ]


def _elsewhere(everything: Path, ends: list[Runner], steppers: list[Runner]) -> Hold | None:
    """Look for a cause off the path. Unless somebody awaits it, the path's `ends` are named too."""
    hold = _definite(everything)
    if hold is None or hold.kind != "stuck":
        return hold
    suspects = [one for one in hold.suspects if not one.is_builtin] or hold.suspects
    needed = {*_laggards(everything), *(other for one in everything for other in one.awaited)}
    if awaited := [one for one in suspects if one in needed]:
        return replace(hold, suspects=awaited, path=_with_waiters(everything, awaited))
    # A task that calls nobody, and without which the job has gone on training, is a bystander.
    moved_s = min((one.beat.progress_age_s for one in steppers), default=math.inf)
    suspects = [
        one
        for one in suspects
        if one.moved_age_s < moved_s + _WENT_ON_S or (one.beat.ray and one.beat.ray.has_submitted)
    ]
    return replace(hold, suspects=ends + suspects, guessed=True) if suspects else None


def _laggards(path: Path) -> list[Runner]:
    """Return the ranks that the runners on a path wait for in collectives."""
    lists = {id(one.peers): one.peers for one in path}
    return list(dict.fromkeys(peer for peers in lists.values() for peer in peers))


def _with_waiters(path: Path, runners: list[Runner]) -> Path:
    """Return the path with a waiter for the first of these, which it may hold only as a start."""
    first = next(iter(runners), None)
    if first is None or path.get(first) is not None:
        return path
    waiters = (one for one in path if first in one.awaited or first in one.peers)
    return path | {first: next(waiters, None)}


def _uncalled(drivers: list[Runner], path: Path, idle: list[Runner]) -> Hold:
    """Blame whoever waits for a rank in a collective, and has not called that rank's peers."""
    waiting = (path[one] for one in path if one.peers or one.misses_peers)
    callers = [caller for caller in waiting if caller is not None and not caller.peers]
    return Hold("uncalled", _callers(path, callers) or drivers or list(path), path, idle=idle)


def _of_callers(kind: HoldKind, path: Path, awaited: list[tuple[Runner, Work]]) -> Hold:
    callers = _callers(path, [one for one, _ in awaited])
    return Hold(kind, callers, path, [work for _, work in awaited])


def _callers(path: Path, runners: list[Runner]) -> list[Runner]:
    """Replace each runner that is idle, or is Ray's own, by the nearest that waits for it."""
    found: dict[Runner, None] = {}
    for runner in runners:
        while (runner.is_builtin or runner.task is None) and (waiter := path.get(runner)):
            runner = waiter
        found[runner] = None
    return list(found)
