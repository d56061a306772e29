"""The checks of the node itself."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from hangwatch.agent import layout
from hangwatch.agent.discovery import helper_environment, scratch_root
from hangwatch.diagnosis.gpus import faults
from hangwatch.doctor.check import PATIENCE_S, Check, Failed, output_of
from hangwatch.probes import gpus, pyspy
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.secret import HOW_TO_SHARE, SECRET_FILE, SECRET_VARIABLE
from hangwatch.schedulers.base import Scheduler
from hangwatch.transport import keys

_NVML_PATIENCE_S = 10.0
_SCHEDULER_TIMEOUT_S = 10.0
_RANKS = 16  # more than most nodes run
# As a rank does, it may let hangwatch's processes read it under Yama.
_TARGET = """\
import ctypes, os, sys
if sys.argv[1] == "True":
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(os.getppid()), 0, 0, 0)
print(flush=True)
sys.stdin.read()
"""


def ptrace() -> Check:
    problem = _spy_on(invited=False)
    if problem is None:
        return Check("ok", "py-spy reads other processes, so attach and dump --native work")
    if pyspy.yama_scope() == 1 and _spy_on(invited=True) is None:
        text = "Yama lets py-spy read watched jobs, but not others"
    else:
        text = f"{problem}, so attach and a stopped rank have no stacks"
    return Check("limited", f"{text}. {pyspy.remedy(problem)}")


def _spy_on(invited: bool) -> str | None:
    """Why py-spy cannot read a process that is not its child."""
    command = [sys.executable, "-I", "-c", _TARGET, str(invited)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=helper_environment()) as target:
        if target.stdout is not None:
            target.stdout.readline()
        dumps = (pyspy.read([target.pid], PATIENCE_S)[target.pid] for _ in range(3))
        # Its stack may change just as it is read.
        problems = [dump.problem for dump in dumps]
    return None if None in problems else problems[0]


def nvml() -> Check:
    reader = gpus.Gpus()
    found, problem = reader.read(reader.refresh(), _NVML_PATIENCE_S)
    if problem == gpus.NO_DRIVER:
        remedy = "in a container with GPUs, add `utility` to NVIDIA_DRIVER_CAPABILITIES"
        return Check("absent", f"{problem}, so verdicts say nothing of GPUs; {remedy}")
    if problem is not None:
        return Check("limited", f"{problem}; try nvidia-smi, and see dmesg")
    if sick := [f"GPU {gpu.index} {fault}" for gpu in found for fault in faults(gpu)]:
        return Check("limited", f"{', '.join(sick[:3])}; see dmesg, and have the node checked")
    if not found:
        return Check("absent", "the driver shows no GPU; check what this shell was allotted")
    return Check("ok", f"{len(found)} GPU{' answers' if len(found) == 1 else 's answer'}")


def key() -> Check:
    """Neither makes the secret nor shows anything of it."""
    if os.environ.get(SECRET_VARIABLE, "").strip():
        return Check("ok", f"{SECRET_VARIABLE} is set; it must be alike on all nodes")
    path = Path(os.path.expanduser(SECRET_FILE))
    sharing = f"unless the nodes share this home folder, {HOW_TO_SHARE}"
    if not os.path.exists(path):
        nearest = next(folder for folder in path.parents if os.path.exists(folder))
        if path.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK):
            return Check("ok", f"none yet, and a job makes one when it needs it; {sharing}")
        remedy = f"for a job on several nodes, set {SECRET_VARIABLE} alike on all"
        return Check("limited", f"{SECRET_FILE} cannot be made; {remedy}")
    if not path.is_file():
        return Check("limited", f"{SECRET_FILE} is no file; remove it, and one is made")
    try:
        keys.derive("doctor")
    except HangwatchError as error:
        return Check("limited", f"nodes cannot talk to each other: {error}")
    return Check("ok", f"the secret is there and private; {sharing}")


def scheduler(checked: Scheduler) -> Check:
    """Check that the scheduler's programs are installed, and that its controller answers."""
    missing = [program for program in checked.programs if shutil.which(program) is None]
    if len(missing) == len(checked.programs):
        return Check("absent", f"not installed; only {checked.needed_by} need it")
    if missing:
        remedy = f"add {checked.title}'s folder to PATH"
        return Check("limited", f"{', '.join(missing)} not found; {remedy}")
    try:
        output_of(checked.ping_command, limit_s=_SCHEDULER_TIMEOUT_S)
        version = output_of(checked.version_command, limit_s=_SCHEDULER_TIMEOUT_S)[0].strip()
    except Failed as error:
        remedy = f"see `{' '.join(checked.ping_command)}`"
        return Check("limited", f"its controller does not answer ({error}); {remedy}")
    return Check("ok", f"{version} answers; hangwatch must lie at the same path on every node")


def room() -> Check:
    root = scratch_root()
    try:
        free = shutil.disk_usage(root).free
    except OSError as error:
        return Check("broken", f"cannot use {root}: {error.strerror}; mount a tmpfs on /dev/shm")
    ranks = free // layout.SIZE
    text = f"{free / 2**20:,.0f} MiB free in {root}"
    remedy = "make room, or give the container a larger --shm-size"
    if ranks < _RANKS:
        text += f", which holds the journals of {ranks} ranks; {remedy}"
        return Check("limited" if ranks else "broken", text)
    if root != "/dev/shm":
        return Check("limited", f"/dev/shm is not writable, and {root} may be slower; {text}")
    return Check("ok", f"{text}; a rank takes {layout.SIZE / 2**20:.1f} MiB")
