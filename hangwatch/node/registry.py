"""The ranks of one node, as their journals come and go."""

import os
from pathlib import Path

from hangwatch.node import journal_guard
from hangwatch.node.tracker import RankTracker
from hangwatch.probes import procfs
from hangwatch.runtime.rundir import discard

_SWEEP_INTERVAL_S = 10.0
_CHILD_FILES = (".card", ".dump", ".answer", ".trace", ".new")


class RankRegistry:
    def __init__(self, run_dir: Path, host: str) -> None:
        self._run_dir = run_dir
        self._host = host
        self._watched: dict[str, RankTracker] = {}
        self._swept_at = 0.0

    def ranks(self) -> list[RankTracker]:
        return [watched for watched in self._watched.values() if watched.is_rank]

    def live(self) -> list[RankTracker]:
        """Launchers among them."""
        return [watched for watched in self._watched.values() if not watched.dead]

    def live_rank_pids(self) -> frozenset[int]:
        return frozenset(watched.pid for watched in self.ranks() if not watched.dead)

    def poll(self, now: float) -> None:
        names = os.listdir(self._run_dir)
        for name in sorted({n for n in names if n.endswith(".journal")} - self._watched.keys()):
            self._admit(name, now)
        pids = self.live_rank_pids()
        for name, watched in list(self._watched.items()):
            if not watched.dead:
                watched.poll(now, pids)
                if watched.dead:
                    watched.journal.copy_to(watched.path)  # for a relay that takes over
            elif not watched.is_rank:
                self._watched.pop(name).close()
        if now - self._swept_at > _SWEEP_INTERVAL_S:
            self._swept_at = now
            self._sweep(names)

    def _admit(self, name: str, now: float) -> None:
        try:
            new = RankTracker(self._run_dir / name, self._host, now)
        except (OSError, ValueError):
            discard(self._run_dir / name)
            return
        for other_name, other in list(self._watched.items()):
            if other.pid == new.pid and other.life.status is None:
                self._watched.pop(other_name).close()  # It ran exec.
            elif other.pid == new.identity.parent:
                other.launcher = True
            elif other.identity.parent == new.pid:
                new.launcher = True
        self._watched[name] = new
        journal_guard.hide(new.path)

    def forget(self, ids: list[str]) -> None:
        for name, watched in list(self._watched.items()):
            if watched.dead and watched.id in ids:
                self._watched.pop(name).close()

    def _sweep(self, names: list[str]) -> None:
        """Loader workers come and go with every epoch, and each leaves files."""
        ranks = {watched.pid for watched in self._watched.values()}
        for name in names:
            pid = name.partition(".")[0]
            if not (name.endswith(_CHILD_FILES) and pid.isdecimal()):
                continue
            if int(pid) not in ranks and not procfs.alive(int(pid)):
                discard(self._run_dir / name)
