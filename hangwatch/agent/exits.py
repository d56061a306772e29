"""Records how and where a rank's script ended, since its stack is gone afterwards.

`sys.excepthook` is not patched, because jobs replace it and compare it with the original. Instead
this reads `sys.last_value`, where the interpreter stores an uncaught exception whatever the hook
is.
"""

from __future__ import annotations

import _thread
import sys
import time

from . import handling, layout, phases, places
from .introspection import describe_error, describe_handled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from .journal import Journal
    from .progress import ProgressTracker


class ExitRecorder:
    """Writes a rank's ending, and the errors that end its threads, to the journal.

    `is_user` says whether a file is the user's code. `publish` refreshes the rank's identity in the
    journal, and `count_calls` its counts.
    """

    def __init__(
        self,
        journal: Journal,
        tracker: ProgressTracker,
        main_thread: int,
        is_user: Callable[[str], bool],
        publish: Callable[[], None],
        count_calls: Callable[[], None] = lambda: None,
    ) -> None:
        self._journal = journal
        self._tracker = tracker
        self._main_thread = main_thread
        self._is_user = is_user
        self._publish, self._count_calls = publish, count_calls
        # The script's module frame. It is kept because it still has its last line after it ends.
        self.script: FrameType | None = None
        self._called: dict[str, object] | None = None  # The ending that an exit call would cause.
        self._called_at_advance = 0
        self._closed_at: list[places.FrameRow] = []
        self._crashed: dict[str, object] | None = None
        self.over = False
        self.status: object = None  # Of the ending, once the script is over.
        self._noted_error = getattr(sys, "last_value", None)

    def exit_called(self, how: str, code: object, frame: FrameType | None) -> None:
        """Note a call of `sys.exit`, `exit` or `os._exit`.

        `SystemExit` can be caught, so the call counts only if the script then ends without training
        any further. `os._exit` runs no exit handlers, so it is recorded at once.
        """
        if _thread.get_ident() != self._main_thread and how != "os._exit":
            return
        stack = places.rows(frame)
        handled = sys.exc_info()[1]
        status = code & 0xFF if isinstance(code, int) else int(code is not None)
        error = handled if status and handled and not isinstance(handled, SystemExit) else None
        if error is not None and not (stack and self._is_user(stack[-1][0])):
            # Library code caught the error only to exit, so this is a crash.
            self._called = self._crash(error)
        else:
            self._called = self._ending_record(how, stack, status, error)
        self._called_at_advance = self._tracker.advances
        if how == "os._exit":
            self.script_over()
            self._journal.restore_file()

    def group_closed(self, frame: FrameType | None) -> None:
        """Note where the default process group is being destroyed, and any pending exception."""
        self._closed_at = places.rows(frame)
        # Destroying the group in a `finally` block makes the other ranks fail. The launcher may
        # then kill this rank before its exception is printed, so record it here.
        error = sys.exc_info()[1]
        if isinstance(error, Exception) and handling.is_fresh_failure(error):
            self.thread_died("MainThread", error)
        let_backends_finish()

    def script_over(self) -> None:
        """Record the ending: an uncaught exception, an exit call or a normal return.

        It can be called repeatedly, and from two threads. Python flushes its streams before it sets
        `sys.last_value`, so a later call may find an exception that an earlier one missed.
        """
        error = getattr(sys, "last_value", None)
        error = error if error is not self._noted_error and _ended_the_script(error) else None
        if self.over and error is None:
            return
        self.over = True
        if error is not None:
            ending = self._crashed = self._crash(error)
            self._noted_error = error
        elif self._called is not None and self._called_at_advance == self._tracker.advances:
            ending = self._called
        else:
            closed = self._tracker.counters[layout.CLOSED]
            ending = self._ending_record(
                "return", self._closed_at if closed else self._last_line(), None
            )
        if not ending["status"] and ending["how"] == "return":
            ending["plan"] = self._tracker.plans.shortfall(self._tracker.steps)
        self.script, self.status = None, ending["status"]
        self._count_calls()
        self._publish()
        self._journal.put(layout.ENDING_SLOT, ending)
        # Another thread recorded a crash meanwhile, and that must not be overwritten.
        if self._crashed not in (None, ending):
            self._journal.put(layout.ENDING_SLOT, self._crashed)

    def function_failed(self, error: BaseException) -> None:
        """Record as the ending an exception that has ended the training, in a worker of Ray's."""
        self.over, self.status = True, 1
        self._count_calls()
        self._journal.put(layout.ENDING_SLOT, self._crash(error))

    def _last_line(self) -> list[places.FrameRow]:
        """Return the script's last statement, such as `raise SystemExit` or `main()`."""
        frame = self.script
        return [(frame.f_code.co_filename, frame.f_lineno, "<module>")] if frame else []

    def thread_died(self, name: str, error: BaseException) -> None:
        """Record the exception that ended a thread."""
        record = {"thread": name[:200], "at": time.monotonic(), "error": describe_error(error)}
        self._journal.put(layout.THREAD_ERROR_SLOT, record)

    def error_passes(self, error: BaseException) -> None:
        """Record an exception on its way out of a hook, since the job may catch it and go on."""
        if isinstance(error, Exception):
            stack = places.rows(sys._getframe()) + places.traceback_rows(error.__traceback__)
            self._put_last_error({**describe_error(error), "stack": stack[-60:]})

    def call_from_new_site(self) -> None:
        """Record the exception that is being handled, if any, since the call may abort the rank."""
        if described := describe_handled(sys.exc_info()[1]):
            self._put_last_error(described)

    def _put_last_error(self, error: dict[str, object]) -> None:
        self._count_calls()
        counters = self._tracker.counters
        record = {"step": counters[layout.STEP], "calls": counters[layout.CALLS], "error": error}
        self._journal.put(layout.LAST_ERROR_SLOT, record)

    def _crash(self, error: BaseException) -> dict[str, object]:
        return self._ending_record(
            "exception", places.traceback_rows(error.__traceback__), 1, error
        )

    def _ending_record(
        self,
        how: str,
        stack: list[places.FrameRow],
        status: int | None,
        error: BaseException | None = None,
    ) -> dict[str, object]:
        tracker = self._tracker
        seen = phases.read(stack)[0] if how != "return" else None
        return {
            "how": how,
            "at": time.monotonic(),
            "status": status,
            "stack": stack[-60:],
            "error": describe_error(error) if error is not None else None,
            "phase": tracker.phase_of(error)
            or seen
            or layout.PHASES[tracker.counters[layout.PHASE]],
        }


def let_backends_finish() -> None:
    """Release the GIL briefly, so that a backend's threads can free their last tensors.

    Every tensor that passed through the hook has a Python object, so freeing it needs the GIL. A
    thread that asks for the GIL while the interpreter is shutting down aborts the process. In torch
    2.3 it can also deadlock with the group's destructor.
    """
    time.sleep(0.05)


def _ended_the_script(error: object) -> bool:
    """Return whether an exception reached the top of the stack.

    Test runners and consoles also set `sys.last_value`, for exceptions that they have caught.
    """
    entry = getattr(error, "__traceback__", None)
    return entry is not None and entry.tb_frame.f_back is None
