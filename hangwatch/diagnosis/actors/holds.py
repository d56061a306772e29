"""Decides what holds up a wait in a Ray job, and whose progress would show that nothing does.

If the wait ends at something definite, only its own path counts. If it ends at a task that any
other could help on, the whole job counts, and the cause is looked for elsewhere in it.
"""

from dataclasses import dataclass, field, replace

from hangwatch.diagnosis.actors.graph import ActorGraph, Path, Runner, cycle, follow
from hangwatch.model.actor_reasons import HoldKind
from hangwatch.model.actors import Work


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
    def is_among_ranks(self) -> bool:
        """Whether the ranks' own waits explain it, so that the rules for a world know more."""
        if self.kind not in ("stuck", "cycle", "absent"):
            return False
        if not all(one.beat.has_rank and not one.awaited for one in self.suspects):
            return False
        laggards = {id(one.peers): one.peers for one in self.path if one.peers}.values()
        if any(p.is_idle or p.awaited or p.queued or p.unseen for ps in laggards for p in ps):
            return False  # Those rules would blame a rank that is idle, or waits in Ray.
        first = self.suspects[0].beat
        alone = len({one.beat.id for one in self.suspects}) == 1
        return bool(laggards) or not alone or first.communicating or first.awaits_gpu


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
    may_free = any(one.beat.ray and one.beat.ray.kind == "task" for one in stuck)
    lacking = [
        (one, work)
        for one in path
        for work in one.queued
        if work.is_infeasible or (work.lacks and stuck and not may_free)
    ]
    if lacking:
        return _of_callers("queued", path, lacking)
    if stuck:
        return Hold("stuck", stuck, path)
    members = cycle(path)
    return Hold("cycle", members, path) if members else None


def _open_ended(graph: ActorGraph, path: Path) -> Hold:
    """Explain a path on which nothing is stuck by itself."""
    idle = [
        peer for ps in {id(o.peers): o.peers for o in path}.values() for peer in ps if peer.is_idle
    ]
    if raised := [one for one in idle if one.beat.ray and one.beat.ray.raised]:
        return Hold("raised", raised, path)
    drivers = graph.drivers()
    from_drivers = follow(drivers)
    known = path | from_drivers  # A runner's waiter is on the way from a driver, if any is.
    everything = follow(graph.all_tasks()) | known
    if queued := [(one, work) for one in known for work in one.queued]:
        holders = [o for o in everything if o.is_stuck and o.beat.ray and o.beat.ray.kind == "task"]
        if holders and all(work.lacks and not work.is_infeasible for _, work in queued):
            return Hold("stuck", holders, path, [work for _, work in queued], guessed=True)
        return _of_callers("queued", known, queued)
    if unseen := [(one, work) for one in path for work in one.unseen]:
        return _of_callers("unseen", path, unseen)
    if hold := _definite(from_drivers):
        return hold
    resting = [driver for driver in drivers if not driver.waits]
    if idle and not resting:
        return _uncalled(drivers, known, idle)
    parked = [one for one in path if one.is_parked and not (one.is_builtin or one.is_driver)]
    if elsewhere := _definite(everything):
        awaited = any(
            other in elsewhere.suspects for o in everything for other in o.awaited + o.peers
        )
        unsure = elsewhere.kind == "stuck" and not awaited
        also = parked + resting if unsure else []
        return replace(elsewhere, suspects=also + elsewhere.suspects, guessed=unsure)
    if parked or resting:
        return Hold("stuck", resting + parked, path, idle=idle)
    if absent := [one for one in path if one.misses_peers]:
        spare = any(p.is_idle and not p.beat.has_rank for p in _actors(graph))
        return _uncalled(drivers, known, []) if spare else Hold("absent", absent, path)
    unused = [one for one in everything if one.is_parked and not one.is_builtin]
    ends = [one for one in path if not one.waits]
    return Hold("stuck", unused or _callers(path, ends), path, guessed=bool(unused))


def _actors(graph: ActorGraph) -> list[Runner]:
    return [one for one in graph.processes.values() if one.beat.ray and one.beat.ray.actor]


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
