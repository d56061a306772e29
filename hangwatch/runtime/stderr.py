"""Writes hangwatch's own lines to the job's stderr, without ever blocking for long."""

import contextlib
import os
import select

from hangwatch.runtime import words

_TIMEOUT_S = 1.0


def say(line: str) -> None:
    """Print one line with hangwatch's prefix, cut to the length that a pipe keeps in one piece."""
    data = f"hangwatch: {words.plain(line)}\n".encode(errors="backslashreplace")
    write(data if len(data) <= select.PIPE_BUF else data[: select.PIPE_BUF - 1] + b"\n")


def write(data: bytes, timeout_s: float = _TIMEOUT_S) -> None:
    """Write to stderr. The rest is dropped if it is closed, or accepts nothing for `timeout_s`."""
    with contextlib.suppress(OSError):
        while data and select.select([], [2], [], timeout_s)[1]:
            data = data[os.write(2, data[: select.PIPE_BUF]) :]


def hold_closed_streams() -> None:
    """Open /dev/null in place of any standard stream that is closed.

    Otherwise the next file opened would get that descriptor, and with it the stream's output. Child
    processes still find the stream closed.
    """
    with contextlib.suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(descriptor)
