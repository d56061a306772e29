"""Lets the relay ask a process for its stacks, through files in the run folder and two signals.

The process publishes its thread ids in `PID.card`. On `ASK_SIGNAL` the agent's thread writes a full
description to `PID.answer`, which needs the GIL. On `DUMP_SIGNAL` faulthandler writes bare stacks
to `PID.dump`, which does not.

The thread waits in `sigtimedwait`, so it owns no descriptor that the job could close and reuse. It
is started with `_thread`, so a script that joins all its threads does not wait for it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import os
import sys
import time

from . import layout
from .frameworks import step_source
from .layout import encode
from .safety import StandardStreamsReserved, attempt, copy_metadata, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .core_share import CoreShare

CORE_SHARE = 0.007  # The agent's thread spaces its ticks out so as to take no more than this.
_LONGEST_PAUSE_S = 5.0


def _pass_for_disabled() -> None:
    """Make faulthandler seem off until the job enables it, which many do only if it is off."""
    original, by_job = faulthandler.is_enabled, False

    def enabled(*args: object, **kwargs: object) -> None:
        nonlocal by_job
        by_job = True

    observe(faulthandler, "enable", after=enabled)
    faulthandler.is_enabled = copy_metadata(lambda: by_job and original(), original)


class StackEndpoint:
    """One process's files, signal handlers and thread for stack requests.

    `progress` returns the process's progress counter.
    """

    def __init__(self, run_dir: str, progress: Callable[[], int]) -> None:
        self._base = f"{run_dir}/{os.getpid()}"
        self._progress = progress
        self._thread_id: int | None = None
        self._listening = False
        self._tick: Callable[[], None] | None = None
        self._interval_s = 1.0
        self.pause_s = 0.0  # What the cost of the ticks asks for between two of them, on average.
        self._place: object = ()
        self._published_at = 0.0
        self._catches_faults = False
        # A rank replaces this with a function that says how far its NCCL calls have come.
        self.read_queues: Callable[[], object] = lambda: None
        # And this with one that saves the calls which only Flight Recorder has seen.
        self.save_calls: Callable[[], None] = lambda: None
        # And a process of Ray's this, with one that returns the stacks of its other tasks.
        self.read_task_stacks: Callable[[], object] = dict
        self.main_thread = _thread.get_ident()  # Under Ray, it is the thread that does the work.
        self.agent_thread: int | None = None
        self.own_imports = 0  # The modules that answering has loaded. They are no progress.
        # When the GIL is held and ptrace is forbidden, only faulthandler can still get a stack.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        with StandardStreamsReserved():
            self._dump = os.open(self._base + ".dump", flags, 0o600)
        self._dump_inode = os.fstat(self._dump).st_ino
        faulthandler.register(layout.DUMP_SIGNAL, self._dump, all_threads=True)

    def catch_faults(self) -> None:
        """Save the stacks on a segmentation fault or abort, unless the job already does."""
        if not faulthandler.is_enabled():
            faulthandler.enable(self._dump, all_threads=True)
            self._catches_faults = True
            _pass_for_disabled()

    def close_after_fork(self) -> None:
        """Release the dump file in a forked child, since the file belongs to the parent."""
        faulthandler.unregister(layout.DUMP_SIGNAL)
        if self._catches_faults:
            return  # faulthandler may still write to the descriptor, so it must not be reused.
        try:
            if os.fstat(self._dump).st_ino == self._dump_inode:
                os.close(self._dump)
        except OSError:
            pass

    def listen(self, tick: Callable[[], None] | None, interval_s: float) -> None:
        """Start the agent's thread, which calls `tick` regularly and answers the relay.

        Ticks are at most `interval_s` apart, unless they would take over `CORE_SHARE`. A later call
        replaces `tick`, and None ends the thread.
        """
        self._tick, self._interval_s = tick, interval_s
        if not self._listening:
            from .core_share import CoreShare

            self._listening = True
            # Publish first: if the job holds the GIL, the thread may never get to run.
            self.publish()
            budget = CoreShare(CORE_SHARE, _LONGEST_PAUSE_S)
            # The thread inherits the mask, so no signal of the job's is ever delivered to it.
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            try:
                _thread.start_new_thread(attempt, (self._serve, budget))
            finally:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _serve(self, budget: CoreShare) -> None:
        self.agent_thread = _thread.get_ident()
        self._thread_id = _thread.get_native_id()
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [layout.DUMP_SIGNAL])
        self.publish()
        cpu_s, cost_s = time.thread_time(), 0.0
        while True:
            # Vary the interval, or samples could keep landing on the same point of a regular step.
            share = 0.5 + time.monotonic_ns() // 1000 % 101 / 200
            wait_s = max(share * self._interval_s, (share + 0.25) * self.pause_s)
            asked = _signal.sigtimedwait([layout.ASK_SIGNAL], wait_s)
            if self._tick is None:
                return
            budget.spend(cost_s)  # before the tick, whose sample says how long the pause is
            self.pause_s = budget.pause_s
            attempt(self._tick)
            cost_s = time.thread_time() - cpu_s
            if asked is not None:
                attempt(self._answer)
            cpu_s = time.thread_time()

    def _answer(self) -> None:
        loaded = len(sys.modules)
        from .chains import describe_parties
        from .introspection import describe_threads

        self.own_imports += len(sys.modules) - loaded
        attempt(self.save_calls)
        answer = {"threads": describe_threads(self.main_thread), "queues": self.read_queues()}
        answer["parties"] = describe_parties(self.main_thread)
        answer["tasks"] = self.read_task_stacks()
        self.write(".answer", encode(answer))

    def note_place(self) -> None:
        """Publish the main thread's stack if it has changed. This is a worker process's tick.

        A stopped process cannot answer a request, so the relay falls back on this stack.
        """
        from .places import current_frames, rows

        place = rows(current_frames().get(self.main_thread))[-12:]
        if place != self._place:
            self._place = place
            self.publish()

    def note_progress(self) -> None:
        """Publish the progress counter, at most twice a second."""
        if time.monotonic() - self._published_at > 0.5:
            self.publish()

    def publish(self) -> None:
        """Write the file through which the relay finds this process and its threads."""
        self._published_at = time.monotonic()
        record = {
            "thread_id": self._thread_id,
            "main_thread": self.main_thread,
            "agent_thread": self.agent_thread,
            "dump_fd": self._dump,
            "progress": self._progress(),
            "place": self._place,
            "steps": step_source(sys.modules),
        }
        self.write(".card", encode(record))

    def write(self, suffix: str, data: bytes) -> None:
        """Replace one of this process's files atomically."""
        draft = f"{self._base}.{_thread.get_native_id()}.new"
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.rename(draft, self._base + suffix)
        except OSError:
            pass  # The relay reports the stack as unknown.
