"""Starts a reader of NVML in each Slurm task that has GPUs of its own.

Under `--gpus-per-task` or `--gpu-bind`, a cgroup hides from each task the GPUs of the others. The
relay is inside one task, and cannot leave it. So every such task starts a process that reads its
GPUs for the relay. That is not done in the rank, because a call to a faulty GPU may never return.
"""

from __future__ import annotations

import os
import sys

from . import discovery, layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


def bound_task(environment: Mapping[str, str]) -> str | None:
    """Return a name for the process's Slurm task, if it has only some of its step's GPUs here.

    It compares the counts, because older versions of srun do not tell a task about their options.
    """
    own, on_node = environment.get("SLURM_STEP_GPUS"), environment.get("SLURM_GPUS_ON_NODE", "")
    if not (own and on_node.isdecimal() and len(own.split(",")) < int(on_node)):
        return None
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_LOCALID")
    return ".".join(environment.get(name, "") for name in names).replace("/", "")


def request_pipe(run_dir: str, task: str) -> str:
    """Return the path of the pipe through which the relay asks the task's reader for a reading."""
    return f"{run_dir}/task-{task}.gpus"


def start_reader(run_dir: str) -> None:
    """Start the reader of this process's task, if the task needs one and has none yet."""
    task = bound_task(os.environ)
    if task is None:
        return
    python, environment = sys.executable, discovery.helper_environment()
    if text := os.environ.get(layout.JOB_VARIABLE):
        job = discovery.JobDescription(text)
        if job.step == discovery.slurm_step():
            return  # The task runs a wrapper of its own, whose relay sees its GPUs.
        python, environment = job.python, environment | job.variables
    pipe = request_pipe(run_dir, task)
    try:
        os.mkfifo(pipe, 0o600)
    except OSError:
        return  # Another process of the task was first, or the job has ended.
    module = "hangwatch.launch.gpu_reader"
    command = discovery.helper_command(module, pipe, str(os.getpid()), python=python)
    discovery.start_detached(command, environment)
