"""Finds the exception that ended a rank's script, where its stderr is a file."""

import os
import re

from hangwatch.probes import records

_TAIL_BYTES = 256 * 1024
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}), in (.*)')


def last_error(pid: int, rank: int) -> records.Error | None:
    """torch puts the rank before each line of an uncaught exception, and of no other."""
    path = f"/proc/{pid}/fd/2"
    try:
        if not os.path.isfile(path):  # To read a pipe or a terminal would take from it.
            return None
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
            tail = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return None
    own = "\n".join(re.findall(rf"\[rank{rank}\]: (.*)", tail))
    _, found, traceback = own.rpartition("Traceback (most recent call last):\n")
    lines = traceback.splitlines() if found else []
    rows: list[records.Row] = [
        (frame[1], int(frame[2]), frame[3]) for line in lines if (frame := _FRAME.fullmatch(line))
    ]
    text = next((line for line in lines if line[:1].strip()), None)
    return records.Error(text[:400], (), rows) if rows and text else None
