"""The Python that is to train: whether the agent gets into it, and which torch it has."""

import os
import re
import shutil
import sys
import tempfile

from msgspec import Struct

from hangwatch.agent.discovery import scratch_root
from hangwatch.agent.hooks import groups
from hangwatch.doctor.check import Check, Failed, output_of
from hangwatch.launch import injection
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.probes.records import decode
from hangwatch.runtime.rundir import RunDir

_MARK = "hangwatch-doctor "
# For any Python, however old. It does not import torch, which may take a minute.
_PROBE = f"""\
import json, os, sys
sys.path[:] = [entry for entry in sys.path if entry]
process = sys.modules.get("_hangwatch_agent.process")
torch = None
try:
    from importlib.metadata import version
    torch = version("torch")
except Exception:
    pass
found = dict(version=sys.version_info[:3], torch=torch, loaded=process is not None)
found["journal"] = getattr(process, "rank", None) is not None
print("\\n{_MARK}" + json.dumps(found))
"""


class _Found(Struct):
    version: tuple[int, int, int]
    torch: str | None
    loaded: bool
    journal: bool


def check(given: str | None) -> tuple[Check, Check]:
    """Of injection, and of torch."""
    unknown = Check("absent", "not checked, for want of a Python")
    if given is None:
        python = shutil.which("python") or shutil.which("python3") or sys.executable
    elif (python := shutil.which(os.path.expanduser(given)) or "") == "":
        return Check("broken", f"{given} is no program; give --python the job's Python"), unknown
    try:
        found, complaint = _probe(python)
    except Failed as error:
        remedy = "give --python the job's Python"
        return Check("broken", f"cannot try {python}: {error}; {remedy}"), unknown
    return _injection(python, found, complaint), _torch(found.torch)


def _probe(python: str) -> tuple[_Found, str]:
    """Starts it as the wrapper starts a job, but for the relay."""
    try:
        with tempfile.TemporaryDirectory(prefix="hangwatch-doctor-", dir=scratch_root()) as folder:
            plan = JobPlan(Settings(shell_hooks="off"), folder, "", os.getpid(), wrapped=True)
            command, environment = injection.prepare([python, "-c", _PROBE], RunDir(folder), plan)
            output, complaint = output_of(command, environment)
    except OSError as error:
        raise Failed(f"{scratch_root()}: {error.strerror}") from None
    found = decode(output.rpartition(_MARK)[2].partition("\n")[0].encode(), _Found)
    if found is None:
        raise Failed("it does not answer as a Python does")
    own = [line for line in complaint.splitlines() if line.startswith("hangwatch: ")]
    return found, own[0].removeprefix("hangwatch: ") if own else ""


def _injection(python: str, found: _Found, complaint: str) -> Check:
    name = f"{python} ({'.'.join(map(str, found.version))})"
    if found.journal:
        return Check("ok", f"the agent runs in {name}")
    if found.version < (3, 9):
        return Check("broken", f"{name} is too old for the agent; train with Python 3.9 or later")
    if complaint or found.loaded:
        why = complaint or "it made no journal"
        return Check("broken", f"the agent fails in {name}: {why}; see to that cause")
    remedy = "drop -E, -I or -S from its wrapper script, or pip install hangwatch into it"
    return Check("broken", f"{name} ignores PYTHONPATH, so the agent stays out; {remedy}")


def _torch(version: str | None) -> Check:
    if version is None:
        remedy = "if the job uses another Python, give it with --python"
        return Check("absent", f"not installed in that Python; {remedy}")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest, newest = (".".join(map(str, known)) for known in (groups.OLDEST, groups.NEWEST))
    if release < groups.OLDEST:
        remedy = f"use torch {oldest} or later"
        return Check(
            "limited", f"{version} is too old for its collectives to be recorded; {remedy}"
        )
    if release > groups.NEWEST:
        text = f"{version} is newer than {newest}, so mismatches wait for a deadline"
        return Check("limited", f"{text}; upgrade hangwatch, or try --collectives hook")
    if release < (2, 5):
        text = f"{version} does not tell which NCCL calls have finished"
        return Check("limited", f"{text}, so mismatches wait for a deadline; use 2.5 or later")
    return Check("ok", f"{version}: every collective is recorded")
