"""Keeps the list of a node's ranks up to date, as their journals appear and their processes end."""

import logging
import os
from pathlib import Path

from hangwatch.node import journal_guard
from hangwatch.node.tracker import RankTracker
from hangwatch.node.transfers import TransferWatch
from hangwatch.probes import procfs
from hangwatch.runtime.rundir import RunDir, discard

log = logging.getLogger(__name__)

_SWEEP_INTERVAL_S = 10.0
_CHILD_FILES = (".card", ".dump", ".answer", ".trace", ".new")


class RankRegistry:
    """Holds a `RankTracker` for each journal in the run folder.

    A process that has a journal may turn out to be a launcher and not a rank. A dead rank is kept
    until the coordinator no longer needs it.
    """

    def __init__(self, run_dir: Path, host: str) -> None:
        self._run_dir = run_dir
        self._host = host
        self._trackers: dict[str, RankTracker] = {}
        self._transfers = TransferWatch()  # One reading of the node's sockets serves all ranks.
        self._swept_at = 0.0

    def ranks(self) -> list[RankTracker]:
        """Return the ranks, living or dead, without the launchers."""
        return [tracker for tracker in self._trackers.values() if tracker.is_rank]

    def live(self) -> list[RankTracker]:
        """Return every living process that has a journal, launchers included."""
        return [tracker for tracker in self._trackers.values() if not tracker.dead]

    def live_rank_pids(self) -> frozenset[int]:
        return frozenset(tracker.pid for tracker in self.ranks() if not tracker.dead)

    def apart_pids(self) -> frozenset[int]:
        """Return the processes that count as nobody's children: the ranks, and a local Ray."""
        started = (t.ray.record.services for t in self.live() if t.ray.record)
        return self.live_rank_pids().union(*started)

    def poll(self, now: float) -> None:
        """Register new journals, and update the tracker of each living process."""
        names = os.listdir(self._run_dir)
        for name in sorted({n for n in names if n.endswith(".journal")} - self._trackers.keys()):
            self._register(name, now)
        pids = self.apart_pids()
        for name, tracker in list(self._trackers.items()):
            if not tracker.dead:
                tracker.poll(now, pids)
                if tracker.dead:
                    log.info("%s has died, with status %s", tracker, tracker.lifetime.status)
                    tracker.journal.copy_to(tracker.path)  # A restarted relay will need it.
            elif not tracker.is_rank:
                reason = "its journal is damaged" if tracker.damaged else "it was a launcher"
                log.info("dropped %s: %s", tracker, reason)
                self._trackers.pop(name).close()
        if now - self._swept_at > _SWEEP_INTERVAL_S:
            self._swept_at = now
            self._remove_stale_files(names)

    def _register(self, name: str, now: float) -> None:
        try:
            new = RankTracker(self._run_dir / name, self._host, now, self._transfers)
        except (OSError, ValueError):
            log.warning("dropped %s: it cannot be read as a journal", name, exc_info=True)
            discard(self._run_dir / name)
            return
        for other_name, other in list(self._trackers.items()):
            if other.pid == new.pid and other.lifetime.status is None:
                log.info("dropped %s: it ran exec, and has a new journal", other)
                self._trackers.pop(other_name).close()
            elif other.pid == new.identity.parent:
                other.is_launcher = True
                log.info("%s is a launcher: it started %s", other, new)
            elif other.identity.parent == new.pid:
                new.is_launcher = True
                log.info("%s is a launcher: it started %s", new, other)
        self._trackers[name] = new
        log.info("registered %s", new)
        journal_guard.hide(new.path)
        discard(RunDir(self._run_dir).ranks_killed)

    def forget(self, ids: list[str]) -> None:
        """Drop those of these ranks that are dead."""
        for name, tracker in list(self._trackers.items()):
            if tracker.dead and tracker.id in ids:
                log.info("dropped %s: the coordinator no longer needs it", tracker)
                self._trackers.pop(name).close()

    def _remove_stale_files(self, names: list[str]) -> None:
        """Delete the files of dead child processes. Loader workers leave some in every epoch."""
        ranks = {tracker.pid for tracker in self._trackers.values()}
        for name in names:
            pid = name.partition(".")[0]
            if not (name.endswith(_CHILD_FILES) and pid.isdecimal()):
                continue
            if int(pid) not in ranks and not procfs.alive(int(pid)):
                discard(self._run_dir / name)
