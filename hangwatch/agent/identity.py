"""Guesses from the command line and the environment what a process is.

The guess is provisional: `init_process_group` has the last word.
"""

from __future__ import annotations

import os
import sys

from . import discovery, layout

WRAPPER, LAUNCHER, WORKER, CHILD, RANK = "wrapper", "launcher", "worker", "child", "rank"
DEEPSPEED_NODE = "deepspeed.launcher.launch"

LAUNCHERS = frozenset(
    (
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("deepspeed", "ds", "deepspeed.launcher.runner", DEEPSPEED_NODE),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
        "accelerate.commands.accelerate_cli",
        *("paddle.distributed.launch", "fleetrun"),
    )
)
# The variables for a rank and for the number of ranks, and those that tell two launches apart.
SCHEMES = (
    ("RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT")),
    ("LOCAL_RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT")),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", ("PADDLE_MASTER",)),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("PMI_RANK", "PMI_SIZE", ("PMI_JOBID",)),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


class Seat:
    """A rank's number among the `size` processes that share `key`."""

    def __init__(self, key: str, rank: int, size: int, variable: str | None = None) -> None:
        self.key, self.rank, self.size, self.variable = key, rank, size, variable


def number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None


def address(variables: tuple[str, ...] = ("MASTER_ADDR", "MASTER_PORT")) -> str:
    return ":".join(os.environ.get(name, "") for name in variables)


def seat_from_environment() -> Seat | None:
    for rank_variable, size_variable, key_variables in SCHEMES:
        rank, size = number(rank_variable), number(size_variable)
        if rank_variable == "LOCAL_RANK" and number("NODE_RANK"):
            continue
        if rank_variable == "SLURM_PROCID" and not discovery.slurm_step():
            continue  # The batch script has it too.
        if rank is not None and size is not None and rank < size:
            return Seat(address(key_variables), rank, size, rank_variable)
    return None


def _signature() -> str:
    return ",".join(os.environ.get(name, "") for scheme in SCHEMES for name in scheme[:2])


def parent() -> int | None:
    """The nearest ancestor that took itself for a rank."""
    pid = os.environ.get(layout.PARENT_VARIABLE, "").partition(" ")[0]
    return int(pid) if pid.isdecimal() else None


def mark_children(role: str) -> None:
    """Children inherit RANK. Only one that gets other values than these was launched as a rank."""
    mark = f"{parent() or ''} launcher" if role == LAUNCHER else f"{os.getpid()} {_signature()}"
    os.environ[layout.PARENT_VARIABLE] = mark


def role() -> str:
    name = program()
    if name.startswith(("from multiprocessing.", "from multiprocess.")):
        return WORKER if "spawn_main" in name else CHILD
    if name.rpartition("/")[2] == "hangwatch":
        return WRAPPER
    if name.rpartition("/")[2] in LAUNCHERS:
        return LAUNCHER
    inherited = os.environ.get(layout.PARENT_VARIABLE, "").partition(" ")[2] == _signature()
    return CHILD if inherited and parent() != os.getpid() else RANK


def program() -> str:
    """The script, the module after -m or the code after -c."""
    argv = getattr(sys, "argv", [""])
    if argv[0] not in ("-m", "-c"):
        return str(argv[0])
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[:-1]
    return os.fsdecode(words[-len(argv)]).removeprefix("-m")


def recovers() -> bool:
    """Whether the job mends a failed rank by itself."""
    allowed = number("TORCHELASTIC_MAX_RESTARTS") or 0
    return allowed > (number("TORCHELASTIC_RESTART_COUNT") or 0) or "torchft" in sys.modules
