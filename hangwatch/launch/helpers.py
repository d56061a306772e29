"""Keeps a node's relay and the coordinator running, for the wrapper or for a keeper."""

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
from hangwatch.launch.cleanup import Cleanup
from hangwatch.model.plan import JobPlan
from hangwatch.runtime import logs
from hangwatch.runtime.rundir import RunDir, mark
from hangwatch.runtime.stderr import say
from hangwatch.transport.wire import KillOrder

_COORDINATOR, _RELAY = "hangwatch.coordinator.server", "hangwatch.node.relay"
_FAREWELL_S = 15.0
_LONG_FAREWELL_S = 30.0  # for a kill, or for other nodes
_PROMPT_RESTARTS = 3
_SETTLED_S = 600.0  # After a life this long, a helper's earlier failures are forgotten.
_LONGEST_PAUSE_S = 600.0
_PAUSE_AFTER_KILL_S = 1.0  # That was no fault of its own, and it has put no line in the log.

_log = logs.LazyLogger(__name__)


@dataclass
class _Helper:
    module: str
    process: "subprocess.Popen[bytes] | None" = None
    due_at: float | None = 0.0  # when it was started, or is to be; None for never again
    failures: int = 0

    def put_off(self, killed: bool = False) -> None:
        now = time.monotonic()
        self.failures = 1 if now - (self.due_at or 0.0) > _SETTLED_S else self.failures + 1
        beyond = self.failures - _PROMPT_RESTARTS
        longest_s = _PAUSE_AFTER_KILL_S if killed else _LONGEST_PAUSE_S
        self.process = None
        pause_s = min(4.0 ** min(beyond - 1, 9), longest_s) if beyond > 0 else 0.0
        self.due_at = now + pause_s
        _log.info(
            "%s is due again in %.0f s, after failure %d", self.module, pause_s, self.failures
        )


