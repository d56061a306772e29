"""Works out where this job's nodes meet, from what its launchers and its ranks say."""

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

_PARTIAL_S = 2.0  # Ranks of one node start a little apart.
# A rank that has one of these came from a launcher that hands the wrapper's variables on.
_SPREADING = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class HeadFinder:
    def __init__(self, run_dir: RunDir, plan: JobPlan) -> None:
        self._run_dir = run_dir
        self._plan = plan
        self._launches: dict[str, LauncherInfo] = {}
        self._partial_since: float | None = None
        self._whole: set[tuple[str | None, int]] = set()

    @property
    def launch(self) -> LauncherInfo | None:
        """The oldest that still runs, or else the last."""
        launches = list(self._launches.values())
        running = (launch for launch in launches if not launch.ended)
        return next(running, launches[-1] if launches else None)

    @property
    def runners(self) -> set[int]:
        return {x.pid for x in self._launches.values() if x.kind == "runner" and not x.ended}

    def _follow_launches(self) -> None:
        folder = self._run_dir.path
        names = {name for name in os.listdir(folder) if name.endswith(".launch")}
        new = {
            n: x
            for n in names - self._launches.keys()
            if (x := read_file(folder / n, LauncherInfo))
        }
        # A runner and the launcher that it starts may appear at once, and pids wrap around.
        for name in sorted(new, key=lambda name: (new[name].kind != "runner", new[name].pid)):
            new[name].waiting = new[name].kind == "torchrun"
            self._launches[name] = new[name]
        for launch in self._launches.values():
            launch.ended = launch.ended or not procfs.alive(launch.pid)

    def current(self, ranks: list[IdentityRecord], now: float) -> Meeting | None:
        """`ranks` are those that live. None means that nothing new is known."""
        self._follow_launches()
        launch = self.launch
        if launch is not None and launch.waiting and not launch.ended:
            launch.waiting = not procfs.children(launch.pid)
        meeting = self._plan.meeting or self._choose(launch, ranks, now)
        if meeting is None or self._plan.settings.coordinator is None:
            return meeting if meeting and meeting.hosts[0] else None
        host, port = self._plan.settings.coordinator
        hosting = meeting.hosting if meeting.exported else None
        return replace(meeting, hosts=(host,), port=port, hosting=hosting)

    def _choose(
        self, launch: LauncherInfo | None, ranks: list[IdentityRecord], now: float
    ) -> Meeting | None:
        exported = Meeting(self._run_dir.path.name, (host_name(),), hosting=True, exported=True)
        if self._run_dir.spread.exists() or (launch and launch.kind == "runner"):
            return exported
        if launch is not None and not launch.ended:
            if launch.multi_node and self._was_spread(launch.pid):
                return exported
            hosting = None if launch.node_rank is None else launch.node_rank == 0
            host = _host(launch.address, with_port=launch.node_rank is not None)
            return Meeting(launch.id, (host,), hosting) if launch.multi_node else None
        world = self._partial(ranks, now)
        if not world:
            return None
        if any(self._was_spread(rank.pid) for rank in world):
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

    def _was_spread(self, pid: int) -> bool:
        """Whether the process comes from mpirun or srun inside the wrapper, and not around it."""
        theirs = procfs.environment(pid) if self._plan.wrapped else {}
        names = (*_SPREADING, "SLURM_STEP_ID")
        return any(name in theirs and theirs[name] != os.environ.get(name) for name in names)

    def _partial(self, ranks: list[IdentityRecord], now: float) -> list[IdentityRecord]:
        """The ranks of a world whose other ranks are not on this node."""
        worlds: dict[tuple[str | None, int], list[IdentityRecord]] = {}
        for rank in ranks:
            worlds.setdefault((rank.key, rank.size), []).append(rank)
        for key, members in worlds.items():
            if len({rank.rank for rank in members}) >= key[1]:
                self._whole.add(key)  # It stays so when its ranks end one by one.
        self._whole &= worlds.keys()
        partial = [members for key, members in worlds.items() if key not in self._whole]
        if not partial:
            self._partial_since = None
            return []
        self._partial_since = now if self._partial_since is None else self._partial_since
        settled = now - self._partial_since >= _PARTIAL_S
        return next((world for world in partial if settled or any(r.epoch for r in world)), [])


def _host(address: str, with_port: bool) -> str:
    """Empty where there is none, as for a rendezvous in a file."""
    if "://" in address:
        try:
            return urlsplit(address).hostname or ""
        except ValueError:
            return ""
    # Launchers join an IPv6 address and a port without brackets.
    return address.rpartition(":")[0].strip("[]") if with_port else split_address(address)[0]
