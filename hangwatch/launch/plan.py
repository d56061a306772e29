"""Makes a job's plan. Bad settings are refused here, before the job starts."""

import errno
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from hangwatch import schedulers
from hangwatch.agent.discovery import node_name
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import DEFAULT_LOGS, Settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say
from hangwatch.schedulers import kubernetes

# These errors are the disk's fault and not the user's, and may be gone before any incident.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE)


def make_plan(settings: Settings, command: Sequence[str] | None = None) -> JobPlan:
    """Return the plan of a job that this process will own.

    `command` is what the wrapper will run. It is None for a node daemon, which runs nothing.
    """
    scheduler = schedulers.current()
    job_id = scheduler.job_id()
    if settings.on_hang == "requeue" and job_id is None:
        raise HangwatchError(
            "--on-hang requeue needs a Slurm batch job; use hangwatch sbatch, or --on-hang restart"
        )
    launches_tasks = command is not None and schedulers.is_launcher(command[0])
    # Where Slurm's nodes are pods, those outlive the job.
    pod_log = None if job_id else kubernetes.termination_log(settings.termination_log)
    return JobPlan(
        settings=settings,
        out=str(out_folder(settings.out, logs=settings.logs)),
        node=node_name(),
        owner=os.getpid(),
        wrapped=command is not None,
        meeting=None if command is None else scheduler.task_meeting(),
        scheduler=scheduler.info(
            stops_by_signal=job_id is not None or launches_tasks or bool(pod_log)
        ),
        own_log=not scheduler.in_task(),
        name=job_id or str(os.getpid()),
        termination_log=pod_log,
    )


def _absolute(path: str) -> Path:
    try:
        return Path(path).absolute()
    except FileNotFoundError:
        # The working folder has been deleted. Nothing can be made here, so reports go to TMPDIR.
        return Path("/proc/self/cwd", path)


def logs_folder(logs: str) -> str:
    """Return the value of `--logs` with `~` and variables expanded, as a site's file needs."""
    return os.path.expanduser(os.path.expandvars(logs))


def out_folder(given: str | None, quiet: bool = False, logs: str = DEFAULT_LOGS) -> Path:
    """Return the job's folder as an absolute path.

    A folder that the user has named is created and tested at once. The default one, in `logs`, is
    created only when there is something to save.
    """
    if given is None:
        # It is named by the job's id, so that a requeued job finds its earlier incidents.
        job_id = (schedulers.current().job_id() or "").strip()
        number = int(job_id) if job_id.isdecimal() else None
        job = number or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        return _absolute(f"{logs_folder(logs)}/{job}")
    folder = _absolute(os.path.expanduser(given))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno in _DISK_FAULTS:
            if not quiet:
                say(f"cannot write to {given}: {error.strerror}; a report may have to go to TMPDIR")
            return folder
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        if folder.is_relative_to("/proc/self/cwd"):
            cause = "the working folder has been deleted"
        raise HangwatchError(
            f"cannot write to {given}: {cause}; give --out a folder that you may write to"
        ) from None
    return folder
