"""Hands a hung job back to Slurm, and remembers that it did."""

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

_PATIENCE_S = 60

_log = logs.LazyLogger(__name__)


class _Refused(Exception):
    pass


def _slurm(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Refused(f"{command[0]}: {getattr(error, 'strerror', 'no answer')}") from None
    _log.info("%s: status %d %s", " ".join(command), done.returncode, done.stderr.strip())
    if done.returncode:
        raise _Refused(" ".join((done.stderr or done.stdout).split()))
    return done.stdout


def _job_id() -> str:
    """An array's own id is also that of its last task, and would stand for all of them."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def _record(out: str) -> Path:
    return Path(out, f"requeues-{_job_id()}.json")


def recall(out: str) -> Reruns:
    """Slurm's own count includes preemptions, so it only stands in for a record that is lost."""
    restarts = identity.number("SLURM_RESTART_COUNT") or 0
    if not restarts:
        return Reruns()
    try:
        return msgspec.json.decode(_record(out).read_bytes(), type=Reruns)
    except (OSError, msgspec.DecodeError):
        return Reruns(restarts)


def remember(out: str, reruns: Reruns) -> None:
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        files.write(_record(out), msgspec.json.encode(reruns))
    except OSError:
        with contextlib.suppress(OSError):
            _record(out).unlink()  # An old count would never reach the limit.


def requeue(bad_nodes: list[str]) -> None:
    job = _job_id()
    # Worked out first: once the job is requeued, Slurm begins to end this process.
    excluded = _exclusions(job, bad_nodes) if bad_nodes else None
    try:
        _slurm("scontrol", "requeue", job)
    except _Refused as error:
        say(f"Slurm did not requeue the job: {error}. Submit it with sbatch --requeue")
        return
    if excluded is not None:
        try:
            _slurm("scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(excluded)}")
        except _Refused as error:
            say(f"cannot keep the job off {words.nodes(bad_nodes)}: {error}")
        else:
            say(f"the job will avoid {words.nodes(bad_nodes)}")


def _exclusions(job: str, bad_nodes: list[str]) -> list[str] | None:
    """The job's new list of excluded nodes, unless that would leave it pending for ever."""
    try:
        shown = dict(re.findall(r"(\w+)=(\S*)", _slurm("scontrol", "show", "job", job))[::-1])
        partition = shown.get("Partition", "")
        usable = set(_slurm("sinfo", "-h", "-N", "-o", "%N", "-p", partition).split())
        required, excluded, held = (
            hostlist.expand(shown.get(name, "").replace("(null)", ""))
            for name in ("ReqNodeList", "ExcNodeList", "NodeList")
        )
        if not set(bad_nodes) <= set(held):
            raise _Refused("Slurm has given the job no node of that name")
        if set(bad_nodes) & set(required):
            raise _Refused("the job asks for it by name")
        if len(usable - {*excluded, *bad_nodes}) < len(held):
            raise _Refused("its partition has no other to spare")
    except _Refused as error:
        say(f"cannot keep the job off {words.nodes(bad_nodes)}: {error}")
        return None
    return list(dict.fromkeys((*excluded, *bad_nodes)))
