"""Detects nodes that never arrive. Until all have come, a launcher starts no rank to watch."""

from msgspec.structs import replace

from hangwatch.coordinator.core import policy
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.pace import UNTIMED_S
from hangwatch.diagnosis import diagnose
from hangwatch.model import Absence, Snapshot, Stall, hostlist
from hangwatch.transport.wire import LauncherInfo

_WORKING_S = 2.0
_GAVE_UP_S = 3.0  # A launcher that fails sooner than this has not failed for lack of a node.


class RendezvousMonitor:
    """Counts the nodes whose launchers wait for each other, against the start-up timeout."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.incident: OpenIncident | None = None
        self._absence: Absence | None = None
        self._since = 0.0

    def tick(self, now: float) -> None:
        job = self._job
        absence = self._find_absence(now) if job.nodes.in_rendezvous else None
        if absence is None and self.incident is not None and not job.is_finishing:
            self.incident.resolve(now)
            self.incident = None
        changed, self._absence = absence != self._absence, absence
        if changed:
            job.log("rendezvous", "the nodes that are waited for have changed", absence=absence)
        if absence is None:
            return
        # A node that prepares data before it starts its launcher is on its way.
        beats = (beat for world in job.worlds.all for beat in world.beats(now).values())
        working = any(not beat.dead and beat.quiet_s < _WORKING_S for beat in beats)
        if changed or working or job.worlds.pause.active:
            self._since = now
        if job.interrupted:
            return
        timeout = job.settings.timeout_for("startup")
        timeout_s = timeout if isinstance(timeout, float) else UNTIMED_S
        stall = Stall((), now - self._since, timeout_s, explicit=timeout != "auto")
        overdue = timeout != "off" and stall.stalled_for_s >= timeout_s
        gave_up = job.is_finishing and job.failed and stall.stalled_for_s > _GAVE_UP_S
        if changed if self.incident else (overdue or gave_up):
            snapshot = Snapshot(0, 0, {}, stall, absence=absence, over=job.is_finishing)
            if verdict := diagnose(snapshot):
                self.incident = job.incidents.report(self.incident, verdict, snapshot, now)
        if self.incident and overdue and not job.is_finishing and policy.allows_for_stall(stall):
            job.act(self.incident)

    def _find_absence(self, now: float) -> Absence | None:
        nodes = self._job.nodes
        launchers = [
            (node.name, launcher)
            for node in nodes.all.values()
            if (launcher := node.heartbeat.launcher)
            and (self._job.is_finishing or not launcher.ended)
        ]
        waiting = next((launcher for _, launcher in launchers if launcher.waiting), None)
        if waiting is None or waiting.min_nodes < 2 or nodes.has_unreachable(now):
            return None
        arrived = [(name, launcher) for name, launcher in launchers if launcher.id == waiting.id]
        if len(arrived) >= waiting.min_nodes or not all(other.waiting for _, other in arrived):
            return None
        names = sorted(name for name, _ in arrived)
        if nodes.isolation is not None:
            return Absence([nodes.isolation.head], names)
        return _absence(waiting, arrived, names)


def _absence(
    launcher: LauncherInfo, arrived: list[tuple[str, LauncherInfo]], names: list[str]
) -> Absence:
    """Identify the missing nodes by name if possible, or else by their --node-rank."""
    absence = Absence([], names, launcher.min_nodes)
    listed = hostlist.expand(launcher.hostlist)
    hosts = set(names)
    if len(listed) == launcher.min_nodes and hosts <= set(listed) and len(hosts) == len(arrived):
        return replace(absence, names=[name for name in listed if name not in hosts])
    if launcher.node_rank is None:
        return absence
    present = {other.node_rank for _, other in arrived}
    count = min(launcher.min_nodes, hostlist.MAX_NODES)
    return replace(absence, node_ranks=[index for index in range(count) if index not in present])
