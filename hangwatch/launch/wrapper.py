"""The wrapper: runs the user's command as its child, with the agent injected and helpers beside it.

It forwards signals, returns the command's exit status, and restarts or requeues a job that was
ended for a hang.
"""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch import schedulers
from hangwatch.agent.discovery import is_disabled, scratch_root
from hangwatch.launch import injection, nesting, signals, spawning
from hangwatch.launch.helpers import HelperProcesses
from hangwatch.launch.plan import make_plan
from hangwatch.model.plan import JobPlan, Reruns
from hangwatch.model.settings import Settings
from hangwatch.node.killing import GRACE_S
from hangwatch.runtime import logs, words
from hangwatch.runtime.clock import INTERRUPT_LASTS_S
from hangwatch.runtime.errors import EXIT_HUNG, HangwatchError
from hangwatch.runtime.exiting import shell_status
from hangwatch.runtime.rundir import RunDir, mark
from hangwatch.runtime.stderr import hold_closed_streams, say
from hangwatch.transport.wire import KillOrder

_PR_SET_CHILD_SUBREAPER = 36
_AWAITED = signals.FORWARDED | {signal.SIGCHLD}
_REQUEUE_WAIT_S = 20.0
_MIN_FREE_BYTES = 32 * 2**20  # for the journals, with some left over for data loaders

_log = logs.LazyLogger(__name__)


class _RunOutcome(NamedTuple):
    """How one run of the command ended."""

    status: int  # negative if a signal ended it
    kill: KillOrder | None  # set if hangwatch ended it
    interrupted: bool  # a signal told the job to stop
    alone: bool  # the job had no other node


def run(
    command: Sequence[str],
    settings: Settings,
    spreads: bool = False,
    leftovers: Sequence[Path] = (),
) -> int:
    """Run the command under watch, and return its exit status, or -N if signal N ended it.

    `spreads` says that the command will start ranks on other nodes. `leftovers` are the caller's
    temporary files, to be removed when the job ends even if this process is killed.
    """
    hold_closed_streams()
    if is_disabled():
        return _run_unwatched(command, _take_over_signals()).status
    plan = make_plan(settings, command)
    if settings.on_hang == "requeue":
        plan = replace(plan, reruns=schedulers.current().earlier_runs(plan.out))
    _introduce(plan)
    since = plan.reruns.since or int(time.time())
    mask = _take_over_signals()
    while True:
        outcome = _run_once(command, plan, mask, spreads, leftovers)
        _log.info("the run is over: %r", outcome)
        if outcome.kill is None:
            return outcome.status
        plan = replace(plan, reruns=Reruns(plan.reruns.count + 1, since, outcome.kill.step))
        if not _after_kill(plan, outcome, outcome.kill):
            return EXIT_HUNG


