"""Builds the command line and the environment that load the agent into every rank of a job."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangwatch.agent import discovery, layout
from hangwatch.launch.slurm import srun
from hangwatch.model.plan import JobPlan
from hangwatch.probes import procfs
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import keys

_SHELL = Path(__file__).with_name("shell")
_MAX_SCRIPT_BYTES = 2**20
_OPEN_MPI = ("orterun", "mpirun.openmpi", "mpiexec.openmpi", "prterun", "prte")
_MPI_LIST = "OMPI_MCA_mca_base_env_list"
_HOOKLESS_SHELLS = re.compile(rb"(\S*/)?(a|da|k|z)?sh")
# This matches the default in `PYTHONPATH=${PYTHONPATH:-lib}` and in `${PYTHONPATH:=lib}`.
_DEFAULT = re.compile(rb"(?:PYTHONPATH=\S*\$\{PYTHONPATH:?-|\$\{PYTHONPATH:?=)([^}]*)")


def prepare(
    command: Sequence[str], run_dir: RunDir, plan: JobPlan
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment to run it with.

    srun and Open MPI get extra arguments, because they may not pass variables on to other nodes.
    """
    environment = _environment(run_dir, plan)
    _add_shell_hooks(command, environment, plan.settings.shell_hooks)
    if "PYTHONPATH" not in os.environ:
        _heed_default(command, environment)
    program, *args = command
    if Path(program).name == "srun":
        args, changes = srun.adapt(args, environment)
        environment |= changes
    elif _is_open_mpi(program):  # Other MPIs forward every variable by themselves.
        names = (*layout.EXPORTED, "PYTHONPATH")
        if _MPI_LIST in environment:  # Open MPI refuses -x when this list is set.
            environment[_MPI_LIST] = ";".join((environment[_MPI_LIST], *names))
        elif not any("mca_base_env_list" in word for word in args):
            args = [*(word for name in names for word in ("-x", name)), *args]
    return [program, *args], environment


def given_environment() -> dict[str, str]:
    """Return the environment as the user gave it, without what Python has added."""
    environment = dict(os.environ)
    # Python sets this one for itself where the locale is C.
    if (initial := procfs.environment(os.getpid())).get("PATH") and "LC_CTYPE" not in initial:
        environment.pop("LC_CTYPE", None)
    return environment


def description(run_dir: RunDir, plan: JobPlan) -> str:
    """Return the job's description, by which its processes find it on any node."""
    # Only the head node sends notifications, and a webhook's URL is a secret.
    public = replace(plan.settings, notify_command=None, notify_url=None)
    withheld = tuple(n for n in ("notify_command", "notify_url") if getattr(plan.settings, n))
    shared = replace(plan, settings=public, meeting=None, withheld=withheld)
    described = msgspec.json.encode(shared).decode()
    for_agent = discovery.pack_settings(public.collectives, public.gpu_timing)
    return discovery.describe(str(run_dir.path), described, for_agent, plan.wrapped)


def _environment(run_dir: RunDir, plan: JobPlan) -> dict[str, str]:
    environment = given_environment()
    for name in (layout.PARENT_VARIABLE, keys.KEY_VARIABLE):  # set by an enclosing job
        environment.pop(name, None)
    return environment | {
        layout.RUN_DIR_VARIABLE: str(run_dir.path),
        layout.JOB_VARIABLE: description(run_dir, plan),
        layout.SITE_VARIABLE: discovery.SITE_DIR,
        "PYTHONPATH": discovery.with_agent(os.environ.get("PYTHONPATH", "")),
    }


def _add_shell_hooks(command: Sequence[str], environment: dict[str, str], choice: str) -> None:
    """Keep the agent on PYTHONPATH when a script changes the variable or calls srun."""
    if choice == "off":
        return
    if shutil.which("srun") and all(os.access(p, os.X_OK) for p in (_SHELL / "srun", "/bin/bash")):
        environment["PATH"] = f"{_SHELL}:{environment.get('PATH', os.defpath)}"
        environment["_HANGWATCH_PYTHON"] = sys.executable
    hook = str(_SHELL / "keep-pythonpath.bash")
    wanted = choice == "on" or any(b"PYTHONPATH" in _code(word) for word in command)
    if wanted and environment.get("BASH_ENV") != hook:
        environment["_HANGWATCH_BASH_ENV"] = environment.get("BASH_ENV", "")
        environment["BASH_ENV"] = hook


def _heed_default(command: Sequence[str], environment: dict[str, str]) -> None:
    """Keep the agent's folder from displacing a shell script's default for PYTHONPATH.

    bash's hook sees to that by itself. For another shell, a plain default is put on the variable
    in advance. Any other needs the variable unset, so that only the .pth file loads the agent.
    """
    first_line = _text(command[0]).partition(b"\n")[0].removeprefix(b"#!")
    if not any(map(_HOOKLESS_SHELLS.fullmatch, (os.fsencode(command[0]), *first_line.split()))):
        return
    found = (text.strip(b"\"'") for word in command for text in _DEFAULT.findall(_code(word)))
    defaults = [os.fsdecode(text) for text in found if text]
    if len(defaults) == 1 and re.fullmatch(r"[\w./:-]+", defaults[0]):
        environment["PYTHONPATH"] = discovery.with_agent(defaults[0])
    elif defaults:
        del environment["PYTHONPATH"]


def _text(word: str) -> bytes:
    """Return the script that a word of the command names, or else the word itself."""
    text = os.fsencode(word)
    with contextlib.suppress(OSError):
        if os.path.isfile(word) and os.path.getsize(word) <= _MAX_SCRIPT_BYTES:
            text = Path(word).read_bytes()
    return text


def _code(word: str) -> bytes:
    """Return `_text` without its comments."""
    return b"\n".join(line.partition(b"#")[0] for line in _text(word).splitlines())


def _is_open_mpi(program: str) -> bool:
    if Path(program).name.partition(".")[0] not in ("mpirun", "mpiexec", "orterun"):
        return False
    path = Path(shutil.which(program) or program).resolve()
    beside = path.name == "mpirun" and path.with_name("ompi_info").exists()  # Open MPI 5
    return path.name in _OPEN_MPI or beside
