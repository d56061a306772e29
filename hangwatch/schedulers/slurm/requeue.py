"""Puts a hung job back in Slurm's queue, and keeps count of how often it has done so."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import msgspec

from hangwatch.agent import identity
from hangwatch.model import hostlist
from hangwatch.model.plan import Reruns
from hangwatch.report import files
from hangwatch.runtime import logs, words
from hangwatch.runtime.stderr import say

_TIMEOUT_S = 60

_log = logs.LazyLogger(__name__)


class _SlurmRefusal(Exception):
    """Slurm did not do what was asked, or cannot. The message says why."""


def _slurm(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _SlurmRefusal(f"{command[0]}: {getattr(error, 'strerror', 'no answer')}") from None
    _log.info("%s: status %d %s", " ".join(command), done.returncode, done.stderr.strip())
    if done.returncode:
        raise _SlurmRefusal(" ".join((done.stderr or done.stdout).split()))
    return done.stdout


def _job_id() -> str:
    """Return the id that names this job alone.

    In the last task of a job array, SLURM_JOB_ID is also the id of the whole array.
    """
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def _reruns_path(out: str) -> Path:
    return Path(out, f"requeues-{_job_id()}.json")


def load_reruns(out: str) -> Reruns:
    """Return what `save_reruns` saved in an earlier run of this job.

    Slurm's own count includes preemptions, so it is used only if that file is lost.
    """
    restarts = identity.number("SLURM_RESTART_COUNT") or 0
    if not restarts:
        return Reruns()
    try:
        return msgspec.json.decode(_reruns_path(out).read_bytes(), type=Reruns)
    except (OSError, msgspec.DecodeError):
        return Reruns(restarts)


def save_reruns(out: str, reruns: Reruns) -> None:
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        files.write(_reruns_path(out), msgspec.json.encode(reruns))
    except OSError:
        with contextlib.suppress(OSError):
            _reruns_path(out).unlink()  # A stale count would never reach the limit.


def requeue(bad_nodes: list[str]) -> None:
    """Requeue this job, and exclude the bad nodes from its next run."""
    job = _job_id()
    # This comes first because Slurm begins to end this process once the job is requeued.
    excluded = _exclusions(job, bad_nodes) if bad_nodes else None
    try:
        _slurm("scontrol", "requeue", job)
    except _SlurmRefusal as error:
        say(f"Slurm did not requeue the job: {error}. Submit it with sbatch --requeue")
        return
    if excluded is not None:
        try:
            _slurm("scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(excluded)}")
        except _SlurmRefusal as error:
            say(f"cannot keep the job off {words.nodes(bad_nodes)}: {error}")
        else:
            say(f"the job will avoid {words.nodes(bad_nodes)}")


def _exclusions(job: str, bad_nodes: list[str]) -> list[str] | None:
    """Return the job's new list of excluded nodes, or None if the job could then never start."""
    try:
        shown = dict(re.findall(r"(\w+)=(\S*)", _slurm("scontrol", "show", "job", job))[::-1])
        partition = shown.get("Partition", "")
        usable = set(_slurm("sinfo", "-h", "-N", "-o", "%N", "-p", partition).split())
        required, excluded, held = (
            hostlist.expand(shown.get(name, "").replace("(null)", ""))
            for name in ("ReqNodeList", "ExcNodeList", "NodeList")
        )
        if not set(bad_nodes) <= set(held):
            raise _SlurmRefusal("Slurm has given the job no node of that name")
        if set(bad_nodes) & set(required):
            raise _SlurmRefusal("the job asks for it by name")
        if len(usable - {*excluded, *bad_nodes}) < len(held):
            raise _SlurmRefusal("its partition has no other to spare")
    except _SlurmRefusal as error:
        say(f"cannot keep the job off {words.nodes(bad_nodes)}: {error}")
        return None
    return list(dict.fromkeys((*excluded, *bad_nodes)))