class Helpers:
    def __init__(
        self,
        run_dir: RunDir,
        plan: JobPlan,
        spreads: bool = False,
        command: int = 0,
        leftovers: Sequence[Path] = (),
    ) -> None:
        """`leftovers` are removed with the folder, should the owner be killed."""
        self._run_dir = run_dir
        self._plan = plan
        self._spreads = spreads
        self._command = command
        self._leftovers = (run_dir.path, *leftovers)
        self._claim = run_dir.claim()
        # The relay reads orders from this pipe, and learns from its end that the owner has died.
        self._orders, self._to_relay = os.pipe()
        os.set_blocking(self._to_relay, False)
        self._coordinator, self._relay = self._both = (_Helper(_COORDINATOR), _Helper(_RELAY))
        self._heir: Cleanup | None = None
        self._said: set[str] = set()
        self.revive()
        run_dir.sweep_neighbours()

    @property
    def _running(self) -> "list[subprocess.Popen[bytes]]":
        return [helper.process for helper in self._both if helper.process is not None]

    @property
    def pids(self) -> set[int]:
        heirs = [self._heir.process] if self._heir else []
        return {process.pid for process in (*self._running, *heirs)}

    @property
    def pause_s(self) -> float | None:
        """The time until `revive` has a helper to start, if one is waiting for that."""
        due = [h.due_at for h in self._both if h.process is None and h.due_at is not None]
        return max(0.0, min(due) - time.monotonic()) if due else None

    def tell(self, order: str) -> None:
        _log.info("to the relay: %s", order)
        with contextlib.suppress(OSError):
            os.write(self._to_relay, f"{order}\n".encode())

    def _say_once(self, line: str) -> None:
        _log.info("%s", line)
        if line not in self._said:
            self._said.add(line)
            say(line)

    def revive(self) -> None:
        """A helper is never given up, but one that keeps failing is tried ever more rarely."""
        before = self.pids
        if self._heir is None or self._heir.process.poll() is not None:
            self._appoint_heir()
        homeless = self._run_dir.is_gone() and not self._rebuild()
        for helper in self._both:
            if helper.process is not None and (status := helper.process.poll()) is not None:
                _log.info(
                    "%s (pid %d) ended with status %d", helper.module, helper.process.pid, status
                )
                helper.put_off(killed=status in (-signal.SIGKILL, -signal.SIGTERM))
            if helper.process is not None or helper.due_at is None:
                continue
            if self._run_dir.killed.exists():
                _log.info("%s is not restarted, since the job is being killed", helper.module)
                helper.due_at = None
            elif helper.due_at <= time.monotonic():
                helper.due_at = time.monotonic()
                if homeless or not self._start(helper):
                    helper.put_off()
        if self._heir is not None and self.pids != before:
            self._heir.tell(self._command, (process.pid for process in self._running))

    def _appoint_heir(self) -> None:
        if self._heir is not None:
            self._heir.dismiss()
        self._heir = None
        with contextlib.suppress(OSError):
            self._heir = Cleanup(self._leftovers)

    def _start(self, helper: _Helper) -> bool:
        try:
            # In a session of their own, out of reach of Ctrl-C and of signals to the job's group.
            helper.process = subprocess.Popen(
                helper_command(helper.module, str(self._run_dir.path)),
                stdin=self._orders,
                stdout=subprocess.DEVNULL,
                stderr=2,  # also where it only holds the place of a closed one
                env=helper_environment(),
                start_new_session=True,
                pass_fds=self._claim,
            )
        except OSError as error:
            self._say_once(f"the job is unwatched until a process can start: {error.strerror}")
            return False
        _log.info("started %s as pid %d", helper.module, helper.process.pid)
        if helper is self._relay and self._command:
            self.tell(f"command {self._command}")
        return True

    def _rebuild(self) -> bool:
        """Job scripts clear /dev/shm, and so does a logout. Later ranks can still be watched."""
        path = self._run_dir.path
        self._say_once(f"{path} was removed, so ranks that already run are no longer watched")
        for process in self._running:
            process.kill()
            process.wait()
        try:
            private_folder(str(path))
            self._run_dir.write_plan(self._plan)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)  # Half a plan would pass for a whole one.
            return False
        for descriptor in self._claim:
            os.close(descriptor)
        self._claim = self._run_dir.claim()
        if self._spreads:
            mark(self._run_dir.spread)
        return True

    def finish(self, status: int) -> KillOrder | None:
        """Let them report how the job ended, or finish ending it, then remove every trace."""
        self.tell(f"ended {status}")
        for process in self._running:
            process.send_signal(signal.SIGCONT)  # A stopped helper would only hold up the end.
        began = time.monotonic()
        relay, coordinator = self._relay.process, self._coordinator.process
        # The relay leaves last: the coordinator dismisses it when all is written.
        while relay and relay.poll() is None and time.monotonic() - began < self._patience_s():
            time.sleep(0.005)
        if self._run_dir.linked.exists() and coordinator is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                coordinator.wait(0.5)  # Its last words may still be on their way.
        _log.info("waited %.2f s for the helpers to finish", time.monotonic() - began)
        for process in self._running:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)  # It may be stuck in a GPU's driver.
        for descriptor in (self._orders, self._to_relay, *self._claim):
            os.close(descriptor)
        kill = self._read_kill()
        shutil.rmtree(self._run_dir.path, ignore_errors=True)
        if self._heir is not None:
            self._heir.dismiss()
        return kill

    def _read_kill(self) -> KillOrder | None:
        """Return the order that the relay saved before it ended the job, if it did."""
        try:
            return msgspec.json.decode(self._run_dir.killed.read_bytes(), type=KillOrder)
        except OSError:
            return None
        except msgspec.DecodeError:
            return KillOrder("the disk was too full to hold the reason")

    def _patience_s(self) -> float:
        if self._run_dir.killed.exists() or self._run_dir.linked.exists():
            return _LONG_FAREWELL_S
        return _FAREWELL_S if self._coordinator.process else 0.0
