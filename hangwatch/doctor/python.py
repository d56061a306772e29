"""Checks the Python that will run the training: whether the agent loads, and its torch version."""

import os
import re
import shutil
import sys
import tempfile

from msgspec import Struct

from hangwatch.agent.discovery import scratch_root
from hangwatch.agent.hooks import groups
from hangwatch.doctor import CheckResult
from hangwatch.doctor.machine import ProgramFailed, output_of
from hangwatch.launch import injection
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.probes.records import decode
from hangwatch.runtime.rundir import RunDir

_MARK = "hangwatch-doctor "
# This must run on any Python, however old. It avoids importing torch, which may take a minute.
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


class _PythonFacts(Struct):
    """What `_PROBE` prints."""

    version: tuple[int, int, int]
    torch: str | None
    loaded: bool
    journal: bool


def check(given: str | None) -> tuple[CheckResult, CheckResult]:
    """Return the results for the agent's injection and for torch, in that order."""
    unknown = CheckResult("absent", "not checked, for want of a Python")
    if given is None:
        python = shutil.which("python") or shutil.which("python3") or sys.executable
    elif (python := shutil.which(os.path.expanduser(given)) or "") == "":
        return CheckResult(
            "broken", f"{given} is no program; give --python the job's Python"
        ), unknown
    try:
        found, complaint = _probe(python)
    except ProgramFailed as error:
        remedy = "give --python the job's Python"
        return CheckResult("broken", f"cannot try {python}: {error}; {remedy}"), unknown
    return _injection(python, found, complaint), _torch(found.torch)


def _probe(python: str) -> tuple[_PythonFacts, str]:
    """Run `_PROBE` with the environment that the wrapper gives a job, but with no helpers.

    Returns what it found, and the agent's first warning if there was one.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="hangwatch-doctor-", dir=scratch_root()) as folder:
            plan = JobPlan(Settings(shell_hooks="off"), folder, "", os.getpid(), wrapped=True)
            command, environment = injection.prepare([python, "-c", _PROBE], RunDir(folder), plan)
            output, complaint = output_of(command, environment)
    except OSError as error:
        raise ProgramFailed(f"{scratch_root()}: {error.strerror}") from None
    found = decode(output.rpartition(_MARK)[2].partition("\n")[0].encode(), _PythonFacts)
    if found is None:
        raise ProgramFailed("it does not answer as a Python does")
    own = [line for line in complaint.splitlines() if line.startswith("hangwatch: ")]
    return found, own[0].removeprefix("hangwatch: ") if own else ""


def _injection(python: str, found: _PythonFacts, complaint: str) -> CheckResult:
    name = f"{python} ({'.'.join(map(str, found.version))})"
    if found.journal:
        return CheckResult("ok", f"the agent runs in {name}")
    if found.version < (3, 9):
        return CheckResult(
            "broken", f"{name} is too old for the agent; train with Python 3.9 or later"
        )
    if complaint or found.loaded:
        why = complaint or "it made no journal"
        return CheckResult("broken", f"the agent fails in {name}: {why}; see to that cause")
    remedy = "drop -E, -I or -S from its wrapper script, or pip install hangwatch into it"
    return CheckResult("broken", f"{name} ignores PYTHONPATH, so the agent stays out; {remedy}")


def _torch(version: str | None) -> CheckResult:
    if version is None:
        remedy = "if the job uses another Python, give it with --python"
        return CheckResult("absent", f"not installed in that Python; {remedy}")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest, newest = (".".join(map(str, known)) for known in (groups.OLDEST, groups.NEWEST))
    if release < groups.OLDEST:
        remedy = f"use torch {oldest} or later"
        return CheckResult(
            "limited", f"{version} is too old for its collectives to be recorded; {remedy}"
        )
    if release > groups.NEWEST:
        text = f"{version} is newer than {newest}, so mismatches wait for a deadline"
        return CheckResult("limited", f"{text}; upgrade hangwatch, or try --collectives hook")
    if release < (2, 5):
        text = f"{version} does not tell which NCCL calls have finished"
        return CheckResult(
            "limited", f"{text}, so mismatches wait for a deadline; use 2.5 or later"
        )
    return CheckResult("ok", f"{version}: every collective is recorded")
