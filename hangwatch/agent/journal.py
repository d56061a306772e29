"""Writes a rank's journal, the memory-mapped file whose format `layout` describes.

It takes no lock, because a signal handler may issue a collective in the middle of another and would
deadlock. Instead, space is reserved by a read and a write with no call between them, which the GIL
makes atomic.
"""

from __future__ import annotations

import mmap
import os
from _struct import Struct  # type: ignore[import-not-found,unused-ignore]
from time import monotonic
from zlib import crc32

from . import layout
from .layout import (
    CALLS,
    CHANNEL_NUMBERS,
    MARKS,
    RECORD_SIZE,
    RING_RECORDS,
    RING_START,
    STEP,
    encode,
)
from .safety import StandardStreamsReserved

# The precomputed part of a call: its term in the digest, the digest's weight for each element, and
# the packed tail of its record.
CallKind = tuple[int, int, bytes]

_FRAME = Struct(layout.FRAME)
_TAIL = Struct("<" + layout.RECORD_TAIL)
_pack_record = Struct(f"{layout.RECORD_HEAD}{_TAIL.size}s").pack
_put_record = Struct(f"<{RECORD_SIZE - 4}sI").pack_into
_LOW = 2**32 - 1


class Journal:
    """The writing end of one rank's journal. Creating it raises OSError if there is no room."""

    def __init__(self, path: str, identity: dict[str, object]) -> None:
        draft = path + ".new"
        # The file is read-only for later openers, since truncating it would kill this process with
        # SIGBUS.
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o400)
        try:
            # Reserve the space first: writing to a mapped page on a full disk raises SIGBUS.
            os.posix_fallocate(descriptor, 0, layout.SIZE)
            with StandardStreamsReserved():  # mmap duplicates the descriptor.
                self._map = mmap.mmap(descriptor, layout.SIZE)
            self._path, self._inode = path, os.fstat(descriptor).st_ino
        except OSError:
            os.unlink(draft)
            raise
        finally:
            os.close(descriptor)
        view = memoryview(self._map)
        self.counters = view[: layout.COUNTERS_END].cast("Q")
        self._counts = view[layout.CHANNELS_START : layout.RING_START].cast("Q")
        self._heap_end = layout.HEAP_START
        self._defined = {"channel": 0, "site": 0, "name": 0}
        self._names: dict[object, int] = {None: 0}
        self._codes = {0: 0}  # Maps a name's number to a code that is the same on every rank.
        # Arrival times are recorded on these channels, whose members should arrive together.
        self.timed: set[int] = set()
        # This step's first call from each (channel, site), as (channel, call number, time).
        self.first_calls: dict[tuple[int, int], tuple[int, int, float]] = {}
        self.last_call: tuple[int, int, float] | None = None
        self._undo = 0  # The digest mark from before the last call, for `retract`.
        self._map[: len(layout.MAGIC)] = layout.MAGIC
        self.put(layout.IDENTITY_SLOT, identity)
        os.rename(draft, path)

    def restore_file(self) -> None:
        """Write the journal back to its path if the relay has replaced it there.

        The relay puts an empty file in its place, so that nothing can truncate the mapped one. This
        copy lets the journal outlive the rank even if the relay is gone.
        """
        try:
            hidden = os.stat(self._path).st_ino != self._inode
        except OSError:
            return
        if hidden:
            replace_file(self._path, self._map[: self._heap_end])

    def put(self, slot: tuple[int, int], value: object) -> None:
        """Overwrite a slot with a JSON value. A value that does not fit is dropped."""
        data = _framed(value)
        if len(data) <= slot[1]:
            self._map[slot[0] : slot[0] + len(data)] = data

    def define(self, kind: str, value: object, **details: object) -> int:
        """Append a channel, site or name, and return its number, or 0 if the journal is full."""
        number = self._defined[kind] = self._defined[kind] + 1
        if kind == "channel" and number >= layout.MAX_CHANNELS:
            return 0
        return number if self._append({"number": number, kind: value, **details}) else 0

    def redefine(self, kind: str, number: int, value: object) -> None:
        """Append a definition that replaces an earlier one, unless the journal is filling up."""
        if self._heap_end < (layout.HEAP_START + layout.SIZE) // 2:
            self._append({"number": number, kind: value})

    def _append(self, entry: dict[str, object]) -> bool:
        data = _framed(entry)
        size = len(data)
        end = self._heap_end + size
        if end > layout.SIZE:
            return False
        self._heap_end = end
        self._map[end - size : end] = data
        return True

    def name(self, value: object) -> int:
        """Return the number for an op, a dtype or a reduce op, defining it on first use."""
        number = self._names.get(value)
        if number is None:
            text = str(value).rpartition(".")[2]
            number = self.define("name", text)
            if number:
                self._codes[number] = 0 if text == "all_to_all" else crc32(text.encode())
            else:
                self.counters[layout.BROKEN] = 1
            self._names[value] = number
        return number

    def kind(self, op: int, dtype: int = 0, root: int = -1, reduce_op: int = 0) -> CallKind:
        """Precompute what repeated calls have in common, so that `issue_kind` is fast."""
        codes = self._codes
        # An all_to_all has code 0 and stays out of the digest, since its sizes may differ between
        # ranks.
        shape = codes[op] and codes[op] + codes[dtype] + codes[reduce_op] + root
        return shape, codes[op] and 7919, _TAIL.pack(root, op, dtype, reduce_op)

    def issue(
        self,
        channel: int,
        site: int,
        op: int,
        elements: int = -1,
        dtype: int = 0,
        root: int = -1,
        reduce_op: int = 0,
    ) -> None:
        """Record one call. `op`, `dtype` and `reduce_op` are numbers from `name`."""
        self.issue_kind(channel, site, elements, self.kind(op, dtype, root, reduce_op))

    def issue_kind(self, channel: int, site: int, elements: int, kind: CallKind) -> None:
        """Record one call: count it, add it to the channel's digest and append it to the ring.

        This runs in every collective, so it must stay short.
        """
        counters, counts = self.counters, self._counts
        shape, per_element, tail = kind
        order = counters[CALLS] = counters[CALLS] + 1
        at = channel * CHANNEL_NUMBERS
        seq = counts[at] = counts[at] + 1
        at += MARKS
        before = self._undo = counts[at]
        if before or seq == 1:  # There is no digest once a call has been skipped.
            digest = (before + seq * (shape + per_element * elements)) & _LOW
            mark = counts[at] = (seq & _LOW) << 32 | digest
            if not seq & 7:
                for level, period in enumerate(layout.MARK_PERIODS):
                    if not seq % period:
                        counts[at + level] = mark
        if channel in self.timed:
            call = self.last_call = (channel, seq, monotonic())
            self.first_calls.setdefault((channel, site), call)
        data = _pack_record(order, seq, elements, counters[STEP], channel, site, tail)
        _put_record(self._map, RING_START + order % RING_RECORDS * RECORD_SIZE, data, crc32(data))

    def next_step(self) -> int:
        """Return the position of the next step record, counting from 1."""
        return int(self.counters[layout.TIMED]) + 1

    def put_step(self, data: bytes) -> None:
        """Append a packed step record."""
        order = self.next_step()
        start = layout.STEPS_START + order % layout.STEP_RECORDS * layout.STEP_SIZE
        self._map[start : start + layout.STEP_SIZE] = data + crc32(data).to_bytes(4, "little")
        self.counters[layout.TIMED] = order

    def issued(self, channel: int) -> int:
        """Return the number of the channel's last call."""
        return int(self._counts[channel * CHANNEL_NUMBERS])

    def retract(self, channel: int, parts: int = 1) -> None:
        """Undo the channel's last call, which the framework rejected, and which had `parts`."""
        at = channel * CHANNEL_NUMBERS
        self._counts[at] -= parts
        self._counts[at + MARKS] = self._undo if parts == 1 else 0

    def settle(self, channel: int) -> None:
        """Mark all of the channel's calls so far as returned."""
        at = channel * CHANNEL_NUMBERS
        self._counts[at + layout.SETTLED] = self._counts[at]

    def distrust(self, channel: int) -> None:
        """Mark the channel's count as no longer comparable with those of the other members."""
        self._counts[channel * CHANNEL_NUMBERS + layout.DISTRUSTED] = 1

    def skip(self, channel: int, calls: int) -> None:
        """Count calls that no hook saw. They get no records, and end the channel's digest."""
        at = channel * CHANNEL_NUMBERS
        for index in range(at + MARKS, at + CHANNEL_NUMBERS):
            self._counts[index] = 0
        self._counts[at] += calls
        self.counters[CALLS] += calls


def replace_file(path: str, data: bytes) -> None:
    """Replace a file atomically. If that fails, the old file stays and nothing is raised."""
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(draft, "wb") as file:
            file.write(data)
        os.rename(draft, path)
    except OSError:
        try:
            os.unlink(draft)
        except OSError:
            pass


def _framed(value: object) -> bytes:
    data = encode(value)
    return bytes(_FRAME.pack(len(data), crc32(data)) + data)
