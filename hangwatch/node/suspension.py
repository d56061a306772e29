"""Tells a job that somebody has suspended from one in which a rank has stopped."""

from hangwatch.model.plan import JobPlan
from hangwatch.node.registry import RankRegistry
from hangwatch.probes import procfs
from hangwatch.transport.wire import LauncherInfo


def is_suspended(
    plan: JobPlan, command: int | None, launch: LauncherInfo | None, roster: RankRegistry
) -> bool:
    """Ctrl-Z stops the wrapper. Otherwise it takes every rank here, and what launched them."""
    if _is_stopped(plan.owner):
        return True
    ranks = roster.live_rank_pids()
    if not plan.wrapped:  # Ctrl-Z does not reach a keeper, which may know of no launcher.
        return bool(ranks) and all(map(_is_stopped, ranks))
    launchers = {command, launch.pid if launch and not launch.ended else None} - ranks
    return any(map(_is_stopped, launchers)) and all(map(_is_stopped, ranks))


def _is_stopped(pid: int | None) -> bool:
    found = procfs.stat(pid) if pid else None
    return found is not None and found.stopped
