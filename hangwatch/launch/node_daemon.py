"""The node daemon, which runs the helpers on a node that has no wrapper.

The first agent on the node starts it. That happens where srun, pdsh or mpirun has spread a wrapped
job to other nodes, under `hangwatch env`, and where ranks call `hangwatch.start()`.
"""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import stat
import sys
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangwatch import schedulers
from hangwatch.agent import discovery, layout
from hangwatch.launch import injection, key_file, signals
from hangwatch.launch.helpers import HelperProcesses
from hangwatch.launch.plan import make_plan
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.node import killing
from hangwatch.probes import procfs
from hangwatch.runtime import logs, settings, words
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir, journal_owners, mark
from hangwatch.runtime.stderr import hold_closed_streams, say
from hangwatch.transport.wire import KillOrder

_POLL_S = 0.1
_LINGER_S = 0.5
_RESTART_LINGER_S = 3.0  # An elastic launcher may start the ranks again.
_RAY_LINGER_S = 3600.0  # Ray may start a worker at any time. The relay says when the job is over.

_log = logs.LazyLogger(__name__)


def main() -> None:
    """Serve the node. The arguments are as for `_detach`, or only the first two of those."""
    run_dir, starter = RunDir(sys.argv[1]), int(sys.argv[2])
    hold_closed_streams()
    # Slurm signals every process of a step, and the daemon must live on to report.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.FORWARDED)
    if description := os.environ.get(layout.DAEMON_VARIABLE):
        with contextlib.suppress(OSError):
            os.setsid()
        job = discovery.JobDescription(description)
        plan = _plan_from_wrapper(job)
        key_file.inherit(plan, os.path.basename(job.run_dir))
        _serve(run_dir, plan, set(killing.lineage(starter, description)), _StderrForwarder(plan))
    else:
        own_plan = _detach(run_dir, starter, int(sys.argv[3]), bool(sys.argv[4]))
        kill = None if own_plan is None else _serve(run_dir, own_plan, {starter}, None)
        if own_plan and kill and (own_plan.own_log or kill.acts_for_job):
            say(f"ended the hung job: {kill.reason}")


def _plan_from_wrapper(job: discovery.JobDescription) -> JobPlan:
    """Adapt the plan that the wrapper on the head node has put in the environment to this node."""
    scheduler = schedulers.current()
    # The head's name may not resolve here, so add the address that srun, ssh or Ray came from.
    origins: tuple[str, ...] = (scheduler.launcher_address(), os.environ.get("SSH_CONNECTION", ""))
    origins += (os.environ.get(layout.RAY_DRIVER_VARIABLE, ""),)
    hosts = (job.host, *(origin.split()[0] for origin in origins if origin.strip()))
    name = discovery.node_name()
    if name == job.node and discovery.host_name() != job.host:
        # The launcher has copied the variable with the head's node name to this node.
        name = discovery.host_name().partition(".")[0]
    return replace(
        msgspec.json.decode(job.plan, type=JobPlan),
        node=name,
        owner=os.getpid(),
        wrapped=False,
        meeting=Meeting(os.path.basename(job.run_dir), hosts, hosting=False, exported=True),
        scheduler=scheduler.info(stops_by_signal=scheduler.in_task()),
        own_log=False,
    )


def _detach(run_dir: RunDir, starter: int, stderr: int, is_task: bool) -> JobPlan | None:
    """Make the plan of a job without a wrapper, print its description, and go to the background.

    The starter waits for the parent process, so it learns of a bad setting before it goes on.
    `stderr` is a descriptor of the job's own stream. `is_task` says that the job's ranks are the
    tasks of a scheduler's launch. Returns None if another rank has already started a daemon.
    """
    remarks: list[str] = []
    try:
        chosen = settings.load({}, os.environ, warn=remarks.append)
        if chosen.on_hang in ("restart", "requeue"):
            remarks.append(
                f"only the prefix can {chosen.on_hang} a job, so a hang will just end it"
            )
            chosen = replace(chosen, on_hang="kill")
        plan = make_plan(chosen)
    except HangwatchError as error:
        sys.exit(words.plain(str(error)))
    meeting = schedulers.current().task_meeting(shared=True) if is_task else None
    plan = replace(plan, meeting=meeting, name=plan.scheduler.job_id or str(starter))
    if is_first := _lock(run_dir):
        try:
            run_dir.write_plan(plan)  # This finds a full disk while the starter still listens.
        except OSError as error:
            shutil.rmtree(run_dir.path, ignore_errors=True)
            sys.exit(f"cannot write to {run_dir.path}: {error.strerror}; make room there")
    os.write(1, f"{layout.JOB_VARIABLE}={injection.description(run_dir, plan)}".encode())
    if not is_first:
        return None
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(stderr, 2)
    os.close(stderr)
    for remark in remarks:
        say(remark)
    if os.fork():
        os._exit(0)
    os.setsid()
    return replace(plan, owner=os.getpid())


