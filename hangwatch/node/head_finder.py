"""Works out which node is the job's head, from what its launchers and ranks know."""

import logging
import os
from urllib.parse import urlsplit

from msgspec.structs import replace

from hangwatch.agent.discovery import host_name
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.probes import procfs
from hangwatch.probes.records import IdentityRecord, read_file
from hangwatch.runtime.rundir import RunDir
from hangwatch.runtime.settings import split_address
from hangwatch.transport import link
from hangwatch.transport.wire import LauncherInfo

log = logging.getLogger(__name__)

_PARTIAL_S = 2.0  # The ranks of a node start a little apart, so wait this long for the rest.
# These mark a process started by mpirun or srun, which pass the wrapper's variables on.
_TASK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class HeadFinder:
    """Follows this node's launchers, and derives the job's `Meeting` from them or the ranks."""

    def __init__(self, run_dir: RunDir, plan: JobPlan) -> None:
        self._run_dir = run_dir
        self._plan = plan
        self._launchers: dict[str, LauncherInfo] = {}
        self._partial_since: float | None = None
        self._complete_worlds: set[tuple[str | None, int]] = set()

    @property
    def launcher(self) -> LauncherInfo | None:
        """The oldest launcher that still runs, or else the one that started last."""
        launchers = list(self._launchers.values())
        running = (launcher for launcher in launchers if not launcher.ended)
        return next(running, launchers[-1] if launchers else None)

    @property
    def runner_pids(self) -> set[int]:
        """The pids of DeepSpeed's running runners, which start the launchers on all nodes."""
        launchers = self._launchers.values()
        return {info.pid for info in launchers if info.kind == "runner" and not info.ended}

    def _update_launchers(self) -> None:
        folder = self._run_dir.path
        names = {name for name in os.listdir(folder) if name.endswith(".launch")}
        new = {
            n: info
            for n in names - self._launchers.keys()
            if (info := read_file(folder / n, LauncherInfo))
        }
        # A runner and the launcher that it starts may appear at once. The runner goes first,
        # whatever its pid, because pids wrap around.
        for name in sorted(new, key=lambda name: (new[name].kind != "runner", new[name].pid)):
            new[name].waiting = new[name].kind == "torchrun"
            self._launchers[name] = new[name]
            log.info("a launcher has started: %s", new[name])
        for launcher in self._launchers.values():
            launcher.ended = launcher.ended or not procfs.alive(launcher.pid)

    def current(self, ranks: list[IdentityRecord], now: float) -> Meeting | None:
        """Return where the job's nodes meet, given the living ranks, or None if that is unknown.

        An address given with `--coordinator` replaces the one that was found.
        """
        self._update_launchers()
        launcher = self.launcher
        if launcher is not None and launcher.waiting and not launcher.ended:
            launcher.waiting = not procfs.children(launcher.pid)
        meeting = self._plan.meeting or self._choose(launcher, ranks, now)
        if meeting is None or self._plan.settings.coordinator is None:
            return meeting if meeting and meeting.hosts[0] else None
        host, port = self._plan.settings.coordinator
        hosting = meeting.hosting if meeting.exported else None
        return replace(meeting, hosts=(host,), port=port, hosting=hosting)

    def _choose(
        self, launcher: LauncherInfo | None, ranks: list[IdentityRecord], now: float
    ) -> Meeting | None:
        """Find the meeting from the best source: the wrapper, then a launcher, then the ranks."""
        exported = Meeting(self._run_dir.path.name, (host_name(),), hosting=True, exported=True)
        if self._run_dir.spread.exists() or (launcher and launcher.kind == "runner"):
            return exported
        if launcher is not None and not launcher.ended:
            if launcher.multi_node and self._started_by_wrapped_launcher(launcher.pid):
                return exported
            hosting = None if launcher.node_rank is None else launcher.node_rank == 0
            host = _host(launcher.address, with_port=launcher.node_rank is not None)
            return Meeting(launcher.id, (host,), hosting) if launcher.multi_node else None
        world = self._partial_world(ranks, now)
        if not world:
            return None
        if any(self._started_by_wrapped_launcher(rank.pid) for rank in world):
            return exported
        address = next((rank.asked[0] for rank in world if rank.asked), None)
        if address is None and world[0].variable in ("RANK", "LOCAL_RANK"):
            address = world[0].key
        if address is None:
            return None
        host = _host(address, with_port=True)
        hosting = any(rank.rank == 0 for rank in world)
        certain = not link.is_loopback(host) and host != host_name()
        return Meeting(address.removeprefix("tcp://"), (host,), hosting, certain=certain)

    def _started_by_wrapped_launcher(self, pid: int) -> bool:
        """Return whether an mpirun or srun inside the wrapper started the process.

        If one runs around the wrapper instead, the relay has the same variables as the process.
        """
        theirs = procfs.environment(pid) if self._plan.wrapped else {}
        names = (*_TASK_VARIABLES, "SLURM_STEP_ID")
        return any(name in theirs and theirs[name] != os.environ.get(name) for name in names)

    def _partial_world(self, ranks: list[IdentityRecord], now: float) -> list[IdentityRecord]:
        """Return this node's ranks of a world that also has ranks on other nodes, if any."""
        worlds: dict[tuple[str | None, int], list[IdentityRecord]] = {}
        for rank in ranks:
            worlds.setdefault((rank.key, rank.size), []).append(rank)
        for key, members in worlds.items():
            if len({rank.rank for rank in members}) >= key[1]:
                # Remember it, because the ranks will end one by one.
                self._complete_worlds.add(key)
        self._complete_worlds &= worlds.keys()
        partial = [members for key, members in worlds.items() if key not in self._complete_worlds]
        if not partial:
            self._partial_since = None
            return []
        self._partial_since = now if self._partial_since is None else self._partial_since
        settled = now - self._partial_since >= _PARTIAL_S
        return next((world for world in partial if settled or any(r.epoch for r in world)), [])


def _host(address: str, with_port: bool) -> str:
    """Return the address's host, or "" if it has none, as with a rendezvous in a file."""
    if "://" in address:
        try:
            return urlsplit(address).hostname or ""
        except ValueError:
            return ""
    # Launchers join an IPv6 address and a port without brackets.
    return address.rpartition(":")[0].strip("[]") if with_port else split_address(address)[0]
