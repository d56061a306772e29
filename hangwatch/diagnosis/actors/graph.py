"""The wait-for graph of a Ray job. Its nodes are tasks, since an actor may run several at once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat
from hangwatch.model.actors import TRAINING, RayTask, Work

WorldKey = tuple[str | None, int]


@dataclass(eq=False)
class Runner:
    """One task of a process. Without `task` it is the process itself, between its tasks."""

    beat: RankHeartbeat
    task: RayTask | None = None
    awaited: "list[Runner]" = field(default_factory=list)  # through Ray
    peers: "list[Runner]" = field(default_factory=list)  # the ranks that its collective needs
    queued: list[Work] = field(default_factory=list)  # awaited, and waiting for a node
    unseen: list[Work] = field(default_factory=list)  # awaited, and neither queued nor seen to run
    misses_peers: bool = False  # It is in a rendezvous to which some ranks have not come.

    @property
    def world(self) -> WorldKey:
        return self.beat.key, self.beat.size

    @property
    def waits(self) -> bool:
        return bool(self.awaited or self.peers or self.queued or self.unseen or self.misses_peers)

    @property
    def is_idle(self) -> bool:
        ray = self.beat.ray
        return ray is not None and ray.is_worker and not (ray.busy or ray.tasks or self.waits)

    @property
    def is_driver(self) -> bool:
        return not (self.beat.is_ray_worker or self.beat.has_rank)

    @property
    def is_actor(self) -> bool:
        return self.beat.ray is not None and self.beat.ray.kind == "actor"

    @property
    def is_plain_task(self) -> bool:
        return self.beat.ray is not None and self.beat.ray.kind == "task"

    @property
    def is_builtin(self) -> bool:
        """Whether it runs the code of one of Ray's libraries, and not the user's function."""
        return self.beat.ray is not None and self.beat.ray.is_builtin and not self.is_training

    @property
    def is_training(self) -> bool:
        """Whether it is a thread that trains beside its actor's tasks."""
        return self.task is not None and self.task.id == TRAINING

    @property
    def communicates(self) -> bool:
        """Whether it is in a collective, or waits for a GPU that may be in one."""
        return self.beat.communicating or self.beat.awaits_gpu

    @property
    def is_parked(self) -> bool:
        return self.task is not None and self.task.parked

    @property
    def is_stuck(self) -> bool:
        """Whether nothing else can help it on, should it make no progress."""
        runs = self.task is not None or self.beat.ray is None
        return runs and not (self.waits or self.is_parked or self.is_driver)

    @property
    def moved_age_s(self) -> float:
        """The time since its own or its process's last progress."""
        ray = self.beat.ray
        own_s = self.task.age_s if self.task else ray.turnover_age_s if ray else float("inf")
        return min(own_s, self.beat.progress_age_s)


# The runners that a wait leads to, the nearest first, each with the one that waits for it.
Path = dict[Runner, Runner | None]


