"""Works out what a process is: its role in the job, its rank, and its NCCL settings.

The role and the rank are guessed from the command line and the environment. They are provisional
until `init_process_group` confirms or corrects them.
"""

from __future__ import annotations

import os
import sys

from . import discovery, layout
from .frameworks import FRAMEWORKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# The roles of a process. A wrapper is the `hangwatch` command itself, a worker was spawned by
# `multiprocessing`, and a child is any other process that is not a rank or a launcher.
WRAPPER, LAUNCHER, WORKER, CHILD, RANK = "wrapper", "launcher", "worker", "child", "rank"
# Ray's raylet starts workers for any job. Its other processes serve the whole cluster.
RAY_WORKER, SERVICE = "ray worker", "service"
_RAY_SERVICES = ("/ray/dashboard/", "/ray/_private/", "/ray/autoscaler/", "ray.util.client.server")

LAUNCHERS = {name for row in FRAMEWORKS for name in row.launchers}
# Each entry has the form of one in `Framework.rank_variables`. MPI's and Slurm's come last,
# because they may have started a framework's launcher, whose ranks then inherit them.
RANK_VARIABLES = (
    *(variables for row in FRAMEWORKS for variables in row.rank_variables),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("PMI_RANK", "PMI_SIZE", ("PMI_JOBID",)),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
# These limits keep NCCL's variables within their slot in the journal.
_MAX_VARIABLES = 32
_MAX_VALUE = 200


class RankIdentity:
    """A rank's number among the `size` processes that share `key`.

    The key tells one launch from another. `variable` is the environment variable that gave the
    number, if one did.
    """

    def __init__(self, key: str, rank: int, size: int, variable: str | None = None) -> None:
        self.key, self.rank, self.size, self.variable = key, rank, size, variable


def number(variable: str) -> int | None:
    """Return an environment variable as a non-negative integer, or None if it is not one."""
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None


def address(variables: tuple[str, ...] = ("MASTER_ADDR", "MASTER_PORT")) -> str:
    """Join the values of the variables that identify a launch into a `RankIdentity.key`."""
    return ":".join(os.environ.get(name, "") for name in variables)


def rank_from_environment() -> RankIdentity | None:
    """Return the identity that a launcher's variables give this process, if any."""
    for rank_variable, size_variable, key_variables in RANK_VARIABLES:
        rank, size = number(rank_variable), number(size_variable)
        # The local rank equals the rank only on the first node.
        if rank_variable == "LOCAL_RANK" and number("NODE_RANK"):
            continue
        if rank_variable == "SLURM_PROCID" and not discovery.slurm_step():
            continue  # A batch script has this variable too, and is not a rank.
        if rank is not None and size is not None and rank < size:
            return RankIdentity(address(key_variables), rank, size, rank_variable)
    return None


def _signature() -> str:
    """Return the values of all rank and size variables as one string."""
    return ",".join(os.environ.get(name, "") for entry in RANK_VARIABLES for name in entry[:2])


def parent() -> int | None:
    """Return the pid of the nearest ancestor that is a rank, even a provisional one."""
    pid = os.environ.get(layout.PARENT_VARIABLE, "").partition(" ")[0]
    return int(pid) if pid.isdecimal() else None


def mark_children(role: str) -> None:
    """Leave a note in the environment that tells this process's children what they are.

    A rank's children inherit RANK, so that variable alone does not make a rank. A child counts as a
    rank only if its rank variables differ from the noted ones, or if a launcher started it.
    """
    mark = f"{parent() or ''} launcher" if role == LAUNCHER else f"{os.getpid()} {_signature()}"
    os.environ[layout.PARENT_VARIABLE] = mark


def role() -> str:
    """Return this process's role, one of the constants above."""
    name = program()
    if name.startswith(("from multiprocessing.", "from multiprocess.")):
        return WORKER if "spawn_main" in name else CHILD
    if name.rpartition("/")[2] == "hangwatch":
        return WRAPPER
    if name.rpartition("/")[2] in LAUNCHERS:
        return LAUNCHER
    if "/ray/_private/workers/" in name:
        return RAY_WORKER
    if any(part in name for part in _RAY_SERVICES):
        return SERVICE
    inherited = os.environ.get(layout.PARENT_VARIABLE, "").partition(" ")[2] == _signature()
    return CHILD if inherited and parent() != os.getpid() else RANK


def program() -> str:
    """Return the script's path, the module after `-m`, or the code after `-c`."""
    argv = getattr(sys, "argv", [""])
    if argv[0] not in ("-m", "-c"):
        return str(argv[0])
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[:-1]
    return os.fsdecode(words[-len(argv)]).removeprefix("-m")


def nccl_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return NCCL's settings. No other variable may reach a report, as it could be a secret."""
    names = sorted(name for name in environment if name.startswith(("NCCL_", "TORCH_NCCL_")))
    return {
        name[:_MAX_VALUE]: environment.get(name, "")[:_MAX_VALUE] for name in names[:_MAX_VARIABLES]
    }