def _take_over_signals() -> Iterable[int]:
    """Block the signals that the wrapper waits for, and return the mask for the command."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignoring it would lose the exit status.
    return signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


def _introduce(plan: JobPlan) -> None:
    """Start the debug log, and say what the user should know before the job starts."""
    logs.start("wrapper", plan)
    # Under `srun hangwatch run` all tasks share one stderr, so only the first says it.
    if plan.meeting is None or plan.meeting.hosting:
        nesting.warn_of_dropped_flags(plan.settings)
        if plan.settings.debug:
            say(f"debug logs go to {words.near(plan.out)}/debug-*.log")


def _after_kill(plan: JobPlan, outcome: _RunOutcome, kill: KillOrder) -> bool:
    """Carry out `--on-hang` once the hung job has ended. Return whether to run it again."""
    action, count, limit = plan.settings.on_hang, plan.reruns.count, plan.settings.max_restarts

    def announce(line: str) -> None:
        _log.info("%s", line)
        if plan.own_log or kill.acts_for_job:
            say(line)

    # The reason is repeated here because the launcher's complaints have buried the verdict.
    announce(f"ended the hung job: {kill.reason}")
    if action in ("kill", "kill-ranks"):
        return False
    if outcome.interrupted:
        announce(f"no {action}, since the job was told to stop")
        return False
    if count > limit:
        announce(
            f"no further {action}: the job has hung {count} times, and --max-restarts is {limit}"
        )
        return False
    announce(f"{action} {count} of {limit}")
    if action == "restart":
        # Wait until the other nodes have ended their launchers, or the new one would join those.
        return not _interrupted_within(0 if outcome.alone else GRACE_S + 1)
    if kill.acts_for_job:
        schedulers.current().requeue(plan.out, plan.reruns, kill.bad_nodes)
    else:
        # If this task exited now, Slurm might end the task that has yet to requeue the job.
        _interrupted_within(_REQUEUE_WAIT_S)
    return False


def _interrupted_within(seconds: float) -> bool:
    """Wait up to `seconds` for a signal to stop, and return whether one came."""
    info = signals.take(signals.ending(), seconds)
    if info is not None:
        _log.info("told to stop by %s", signals.describe(info))
    return info is not None


def _run_once(
    command: Sequence[str],
    plan: JobPlan,
    mask: Iterable[int],
    spreads: bool,
    leftovers: Sequence[Path],
) -> _RunOutcome:
    run_dir = _make_run_dir(plan)
    if run_dir is None:
        _log.info("no run folder could be made, so the job runs unwatched")
        return _run_unwatched(command, mask)
    if spreads:
        mark(run_dir.spread)
    try:
        pid = spawning.spawn(*injection.prepare(command, run_dir, plan), mask)
    except HangwatchError:
        shutil.rmtree(run_dir.path, ignore_errors=True)
        raise
    # The arguments are left out, since they may hold the user's tokens.
    _log.info("started %s as pid %d, with the run folder %s", command[0], pid, run_dir.path)
    forwarder = signals.SignalForwarder()
    helpers = HelperProcesses(run_dir, plan, spreads, pid, leftovers)
    _adopt_orphans()
    status, interrupted = _wait(pid, helpers, forwarder)
    _log.info("the command ended with status %d", status)
    forwarder.stop()
    # Slurm signals the processes of a job one by one, and this one may come after the command.
    if plan.scheduler.stops_by_signal and not interrupted and status and _interrupted_within(0.1):
        helpers.send_to_relay("interrupted")
        interrupted = True
    # A wrapper that spread the job counts as alone, since its coordinator waits for the others.
    alone = not run_dir.linked.exists() or run_dir.spread.exists()
    return _RunOutcome(status, helpers.finish(shell_status(status)), interrupted, alone)


def _run_unwatched(command: Sequence[str], mask: Iterable[int]) -> _RunOutcome:
    pid = spawning.spawn(command, injection.given_environment(), mask)
    forwarder = signals.SignalForwarder()
    status, interrupted = _wait(pid, None, forwarder)
    forwarder.stop()
    return _RunOutcome(status, None, interrupted, alone=True)


def _is_nearly_full(root: str) -> bool:
    try:
        return shutil.disk_usage(root).free < _MIN_FREE_BYTES
    except OSError:
        return True


def _make_run_dir(plan: JobPlan) -> RunDir | None:
    """Create the run folder in /dev/shm, or in /tmp if only that has room."""
    failure = None
    for root in sorted((scratch_root(), "/tmp"), key=_is_nearly_full):
        path = None
        try:
            path = tempfile.mkdtemp(prefix=f"hangwatch-{os.getuid()}-", dir=root)
            RunDir(path).write_plan(plan)
            return RunDir(path)
        except OSError as error:
            failure = error.strerror
            shutil.rmtree(path or "", ignore_errors=True)
    say(f"the job runs unwatched: cannot write to /dev/shm or /tmp: {failure}; make room in either")
    return None


def _adopt_orphans() -> None:
    """Become the parent of the job's orphaned processes.

    A kill can then find a process whose parent has died, even if it has cleared its environment.
    """
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wait(
    command: int, helpers: HelperProcesses | None, forwarder: signals.SignalForwarder
) -> tuple[int, bool]:
    """Forward signals and restart helpers until the command ends.

    Returns its exit status, and whether it was told to stop shortly before.
    """
    told_at = -INTERRUPT_LASTS_S  # A job may take the signal, and carry on.
    while True:
        info = signals.take(_AWAITED, helpers.next_start_in_s if helpers else None)
        if helpers and info is None:
            helpers.keep_running()
        if info is not None and info.si_signo != signal.SIGCHLD:
            if info.si_signo in signals.ending():
                told_at = time.monotonic()
                if helpers:
                    helpers.send_to_relay(f"interrupted {info.si_signo}")
            forwarder.forward(info, command)
            continue
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if helpers and ended.si_pid in helpers.pids:
                helpers.keep_running()
                continue
            status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if ended.si_pid == command:
                interrupted = time.monotonic() - told_at < INTERRUPT_LASTS_S
                return status, interrupted
        if helpers and helpers.kill_is_over:
            # The command hangs in the kernel, as on a dead mount. A requeue must not wait for it.
            return -signal.SIGKILL, time.monotonic() - told_at < INTERRUPT_LASTS_S