class ActorGraph:
    """Links the tasks of a job's living processes by their waits in Ray and in process groups."""

    def __init__(self, beats: Iterable[RankHeartbeat]) -> None:
        self.processes: dict[str, Runner] = {}
        self.tasks: dict[str, list[Runner]] = {}
        self.worlds: dict[WorldKey, dict[int, RankHeartbeat]] = {}
        self._actors: dict[str, str] = {}  # the process of each actor
        self._running: dict[tuple[str, str], Runner] = {}  # by the ids of the actor and the task
        for beat in beats:
            if not beat.dead:
                self._add(beat)
        for runner in self._running.values():
            self._link_work(runner, runner.task.awaits if runner.task else ())
        for key, ranks in list(self.worlds.items()):
            if any(beat.ray for beat in ranks.values()):
                self._link_peers(ranks)
            else:
                del self.worlds[key]

    def _add(self, beat: RankHeartbeat) -> None:
        ray = beat.ray
        self.processes[beat.id] = Runner(beat)
        self.tasks[beat.id] = [Runner(beat, task) for task in ray.tasks] if ray else []
        if beat.asked is not None or beat.size > 1:
            self.worlds.setdefault((beat.key, beat.size), {})[beat.rank] = beat
        if ray is not None:
            self._actors[ray.actor] = beat.id
            for task, runner in zip(ray.tasks, self.tasks[beat.id], strict=True):
                scope = ray.actor if ray.is_worker else beat.id  # Every driver has the same task.
                self._running[scope, task.id] = runner

    def _link_work(self, runner: Runner, awaits: Iterable[Work]) -> None:
        for work in awaits:
            process = self._actors.get(work.actor) if work.actor else None
            if (running := self._running.get((work.actor, work.id))) is not None:
                runner.awaited.append(running)
            elif work.inputs:
                self._link_work(runner, work.inputs)
            elif process is not None:  # The call waits for its turn.
                runner.awaited += (self.processes[process], *self.tasks[process])
            else:
                (runner.queued if work.queued else runner.unseen).append(work)

    def _link_peers(self, ranks: dict[int, RankHeartbeat]) -> None:
        for wait in Graph(ranks).waits:
            laggards = [self.main(ranks[rank]) for rank in wait.laggards if rank in ranks]
            for rank in wait.waiters:
                waiter = self.main(ranks[rank])
                # Many waiters share one list, so that the graph does not grow with their square.
                waiter.peers = waiter.peers + laggards if waiter.peers else laggards
                waiter.misses_peers |= len(laggards) < len(wait.laggards)

    def main(self, beat: RankHeartbeat) -> Runner:
        """Return the runner that stands for a process."""
        return next(iter(self.tasks[beat.id]), self.processes[beat.id])

    def drivers(self) -> list[Runner]:
        return [self.main(p.beat) for p in self.processes.values() if p.beat.ray and p.is_driver]

    def all_tasks(self) -> list[Runner]:
        return list(self._running.values())

    def starts(self) -> list[list[Runner]]:
        """Return the sets of runners that must not stall: each driver, and each world's ranks.

        Those are the ranks that wait in a collective, or else those of a world that is training.
        Other tasks may rest for as long as the job goes on without them.
        """
        found = [[driver] for driver in self.drivers()]
        for ranks in self.worlds.values():
            mains = [self.main(beat) for beat in ranks.values()]
            busy = [one for one in mains if one.task is not None or one.beat.ray is None]
            waiting: dict[int, list[Runner]] = {}
            for one in busy:
                if one.peers or one.misses_peers:
                    waiting.setdefault(hash(tuple(one.peers[:2])), []).append(one)
            trains = any(beat.step or not beat.is_ray_worker for beat in ranks.values())
            # A call to only some of the ranks, as to save a checkpoint, holds up no other.
            needed = len(busy) == len(mains) or any(map(_runs_a_loop_or_communicates, busy))
            found += waiting.values() or ([busy] if trains and needed else [])
        return found


def _runs_a_loop_or_communicates(rank: Runner) -> bool:
    return rank.is_training or rank.communicates or not rank.beat.is_ray_worker


def follow(start: Iterable[Runner]) -> Path:
    """Return the runners, and all that they wait for, however indirectly."""
    path: Path = dict.fromkeys(start)
    order, crossed = list(path), set()
    for runner in order:
        peers = [] if id(runner.peers) in crossed else runner.peers
        crossed.add(id(runner.peers))
        for other in (*runner.awaited, *peers):
            if other not in path:
                path[other] = runner
                order.append(other)
    return path


def cycle(path: Path) -> list[Runner]:
    """Return the runners of a path that wait for each other."""
    core = {runner for runner in path if runner.awaited or runner.peers}
    while True:
        lists = {id(each): each for one in core for each in (one.awaited, one.peers)}
        onward = {key for key, others in lists.items() if not core.isdisjoint(others)}
        awaited = core.intersection(other for others in lists.values() for other in others)
        kept = {one for one in awaited if id(one.awaited) in onward or id(one.peers) in onward}
        if kept == core:
            return [runner for runner in path if runner in core]
        core = kept
