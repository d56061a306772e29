"""Keeps the accounts of a run for `hangwatch history`: its GPU time, its faults and its outcome."""

from collections import defaultdict
from collections.abc import Callable

from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.model import RankHeartbeat, history
from hangwatch.model.history import Fault, Outcome, Place


class Ledger:
    """Charges each moment of each world to one use, and counts one GPU for each rank."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.gpu_s: defaultdict[str, float] = defaultdict(float)
        self.ranks = 0  # of the largest world
        self._hosts: dict[str, None] = {}  # of the worlds that have ended
        self._worlds: list[World] = []  # as of the last tick
        self._latest: World | None = None
        self._newest_number = -1
        self._numbers_then: dict[int, int] = {}  # by incident, `_newest_number` when it was found
        self._ticked_at = 0.0
        self._empty_s = 0.0  # since the last world ended, or the job began

    def tick(self, now: float) -> None:
        job = self._job
        elapsed_s, self._ticked_at = now - self._ticked_at, now
        for world in set(self._worlds).difference(job.worlds.all):
            self._hosts.update(dict.fromkeys(world.hosts.values()))
        self._worlds = list(job.worlds.all)
        by_number = {number: world for world in self._worlds for number in world.numbers.values()}
        self._newest_number = max([self._newest_number, *by_number])
        self._latest = by_number.get(self._newest_number, self._latest)
        # Ray's driver has a world of its own, but no GPU.
        counted = [world for world in self._worlds if _first(world).has_rank]
        all_ranks = sum(world.size for world in counted)
        troubles: dict[World, OpenIncident] = {}
        for incident in job.incidents.all:
            # A hang outside any world, as in a rendezvous, holds up all of them.
            home = by_number.get(incident.world)
            affected = [home] if home else counted if incident.is_open else []
            if incident.id not in self._numbers_then:
                self._numbers_then[incident.id] = self._newest_number
                self._charge_past(incident, home.size if home else all_ranks, now - elapsed_s)
            for world in () if incident.resolved else affected:
                if world not in troubles or incident.verdict.is_hang:
                    troubles[world] = incident
        for world in counted:
            self.ranks = max(self.ranks, world.size)
            self._charge(world, troubles.get(world), elapsed_s * world.size)
        if self._newest_number < 0 and self._worlds:  # No script has made a process group.
            self._latest = self._worlds[-1]
        # While a launcher starts or restarts the ranks, their GPUs wait.
        self.gpu_s["startup"] += self._empty_s * all_ranks
        self._empty_s = 0.0 if counted else self._empty_s + elapsed_s

    def _charge_past(self, incident: OpenIncident, ranks: int, until: float) -> None:
        """Charge a fault for the time that it had cost before it was found."""
        if incident.verdict.is_hang:
            lost_s, use = until - incident.began_at, "stalls"
        elif (trend := incident.trend) is not None:
            lost_s, use = history.lost_s(trend, trend.now.last_step), "slowness"
        else:
            return
        history.reassign(self.gpu_s, lost_s * ranks, incident.verdict.phase, use)

    def _charge(self, world: World, incident: OpenIncident | None, gpu_s: float) -> None:
        if incident is not None and incident.verdict.is_hang:
            self.gpu_s["stalls"] += gpu_s
            return
        phase = _first(world).phase
        self.gpu_s[history.use_of(phase)] += gpu_s
        trend = incident.trend if incident is not None and phase == "train" else None
        if trend is not None and trend.now.length_s:
            share = history.excess_s(trend) / trend.now.length_s
            history.reassign(self.gpu_s, share * gpu_s, phase, "slowness")

    def hosts(self) -> list[str]:
        """Return the nodes that have run ranks or Ray's workers, or else this one."""
        running = (host for world in self._worlds for host in world.hosts.values())
        nodes = self._job.nodes.all.values() if self._job.actors.in_use else ()
        found = {*self._hosts, *running, *(node.name for node in nodes)}
        return sorted(found) or [self._job.plan.node]

    def faults(self, dated: Callable[[int], float]) -> list[Fault]:
        """Return the latest faults. `dated` gives the time of the incident with an id."""
        return [
            Fault(
                kind=incident.verdict.kind,
                effect=history.effect_of(incident.verdict.crashed, incident.verdict.advisory),
                time=dated(incident.id),
                open=self._is_open(incident),
                places=history.places_of(
                    (one.rank, one.role != "rank", Place(at.file, at.line, at.function))
                    for one in incident.verdict.suspects
                    if (at := one.place) is not None and at.line is not None
                ),
                bad_nodes=incident.verdict.bad_nodes,
            )
            for incident in self._job.incidents.all[-history.MAX_FAULTS :]
        ]

    def _is_open(self, incident: OpenIncident) -> bool:
        """Return whether the job has neither recovered from a fault, nor started anew after it."""
        newest_then = self._numbers_then.get(incident.id, self._newest_number)
        restarted = incident.world_ended and self._newest_number > newest_then
        return not (incident.resolved or incident.verdict.advisory or restarted)

    def outcome(self, ended: bool, has_status: bool) -> Outcome:
        """Return how the run has ended, or what is known if it were to die now.

        Without a wrapper there is no exit status, so the ranks' own ends have to tell.
        """
        job, latest = self._job, self._latest
        open_faults = list(filter(self._is_open, job.incidents.all))
        if any(incident.verdict.is_hang for incident in open_faults):
            return "hung"
        if job.interrupted or (latest is not None and latest.interrupted):
            return "interrupted"
        if open_faults or job.failed:
            return "crashed"
        if not (ended and job.command_ended):
            return "unknown"
        return "crashed" if not has_status and latest is not None and latest.failed else "finished"


def _first(world: World) -> RankHeartbeat:
    return next(iter(world.members.values())).beat