def _lock(run_dir: RunDir) -> bool:
    """Lock the run folder for this daemon's life, unless another daemon serves the job.

    The folder may still be that of the previous job at the same address, whose end is awaited.
    """
    while True:
        is_ending = run_dir.closing.exists() or run_dir.killed.exists()
        descriptor = os.open(discovery.private_folder(str(run_dir.path)), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            if not is_ending:
                return False
            time.sleep(_POLL_S)
        else:
            return True


class _StderrForwarder:
    """Collects the stderr of the daemon and its helpers, and copies it to where a user will see it.

    The daemon must not keep the job's stderr open, because launchers wait for it to close. So each
    message is appended to a log file, and to a rank's stderr, which is opened just for that.
    """

    def __init__(self, plan: JobPlan) -> None:
        self._log = Path(plan.out, f"node-{plan.node.replace('/', '')}.log")
        self._source, sink = os.pipe()
        os.dup2(sink, 2)
        os.close(sink)

    def forward(self, job_pids: set[int]) -> None:
        """Copy whatever has been written since the last call."""
        while select.select([self._source], [], [], 0)[0]:
            data = os.read(self._source, 65536)
            # Only to a pipe or a terminal. In a file, the rank would overwrite these lines.
            streams = (f"/proc/{pid}/fd/2" for pid in sorted(job_pids))
            any(_append(path, data, os.O_NONBLOCK) for path in streams if _is_stream(path))
            with contextlib.suppress(OSError):
                self._log.parent.mkdir(parents=True, exist_ok=True)
            _append(str(self._log), data, os.O_CREAT)


def _is_stream(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode) or os.readlink(path).startswith("/dev/pts/")
    except OSError:
        return False


def _append(path: str, data: bytes, flags: int) -> bool:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | flags, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            return bool(file.write(data))
    except OSError:
        return False


def _serve(
    run_dir: RunDir, plan: JobPlan, job_pids: set[int], stderr: _StderrForwarder | None
) -> KillOrder | None:
    """Keep the helpers running while a rank is alive, or a launcher that may start another.

    Returns the order to kill the job, if hangwatch ended it.
    """
    logs.start("daemon", plan)
    _log.info("serving pids %s, with the run folder %s", sorted(job_pids), run_dir.path)
    try:
        run_dir.write_plan(plan)
    except OSError as error:
        say(f"this node runs unwatched: cannot write to {run_dir.path}: {error.strerror}")
        shutil.rmtree(run_dir.path, ignore_errors=True)
        if stderr is not None:
            stderr.forward(job_pids)
        return None
    helpers = HelperProcesses(run_dir, plan)
    elastic = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    in_ray = layout.RAY_DRIVER_VARIABLE in os.environ
    linger_s = _RAY_LINGER_S if in_ray else _RESTART_LINGER_S if elastic else _LINGER_S
    seen_at = time.monotonic()
    while time.monotonic() - seen_at < linger_s:
        info = signals.take(signals.FORWARDED, _POLL_S)
        if info is not None:
            _log.info("got %s", signals.describe(info))
            if info.si_signo in signals.ENDING:
                helpers.send_to_relay(f"interrupted {info.si_signo}")
        helpers.keep_running()
        job_pids = set(filter(procfs.alive, job_pids | journal_owners(run_dir.path)))
        seen_at = time.monotonic() if job_pids else seen_at
        if stderr is not None:
            stderr.forward(job_pids)
        if run_dir.left.exists() or (in_ray and run_dir.killed.exists()):
            break
    mark(run_dir.closing)
    _log.info("no process of the job is left on this node")
    if kill := helpers.finish(0):
        _log.info("the job was ended: %r", kill)
    if stderr is not None:
        stderr.forward(set())
    return kill
