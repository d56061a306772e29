"""Finds the running job that the user means by a pid, a job id, an `--out` folder, or nothing."""

import os
import re
from pathlib import Path

from hangwatch import schedulers
from hangwatch.client import local, remote
from hangwatch.model.saved import UnreadableFileError
from hangwatch.probes import procfs
from hangwatch.report import loading
from hangwatch.runtime.errors import HangwatchError

RunningJob = local.LocalJob | remote.RemoteJob

_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")


def find(given: str | None) -> list[RunningJob]:
    """Return the matching jobs, or raise HangwatchError if there is none."""
    here = local.jobs()
    if given is None:
        return [*here] or _only_running_job()
    if named := [job for job in here if job.name == given]:
        return [*named]
    if os.path.isdir(given) or not _ID.fullmatch(given):
        return _by_folder(Path(os.path.expanduser(given)), here)
    owners = _lineage(int(given)) if given.isdecimal() else []
    if around := [job for job in here if job.contains(owners)]:
        # A number may be both a pid and a job's id. The job's id wins.
        return _in_queue(given, here, hurried=True) or [*around]
    if found := _in_queue(given, here):
        return found
    remedy = "`hangwatch status` alone lists the jobs"
    if owners:
        remedy = f"for a job that runs without hangwatch, use `hangwatch attach {given}`"
    raise HangwatchError(f"no watched job of yours has the id or the pid {given}; {remedy}")


def _lineage(pid: int) -> list[int]:
    """Return the pid and those of its ancestors, or nothing if there is no such process."""
    found = procfs.stat(pid)
    return [pid, *_lineage(found.parent)] if found else []


def _only_running_job() -> list[RunningJob]:
    """Return the user's one running job in the scheduler's queue.

    Querying a remote job starts a task inside it, so with several jobs the user has to choose.
    """
    scheduler = schedulers.installed()
    running = [job for job in scheduler.queued(hurried=True) if job.state == "RUNNING"]
    if len(running) == 1:
        return [remote.RemoteJob(scheduler, running[0])]
    if running:
        ids = short_list([job.shown_id for job in running])
        raise HangwatchError(f"you have several {scheduler.title} jobs; give one's id: {ids}")
    raise HangwatchError(
        "no job of yours runs under hangwatch on this node; for one that runs without it, "
        "use `hangwatch attach PID`"
    )


def short_list(names: list[str]) -> str:
    """Join the first twelve names, and count the rest."""
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if names[12:] else "")


def _in_queue(name: str, here: list[local.LocalJob], hurried: bool = False) -> list[RunningJob]:
    scheduler = schedulers.installed()
    jobs = scheduler.queued(name, hurried)
    # The id of a job array matches all of its tasks.
    if len(jobs) > 1:
        raise HangwatchError(
            f"job {name} has several parts; give one: {short_list([j.shown_id for j in jobs])}"
        )
    for job in jobs:
        if job.state != "RUNNING":
            raise HangwatchError(f"job {name} is {job.state.lower()}; ask again when it runs")
        return [*(one for one in here if one.name == job.id)] or [remote.RemoteJob(scheduler, job)]
    return []


def _by_folder(folder: Path, here: list[local.LocalJob]) -> list[RunningJob]:
    """Find jobs by their `--out` folder, or by the folder that contains it."""
    whole = Path(os.path.realpath(folder))
    outs = {job: Path(os.path.realpath(job.plan.out)) for job in here}
    if found := [job for job, out in outs.items() if whole in (out, out.parent)]:
        return [*found]
    try:
        record = loading.load_record(folder / loading.RECORD_NAME)
    except UnreadableFileError:
        record = None
    if record is None:
        what = "holds no job's record" if os.path.isdir(folder) else "is no folder and no job's id"
        raise HangwatchError(f"{folder} {what}; `hangwatch status` alone lists the jobs")
    remedy = f"`hangwatch report {folder}` shows what it left"
    if record.ended is not None:
        raise HangwatchError(
            f"that job ended at {record.ended}, after {record.steps} steps; {remedy}"
        )
    if record.slurm and _ID.fullmatch(record.name):
        queued = schedulers.installed().queued(record.name)
        if jobs := [job for job in queued if job.id == record.name]:
            return _in_queue(jobs[0].shown_id, here)
        raise HangwatchError(f"Slurm's job {record.name} does not run any more; {remedy}")
    raise HangwatchError(
        f"that job is not running here. Its head node is {record.host}: ask there, or {remedy}"
    )
