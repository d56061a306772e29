"""Finds the job's run folder on this node, and starts a node daemon where there is none.

The wrapper describes the job in one environment variable, which launchers carry to other nodes. On
a node without a wrapper, the first agent uses that description to start the node daemon, which runs
the relay. The description holds no secret, since launchers copy variables into command lines and
logs.
"""

from __future__ import annotations

import os
import sys

from . import layout
from .safety import warn

SITE_DIR = os.path.dirname(os.path.abspath(__file__)) + "/site"
SOLE_ENTRY = SITE_DIR + "/."  # This spelling tells sitecustomize that PYTHONPATH was empty before.
ANY_STEP = "*"  # in place of the wrapper's Slurm step, for a job that has no wrapper
_MARK = "."  # ends a description; decoders of base64 skip it
_DAEMON_LOCK_FD = 3  # The daemon inherits the lock on its folder as this descriptor.
# hangwatch's own interpreter may need these, and the job's script may have changed them.
INTERPRETER_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
# These are meant for the job's Python. They would make a helper print, fail or wait for input.
_DEBUGGING_VARIABLES = (
    "PYTHONDEVMODE",
    "PYTHONINSPECT",
    "PYTHONPROFILEIMPORTTIME",
    "PYTHONTRACEMALLOC",
    "PYTHONVERBOSE",
    "PYTHONWARNINGS",
)


class JobLocation:
    """The first part of a job's description: where the wrapper runs, and its run folder.

    Every process reads this part, so it is plain hexadecimal, which needs no import to decode.
    """

    def __init__(self, text: str) -> None:
        fields = os.fsdecode(bytes.fromhex(text.partition(".")[0])).split("\0")
        self.run_dir, self.host, self.node, self.step, slurm_jobs, self.settings = fields
        self.slurm_jobs = slurm_jobs.split()


class JobDescription(JobLocation):
    """A job's whole description, including the compressed part needed to start a node daemon."""

    def __init__(self, text: str) -> None:
        import binascii
        import zlib

        super().__init__(text)
        packed = binascii.a2b_base64(text.partition(".")[2])
        self.python, self.plan, *values = os.fsdecode(zlib.decompress(packed)).split("\0")
        self.variables = dict(zip(INTERPRETER_VARIABLES, values))


def describe(run_dir: str, plan: str, settings: str = "auto", wrapped: bool = True) -> str:
    """Encode this job's description, as the value of `layout.JOB_VARIABLE`."""
    import binascii
    import zlib

    jobs = (value for name, value in os.environ.items() if name.startswith("SLURM_JOB_ID"))
    step = slurm_step() if wrapped else ANY_STEP
    head = [run_dir, host_name(), node_name(), step, " ".join(jobs), settings]
    rest = [sys.executable, plan, *(os.environ.get(name, "") for name in INTERPRETER_VARIABLES)]
    packed = binascii.b2a_base64(zlib.compress(os.fsencode("\0".join(rest))), newline=False)
    return os.fsencode("\0".join(head)).hex() + "." + packed.decode() + _MARK


def pack_settings(collectives: str, gpu_timing: bool) -> str:
    """Encode the settings that the agent needs."""
    return f"{collectives} on" if gpu_timing else collectives


def apply_settings(text: str) -> None:
    """Put the settings from `pack_settings` where this process and its children find them."""
    collectives, _, gpu_timing = text.partition(" ")
    os.environ[layout.COLLECTIVES_VARIABLE] = collectives
    if gpu_timing:
        os.environ[layout.GPU_TIMING_VARIABLE] = gpu_timing
    else:
        os.environ.pop(layout.GPU_TIMING_VARIABLE, None)


def wants_start_events() -> bool:
    """Return whether the job runs with `--gpu-timing on`."""
    return os.environ.get(layout.GPU_TIMING_VARIABLE) == "on"


def turn_on_start_events() -> None:
    """Apply `--gpu-timing on` to the groups that this rank makes from now on."""
    if wants_start_events():
        os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"


