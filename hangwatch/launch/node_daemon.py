"""Owns a node's helpers where no wrapper runs.

That is on the nodes to which srun, pdsh or mpirun spread a job, and where ranks call
`hangwatch.start()`.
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
from hangwatch.launch import signals
from hangwatch.launch.helpers import Helpers
from hangwatch.launch.plan import make_plan
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.node import killing
from hangwatch.probes import procfs
from hangwatch.runtime import logs, settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir, journal_owners
from hangwatch.runtime.stderr import hold_closed_streams, say

_POLL_S = 0.1
_LINGER_S = 0.5
_RESTART_LINGER_S = 3.0  # an elastic launcher may start the ranks again

_log = logs.LazyLogger(__name__)


def main() -> None:
    run_dir, starter = RunDir(sys.argv[1]), int(sys.argv[2])
    hold_closed_streams()
    # Slurm signals every process of a step, and there is still something to say then.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.FORWARDED)
    if description := os.environ.get(layout.DAEMON_VARIABLE):
        with contextlib.suppress(OSError):
            os.setsid()
        plan = _followers_plan(discovery.JobDescription(description))
        _keep(run_dir, plan, set(killing.lineage(starter, description)), _Voice(plan))
    elif (plan_of_rank := _detach(run_dir)) is not None:
        _keep(run_dir, plan_of_rank, {starter}, None)


def _followers_plan(job: discovery.JobDescription) -> JobPlan:
    scheduler = schedulers.current()
    # The head's name may not resolve here, but srun and ssh tell where they came from.
    origins = (scheduler.launcher_address(), os.environ.get("SSH_CONNECTION", ""))
    hosts = (job.host, *(origin.split()[0] for origin in origins if origin.strip()))
    name = discovery.node_name()
    if name == job.node and discovery.host_name() != job.host:  # a variable that was copied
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


def _detach(run_dir: RunDir) -> JobPlan | None:
    """For `hangwatch.start()`, which waits until the settings have been checked."""
    try:
        chosen = settings.load({}, os.environ)
        plan = make_plan(replace(chosen, on_hang="report"))
    except HangwatchError as error:
        say(f"this rank runs unwatched: {error}")
        with contextlib.suppress(OSError):
            run_dir.path.rmdir()
        sys.exit(error.status)
    os.write(1, chosen.collectives.encode())  # the one setting that is the agent's
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        fcntl.flock(os.open(run_dir.path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None  # Another rank was first.
    if chosen.on_hang in ("restart", "requeue"):
        say(f"only the prefix can {chosen.on_hang} a job, so a hang will just end it")
        chosen = replace(chosen, on_hang="kill")
    if os.fork():
        os._exit(0)
    os.setsid()
    return replace(plan, settings=chosen, owner=os.getpid())


class _Voice:
    """A stderr for a keeper that holds none of the job's: a file, and a rank's own for a moment."""

    def __init__(self, plan: JobPlan) -> None:
        self._log = Path(plan.out, f"node-{plan.node.replace('/', '')}.log")
        self._source, sink = os.pipe()
        os.dup2(sink, 2)
        os.close(sink)

    def pass_on(self, tenants: set[int]) -> None:
        while select.select([self._source], [], [], 0)[0]:
            data = os.read(self._source, 65536)
            # Not a file: that would be written at another offset than the rank's.
            streams = (f"/proc/{pid}/fd/2" for pid in sorted(tenants))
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


def _keep(run_dir: RunDir, plan: JobPlan, tenants: set[int], voice: _Voice | None) -> None:
    """For as long as a rank runs here, or the shell or launcher that may start another."""
    logs.start("daemon", plan)
    _log.info("serving pids %s, with the run folder %s", sorted(tenants), run_dir.path)
    try:
        run_dir.write_plan(plan)
    except OSError as error:
        say(f"this node runs unwatched: cannot write to {run_dir.path}: {error.strerror}")
        shutil.rmtree(run_dir.path, ignore_errors=True)
        if voice is not None:
            voice.pass_on(tenants)
        return
    helpers = Helpers(run_dir, plan)
    elastic = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    seen_at = time.monotonic()
    while time.monotonic() - seen_at < (_RESTART_LINGER_S if elastic else _LINGER_S):
        info = signals.take(signals.FORWARDED, _POLL_S)
        if info is not None:
            _log.info("got %s", signals.describe(info))
            if info.si_signo in signals.ENDING:
                helpers.tell("interrupted")
        helpers.revive()
        tenants = set(filter(procfs.alive, tenants | journal_owners(run_dir.path)))
        seen_at = time.monotonic() if tenants else seen_at
        if voice is not None:
            voice.pass_on(tenants)
    _log.info("no process of the job is left on this node")
    if kill := helpers.finish(0):
        _log.info("the job was ended: %r", kill)
    if voice is not None:
        voice.pass_on(set())
