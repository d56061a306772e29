"""Sets up from inside a job what the wrapper normally does.

That is needed for `hangwatch.start()`, and under `hangwatch env`. A launcher, or else each rank,
starts a node daemon. The ranks of one job choose the same run folder, where the first daemon stays.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import time

from . import discovery, frameworks, identity, layout
from .safety import warn

_START_TIMEOUT_S = 60
_LEAVE_TIMEOUT_S = 10.0
_EXIT_HUNG = 124
_NAMESPACES = ("/proc/self/ns/pid", "/proc/self/ns/net")


class _BrokenSetupError(Exception):
    """hangwatch's installation or settings are at fault, so every rank of the node fails alike."""


def start() -> None:
    """Start the node daemon if necessary, and then the agent. A failure only causes a warning."""
    if discovery.is_disabled():
        return
    launched = identity.rank_from_environment()
    spawned = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
    if launched is None and spawned:
        launched = identity.RankIdentity(f"spawn:{os.getppid()}", 0, 1)
    # If this is set there is a wrapper, but its PYTHONPATH did not reach this process.
    if layout.JOB_VARIABLE in os.environ or join(launched):
        os.environ[layout.SITE_VARIABLE] = discovery.SITE_DIR
        os.environ["PYTHONPATH"] = discovery.with_agent(os.environ.get("PYTHONPATH", ""))
        agent = sys.modules["_hangwatch_agent"] = sys.modules[__name__.rpartition(".")[0]]
        try:
            agent.install()
            agent.claim()
        except Exception as error:
            warn(f"process {os.getpid()} runs unwatched: {error}")


def join(member: identity.RankIdentity | None) -> bool:
    """Put the variables of this process's job into the environment. Return whether that worked.

    `member` says which rank of which launch it is. With None, the job is this process's own.
    """
    try:
        run_dir = discovery.private_folder(_run_dir(member))
        description = _start_daemon(run_dir, member)
    except _BrokenSetupError as error:
        if _is_first_on_node(member):
            warn(f"this job runs unwatched: {error}")
    except Exception as error:
        warn(f"process {os.getpid()} runs unwatched: {error}")
    else:
        os.environ[layout.RUN_DIR_VARIABLE] = run_dir
        os.environ[layout.JOB_VARIABLE] = description
        return True
    os.environ.pop(layout.INTERPRETER_VARIABLE, None)  # Its children would only fail again.
    return False


def _run_dir(member: identity.RankIdentity | None) -> str:
    """Return a path that is the same for all of a job's ranks on this node, and for no others."""
    launch = member.key.removeprefix("tcp://") if member and member.key.strip(":") else os.getpid()
    names = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    # Containers that share /dev/shm may have the same pids, and the same addresses.
    spaces = [os.stat(path).st_ino for path in _NAMESPACES if os.path.exists(path)]
    job = f"{launch} {identity.address(names)} {discovery.node_name()} {spaces}"
    digest = hashlib.sha256(os.fsencode(job)).hexdigest()[:12]
    return f"{discovery.scratch_root()}/hangwatch-{os.getuid()}-{digest}"


def _start_daemon(run_dir: str, member: identity.RankIdentity | None) -> str:
    """Run the node daemon until it has detached, and return the job's description."""
    python, environment = discovery.own_interpreter()
    task = (identity.number("SLURM_PROCID"), identity.number("SLURM_STEP_NUM_TASKS"))
    is_task = member is not None and (member.rank, member.size) == task
    # The daemon gets the job's stderr only once it works, so no traceback reaches the job's log.
    stderr = os.dup(2) if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY)
    args = (run_dir, str(os.getpid()), str(stderr), "task" if is_task else "")
    try:
        daemon = subprocess.run(
            discovery.helper_command("hangwatch.launch.node_daemon", *args, python=python),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            pass_fds=[stderr],
            timeout=_START_TIMEOUT_S,
            errors="replace",
        )
        if description := daemon.stdout.partition(layout.JOB_VARIABLE + "=")[2]:
            return description
        cause = daemon.stderr.strip().rpartition("\n")[2] or f"{python} has failed"
    except subprocess.TimeoutExpired:
        cause = f"{python} did not start hangwatch within {_START_TIMEOUT_S} s"
    except (FileNotFoundError, PermissionError) as error:
        cause = f"cannot run {python}: {error.strerror}; install or mount hangwatch at that path"
    finally:
        os.close(stderr)
    try:
        os.rmdir(run_dir)
    except OSError:
        pass  # Another rank has removed it, or uses it.
    raise _BrokenSetupError(cause)


def _is_first_on_node(member: identity.RankIdentity | None) -> bool:
    if member is None:
        return True
    own = {"SLURM_PROCID": "SLURM_LOCALID", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_LOCAL_RANK"}
    names = (own.get(member.variable or "", ""), *frameworks.local_rank_variables())
    return next((n for n in map(identity.number, names) if n is not None), member.rank) == 0


def leave(run_dir: str, launcher: int) -> None:
    """End a launcher as the wrapper would: after the last report, and with 124 if the job hung.

    Otherwise Slurm, or the end of a container, would kill the helpers before they have reported.
    """
    if os.getpid() != launcher or not os.path.isdir(run_dir):
        return
    killed = os.path.exists(f"{run_dir}/killed")
    not_restarted = os.path.exists(f"{run_dir}/ranks-killed")
    if not killed:
        open(f"{run_dir}/left", "w").close()
        give_up_at = time.monotonic() + _LEAVE_TIMEOUT_S
        while os.path.isdir(run_dir) and time.monotonic() < give_up_at:
            time.sleep(0.02)
    if killed or not_restarted:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(_EXIT_HUNG)
