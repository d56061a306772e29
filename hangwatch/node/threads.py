"""Reads the counters of a rank's threads, sparing the hundreds that only ever sleep."""

from hangwatch.probes import procfs

_UNEXPLAINED_S = 0.05  # All threads are read if the known ones leave this much CPU time over.
_TURNS = 16  # Each sleeper is read once in this many readings, in case it waits for a core.


class ThreadReader:
    """Follows the threads of one process that have been seen to run."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._lively = {pid}
        self._readings = 0
        self.latest: dict[int, procfs.ThreadUse] = {}  # oldest first

    def read(self, cpu_s: float | None) -> None:
        """Renew `latest`. `cpu_s` is what the whole process has used since, if that is known."""
        before, ids = self.latest, procfs.thread_ids(self._pid)
        first, self._readings = not self._readings, self._readings + 1
        self._lively.intersection_update(ids)
        due = (tid for tid in ids if tid in self._lively or not (tid + self._readings) % _TURNS)
        found = procfs.threads(self._pid, due)
        explained_s = sum(use.cpu_s - before.get(tid, use).cpu_s for tid, use in found.items())
        if first or (cpu_s or 0.0) - explained_s >= _UNEXPLAINED_S:
            found |= procfs.threads(self._pid, [tid for tid in ids if tid not in found])
        self.latest = {tid: found[tid] for tid in ids if tid in found}
        self._lively.update(
            tid
            for tid, use in found.items()
            if use.state == "R" or use.cpu_s > before.get(tid, use).cpu_s
        )
