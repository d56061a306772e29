"""Writes a rank's journal.

No lock is taken, since a signal handler may issue a collective in the middle of another.
Each reservation is a read and a write with no call between them, which the GIL keeps whole.
"""

from __future__ import annotations

import mmap
import os
from _struct import Struct  # type: ignore[import-not-found,unused-ignore]
from time import monotonic
from zlib import crc32

from . import layout
from .encode import encode
from .layout import CALLS, CHANNEL_NUMBERS, MARKS, RECORD_SIZE, RING_RECORDS, RING_START, STEP
from .safety import StandardStreamsReserved

CallKind = tuple[int, int, bytes]  # its part of a digest, that of each element, and of a record

_FRAME = Struct(layout.FRAME)
_TAIL = Struct("<" + layout.RECORD_TAIL)
_pack_record = Struct(f"{layout.RECORD_HEAD}{_TAIL.size}s").pack
_put_record = Struct(f"<{RECORD_SIZE - 4}sI").pack_into
_LOW = 2**32 - 1


class Journal:
    def __init__(self, path: str, identity: dict[str, object]) -> None:
        draft = path + ".new"
        # Read-only to whoever opens it later, since a truncation would be a SIGBUS here.
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o400)
        try:
            # Reserved first: a write to a mapped page that the disk cannot hold is a SIGBUS.
            os.posix_fallocate(descriptor, 0, layout.SIZE)
            with StandardStreamsReserved():  # A mapping keeps a descriptor of its own.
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
        self._codes = {0: 0}  # for each name, a number that is the same on every rank
        self.timed: set[int] = set()  # the channels whose members should all come at once
        self.first_calls: dict[tuple[int, int], tuple[int, int, float]] = {}  # in this step
        self.last_call: tuple[int, int, float] | None = None
        self._undo = 0  # the last channel's mark before its last call
        self._map[: len(layout.MAGIC)] = layout.MAGIC
        self.put(layout.IDENTITY_SLOT, identity)
        os.rename(draft, path)

    def restore_file(self) -> None:
        """The relay has taken the file's name away, and may not be there to give it back."""
        try:
            hidden = os.stat(self._path).st_ino != self._inode
        except OSError:
            return
        if hidden:
            replace_file(self._path, self._map[: self._heap_end])

    def put(self, slot: tuple[int, int], value: object) -> None:
        data = _framed(value)
        if len(data) <= slot[1]:
            self._map[slot[0] : slot[0] + len(data)] = data

    def define(self, kind: str, value: object) -> int:
        """Append a definition, and return its number. 0 means that the journal is full."""
        number = self._defined[kind] = self._defined[kind] + 1
        data = _framed({"number": number, kind: value})
        size = len(data)
        end = self._heap_end + size
        if end > layout.SIZE or (kind == "channel" and number >= layout.MAX_CHANNELS):
            return 0
        self._heap_end = end
        self._map[end - size : end] = data
        return number

    def name(self, value: object) -> int:
        """The number that stands for an op, a dtype or a reduce op."""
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
        """All of a call that seldom changes, worked out once."""
        codes = self._codes
        # The sizes of an all_to_all differ by right.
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
        self.issue_kind(channel, site, elements, self.kind(op, dtype, root, reduce_op))

    def issue_kind(self, channel: int, site: int, elements: int, kind: CallKind) -> None:
        counters, counts = self.counters, self._counts
        shape, per_element, tail = kind
        order = counters[CALLS] = counters[CALLS] + 1
        at = channel * CHANNEL_NUMBERS
        seq = counts[at] = counts[at] + 1
        at += MARKS
        before = self._undo = counts[at]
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
        return int(self.counters[layout.TIMED]) + 1

    def put_step(self, data: bytes) -> None:
        order = self.next_step()
        start = layout.STEPS_START + order % layout.STEP_RECORDS * layout.STEP_SIZE
        self._map[start : start + layout.STEP_SIZE] = data + crc32(data).to_bytes(4, "little")
        self.counters[layout.TIMED] = order

    def retract(self, channel: int) -> None:
        """The channel's last call was rejected, so it never happened."""
        at = channel * CHANNEL_NUMBERS
        self._counts[at] -= 1
        self._counts[at + MARKS] = self._undo

    def settle(self, channel: int) -> None:
        """Every call that the channel has seen has returned."""
        at = channel * CHANNEL_NUMBERS
        self._counts[at + layout.SETTLED] = self._counts[at]

    def distrust(self, channel: int) -> None:
        """From now on the channel's count says nothing about the other members."""
        self._counts[channel * CHANNEL_NUMBERS + layout.DISTRUSTED] = 1

    def set_count(self, channel: int, issued: int) -> None:
        """For calls that were counted elsewhere."""
        if issued != self._counts[channel * CHANNEL_NUMBERS]:
            self._counts[channel * CHANNEL_NUMBERS] = issued
            self.counters[layout.CALLS] += 1


def replace_file(path: str, data: bytes) -> None:
    """Whole or not at all."""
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
