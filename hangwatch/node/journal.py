"""Reads a rank's journal while the rank is writing it. `agent/layout.py` describes the format."""

import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast
from zlib import crc32

from hangwatch.agent import layout
from hangwatch.agent.journal import replace_file
from hangwatch.model import Count, Step
from hangwatch.model.steps import CALL_BITS, channel_code
from hangwatch.probes import records

T = TypeVar("T")

_FRAME = struct.Struct(layout.FRAME)
_RECORD = struct.Struct(layout.RECORD)
_STEP = struct.Struct(layout.STEP_RECORD)
_CHANNEL = struct.Struct(f"={layout.CHANNEL_NUMBERS}Q")
_ORDER = struct.Struct(f"<Q{layout.RECORD_SIZE - 8}x")
_PAIR = re.compile(r":([0-9]{1,9})>([0-9]{1,9})/")  # the source and target in a pair's channel key


class JournalCounters(NamedTuple):
    """The counters at the start of a journal, in the order of their indexes in `layout`."""

    step: int
    progress: int
    calls: int
    phase: int
    closed: int
    broken: int
    loaded_at: int
    timed: int
    replays: int
    direct_calls: int
    passes: int
    pass_step: int
    batches: int
    ran_out_at: int
    ray_task: int = 0


class Site(NamedTuple):
    """Where calls are made, and by which thread."""

    stack: list[records.FrameRow]
    thread: str | None = None


class CallRecord(NamedTuple):
    """One call from the journal's ring. `site` is a key of `JournalReader.sites`."""

    order: int
    channel: str
    seq: int
    op: str
    step: int
    site: int
    elements: int | None
    dtype: str | None
    root: int | None
    reduce_op: str | None


