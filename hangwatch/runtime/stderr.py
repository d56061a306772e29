"""hangwatch's own lines in the job's log."""

import contextlib
import os
import select

from hangwatch.runtime import words

_PATIENCE_S = 1.0


def say(line: str) -> None:
    data = f"hangwatch: {words.plain(line)}\n".encode(errors="backslashreplace")
    write(data if len(data) <= select.PIPE_BUF else data[: select.PIPE_BUF - 1] + b"\n")


def write(data: bytes, patience_s: float = _PATIENCE_S) -> None:
    """The rest is dropped where stderr is closed, or is a pipe that nobody reads."""
    with contextlib.suppress(OSError):
        while data and select.select([], [2], [], patience_s)[1]:
            data = data[os.write(2, data[: select.PIPE_BUF]) :]


def hold_closed_streams() -> None:
    """Or the next file would take a stream's place, and get its lines. A child finds it closed."""
    with contextlib.suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(descriptor)
