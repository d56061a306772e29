"""The checks of what hangwatch needs of the machine itself."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from hangwatch.agent import layout
from hangwatch.agent.discovery import helper_environment, scratch_root
from hangwatch.doctor import CheckResult
from hangwatch.probes import pyspy
from hangwatch.probes.nvml import NO_DRIVER, GpuPoller
from hangwatch.report.wording.hardware import gpu_faults
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.secret import HOW_TO_SHARE, SECRET_FILE, SECRET_VARIABLE
from hangwatch.schedulers.base import Scheduler
from hangwatch.transport import keys

_TIMEOUT_S = 30.0
_NVML_TIMEOUT_S = 10.0
_SCHEDULER_TIMEOUT_S = 10.0
_RANKS = 16  # more than most nodes run
# The process that py-spy is tried on. 0x59616D61 is PR_SET_PTRACER.
_TARGET = """\
import ctypes, os, sys
if sys.argv[1] == "True":
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(os.getppid()), 0, 0, 0)
print(flush=True)
sys.stdin.read()
"""


class ProgramFailed(Exception):
    """A program that a check ran did not start, failed or timed out. The message says which."""


def output_of(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    timeout_s: float = _TIMEOUT_S,
) -> tuple[str, str]:
    """Run a program and return its stdout and stderr, or raise ProgramFailed."""
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise ProgramFailed(f"no answer in {timeout_s:.0f} s") from None
    except OSError as error:
        raise ProgramFailed(error.strerror) from None
    if done.returncode != 0:
        lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
        raise ProgramFailed(lines[-1][:200] if lines else f"status {done.returncode}")
    return done.stdout, done.stderr


def ptrace() -> CheckResult:
    """Check that py-spy may read the stacks of other processes, by trying it."""
    problem = _try_pyspy(allowed=False)
    if problem is None:
        return CheckResult("ok", "py-spy reads other processes, so attach and dump --native work")
    if pyspy.yama_scope() == 1 and _try_pyspy(allowed=True) is None:
        text = "Yama lets py-spy read watched jobs, but not others"
    else:
        text = f"{problem}, so attach and a stopped rank have no stacks"
    return CheckResult("limited", f"{text}. {pyspy.remedy(problem)}")


def _try_pyspy(allowed: bool) -> str | None:
    """Return why py-spy cannot read a process that is not its child, or None if it can.

    With `allowed`, the process first permits this under Yama, as a watched rank does.
    """
    command = [sys.executable, "-I", "-c", _TARGET, str(allowed)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=helper_environment()) as target:
        if target.stdout is not None:
            target.stdout.readline()
        dumps = (pyspy.read([target.pid], _TIMEOUT_S)[target.pid] for _ in range(3))
        # One attempt may fail only because the stack changed while it was read.
        problems = [dump.problem for dump in dumps]
    return None if None in problems else problems[0]


def nvml() -> CheckResult:
    """Check that the NVIDIA driver answers, and that it reports no faulty GPU."""
    reader = GpuPoller()
    found, problem = reader.read(reader.refresh(), _NVML_TIMEOUT_S)
    if problem == NO_DRIVER:
        remedy = "in a container with GPUs, add `utility` to NVIDIA_DRIVER_CAPABILITIES"
        return CheckResult("absent", f"{problem}, so verdicts say nothing of GPUs; {remedy}")
    if problem is not None:
        return CheckResult("limited", f"{problem}; try nvidia-smi, and see dmesg")
    if faulty := [f"GPU {gpu.index} {fault}" for gpu in found for fault in gpu_faults(gpu)]:
        return CheckResult(
            "limited", f"{', '.join(faulty[:3])}; see dmesg, and have the node checked"
        )
    if not found:
        return CheckResult("absent", "the driver shows no GPU; check what this shell was allotted")
    return CheckResult("ok", f"{len(found)} GPU{' answers' if len(found) == 1 else 's answer'}")


def key() -> CheckResult:
    """Check that nodes could derive a job's key, without creating the secret or showing it."""
    if os.environ.get(SECRET_VARIABLE, "").strip():
        return CheckResult("ok", f"{SECRET_VARIABLE} is set; it must be alike on all nodes")
    path = Path(os.path.expanduser(SECRET_FILE))
    sharing = f"unless the nodes share this home folder, {HOW_TO_SHARE}"
    if not os.path.exists(path):
        nearest = next(folder for folder in path.parents if os.path.exists(folder))
        if path.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK):
            return CheckResult("ok", f"none yet, and a job makes one when it needs it; {sharing}")
        remedy = f"for a job on several nodes, set {SECRET_VARIABLE} alike on all"
        return CheckResult("limited", f"{SECRET_FILE} cannot be made; {remedy}")
    if not path.is_file():
        return CheckResult("limited", f"{SECRET_FILE} is no file; remove it, and one is made")
    try:
        keys.derive("doctor")
    except HangwatchError as error:
        return CheckResult("limited", f"nodes cannot talk to each other: {error}")
    return CheckResult("ok", f"the secret is there and private; {sharing}")


def scheduler(checked: Scheduler) -> CheckResult:
    """Check that the scheduler's programs are installed, and that its controller answers."""
    missing = [program for program in checked.programs if shutil.which(program) is None]
    if len(missing) == len(checked.programs):
        return CheckResult("absent", f"not installed; only {checked.needed_by} need it")
    if missing:
        remedy = f"add {checked.title}'s folder to PATH"
        return CheckResult("limited", f"{', '.join(missing)} not found; {remedy}")
    try:
        output_of(checked.ping_command, timeout_s=_SCHEDULER_TIMEOUT_S)
        version = output_of(checked.version_command, timeout_s=_SCHEDULER_TIMEOUT_S)[0].strip()
    except ProgramFailed as error:
        remedy = f"see `{' '.join(checked.ping_command)}`"
        return CheckResult("limited", f"its controller does not answer ({error}); {remedy}")
    return CheckResult(
        "ok", f"{version} answers; hangwatch must lie at the same path on every node"
    )


def room() -> CheckResult:
    """Check that there is room for the ranks' journals."""
    root = scratch_root()
    try:
        free = shutil.disk_usage(root).free
    except OSError as error:
        return CheckResult(
            "broken", f"cannot use {root}: {error.strerror}; mount a tmpfs on /dev/shm"
        )
    ranks = free // layout.SIZE
    text = f"{free / 2**20:,.0f} MiB free in {root}"
    remedy = "make room, or give the container a larger --shm-size"
    if ranks < _RANKS:
        text += f", which holds the journals of {ranks} ranks; {remedy}"
        return CheckResult("limited" if ranks else "broken", text)
    if root != "/dev/shm":
        return CheckResult("limited", f"/dev/shm is not writable, and {root} may be slower; {text}")
    return CheckResult("ok", f"{text}; a rank takes {layout.SIZE / 2**20:.1f} MiB")