class JournalReader:
    """Decodes one journal, and skips whatever fails its checksum.

    It uses pread and not a mapping, so that a truncated file cannot crash the relay.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would block.
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            self.close()
            raise ValueError(f"{path} is no journal")
        self._slots: dict[int, tuple[bytes, Any]] = {}
        self._heap_at = layout.HEAP_START
        self._channels: dict[int, records.ChannelRecord] = {}
        self._names: dict[int, str] = {}
        self._pairs: set[tuple[int, int]] = set()  # the source and target of each pair channel
        self.sites: dict[int, Site] = {}

    def close(self) -> None:
        os.close(self._descriptor)

    def copy_to(self, path: Path) -> None:
        """Copy the journal to `path` if it was unlinked, so that it outlives the rank."""
        if not os.fstat(self._descriptor).st_nlink:
            self._read_heap()
            replace_file(str(path), self._read(0, self._heap_at))

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start).ljust(size, b"\0")

    def counters(self) -> JournalCounters | None:
        """Return the counters, or None if the file is not a journal or has been damaged."""
        data = self._read(0, layout.COUNTERS_END)
        if not data.startswith(layout.MAGIC):
            return None
        counters = JournalCounters(*struct.unpack_from("=15Q", data, len(layout.MAGIC)))
        return counters if counters.phase < len(layout.PHASES) else None

    def _read_frame(self, start: int, limit: int) -> bytes | None:
        size, checksum = _FRAME.unpack(self._read(start, _FRAME.size))
        if not 0 < size <= limit - _FRAME.size:
            return None
        data = self._read(start + _FRAME.size, size)
        return data if crc32(data) == checksum else None

    def slot(self, slot: tuple[int, int], kind: type[T]) -> T | None:
        """Return the slot's value, or its last good value if the rank is writing it just now."""
        frame = self._read(slot[0], _FRAME.size)
        known_frame, value = self._slots.get(slot[0], (b"", None))
        if frame != known_frame and any(frame):
            fresh = records.decode(self._read_frame(*slot), kind)
            if fresh is not None:
                value = fresh
                self._slots[slot[0]] = (frame, fresh)
        return cast("T | None", value)

    def _read_heap(self) -> None:
        """Read the new definitions of channels, call sites and names."""
        while data := self._read_frame(self._heap_at, layout.SIZE - self._heap_at):
            self._heap_at += _FRAME.size + len(data)
            entry = records.decode(data, records.DefinitionRecord)
            if entry is None:
                continue
            if entry.channel is not None and 0 < entry.number < layout.MAX_CHANNELS:
                self._channels[entry.number] = entry.channel
                channel = entry.channel.channel
                if channel.kind == "pair" and (ends := _PAIR.search(channel.key)):
                    self._pairs.add((int(ends[1]), int(ends[2])))
            elif entry.site is not None:
                self.sites[entry.number] = Site(entry.site, entry.thread)
            elif entry.name is not None:
                self._names[entry.number] = entry.name

    def _channel_counts(self) -> Iterator[tuple[int, str, Count]]:
        """Yield the number, the world and the count of each channel."""
        self._read_heap()
        size = _CHANNEL.size * (max(self._channels, default=0) + 1)
        table = self._read(layout.CHANNELS_START, size)
        for number, entry in self._channels.items():
            issued, settled, distrusted, *marks = _CHANNEL.unpack_from(
                table, number * _CHANNEL.size
            )
            kept = (
                tuple(dict.fromkeys(filter(None, marks))) if entry.channel.kind == "group" else ()
            )
            count = Count(entry.channel, issued, issued == settled, bool(distrusted), kept)
            yield number, entry.world, count

    def channel_keys(self) -> dict[int, str]:
        """Return each channel's key by its number in this journal."""
        return {number: entry.channel.key for number, entry in self._channels.items()}

    def groups(self) -> dict[int, tuple[int, int]]:
        """Return each channel's size and code by its number in this journal."""
        channels = ((number, entry.channel) for number, entry in self._channels.items())
        return {number: (c.size, channel_code(c.key)) for number, c in channels}

    def counts(self, world: str | None, epoch: int) -> list[Count]:
        """Return the counts of the channels used in this epoch of the world and the last one."""
        return [
            count
            for _, of_world, count in self._channel_counts()
            if count.issued and of_world == world and count.channel.epoch >= epoch - 1
        ]

    def steps(self, after: int, up_to: int, rank: int) -> list[Step]:
        """Return the step records numbered from `after` + 1 to `up_to`.

        Steps that the agent marked as not comparable are left out.
        """
        if up_to <= after:
            return []
        self._read_heap()
        # Arrival times are compared only between ranks with the same role. Two stages of a pipeline
        # have the same role if they exchange messages in the same directions.
        role = "".join(
            sorted({f"{source - rank} {target - rank}" for source, target in self._pairs})
        )
        codes: dict[int, int] = {}  # by channel
        found = []
        for order in range(max(after, up_to - layout.STEP_RECORDS + 1) + 1, up_to + 1):
            start = layout.STEPS_START + order % layout.STEP_RECORDS * layout.STEP_SIZE
            data = self._read(start, layout.STEP_SIZE)
            if not _is_intact(data):
                continue
            written, step, series, workers, length_s, data_s, *rest = _STEP.unpack_from(data)
            lost, calls = rest[:2], rest[2:]
            if written != order or not (1e-9 <= length_s < 1e12 and 0 <= data_s < 1e12):
                continue
            arrivals = {}
            for index in range(0, len(calls), 3):
                if (channel := calls[index]) in self._channels and 0 <= calls[index + 2] < 1e12:
                    if channel not in codes:
                        key = self._channels[channel].channel.key
                        codes[channel] = channel_code(key, role) << CALL_BITS
                    arrivals[codes[channel] ^ calls[index + 1]] = calls[index + 2]
            made = Step(step, series, length_s, data_s, workers, list(arrivals.items()))
            made.compile_s, made.gc_s = (min(s, length_s) if s > 0 else 0.0 for s in lost)
            found.append(made)
        return found

    def call(self, order: int) -> CallRecord | None:
        """Return the rank's `order`-th call, if the ring holds it."""
        start = layout.RING_START + order % layout.RING_RECORDS * layout.RECORD_SIZE
        data = self._read(start, layout.RECORD_SIZE)
        fields = _RECORD.unpack_from(data)
        if not _is_intact(data) or fields[0] != order:
            return None
        self._read_heap()
        return self._decode_call(fields)

    def last_call(self, order: int) -> tuple[str, str, int] | None:
        """Return the channel key, op and sequence number of the rank's `order`-th call."""
        call = self.call(order)
        return call and (call.channel, call.op, call.seq)

    def recent_calls(self, limit: int) -> list[CallRecord]:
        """Return at most `limit` of the rank's latest calls, oldest first."""
        issued = {count.channel.key: count.issued for _, _, count in self._channel_counts()}
        ring = self._read(layout.RING_START, layout.RING_RECORDS * layout.RECORD_SIZE)
        found = {}
        for call in filter(None, map(self._decode_call, _latest(ring, limit))):
            # If torch rejected a call, its number is past the count, or a later call reused it.
            if 0 < call.seq <= issued[call.channel]:
                found[call.channel, call.seq] = call
        return sorted(found.values())

    def _decode_call(self, fields: tuple[int, ...]) -> CallRecord | None:
        order, seq, size, step, channel, site, root, op, dtype, how = fields
        if channel not in self._channels or op not in self._names:
            return None
        return CallRecord(
            order,
            self._channels[channel].channel.key,
            seq,
            self._names[op],
            step,
            site,
            size if size >= 0 else None,
            self._names.get(dtype),
            root if root >= 0 else None,
            self._names.get(how),
        )


def _is_intact(record: bytes) -> bool:
    return crc32(record[:-4]).to_bytes(4, "little") == record[-4:]


def _latest(ring: bytes, limit: int) -> list[tuple[int, ...]]:
    """Return the last `limit` intact records of the ring, oldest first."""
    orders = [order for (order,) in _ORDER.iter_unpack(ring)]
    found: list[tuple[int, ...]] = []
    for index in sorted(range(len(orders)), key=orders.__getitem__, reverse=True):
        if len(found) >= limit or not orders[index]:
            break
        record = ring[index * layout.RECORD_SIZE : (index + 1) * layout.RECORD_SIZE]
        if _is_intact(record):
            found.append(_RECORD.unpack_from(record))
    return found[::-1]
