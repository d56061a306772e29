"""Records how and where a rank left its script, since it may have no stack later.

`sys.excepthook` is left alone, for jobs replace it and test its identity. The interpreter puts an
uncaught exception into `sys.last_value` whatever the hook is.
"""

from __future__ import annotations

import _thread
import sys
import time

from . import layout, phases, places
from .introspection import describe_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from .journal import Journal
    from .progress import ProgressTracker


class ExitRecorder:
    def __init__(
        self,
        journal: Journal,
        tracker: ProgressTracker,
        main_thread: int,
        is_user: Callable[[str], bool],
        publish: Callable[[], None],
    ) -> None:
        self._journal = journal
        self._tracker = tracker
        self._main_thread = main_thread
        self._is_user = is_user
        self._publish = publish
        self.script: FrameType | None = None  # the script's module frame, which outlasts its run
        self._called: dict[str, object] | None = None
        self._called_at_advance = 0
        self._closed_at: list[places.FrameRow] = []
        self._crashed: dict[str, object] | None = None
        self.over = False
        self._noted_error = getattr(sys, "last_value", None)

    def exit_called(self, how: str, code: object, frame: FrameType | None) -> None:
        """`sys.exit` may be caught, so this only counts once the script is over."""
        if _thread.get_ident() != self._main_thread and how != "os._exit":
            return
        stack = places.rows(frame)
        handled = sys.exc_info()[1]
        status = code & 0xFF if isinstance(code, int) else int(code is not None)
        error = handled if status and handled and not isinstance(handled, SystemExit) else None
        if error is not None and not (stack and self._is_user(stack[-1][0])):
            self._called = self._crash(error)  # A launcher's wrapper caught it, only to exit.
        else:
            self._called = self._ending_record(how, stack, status, error)
        self._called_at_advance = self._tracker.advances
        if how == "os._exit":
            self.script_over()
            self._journal.restore_file()

    def group_closed(self, frame: FrameType | None) -> None:
        self._closed_at = places.rows(frame)
        # From a `finally`, this fails the peers, and the launcher may end this rank before its
        # exception has surfaced.
        error = sys.exc_info()[1]
        if isinstance(error, Exception):
            self.thread_died("MainThread", error)
        let_backends_finish()

    def script_over(self) -> None:
        """May be called again: Python flushes the streams before it lets an exception be known."""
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
        self.script = None
        self._publish()
        self._journal.put(layout.ENDING_SLOT, ending)
        if self._crashed not in (None, ending):  # Another thread has seen it meanwhile.
            self._journal.put(layout.ENDING_SLOT, self._crashed)

    def _last_line(self) -> list[places.FrameRow]:
        """The script's last statement, such as a `raise SystemExit` or the call of its `main`."""
        frame = self.script
        return [(frame.f_code.co_filename, frame.f_lineno, "<module>")] if frame else []

    def thread_died(self, name: str, error: BaseException) -> None:
        record = {"thread": name[:200], "at": time.monotonic(), "error": describe_error(error)}
        self._journal.put(layout.THREAD_ERROR_SLOT, record)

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
    """A backend's thread needs the GIL to drop a tensor that has been in Python, as all have
    that passed the hook. It aborts if the interpreter is ending by then, and in torch 2.3 it
    deadlocks with the group's destructor."""
    time.sleep(0.05)


def _ended_the_script(error: object) -> bool:
    """Test runners and consoles set `sys.last_value` too, for errors that they caught."""
    entry = getattr(error, "__traceback__", None)
    return entry is not None and entry.tb_frame.f_back is None
