"""Turns the rows that an agent wrote into frames, with their source lines."""

import os
import tokenize
from collections.abc import Iterable
from functools import lru_cache

from hangwatch.agent.places import CodeMap
from hangwatch.model import Error, Frame, Stack
from hangwatch.probes import records

_MAX_SOURCE_BYTES = 4 * 2**20
_MAX_LINE = 200


class FrameBuilder:
    def __init__(self, folders: records.IdentityRecord | CodeMap, root: str = "") -> None:
        """`root` leads to the files of a process in another container."""
        self._code = CodeMap(folders.user, folders.library)
        self._root = root

    def stack(self, rows: Iterable[records.FrameRow]) -> Stack:
        return tuple(
            Frame(file, line, function, self._code.is_user(file), _source(self._root + file, line))
            for file, line, function in rows
        )

    def error(self, error: records.ErrorRecord) -> Error:
        return Error(error.text, self.stack(error.stack), error.causes)


@lru_cache(maxsize=4096)
def _source(file: str, line: int | None) -> str | None:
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
