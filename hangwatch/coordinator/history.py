"""Keeps this run's record for `hangwatch history` up to date, without ever holding up the job."""

import contextlib
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from datetime import datetime

from hangwatch import schedulers
from hangwatch.coordinator.core.coordinator import Coordinator
from hangwatch.coordinator.store import IncidentStore
from hangwatch.history import folder
from hangwatch.model.history import HISTORY_FORMAT, Run
from hangwatch.model.plan import JobPlan
from hangwatch.probes import procfs
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir

log = logging.getLogger(__name__)

_LEAST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 60.0
_WRITE_WAIT_S = 2.0


class HistoryKeeper:
    """Decides when the record is written, and whether this node is the one to write it.

    It is written early and often, because a SIGKILL may end hangwatch together with the job.
    """

    def __init__(
        self, core: Coordinator, run_dir: RunDir, store: IncidentStore, say: Callable[[str], None]
    ) -> None:
        self._core, self._job, self._run_dir, self._store = core, core.job, run_dir, store
        setting = core.job.settings.history
        self._writer = None if setting == "off" else _Writer(setting, say)
        self._id, self._scope = os.urandom(8).hex(), _scope(core.job.plan)
        # The fraction orders runs that start in one second, which is all that `job.json` has.
        self._started = min(time.time(), _unix_time(store.started) + 0.999)
        self._meeting = ""
        self._saved: object = None  # the facts whose change cannot wait, as they were last saved
        self._saved_at = 0.0
        self._ended = False

    def tick(self, now: float) -> None:
        job, home = self._job, self._job.nodes.home
        if self._writer is None or self._ended or home is None:
            return
        if meeting := home.heartbeat.listen_at or home.heartbeat.head:
            self._meeting = meeting.id
        ranks, revisions = self._core.ledger.ranks, sum(one.revision for one in job.incidents.all)
        if not (ranks or revisions or job.actors.in_use):
            return  # Until a launcher has started, each node of a job believes that it is alone.
        facts = (job.in_charge, ranks, revisions, job.interrupted, job.command_ended)
        pause_s = min(max(_LEAST_PAUSE_S, now / 10), _LONGEST_PAUSE_S)
        if facts != self._saved or (job.in_charge and now - self._saved_at >= pause_s):
            self._saved, self._saved_at = facts, now
            self._writer.keep(self._run())

    def finish(self) -> None:
        """Start writing the final record."""
        self._ended = True
        if self._writer is not None:
            self._writer.keep(self._run())

    def wait_briefly(self) -> None:
        if self._writer is not None:
            self._writer.wait()

    def close(self) -> None:
        """Let go of the job's stderr if the thread is stuck, since that may outlast the process."""
        if self._writer is not None and self._writer.busy_since is not None:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def _run(self) -> Run | None:
        """Return the record as of now, or None if another of the job's coordinators keeps it."""
        job, plan, ledger = self._job, self._job.plan, self._core.ledger
        faults = ledger.faults(lambda one: _unix_time(self._store.stored[one].incident.time))
        witness = bool(job.nodes.lost_head) and any(fault.bad_nodes for fault in faults)
        # A command without ranks is a job too, unless another prefix inside it has watched them.
        seen = ledger.ranks or faults or job.actors.in_use
        is_job = seen or (plan.wrapped and not self._run_dir.nested.exists())
        if not (witness or (job.in_charge and is_job)):
            return None
        return Run(
            format=HISTORY_FORMAT,
            id=self._id,
            job=plan.name,
            scope=self._scope,
            host=plan.node,
            started=self._started,
            updated=time.time(),
            outcome=ledger.outcome(self._ended, plan.wrapped and not self._core.owner_exited),
            ended=self._ended,
            script=job.setup.get("script"),
            ranks=ledger.ranks,
            hosts=ledger.hosts(),
            gpu_s={use: round(amount, 3) for use, amount in ledger.gpu_s.items()},
            faults=faults,
            meeting=self._meeting
            and hashlib.sha256(ascii(self._meeting).encode()).hexdigest()[:16],
            witness=witness,
        )


def _unix_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _scope(plan: JobPlan) -> str:
    """Return what, together with the job's name, is the same in all its runs and in no others."""
    if plan.scheduler.job_id:
        return f"{plan.scheduler.name} {schedulers.current().cluster()}".rstrip()
    # Pids repeat, above all in containers. The owner's start, in ticks since boot, hardly does.
    owner = procfs.stat(plan.owner)
    return f"{plan.node} {owner.started if owner else time.time()}"


class _Writer:
    """Writes in a thread of its own, so that a dead mount delays neither a verdict nor a kill."""

    def __init__(self, setting: str | None, say: Callable[[str], None]) -> None:
        self._setting, self._say = setting, say
        self._changed = threading.Condition()
        self._waiting: list[Run | None] = []  # only the latest
        self._started = self._complained = False
        self.busy_since: float | None = None

    def keep(self, run: Run | None) -> None:
        """Replace this coordinator's record. None takes it back."""
        if run is None and not self._started:
            return
        with self._changed:
            self._waiting = [run]
            self.busy_since = self.busy_since or time.monotonic()
            self._changed.notify_all()
        if not self._started:
            with contextlib.suppress(RuntimeError):  # The user may have run out of threads.
                threading.Thread(target=self._work, name="history", daemon=True).start()
                self._started = True

    def wait(self) -> None:
        """Wait for the record to be written, unless an earlier write is already overdue."""
        with self._changed:
            left_s = (self.busy_since or 0.0) + _WRITE_WAIT_S - time.monotonic()
            self._changed.wait_for(lambda: self.busy_since is None, max(left_s, 0.0))

    def _work(self) -> None:
        file = folder.RecordFile(self._setting)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                run = self._waiting.pop()
            try:
                file.replace(run)
            except (OSError, UnicodeError, HangwatchError) as error:
                self._complain(error)
            with self._changed:
                self.busy_since = time.monotonic() if self._waiting else None
                self._changed.notify_all()

    def _complain(self, error: Exception) -> None:
        """Speak up once, about a folder that the user chose. Containers often have no home."""
        log.warning("the job's record cannot be written: %r", error)
        if self._setting is not None and not self._complained:
            self._complained = True
            cause = f"{error.strerror}; check --history" if isinstance(error, OSError) else error
            self._say(f"cannot keep this job's record in {self._setting}: {cause}")
