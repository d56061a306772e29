"""Runs a real job under the real `hangwatch`, waits for what it should do, and always ends it."""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
WAIT_LIMIT_S = int(os.environ.get("TEST_WAIT_LIMIT_S", "240"))
_INHERITED = re.compile(
    "HANGWATCH_|^XDG_CONFIG_HOME$|^PYTEST_VERSION$|^SLURM|^S(BATCH|RUN)_|(?i:_proxy$)"
)
# Start-up is slow on a busy machine, and no test is about that unless it says so.
QUICK = ("--timeout", "3s", "--timeout", "startup=2m")
KILL = (*QUICK, "--on-hang", "kill")

# These marks put the `job` fixture on the stand-in for NCCL, which fake_nccl/README.md describes.
on_nccl = pytest.mark.parametrize("job", ["nccl"], indirect=True)
on_both_backends = pytest.mark.parametrize("job", ["gloo", "nccl"], indirect=True)

# Put before a script: a world on gloo, and a step that needs no slow import.
WORLD = """\
import os, sys, threading, time
import torch, torch.distributed as dist
import hangwatch
dist.init_process_group("gloo")
rank = dist.get_rank()
def train(steps=3):
    for _ in range(steps):
        dist.all_reduce(torch.ones(4))
        hangwatch.step()
"""
# On NCCL a host runs ahead of its calls. In this world each step waits for its call, as on gloo.
PACED_WORLD = WORLD.replace("(torch.ones(4))", "(values := torch.ones(4)), values.tolist()")
# The last rank, which is never on the head node, hangs if HANG is set or the file `hang` exists.
TRAINING = (
    WORLD
    + """\
train()
if rank == dist.get_world_size() - 1 and ("HANG" in os.environ or os.path.exists("hang")):
    time.sleep(999)  # here
train()
dist.destroy_process_group()
"""
)


def needs(*programs, root=False):
    """Skip the test unless the programs are installed and, if asked for, the user is root."""
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    lacking = [program for program in programs if not shutil.which(program, path=path)]
    lacking += ["root"] if root and os.geteuid() != 0 else []
    if lacking:
        skip_or_fail(", ".join(lacking))


