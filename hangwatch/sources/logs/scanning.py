"""Streams a log, and yields only the lines around the places that may matter.

Python cannot look at each line of a gigabyte in time. So blocks of bytes are searched for a few
fixed marks, and lines are decoded only near a mark, at the start of the file and at its end.
"""

import re
from collections.abc import Collection, Generator, Iterable, Iterator

MAX_LINE_BYTES = 4000
_BEFORE_BYTES = 2**13  # how much is read ahead of a mark
# A log is flooded while more lines have been yielded than this many, and one for so many bytes.
_FREE_LINES, _BYTES_PER_LINE = 100_000, 8000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|[\x00\ufeff]")


class Scanner:
    """Yields numbered lines. The caller sets `wanted` to the number that it wants in any case.

    A healthy job can print the `common` marks without end, so they are ignored during a flood.
    """

    def __init__(self, marks: Collection[bytes], common: Collection[bytes], first: int) -> None:
        self.wanted = self.first_lines = first
        self.flooded = self.was_flooded = False
        self._marks, self._common = marks, common
        self._allowance = _FREE_LINES
        self._number = 1

    def lines(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
        """Yield the lines. The parts of a line that a progress bar has redrawn share a number."""
        rest = b""
        for block in blocks:
            self._allowance += len(block) // _BYTES_PER_LINE
            self.flooded = self._allowance < 0
            self.was_flooded |= self.flooded
            data = rest + block
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            done = yield from self._scan(data[:end], last=False)
            rest = data[done:end] + _cut(data[end:])
        yield from self._scan(rest + b"\n", last=True)

    def _scan(self, data: bytes, last: bool) -> Generator[tuple[int, str], None, int]:
        """Yield from whole lines, and return how many bytes are done with."""
        flat = data.replace(b"\r", b"\n")
        position = 0
        # The end counts as a mark, so that the lines before a mark in the next block are kept.
        for hit in (*sorted(self._hits(flat)), len(data)):
            while position <= hit and position < len(data):
                if self.wanted <= 0:
                    start = flat.rfind(b"\n", position, max(hit - _BEFORE_BYTES, 0)) + 1
                    if start > position:
                        self._number += data.count(b"\n", position, start)
                        position = start
                    if hit == len(data) and not last:
                        return position
                end = flat.index(b"\n", position)
                if end > position:
                    self.wanted -= 1
                    self._allowance -= 1
                    text = _cut(data[position:end]).decode(errors="replace")
                    yield self._number, text if text.isprintable() else _ESCAPES.sub("", text)
                self._number += data[end] == ord("\n")
                position = end + 1
        return position

    def _hits(self, flat: bytes) -> Iterator[int]:
        for mark in self._marks if self.flooded else (*self._marks, *self._common):
            found = flat.find(mark)
            while found >= 0:
                yield found
                found = flat.find(mark, flat.index(b"\n", found))


def _cut(line: bytes) -> bytes:
    """Keep both ends of an overlong line, since another process may have written at its end."""
    half = MAX_LINE_BYTES // 2
    return line if len(line) <= MAX_LINE_BYTES else line[: half - 5] + b" ... " + line[-half:]
