"""Finds the processes of Ray that a kill must spare, because they serve other jobs too."""

from itertools import pairwise

from hangwatch.node.tracker import RankTracker
from hangwatch.probes import procfs

_NATIVE = ("raylet", "gcs_server")
# The Python processes that `ray start` leaves running beside those, by a part of their command.
_SERVICES = (
    "/ray/autoscaler/",
    "/ray/dashboard/",
    "/ray/_private/log_monitor.py",
    "/ray/_private/ray_process_reaper.py",
    "ray.util.client.server",
)


def shared_processes(candidates: set[int], trackers: list[RankTracker]) -> set[int]:
    """Return those of the candidates that are a cluster's, another job's or a detached actor's.

    All that a raylet has started is the cluster's, unless its journal shows it to be this job's. A
    Ray that `ray.init` has started is not shared: it cannot outlive its driver.
    """
    own, private, tops = set[int](), set[int](), set[int]()
    for tracker in trackers:
        record = tracker.ray.record
        private.update(record.services if record else ())
        if not tracker.dead:
            (tops if record and record.detached else own).add(tracker.pid)
    for pid in candidates - private - own:
        if _is_service(pid):
            tops.add(pid)
    detached = tops & {tracker.pid for tracker in trackers}
    spared = tops.union(*(procfs.descendants(pid, frozenset(own)) for pid in tops - detached))
    return spared.union(*map(procfs.descendants, detached)) & candidates


def _is_service(pid: int) -> bool:
    found, words = procfs.stat(pid), procfs.read(pid, "cmdline").split("\0")[:4]
    if found is None or found.name in _NATIVE:
        return found is not None
    # `ray start --block` ends its node when it is told to stop.
    programs = (word.rpartition("/")[2] for word, after in pairwise(words) if after == "start")
    blocks = not {"ray", "ray.scripts.scripts"}.isdisjoint(programs)
    return blocks or any(part in word for word in words[:3] for part in _SERVICES)