def skip_or_fail(what):
    """Skip the test for lack of `what`, or fail it if TEST_EVERYTHING is set, as it is in CI."""
    (pytest.fail if os.environ.get("TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


def until(condition, what="a condition", limit_s=WAIT_LIMIT_S, pause_s=0.05):
    """Poll `condition` and return its first true value. Fail after `limit_s` seconds.

    A condition that starts a program needs a longer `pause_s`, or it keeps a core busy.
    """
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def training_python():
    """Return the Python that runs the ranks. `scripts/other-versions` chooses another one."""
    return os.environ.get("TEST_TORCH_PYTHON", sys.executable)


@functools.cache
def torch_release():
    """Return the major and minor version of the torch that the ranks use."""
    code = "from importlib.metadata import version; print(version('torch'))"
    version = subprocess.check_output([training_python(), "-c", code], text=True)
    return tuple(map(int, version.split(".")[:2]))


def torchrun(ranks, *options):
    """Return the command that runs train.py on this many ranks of one node."""
    program = str(Path(training_python()).with_name("torchrun"))
    return [program, "--standalone", f"--nproc-per-node={ranks}", *options, "train.py"]


def forked(ranks, *imports):
    """Return a command like `torchrun` whose ranks share one import of torch and of `imports`.

    It takes a third of the CPU time. Use the real torchrun at least once for each kind of verdict,
    and wherever these matter: start-up, how a rank exits, the script's name, or a rank's GPU.
    """
    return [training_python(), str(ROOT / "tests/support/fork_ranks.py"), str(ranks), *imports]


class Job:
    """A folder, an environment and one command that runs in them, with its output in files.

    Every process of the job inherits TEST_JOB, by which the test finds it, also as an orphan.
    """

    def __init__(self, folder, backend="gloo"):
        self.folder = folder
        self.backend = backend
        self.process = None
        self.source = []
        self.enter = []  # a command's prefix that puts it on another node
        self.env = {
            **{k: v for k, v in os.environ.items() if not _INHERITED.search(k)},
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TEST_JOB": str(folder),
            "HOME": str(folder / "home"),  # where the shared secret is made
            "HANGWATCH_SITE_CONFIG": os.devnull,
            "XDG_STATE_HOME": f"{folder}-state",  # where the job leaves its record
            "HANGWATCH_TERMINATION_LOG": os.devnull,  # The tests themselves may run in a pod.
            "HANGWATCH_QUIET": "1",
            "DS_ACCELERATOR": "cpu",
        }

    def write(self, *parts, name="train.py"):
        """Write the dedented parts as one file in the job's folder.

        A call that begins `init_process_group("gloo"` gets the job's backend instead.
        """
        source = "".join(textwrap.dedent(part) for part in parts)
        source = source.replace('init_process_group("gloo"', f'init_process_group("{self.backend}"')
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(source)
        if name == "train.py":
            self.source = source.splitlines()
        return self

    def launch(self, argv, **popen):
        """Start the command as it is given. Use `start` to put it under `hangwatch run`."""
        with open(self.folder / "stdout", "w") as out, open(self.folder / "stderr", "w") as err:
            options = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err, **popen}
            self.process = subprocess.Popen(
                [*self.enter, *argv],
                cwd=self.folder,
                env=self.env,
                start_new_session=True,
                **options,
            )
        return self

    def start(self, command=("python", "train.py"), options=QUICK, **popen):
        """Start the command under `hangwatch run`, with its reports going to the folder `out`."""
        return self.launch(["hangwatch", "run", "--out", "out", *options, "--", *command], **popen)

    def wait(self):
        """Wait for the command to end, and return its exit status."""
        return self.process.wait(WAIT_LIMIT_S)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def said(self):
        """The lines of stderr that hangwatch wrote, except for notices of a busy rank.

        On a loaded machine, any rank may be busy for longer than the tests' short timeout.
        """
        lines = (line for line in self.stderr.splitlines() if line.startswith("hangwatch:"))
        return [line for line in lines if "it counts as hung in" not in line]

    def incidents(self):
        return [json.loads(p.read_text()) for p in sorted(self.folder.glob("out/incident-*.json"))]

    def records(self):
        """Return the records that the job has left for `hangwatch history`."""
        paths = Path(self.env["XDG_STATE_HOME"]).glob("hangwatch/*.json")
        return [json.loads(path.read_text()) for path in sorted(paths)]

    def history(self):
        """Return the one job that `hangwatch history --json` shows, and the rest of its output."""
        command = [BIN / "hangwatch", "history", "--json"]
        shown = json.loads(subprocess.check_output(command, env=self.env, timeout=WAIT_LIMIT_S))
        [job] = shown.pop("jobs")
        return job, shown

    def until(self, condition, what="a condition"):
        """Poll `condition` while the job runs. Fail at once, with its log, if the job ends."""

        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the job ended before {what}:\n{self.stderr}"
            return value

        return until(met, what)

    def printed(self, text):
        """Wait until the text is in the job's stdout."""
        return self.until(lambda: text in self.stdout, repr(text))

    def verdict(self):
        """Wait until a verdict is saved and printed, and return the job's only incident."""
        self.until(lambda: self.incidents() and "Full report" in self.stderr, "a verdict")
        [incident] = self.incidents()
        return incident

    def assert_healthy(self):
        """Check that the job ends with status 0, no incident and no line from hangwatch.

        Only the notice of a busy rank is allowed, since healthy work may outlast its timeout.
        """
        status, said = self.wait(), [line for line in self.said if "counts as hung in" not in line]
        assert (status, self.incidents(), said) == (0, [], []), self.stderr

    def line(self, mark="here"):
        """Return the number of the line in train.py that ends with the comment `# MARK`."""
        [number] = [n for n, text in enumerate(self.source, 1) if text.endswith(f"# {mark}")]
        return number

    def processes(self):
        """Return the pids of the job's live processes, hangwatch's helpers included."""
        marker = f"TEST_JOB={self.folder}".encode()
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if marker in (entry / "environ").read_bytes().split(b"\0"):
                    found.append(int(entry.name))
        return found

    def find_helper(self, module):
        """Return the pid of the helper that runs a module such as "node.relay", or None."""
        for pid in self.processes():
            with contextlib.suppress(OSError):
                if f"import hangwatch.{module}" in Path(f"/proc/{pid}/cmdline").read_text():
                    return pid
        return None

    def helper(self, module):
        """Wait until the helper that runs this module exists, and return its pid."""
        return self.until(lambda: self.find_helper(module), module)

    def end(self):
        """Kill what is left: the job's own processes first, so that hangwatch can clean up."""
        if self.process is None:
            return
        for grace_s in (10, 0):
            for pid in self.processes():
                with contextlib.suppress(OSError):
                    own = b"_HANGWATCH_HELPER" in Path(f"/proc/{pid}/environ").read_bytes()
                    if not (grace_s and (own or pid == self.process.pid)):
                        os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_s)
        self.process.wait()
        if self.process.stdin is not None:
            self.process.stdin.close()
        print(self.stderr)  # pytest shows it if the test has failed


def give_mounts(job, *commands):
    """Have the job start in a mount namespace of its own, which these shell commands prepare."""
    needs("unshare", "nsenter", root=True)
    setup = " && ".join(commands)
    job.enter = ["unshare", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"]


def blamed(incident):
    """Return each suspect's rank and line."""
    return [(suspect["rank"], suspect["line"]) for suspect in incident["suspects"]]


def hosts(incident):
    """Return each suspect's host."""
    return [suspect["host"] for suspect in incident["suspects"]]


def summary(incident):
    """Return the incident's kind and phase, and each suspect's rank and line."""
    return incident["kind"], incident["phase"], blamed(incident)


def details(incident, index=0):
    """Return a suspect's details as one text."""
    return "\n".join(incident["suspects"][index]["details"])


def drop_ptrace_capability():
    """Take from root the right to trace any process. Pass this as a child's `preexec_fn`."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 19, 0, 0, 0) == 0  # PR_CAPBSET_DROP, CAP_SYS_PTRACE
