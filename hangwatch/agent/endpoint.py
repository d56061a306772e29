"""How the relay reaches a process for its stacks: a small file, a thread and two signals.

The thread sleeps in `sigtimedwait`, so it owns no descriptor that the job could close and reuse,
and it is made with `_thread`, so a script that joins every thread does not wait for it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import os
import time

from . import layout
from .encode import encode
from .safety import StandardStreamsReserved, attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class StackEndpoint:
    def __init__(
        self, run_dir: str, progress: Callable[[], int], traces: Callable[[], list[bytes]]
    ) -> None:
        self._base = f"{run_dir}/{os.getpid()}"
        self._progress = progress
        self._traces = traces
        self._thread_id: int | None = None
        self._listening = False
        self._tick: Callable[[], None] | None = None
        self._interval_s = 1.0
        self._place: object = ()
        self._published_at = 0.0
        self._catches_faults = False
        self.main_thread = _thread.get_ident()
        self.agent_thread: int | None = None
        # Without the GIL or ptrace, only faulthandler can tell where a process is.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        with StandardStreamsReserved():
            self._dump = os.open(self._base + ".dump", flags, 0o600)
        self._dump_inode = os.fstat(self._dump).st_ino
        faulthandler.register(layout.DUMP_SIGNAL, self._dump, all_threads=True)

    def catch_faults(self) -> None:
        """Keep the stack of a segmentation fault or an abort, unless the job does so itself."""
        if not faulthandler.is_enabled():
            faulthandler.enable(self._dump, all_threads=True)
            self._catches_faults = True

    def close_after_fork(self) -> None:
        """After a fork: the file is the parent's."""
        faulthandler.unregister(layout.DUMP_SIGNAL)
        if self._catches_faults:
            return  # faulthandler may still write to the descriptor, so it must not be reused.
        try:
            if os.fstat(self._dump).st_ino == self._dump_inode:
                os.close(self._dump)
        except OSError:
            pass

    def listen(self, tick: Callable[[], None] | None, interval_s: float) -> None:
        """Call `tick` from the agent's thread at each interval, and answer the relay between."""
        self._tick, self._interval_s = tick, interval_s
        if not self._listening:
            self._listening = True
            self.publish()  # The job may keep the GIL, so that the thread never begins.
            # The thread inherits the mask, so no signal of the job's is ever delivered to it.
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            try:
                _thread.start_new_thread(attempt, (self._serve,))
            finally:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _serve(self) -> None:
        self.agent_thread = _thread.get_ident()
        self._thread_id = _thread.get_native_id()
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [layout.DUMP_SIGNAL])
        self.publish()
        while True:
            # Unevenly, or the samples could keep falling on one spot of a steady step.
            share = 0.5 + time.monotonic_ns() // 1000 % 101 / 200
            asked = _signal.sigtimedwait([layout.ASK_SIGNAL], share * self._interval_s)
            if self._tick is None:
                return
            attempt(self._tick)
            if asked is not None:
                attempt(self._answer)

    def _answer(self) -> None:
        from .introspection import describe_process

        for index, dump in enumerate(self._traces()):
            self._write(f".{index}.trace", dump)
        self._write(".answer", encode(describe_process(self.main_thread)))

    def note_place(self) -> None:
        """A worker's tick: a stopped process cannot say where it is, so it says so beforehand."""
        from .places import current_frames, rows

        place = rows(current_frames().get(self.main_thread))[-12:]
        if place != self._place:
            self._place = place
            self.publish()

    def note_progress(self) -> None:
        if time.monotonic() - self._published_at > 0.5:
            self.publish()

    def publish(self) -> None:
        self._published_at = time.monotonic()
        record = {
            "thread_id": self._thread_id,
            "main_thread": self.main_thread,
            "agent_thread": self.agent_thread,
            "dump_fd": self._dump,
            "progress": self._progress(),
            "place": self._place,
        }
        self._write(".card", encode(record))

    def _write(self, suffix: str, data: bytes) -> None:
        draft = f"{self._base}.{_thread.get_native_id()}.new"
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.rename(draft, self._base + suffix)
        except OSError:
            pass  # The relay reports the stack as unknown.
