"""Keeps a node's relay and coordinator running, on behalf of the wrapper or a node daemon."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hangwatch.agent.discovery import helper_command, helper_environment, private_folder
from hangwatch.launch import key_file
from hangwatch.launch.cleanup import CleanupProcess
from hangwatch.model.plan import JobPlan
from hangwatch.runtime import logs
from hangwatch.runtime.rundir import RunDir, discard, mark
from hangwatch.runtime.stderr import say
from hangwatch.transport.wire import KillOrder

_COORDINATOR, _RELAY = "hangwatch.coordinator.server", "hangwatch.node.relay"
_EXIT_TIMEOUT_S = 15.0
_LONG_EXIT_TIMEOUT_S = 30.0  # if the job is being killed, or has other nodes
_PROMPT_RESTARTS = 3
_STABLE_S = 600.0  # Once a helper has run this long, its earlier failures are forgotten.
_LONGEST_PAUSE_S = 600.0
# A helper that was killed is not at fault and printed no error, so it can be retried often.
_PAUSE_AFTER_KILL_S = 1.0

_log = logs.LazyLogger(__name__)


@dataclass
class _HelperState:
    """One helper: its process while it runs, and otherwise when to start it again."""

    module: str
    process: "subprocess.Popen[bytes] | None" = None
    due_at: float | None = 0.0  # when it was started, or is to be; None for never again
    failures: int = 0

    def schedule_restart(self, killed: bool = False) -> None:
        """Count a failure. The first few restarts are immediate, and later ones back off."""
        now = time.monotonic()
        self.failures = 1 if now - (self.due_at or 0.0) > _STABLE_S else self.failures + 1
        beyond = self.failures - _PROMPT_RESTARTS
        longest_s = _PAUSE_AFTER_KILL_S if killed else _LONGEST_PAUSE_S
        self.process = None
        pause_s = min(4.0 ** min(beyond - 1, 9), longest_s) if beyond > 0 else 0.0
        self.due_at = now + pause_s
        _log.info(
            "%s is due again in %.0f s, after failure %d", self.module, pause_s, self.failures
        )


class HelperProcesses:
    """The relay, the coordinator and the cleanup process of one run of a job on this node."""

    def __init__(
        self,
        run_dir: RunDir,
        plan: JobPlan,
        spreads: bool = False,
        command: int = 0,
        leftovers: Sequence[Path] = (),
    ) -> None:
        """Start the helpers.

        `command` is the pid of the job's command, or 0. `spreads` says that it starts ranks on
        other nodes. `leftovers` are removed along with the run folder if the owner is killed.
        """
        self._run_dir = run_dir
        self._plan = plan
        self._spreads = spreads
        self._command = command
        self._key_file = key_file.path(plan, run_dir.path.name)
        self._leftovers = (run_dir.path, self._key_file, *leftovers)
        self._claim = run_dir.claim()
        # The relay reads orders from this pipe, and knows the owner is dead when it closes.
        self._orders, self._to_relay = os.pipe()
        os.set_blocking(self._to_relay, False)
        self._coordinator, self._relay = self._both = (
            _HelperState(_COORDINATOR),
            _HelperState(_RELAY),
        )
        self._cleanup: CleanupProcess | None = None
        self._said: set[str] = set()
        self.kill_is_over = False  # The relay has ended all that it could of a hung job.
        self.keep_running()
        run_dir.remove_abandoned_siblings()

    @property
    def _running(self) -> "list[subprocess.Popen[bytes]]":
        return [helper.process for helper in self._both if helper.process is not None]

    @property
    def pids(self) -> set[int]:
        cleanup = [self._cleanup.process] if self._cleanup else []
        return {process.pid for process in (*self._running, *cleanup)}

    @property
    def next_start_in_s(self) -> float | None:
        """The time until `keep_running` has a helper to start, or None if none is waiting."""
        due = [h.due_at for h in self._both if h.process is None and h.due_at is not None]
        return max(0.0, min(due) - time.monotonic()) if due else None

    def send_to_relay(self, order: str) -> None:
        """Write one line to the relay's stdin. This never blocks: a full pipe drops the line."""
        _log.info("to the relay: %s", order)
        with contextlib.suppress(OSError):
            os.write(self._to_relay, f"{order}\n".encode())

    def _say_once(self, line: str) -> None:
        _log.info("%s", line)
        if line not in self._said:
            self._said.add(line)
            say(line)

    def keep_running(self) -> None:
        """Notice helpers that have died, and start those that are due.

        A helper is restarted for as long as the job runs, but ever more rarely if it keeps failing.
        """
        before = self.pids
        if self._cleanup is None or self._cleanup.process.poll() is not None:
            self._start_cleanup()
        has_no_folder = self._run_dir.is_gone() and not self._rebuild()
        for helper in self._both:
            if helper.process is not None and (status := helper.process.poll()) is not None:
                _log.info(
                    "%s (pid %d) ended with status %d", helper.module, helper.process.pid, status
                )
                if helper is self._relay and status == 0:
                    self.kill_is_over = self._run_dir.killed.exists()
                helper.schedule_restart(killed=status in (-signal.SIGKILL, -signal.SIGTERM))
            if helper.process is not None or helper.due_at is None:
                continue
            if self._run_dir.killed.exists():
                _log.info("%s is not restarted, since the job is being killed", helper.module)
                helper.due_at = None
            elif helper.due_at <= time.monotonic():
                helper.due_at = time.monotonic()
                if has_no_folder or not self._start(helper):
                    helper.schedule_restart()
        if self._cleanup is not None and self.pids != before:
            self._cleanup.wait_for(self._command, (process.pid for process in self._running))

    def _start_cleanup(self) -> None:
        if self._cleanup is not None:
            self._cleanup.stop()
        self._cleanup = None
        with contextlib.suppress(OSError):
            self._cleanup = CleanupProcess(self._leftovers)

    def _start(self, helper: _HelperState) -> bool:
        try:
            # A session of its own protects it from Ctrl-C and from signals to the job's group.
            helper.process = subprocess.Popen(
                helper_command(helper.module, str(self._run_dir.path)),
                stdin=self._orders,
                stdout=subprocess.DEVNULL,
                stderr=2,  # passed on even if it is the placeholder for a closed stderr
                env=helper_environment(),
                start_new_session=True,
                pass_fds=self._claim,
            )
        except OSError as error:
            self._say_once(f"the job is unwatched until a process can start: {error.strerror}")
            return False
        _log.info("started %s as pid %d", helper.module, helper.process.pid)
        if helper is self._relay and self._command:
            self.send_to_relay(f"command {self._command}")
        return True

    def _rebuild(self) -> bool:
        """Create the run folder again, so that ranks which start later can be watched.

        Some job scripts clear /dev/shm, and so does a logout. Returns whether it worked.
        """
        path = self._run_dir.path
        self._say_once(f"{path} was removed, so ranks that already run are no longer watched")
        for process in self._running:
            process.kill()
            process.wait()
        try:
            private_folder(str(path))
            self._run_dir.write_plan(self._plan)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)  # A partial plan would look valid.
            return False
        for descriptor in self._claim:
            os.close(descriptor)
        self._claim = self._run_dir.claim()
        if self._spreads:
            mark(self._run_dir.spread)
        return True

    def finish(self, status: int) -> KillOrder | None:
        """Wait for the helpers to report how the job ended, then remove the run folder.

        `status` is the command's exit status. Returns the order to kill the job, if hangwatch ended
        it.
        """
        self.send_to_relay(f"ended {status}")
        for process in self._running:
            process.send_signal(signal.SIGCONT)  # A stopped helper would only hold up the end.
        began = time.monotonic()
        relay, coordinator = self._relay.process, self._coordinator.process
        # The coordinator tells the relay to exit only when every report has been written.
        while relay and relay.poll() is None and time.monotonic() - began < self._exit_timeout_s():
            time.sleep(0.005)
        if self._run_dir.linked.exists() and coordinator is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                coordinator.wait(0.5)  # It may still be sending to other nodes.
        _log.info("waited %.2f s for the helpers to finish", time.monotonic() - began)
        for process in self._running:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)  # It may be stuck in a GPU's driver.
        for descriptor in (self._orders, self._to_relay, *self._claim):
            os.close(descriptor)
        kill = _read_kill(self._run_dir.killed)
        if status and kill is None:  # The launcher may have given up after `kill-ranks`.
            kill = _read_kill(self._run_dir.ranks_killed)
        if self._run_dir.key.exists():  # A job without a key need not wait for that file system.
            discard(self._key_file)
        shutil.rmtree(self._run_dir.path, ignore_errors=True)
        if self._cleanup is not None:
            self._cleanup.stop()
        return kill

    def _exit_timeout_s(self) -> float:
        if self._run_dir.killed.exists() or self._run_dir.linked.exists():
            return _LONG_EXIT_TIMEOUT_S
        return _EXIT_TIMEOUT_S if self._coordinator.process else 0.0


def _read_kill(path: Path) -> KillOrder | None:
    """Return the order that the relay saved before it ended the job or its ranks, if it did."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=KillOrder)
    except OSError:
        return None
    except msgspec.DecodeError:
        return KillOrder("the disk was too full to hold the reason")
