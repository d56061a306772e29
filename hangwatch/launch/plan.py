"""What must be settled, and may still be refused, before a job starts."""

import errno
import os
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from hangwatch.agent import identity
from hangwatch.agent.discovery import node_name, slurm_step
from hangwatch.model import hostlist
from hangwatch.model.plan import JobPlan, Meeting, SchedulerInfo
from hangwatch.model.settings import Settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say

# The disk's state, and no mistake in the name. It may have passed by the time of an incident.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE)


def make_plan(settings: Settings, wrapped: bool) -> JobPlan:
    slurm = "SLURM_JOB_ID" in os.environ
    if settings.on_hang == "requeue" and not slurm:
        raise HangwatchError(
            "--on-hang requeue needs a Slurm batch job; use hangwatch sbatch, or --on-hang restart"
        )
    out = str(out_folder(settings.out))
    meeting = _step_meeting() if wrapped else None
    plan = JobPlan(
        settings,
        out,
        node_name(),
        os.getpid(),
        wrapped,
        meeting,
        scheduler_info(slurm),
        not slurm_step(),
    )
    return replace(plan, name=os.environ.get("SLURM_JOB_ID") or str(os.getpid()))


def scheduler_info(stops_by_signal: bool) -> SchedulerInfo:
    name = "slurm" if "SLURM_JOB_ID" in os.environ else "local"
    return SchedulerInfo(name, os.environ.get("SLURM_JOB_ID", ""), stops_by_signal)


def _step_meeting() -> Meeting | None:
    """Under `srun hangwatch run`, the tasks of the step meet at its first."""
    nodes = hostlist.expand(os.environ.get("SLURM_STEP_NODELIST", ""))
    if not (slurm_step() and nodes) or (identity.number("SLURM_STEP_NUM_TASKS") or 1) < 2:
        return None
    if "RANK" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
        return None  # The task is torchrun, and has started several wrappers.
    first = identity.number("SLURM_NODEID") == 0 and identity.number("SLURM_LOCALID") == 0
    name = f"slurm {slurm_step()} {os.environ.get('SLURM_RESTART_COUNT', '0')}"
    return Meeting(name, (nodes[0],), hosting=first)


def out_folder(given: str | None, quiet: bool = False) -> Path:
    """The default folder is only made for an incident, so that a healthy job leaves nothing."""
    if given is None:
        # By Slurm's id, so that a requeued job finds its earlier incidents.
        job = identity.number("SLURM_JOB_ID") or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        return Path("hangwatch-logs", str(job)).absolute()
    folder = Path(os.path.expanduser(given)).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno in _DISK_FAULTS:
            if not quiet:
                say(f"cannot write to {given}: {error.strerror}; a report may have to go to TMPDIR")
            return folder
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise HangwatchError(
            f"cannot write to {given}: {cause}; give --out a folder that you may write to"
        ) from None
    return folder