def host_name() -> str:
    return os.uname().nodename


def node_name() -> str:
    """Return Slurm's name for this node, or else the short host name."""
    return os.environ.get("SLURMD_NODENAME") or host_name().partition(".")[0]


def slurm_step() -> str:
    """Return `JOB.STEP` inside a task of srun, and an empty string elsewhere."""
    step = os.environ.get("SLURM_STEP_ID", "")
    ordinary = step.isdecimal() and int(step) < 2**31  # salloc's shell has a larger id.
    return f"{os.environ.get('SLURM_JOB_ID')}.{step}" if ordinary else ""


def scratch_root() -> str:
    """Return the parent of run folders: a tmpfs if possible, as journals are written often."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK | os.X_OK) else "/tmp"


def with_agent(python_path: str) -> str:
    """Return `python_path`, a value of PYTHONPATH, extended so that it loads the agent."""
    if {SITE_DIR, SOLE_ENTRY} & set(python_path.split(":")):
        return python_path
    return f"{SITE_DIR}:{python_path}" if python_path else SOLE_ENTRY


def helper_command(module: str, *args: str, python: str = sys.executable) -> list[str]:
    """Return a command that runs `module.main()` from this installation of hangwatch.

    Unlike `python -m`, it takes no module from the working directory, and the job's PYTHONPATH
    shadows none.
    """
    root = os.path.dirname(os.path.dirname(os.path.dirname(SITE_DIR)))
    code = (
        "import sys; sys.path[:] = sys.argv.pop(1), *filter(None, sys.path); "
        "from hangwatch.runtime.search_path import put_job_last; put_job_last(); "
        f"import {module} as m; m.main()"
    )
    return [python, "-c", code, root, *args]


def helper_environment() -> dict[str, str]:
    """Return the environment for one of hangwatch's own processes.

    It lacks the job's variables, so no agent watches the helper, even inside another watched job.
    """
    dropped = (layout.RUN_DIR_VARIABLE, *layout.EXPORTED, *_DEBUGGING_VARIABLES)
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {layout.HELPER_VARIABLE: "1"}


def own_interpreter() -> tuple[str, dict[str, str]]:
    """Return the Python and the environment for the first helper of a job without a wrapper."""
    python, environment = os.environ.get(layout.INTERPRETER_VARIABLE), helper_environment()
    for name in INTERPRETER_VARIABLES if python else ():
        environment[name] = os.environ.get(f"{layout.INTERPRETER_VARIABLE}_{name}", "")
    return python or sys.executable, {name: value for name, value in environment.items() if value}


def is_disabled() -> bool:
    """Return whether the user has turned hangwatch off. `sitecustomize` has the same test."""
    value = os.environ.get(layout.DISABLE_VARIABLE, "")
    return value.strip().lower() not in ("", "0", "false", "no", "off")


def private_folder(path: str) -> str:
    """Create a folder that only this user can access, or check an existing one. Return `path`."""
    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if found.st_uid != os.getuid() or found.st_mode & 0o170077 != 0o040000:
        raise PermissionError(f"{path} is not a private folder of this user's; remove it")
    return path


def is_foreign(job: JobLocation) -> bool:
    """Return whether this is a different Slurm job that merely inherited the description."""
    slurm_job = os.environ.get("SLURM_JOB_ID")
    submitted = job.slurm_jobs or os.environ.get("ENVIRONMENT") == "BATCH"
    return bool(slurm_job and submitted and slurm_job not in job.slurm_jobs)


def _is_left_over(text: str) -> bool:
    """Return whether the description is an earlier job's, which `.deepspeed_env` has kept.

    Only the versions of hangwatch that did not mark a description let accelerate write it there,
    along with this variable of its own.
    """
    return "ACCELERATE_CONFIG_DS_FIELDS" in os.environ and not text.endswith(_MARK)


def find_run_dir(needed: bool) -> str:
    """Return the job's run folder on this node, or "" if this process should not be watched.

    Away from the wrapper, the folder and its node daemon are created only if `needed` is true.
    """
    text = os.environ.get(layout.JOB_VARIABLE)
    if not text:
        return os.environ.get(layout.RUN_DIR_VARIABLE, "")
    job = JobLocation(text)
    if _is_left_over(text):
        for name in (layout.RUN_DIR_VARIABLE, *layout.EXPORTED):
            os.environ.pop(name, None)  # Its children then load no agent, and do not warn again.
        warn("ignoring an earlier job's variables; remove the HANGWATCH lines of .deepspeed_env")
        return ""
    in_ray = layout.RAY_DRIVER_VARIABLE in os.environ  # Its raylet may run in any Slurm job.
    if is_foreign(job) and not in_ray:
        return ""
    apply_settings(job.settings)
    node = os.environ.get("SLURMD_NODENAME", job.node)
    on_wrapper_node = (host_name(), node) == (job.host, job.node)
    same_step = job.step in (slurm_step(), ANY_STEP) and not in_ray
    if on_wrapper_node and (same_step or os.path.isdir(job.run_dir)):
        return job.run_dir
    import zlib

    # Each Slurm step gets its own folder, since Slurm ends a daemon with the step that started it.
    place = f"{node}-{host_name()[:20]}-{slurm_step()}".replace("/", "")
    path = f"{scratch_root()}/{os.path.basename(job.run_dir)}-{zlib.crc32(os.fsencode(place)):08x}"
    if needed:
        _start_node_daemon(private_folder(path), JobDescription(text), text)
    if needed or os.path.isdir(path):
        os.environ[layout.RUN_DIR_VARIABLE] = path
        return path
    return ""


def _start_node_daemon(run_dir: str, job: JobDescription, text: str) -> None:
    """Start the daemon for `run_dir`, unless the folder's lock shows that one is running."""
    import fcntl

    lock = os.open(run_dir, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.access(job.python, os.X_OK):
            raise FileNotFoundError(f"{job.python} is not on this node; mount it at that path")
        environment = helper_environment() | job.variables | {layout.DAEMON_VARIABLE: text}
        command = helper_command("hangwatch.launch.node_daemon", run_dir, python=job.python)
        start_detached([*command, str(os.getpid())], environment, lock)
    except BlockingIOError:
        pass  # A daemon already holds the lock.
    finally:
        os.close(lock)


def hand_over_key(job: JobDescription) -> None:
    """Let the other nodes find the job's key in a file, as `launch/key_file.py` explains."""
    import subprocess

    command = helper_command("hangwatch.launch.key_file", job.run_dir, python=job.python)
    variables = helper_environment() | job.variables
    variables = {name: value for name, value in variables.items() if value}
    subprocess.run(command, env=variables, input=b"", capture_output=True, timeout=30)


def start_detached(command: list[str], environment: dict[str, str], lock: int = -1) -> None:
    """Start a helper that is no child of the job, and inherits no descriptor other than `lock`."""
    import _signal  # type: ignore[import-not-found]

    actions: list[tuple[object, ...]] = []
    if lock >= 0:
        os.set_inheritable(lock, True)
        actions.append((os.POSIX_SPAWN_DUP2, lock, _DAEMON_LOCK_FD))
    # A launcher waits until a rank's streams are closed, so the helper must inherit none.
    actions += ((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3))
    last_kept = _DAEMON_LOCK_FD if lock >= 0 else 2
    inherited = map(int, os.listdir("/proc/self/fd"))
    actions += ((os.POSIX_SPAWN_CLOSE, fd) for fd in inherited if fd > last_kept)
    # Start it through a shell that exits at once, so the job has no unexpected child.
    shell = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", '"$@" &', "sh", *command],
        {name: value for name, value in environment.items() if value},
        file_actions=actions,
        setsigmask=[_signal.SIGHUP, _signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1],
    )
    try:
        os.waitpid(shell, 0)
    except ChildProcessError:
        pass  # The job ignores SIGCHLD.
