"""The thread that writes for the coordinator, so a full pipe or a dead mount blocks nothing."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from hangwatch.runtime import stderr, words

log = logging.getLogger(__name__)

_STDERR_TIMEOUT_S = 3.0  # A notification may be queued behind a line.
_LOOK_S = 0.25


class OutputThread:
    """Runs tasks one after another, in the order in which they were submitted."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="output", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while True:
            try:
                self._tasks.get()()
            except OSError:
                log.exception("a file could not be written")
            except Exception as error:  # The next report may be the one that matters.
                log.exception("a report could not be made")
                write_now(f"hangwatch: a report could not be made: {words.plain(repr(error))}\n")

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def write(self, lines: str) -> None:
        self.submit(lambda: write_now(lines))

    def say(self, line: str) -> None:
        """Print one line with the `hangwatch:` prefix."""
        log.info("printed: %s", line)
        self.write(f"hangwatch: {words.plain(line)}\n")

    def marker(self) -> threading.Event:
        """Return an event that is set once the tasks so far have run."""
        done = threading.Event()
        self.submit(done.set)
        return done

    def reaches(self, marker: threading.Event, hung_s: float) -> bool:
        """Wait for a marker, unless the thread hangs: it has not run at all for `hung_s`."""
        clock = time.pthread_getcpuclockid(self._thread.ident or 0)
        used_ns, ran_at = -1, 0.0
        while not marker.is_set():
            if used_ns != (used_ns := time.clock_gettime_ns(clock)):
                ran_at = time.monotonic()
            elif time.monotonic() - ran_at >= hung_s:
                return False
            marker.wait(_LOOK_S)
        return True

    def flush(self, timeout_s: float) -> bool:
        """Wait until the tasks so far have run, and return whether they have."""
        return self.marker().wait(timeout_s)


def write_now(lines: str) -> None:
    """Write to stderr from within a task."""
    stderr.write(lines.encode(errors="backslashreplace"), _STDERR_TIMEOUT_S)
