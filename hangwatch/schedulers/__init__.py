"""Everything that hangwatch asks of a cluster's scheduler, and the choice of which one to ask.

To add a scheduler, write a subclass of `Scheduler` and list it in `CLUSTER_SCHEDULERS`. A command
that submits jobs to it goes into `launch/`, as `hangwatch sbatch` does. The coordinator's core
never calls a scheduler: it gets a `SchedulerInfo` in its plan.
"""

import os
import shutil

from hangwatch.schedulers.base import Scheduler
from hangwatch.schedulers.local import LocalScheduler
from hangwatch.schedulers.slurm import SlurmScheduler

CLUSTER_SCHEDULERS: tuple[Scheduler, ...] = (SlurmScheduler(),)
_LOCAL = LocalScheduler()


def current() -> Scheduler:
    """Return the scheduler that started this process."""
    found = (one for one in CLUSTER_SCHEDULERS if one.job_id() is not None or one.in_task())
    return next(found, _LOCAL)


def installed() -> Scheduler:
    """Return the scheduler whose programs are on PATH, as on a login node outside any job."""
    found = (one for one in CLUSTER_SCHEDULERS if any(map(shutil.which, one.programs)))
    return next(found, _LOCAL)


def is_launcher(program: str) -> bool:
    """Return whether the program starts its ranks through a scheduler, as srun does."""
    return any(os.path.basename(program) == one.launcher for one in CLUSTER_SCHEDULERS)
