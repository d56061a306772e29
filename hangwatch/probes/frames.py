"""Turns the stack rows that an agent or py-spy gave into frames, with their lines of source."""

import os
import tokenize
from collections.abc import Iterable
from functools import lru_cache

from hangwatch.agent.places import CodeMap
from hangwatch.model import Error, Frame, Stack
from hangwatch.probes import breakpoints, handlers, records
from hangwatch.probes.mount_waits import is_stalled

_MAX_SOURCE_BYTES = 4 * 2**20
_MAX_LINE = 200


class FrameBuilder:
    """Builds the frames of one process, and marks those that are in the user's code."""

    def __init__(self, folders: records.IdentityRecord | CodeMap, root: str = "") -> None:
        """`folders` separates user code from libraries. `root` prefixes a container's paths."""
        self._code = CodeMap(folders.user, folders.library)
        self._root = root

    def is_user(self, file: str) -> bool:
        return self._code.is_user(file)

    def stack(self, rows: Iterable[records.FrameRow]) -> Stack:
        return tuple(
            Frame(file, line, function, self._code.is_user(file), _source(self._root + file, line))
            for file, line, function in breakpoints.moved_back(list(rows))
        )

    def error(self, error: records.ErrorRecord) -> Error:
        stack, handler = self.stack(error.stack), self.stack(error.handler)
        block = handler[-1] if handler else None
        caught = handlers.how_caught(self._root + block.file, block.line or 0) if block else None
        if caught and not any(frame.user for frame in stack):
            caught = "in library"
        # A traceback begins at its handler, which may lie beneath all of the user's frames.
        return Error(error.text, (*handler[:-1], *stack), error.causes, caught)


def _source(file: str, line: int | None) -> str | None:
    """Return one line of a source file, or None if it cannot be read."""
    try:
        return _read_line(file, line)
    except TimeoutError:
        return None


@lru_cache(maxsize=4096)
def _read_line(file: str, line: int | None) -> str | None:
    if is_stalled(file):
        raise TimeoutError  # This is not cached, so the line is read once the mount is back.
    try:
        if not line or not os.path.isfile(file) or os.path.getsize(file) > _MAX_SOURCE_BYTES:
            return None
        with tokenize.open(file) as source:
            for number, text in enumerate(source, 1):
                if number == line:
                    return text.rstrip().expandtabs(4)[:_MAX_LINE]
    except (OSError, SyntaxError, ValueError):
        pass
    return None
