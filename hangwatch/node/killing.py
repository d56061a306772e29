"""Finds and ends the processes of a job on this node, and spares all others."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

from hangwatch.agent import layout
from hangwatch.probes import procfs

GRACE_S = 5.0  # between SIGTERM and SIGKILL
_KILL_WAIT_S = 5.0  # A process that is blocked in the kernel survives SIGKILL for a while.
_SRUN_S = 3.0  # srun's own grace, which begins when that of the other processes ends


def lineage(pid: int, description: str) -> list[int]:
    """Return the process and those of its ancestors that belong to the same job.

    `description` is the value of the job's variable in their environment.
    """
    found = [pid]
    while description and (stat := procfs.stat(found[-1])):
        if procfs.environment(stat.parent).get(layout.JOB_VARIABLE) != description:
            break
        found.append(stat.parent)
    return found


def job_processes(run_dir: str, roots: set[int]) -> set[int]:
    """Return `roots`, every process that inherited this run folder, and all their descendants.

    hangwatch's own helper processes are left out.
    """
    marked, helpers = set(), set()
    for pid in procfs.all_pids():
        environment = procfs.environment(pid)
        if environment.get(layout.RUN_DIR_VARIABLE) == run_dir:
            marked.add(pid)
        elif layout.HELPER_VARIABLE in environment:
            helpers.add(pid)
    tops = (roots | marked) - helpers
    return tops.union(*(procfs.descendants(pid, frozenset(helpers)) for pid in tops))


def end(find: Callable[[], set[int]], kill_at_once: set[int]) -> set[int]:
    """Send SIGTERM and later SIGKILL to the processes, and return those that survive both.

    `find` is called repeatedly, to catch processes that start meanwhile. Those in `kill_at_once`
    get SIGKILL straight away.
    """
    started: dict[int, int] = {}

    def living() -> dict[int, procfs.Stat]:
        """Include processes found earlier, because `find` may miss one that became an orphan."""
        for pid in find():
            if found := procfs.stat(pid):
                started[pid] = found.started
        stats = {pid: procfs.stat(pid) for pid in started}
        return {p: s for p, s in stats.items() if s and not s.dead and s.started == started[p]}

    left = living()
    # On SIGTERM, srun kills its tasks at once, so it gets that signal only after their grace
    # period. SIGKILL to srun would leave its tasks running.
    sruns = {pid for pid, found in left.items() if found.name == "srun"}
    _send(left.keys() & kill_at_once, signal.SIGKILL)
    _send(left.keys() - sruns, signal.SIGTERM)
    _send({pid for pid, found in left.items() if found.stopped}, signal.SIGCONT)
    began, unsignalled = time.monotonic(), set(sruns)
    while (left := living()) and (waited_s := time.monotonic() - began) < GRACE_S + _KILL_WAIT_S:
        if waited_s >= GRACE_S:
            _send(left.keys() & unsignalled, signal.SIGTERM)
            unsignalled.clear()
            _send(left.keys() - (sruns if waited_s < GRACE_S + _SRUN_S else set()), signal.SIGKILL)
        time.sleep(0.05)
    return set(left)


def end_ranks(ranks: set[int], spared: frozenset[int]) -> None:
    """Kill the ranks and their descendants at once, except for the subtrees of `spared`.

    They get no SIGTERM. A rank that handles it may exit with status 0, which its launcher takes for
    success, or may begin a checkpoint that a hung job cannot finish.
    """
    _send(ranks.union(*(procfs.descendants(pid, spared) for pid in ranks)), signal.SIGKILL)


def _send(pids: set[int], number: int) -> None:
    for pid in sorted(pids):
        with contextlib.suppress(OSError):
            os.kill(pid, number)
