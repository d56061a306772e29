"""Writes a process's log records and tracebacks to its debug log. See `logs.py` for the set-up.

The job's folder is often on a shared file system, which may be full or may stop answering just
when a job hangs. So only one thread touches the file. Records that it cannot write are dropped,
and the log says how many.
"""

import atexit
import contextlib
import faulthandler
import logging
import os
import queue
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import datetime
from logging.handlers import QueueHandler
from pathlib import Path
from types import TracebackType

from hangwatch.runtime import words

HIDDEN = "<hidden>"
MAX_FILE_BYTES = 16 * 2**20  # One older file of this size is kept, with `.1` after its name.
MAX_QUEUED_RECORDS = 10_000
FLUSH_TIMEOUT_S = 0.5
_MAX_LINE_CHARS = 2**16
_MIN_SECRET_CHARS = 8  # Hiding a shorter text would also blank out parts of ordinary words.


class LineFormatter(logging.Formatter):
    """Formats a record as one line, followed by its traceback, indented.

    Messages quote the user's text. Line breaks in them are escaped, so that no text can pass for a
    record of its own.
    """

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        super().__init__()
        self._secrets = [text for text in secrets if len(text) >= _MIN_SECRET_CHARS]

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created).astimezone().isoformat("T", "milliseconds")
        message = self._hide_secrets(record.getMessage())
        lines = [f"{when} [{record.process}] {record.levelname} {record.name}: {message}"]
        if record.exc_info:
            trace = self._hide_secrets("".join(traceback.format_exception(*record.exc_info)))
            lines += (f"    {line}" for line in trace.splitlines())
        return "\n".join(words.plain(line[:_MAX_LINE_CHARS]) for line in lines)

    def _hide_secrets(self, text: str) -> str:
        """An exception's message may quote the URL or the command that failed."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
        return text


class RotatingFile:
    """A file of bounded size that only this user can read.

    Several processes may append to it, such as the wrappers of two tasks on one node. The standard
    `RotatingFileHandler` does not allow that.
    """

    def __init__(self, path: Path, on_open: Callable[[int], object] = lambda _: None) -> None:
        self._path = path
        self._on_open = on_open
        self._descriptor: int | None = None

    def append(self, data: bytes) -> None:
        """Raises OSError if the data cannot be written. The next call tries again."""
        if self._descriptor is None:
            self._descriptor = self._open()
        elif (old := os.fstat(self._descriptor)).st_size >= MAX_FILE_BYTES:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(old, self._path.lstat()):  # or another process has rotated it
                    self._path.replace(f"{self._path}.1")
            previous, self._descriptor = self._descriptor, self._open()
            os.close(previous)
        while data:
            data = data[os.write(self._descriptor, data) :]

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # In a shared folder, someone else may have put a link, a pipe or a file at this name.
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            descriptor = os.open(self._path, flags | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            descriptor = os.open(self._path, flags)
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid():
                os.close(descriptor)
                raise
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, 0o600)
        self._on_open(descriptor)
        return descriptor


class BackgroundHandler(QueueHandler):
    """Hands formatted records to a thread that writes them. It never blocks and never prints."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._records: queue.Queue[logging.LogRecord] = queue.Queue(MAX_QUEUED_RECORDS)
        super().__init__(self._records)
        self._write = write
        # Each counter has one writer: the callers, under the handler's lock, or the thread.
        self._not_queued = self._not_written = 0
        # The wrapper blocks signals in order to wait for them. A thread that did not block them
        # too would receive them instead, and SIGTERM would end the process.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with contextlib.suppress(RuntimeError):  # The user is at the limit of processes.
                threading.Thread(target=self._write_forever, name="debug log", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def handleError(self, record: logging.LogRecord) -> None:
        """Count a record that found the queue full or could not be formatted."""
        self._not_queued += 1

    def drain(self) -> None:
        """Wait until the queued records are written, for at most FLUSH_TIMEOUT_S."""
        deadline = time.monotonic() + FLUSH_TIMEOUT_S
        while self._records.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.002)

    def _write_forever(self) -> None:
        reported = 0
        while True:
            text = self._records.get().getMessage() + "\n"
            lost = self._not_queued + self._not_written
            if lost > reported:
                text += f"    ({lost - reported} records were lost)\n"
            try:
                self._write(text.encode(errors="backslashreplace"))
                reported = lost
            except OSError:
                self._not_written += 1
            self._records.task_done()


def install(path: Path, secrets: Sequence[str]) -> Callable[[], None]:
    """Send hangwatch's records, uncaught exceptions and fatal signals to the file.

    Returns a function that waits briefly until all is written. It also runs at exit.
    """
    handler = BackgroundHandler(RotatingFile(path, on_open=faulthandler.enable).append)
    handler.setFormatter(LineFormatter(secrets))
    logger = logging.getLogger("hangwatch")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    _log_uncaught_exceptions(logger)
    atexit.register(handler.drain)
    return handler.drain


def _log_uncaught_exceptions(logger: logging.Logger) -> None:
    """Log them first, then let Python print them as it does without `--debug`."""
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def in_main(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        logger.error("uncaught exception", exc_info=error)
        main_hook(kind, error, at)

    def in_thread(args: threading.ExceptHookArgs) -> None:
        name = args.thread.name if args.thread else "unknown"
        logger.error("uncaught exception in thread %s", name, exc_info=args.exc_value)
        thread_hook(args)

    sys.excepthook, threading.excepthook = in_main, in_thread
