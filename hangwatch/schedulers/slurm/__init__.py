"""Slurm, through its environment variables and its command-line programs.

Submitting a job is not here but in `launch/slurm/`. The agent reads a few of Slurm's variables
itself, since it may import nothing from the rest of hangwatch.
"""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Mapping

from hangwatch.agent import identity
from hangwatch.agent.discovery import slurm_step
from hangwatch.model import hostlist
from hangwatch.model.plan import Meeting, Reruns
from hangwatch.runtime.errors import HangwatchError
from hangwatch.schedulers.base import QueuedJob, Scheduler

_SQUEUE_TIMEOUT_S = 20.0
_HURRIED_TIMEOUT_S = 0.7
_SCONTROL_TIMEOUT_S = 10.0
_SAVE_WAIT_S = 5.0
# A step that runs beside the job's own, and takes none of its GPUs.
_SMALL_STEP = ("--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--gres=none")
_PLAIN_STEP = ("--quiet", "--job-name=hangwatch", "--mpi=none", "--export=ALL", "--chdir=/")


class SlurmScheduler(Scheduler):
    """Slurm. Its launcher is srun, and the tasks of one srun are called a step."""

    name, title, launcher = "slurm", "Slurm", "srun"
    programs = ("sbatch", "srun", "scontrol", "sinfo", "squeue")
    needed_by = "hangwatch sbatch, srun and requeue"
    ping_command = ("scontrol", "ping")
    version_command = ("sinfo", "--version")

    def job_id(self) -> str | None:
        return os.environ.get("SLURM_JOB_ID")

    def cluster(self) -> str:
        return os.environ.get("SLURM_CLUSTER_NAME", "")

    def in_task(self) -> bool:
        return bool(slurm_step())

    def has_other_nodes(self) -> bool:
        return os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1" or "SLURM_HET_SIZE" in os.environ

    def task_meeting(self, shared: bool = False) -> Meeting | None:
        """Under `srun hangwatch run`, the step's first task hosts the meeting."""
        nodes = hostlist.expand(os.environ.get("SLURM_STEP_NODELIST", ""))
        if not (slurm_step() and nodes) or (identity.number("SLURM_STEP_NUM_TASKS") or 1) < 2:
            return None
        if "RANK" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
            return None  # The task is torchrun, which has started several wrappers.
        first = identity.number("SLURM_NODEID") == 0 and (
            shared or identity.number("SLURM_LOCALID") == 0
        )
        name = f"slurm {slurm_step()} {os.environ.get('SLURM_RESTART_COUNT', '0')}"
        return Meeting(name, (nodes[0],), hosting=first)

    def launcher_address(self) -> str:
        return os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")

    def node_address(self, node: str) -> str:
        try:
            shown = subprocess.run(
                ["scontrol", "show", "node", "--", node],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_SCONTROL_TIMEOUT_S,
            ).stdout
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return ""
        match = re.search(r"NodeAddr=(\S+)", shown)
        return match[1] if match else ""

    def earlier_runs(self, out: str) -> Reruns:
        from hangwatch.schedulers.slurm import requeue  # It imports report/, which is slow.

        return requeue.load_reruns(out)

    def requeue(self, out: str, reruns: Reruns, bad_nodes: list[str]) -> None:
        from hangwatch.schedulers.slurm import requeue

        # The folder may lie on the very mount that hangs the job.
        saving = threading.Thread(target=requeue.save_reruns, args=(out, reruns), daemon=True)
        saving.start()
        saving.join(_SAVE_WAIT_S)
        requeue.requeue(bad_nodes)

    def queued(self, job_id: str | None = None, hurried: bool = False) -> list[QueuedJob]:
        if shutil.which("squeue") is None:
            return []
        options = ["--noheader", "--array", "--format=%A %i %T %B", f"--user={os.getuid()}"]
        # Users set these variables to change squeue's output, which is parsed here.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        try:
            done = subprocess.run(
                ["squeue", *options, *([f"--jobs={job_id}"] if job_id else [])],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=environment,
                timeout=_HURRIED_TIMEOUT_S if hurried else _SQUEUE_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            if hurried:
                return []
            raise HangwatchError("squeue does not answer; is Slurm up?") from None
        rows = (line.split() for line in done.stdout.splitlines())
        return [QueuedJob(*row) for row in rows if len(row) == len(QueuedJob._fields)]

    def remote_command(
        self, job: QueuedJob, command: list[str], environment: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        # If the user is inside another allocation, srun would take its variables as options.
        kept = {
            name: value
            for name, value in environment.items()
            if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SRUN_"))
        }
        target = (f"--jobid={job.id}", f"--nodelist={job.host}")
        return ["srun", *target, *_SMALL_STEP, *_PLAIN_STEP, *command], kept
