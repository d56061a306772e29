"""Ends every process of a job on this node, and no other."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

from hangwatch.agent import layout
from hangwatch.probes import procfs

GRACE_S = 5.0
_PATIENCE_S = 5.0  # for processes that sit in the kernel, where even SIGKILL must wait
_SRUN_S = 3.0


def lineage(pid: int, description: str) -> list[int]:
    """The process, and its ancestors as far as they were started for the described job."""
    found = [pid]
    while description and (stat := procfs.stat(found[-1])):
        if procfs.environment(stat.parent).get(layout.JOB_VARIABLE) != description:
            break
        found.append(stat.parent)
    return found


def job_processes(run_dir: str, roots: set[int]) -> set[int]:
    """The roots, whatever inherited the job's own variable, and all their descendants."""
    marked, helpers = set(), set()
    for pid in procfs.all_pids():
        environment = procfs.environment(pid)
        if environment.get(layout.RUN_DIR_VARIABLE) == run_dir:
            marked.add(pid)
        elif layout.HELPER_VARIABLE in environment:
            helpers.add(pid)
    tops = (roots | marked) - helpers
    return tops.union(*(procfs.descendants(pid, frozenset(helpers)) for pid in tops))


def end(find: Callable[[], set[int]], abrupt: set[int]) -> set[int]:
    """Ask with SIGTERM, and insist with SIGKILL. Returns the processes that outlived both.

    The `abrupt` ones are not asked.
    """
    started: dict[int, int] = {}

    def living() -> dict[int, procfs.Stat]:
        """Those found earlier count too: an orphan may have lost its tie to the job."""
        for pid in find():
            if found := procfs.stat(pid):
                started[pid] = found.started
        stats = {pid: procfs.stat(pid) for pid in started}
        return {p: s for p, s in stats.items() if s and not s.dead and s.started == started[p]}

    left = living()
    # srun answers SIGTERM by killing its tasks outright, so it is asked once their grace is over.
    # SIGKILL would leave them running.
    sruns = {pid for pid, found in left.items() if found.name == "srun"}
    _send(left.keys() & abrupt, signal.SIGKILL)
    _send(left.keys() - sruns, signal.SIGTERM)
    _send({pid for pid, found in left.items() if found.stopped}, signal.SIGCONT)
    began, unasked = time.monotonic(), set(sruns)
    while (left := living()) and (waited_s := time.monotonic() - began) < GRACE_S + _PATIENCE_S:
        if waited_s >= GRACE_S:
            _send(left.keys() & unasked, signal.SIGTERM)
            unasked.clear()
            _send(left.keys() - (sruns if waited_s < GRACE_S + _SRUN_S else set()), signal.SIGKILL)
        time.sleep(0.05)
    return set(left)


def _send(pids: set[int], number: int) -> None:
    for pid in sorted(pids):
        with contextlib.suppress(OSError):
            os.kill(pid, number)
