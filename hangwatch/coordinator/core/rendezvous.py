"""Counts the nodes that a launcher waits for. Until all have come, there is no rank to watch."""

from hangwatch.coordinator.core.incidents import Case
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.pace import UNTIMED_S
from hangwatch.coordinator.policy import may_strike
from hangwatch.diagnosis import diagnose
from hangwatch.model import Absence, Snapshot, Stall, hostlist
from hangwatch.transport.wire import LauncherInfo


class Muster:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.case: Case | None = None
        self._absence: Absence | None = None
        self._since = 0.0

    def tick(self, now: float) -> None:
        job = self._job
        absence = self._count(now) if job.nodes.mustering else None
        if absence is None and self.case is not None and not job.ending:
            self.case.resolve(now)
            self.case = None
        changed = absence != self._absence
        self._absence = absence
        if absence is None:
            return
        # A node that prepares data before it starts its launcher is on its way.
        beats = (beat for world in job.worlds.all for beat in world.beats(now).values())
        if changed or any(not beat.dead and beat.quiet_s < 2 for beat in beats):
            self._since = now
        timeout = job.settings.timeout_for("startup")
        if job.interrupted:
            return
        timeout_s = timeout if isinstance(timeout, float) else UNTIMED_S
        stall = Stall((), now - self._since, timeout_s, explicit=timeout != "auto")
        overdue = timeout != "off" and stall.stalled_for_s >= timeout_s
        gave_up = job.ending and job.failed and stall.stalled_for_s > 3
        if (self.case is None and (overdue or gave_up)) or (self.case and changed):
            snapshot = Snapshot(0, 0, {}, stall, absence=absence, over=job.ending)
            if verdict := diagnose(snapshot):
                self.case = self.case or Case(job.output)
                self.case.record(verdict, snapshot, now)
        if self.case and overdue and not job.ending and may_strike(False, 0, stall, False):
            job.strike(self.case)

    def _count(self, now: float) -> Absence | None:
        nodes = self._job.nodes
        launches = [
            (node.name, launch)
            for node in nodes.all.values()
            if (launch := node.heartbeat.launcher) and (self._job.ending or not launch.ended)
        ]
        waiting = next((launch for _, launch in launches if launch.waiting), None)
        if waiting is None or waiting.min_nodes < 2 or nodes.blind(now):
            return None
        arrived = [(name, launch) for name, launch in launches if launch.id == waiting.id]
        if len(arrived) >= waiting.min_nodes or not all(launch.waiting for _, launch in arrived):
            return None
        names = sorted(name for name, _ in arrived)
        if nodes.apart is not None:
            return Absence([nodes.apart.head], names)
        return Absence(_missing(waiting, arrived), names, waiting.min_nodes)


def _missing(launch: LauncherInfo, arrived: list[tuple[str, LauncherInfo]]) -> list[str]:
    listed = hostlist.expand(launch.hostlist)
    names = {name for name, _ in arrived}
    if len(listed) == launch.min_nodes and names <= set(listed) and len(names) == len(arrived):
        return [name for name in listed if name not in names]
    if launch.node_rank is None:
        return []
    indexes = {other.node_rank for _, other in arrived}
    count = min(launch.min_nodes, hostlist.MAX_NODES)
    return [f"with --node-rank {index}" for index in range(count) if index not in indexes]
