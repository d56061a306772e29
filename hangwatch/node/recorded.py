"""Adds to a journal's calls those that only Flight Recorder has seen.

`agent/recorded.py` saves the recorder's dumps, and a reading that ties them to the journal: by
that, each entry gets the number, step, site and thread that the hook would have given it.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cache
from operator import itemgetter
from pathlib import Path
from zlib import crc32

from hangwatch.agent import layout
from hangwatch.agent.callers import UNNAMED
from hangwatch.agent.rank import PLUMBING
from hangwatch.model import Call, Stack
from hangwatch.model.backends import traits_of
from hangwatch.node.journal import Site
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.dumps import entries, reader
from hangwatch.sources.dumps.entries import RecordedCall

log = logging.getLogger(__name__)

Ordered = list[tuple[int, Call]]  # each with its place among all of the rank's calls


class RecordedCalls:
    """One rank's latest reading. It is decoded once, since a hang brings many requests."""

    def __init__(self, run_dir: Path, pid: int) -> None:
        self._run_dir, self._pid = run_dir, pid
        self.useless_at = -1  # The rank's count of calls at the last reading that did not help.
        self._loaded: tuple[records.ReadingRecord, list[reader.RecorderDump]] | None = None
        self._marks: tuple[int, tuple[int, ...]] = (-1, ())  # with the count of calls that they fit

    def open_marks(self, calls: int, keys: Mapping[int, str]) -> tuple[int, ...]:
        """Return a mark of each group's first unfinished call, if there is a fresh reading.

        A mark's upper half tells which call it is, and its lower half is a digest of that call.
        """
        if self._marks[0] != calls and (loaded := self._load(calls)) is not None:
            marks = []
            for key, numbered in _by_channel(*loaded, keys, {}):
                if unfinished := [(seq, found) for seq, found in numbered if not found.finished]:
                    marks.append(open_mark(key, *unfinished[-1]))
            self._marks = calls, tuple(marks)
        return self._marks[1] if self._marks[0] == calls else ()

    def merged(
        self,
        hooked: Ordered,
        calls: int,
        keys: Mapping[int, str],
        sites: Mapping[int, Site],
        frames: FrameBuilder,
    ) -> list[Call] | None:
        """Return the hooked and recorded calls in order, or None if there is no fresh reading.

        `calls` is how many the rank has made. `keys` and `sites` are the journal's tables.
        """
        loaded = self._load(calls)
        if loaded is None:
            return None
        found = _merge(hooked, *loaded, keys, _Context(loaded[0], sites, frames))
        self.useless_at = self.useless_at if found else calls
        return found

    def _load(self, calls: int) -> tuple[records.ReadingRecord, list[reader.RecorderDump]] | None:
        loaded = self._loaded
        if loaded is not None and loaded[0].calls == calls:
            return loaded
        self._loaded = None
        path = self._run_dir / f"{self._pid}{layout.READING_SUFFIX}"
        reading = records.read_file(path, records.ReadingRecord)
        if reading is None or reading.calls != calls:
            return None
        try:
            paths = (self._run_dir / f"{self._pid}.{i}.trace" for i in range(reading.dumps))
            loaded = self._loaded = reading, [reader.load(path) for path in paths]
        except HangwatchError:
            log.warning("cannot read the recorded calls of pid %d", self._pid, exc_info=True)
            self.useless_at = calls
            return None
        return loaded


def open_mark(channel: str, seq: int, call: Call | RecordedCall) -> int:
    """Return the mark of one call. The sizes of an all_to_all may differ, and so are left out."""
    shape = call.op, None if call.op == "all_to_all" else call.elements, call.dtype
    return crc32(f"{channel} {seq}".encode()) << 32 | crc32(repr(shape).encode())


class _Context:
    """Finds the step, site and thread of an entry, from its time, frames and thread id."""

    def __init__(
        self, reading: records.ReadingRecord, sites: Mapping[int, Site], frames: FrameBuilder
    ) -> None:
        self._reading, self._sites, self._frames = reading, sites, frames
        self._threads = {str(ident): (name, origin) for ident, name, origin in reading.threads}
        self._stack = cache(frames.stack)
        self._ends: dict[int, tuple[records.FrameRow | None, records.FrameRow | None]] = {}

    def call(self, found: RecordedCall, channel: str, seq: int) -> Call:
        entry = found.entry
        step = _latest(self._reading.steps, entry.time_created_ns)
        site, thread = self._site(entry)
        op = found.op
        # Gloo records a reduce_scatter as the all_reduce that it runs.
        if op == "all_reduce" and entry.frames and "reduce_scatter" in entry.frames[0].name:
            op = "reduce_scatter"
        return Call(
            channel, seq, op, step, site, found.elements, found.dtype, thread=thread, recorded=True
        )

    def _site(self, entry: reader.RecorderEntry) -> tuple[Stack, str | None]:
        """Return the same site and thread as `RankAgent.site` would."""
        if id(entry.frames) not in self._ends:  # Entries with one stack share their list.
            self._ends[id(entry.frames)] = self._user_and_library(entry.frames)
        user, via = self._ends[id(entry.frames)]
        thread, origin = self._threads.get(str(entry.thread_id), (UNNAMED, None))
        if not (entry.frames and entry.frames[-1].filename.endswith("/threading.py")):
            # It is the main thread or autograd's, which works for whoever began the last pass.
            by_main, thread, origin = thread is None, None, None
            asked = self._sites.get(_latest(self._reading.passes, entry.time_created_ns))
            if user is None and not by_main and asked is not None:
                rows = asked.stack if via is None else [*asked.stack[:1], via]
                return self._stack(tuple(rows)), asked.thread
        return self._stack(tuple(filter(None, (user or origin, via)))), thread

    def _user_and_library(
        self, frames: list[reader.RecorderFrame]
    ) -> tuple[records.FrameRow | None, records.FrameRow | None]:
        via = None
        for frame in frames:
            row = (frame.filename, frame.line, frame.name)
            if self._frames.is_user(frame.filename):
                return row, via
            if via is None and not any(part in frame.filename for part in PLUMBING):
                via = row
        return None, via


def _latest(events: list[tuple[int, int]], time_ns: int) -> int:
    """Return the value of the last event before this time, or 0 if there is none."""
    index = bisect_right(events, time_ns, key=itemgetter(0))
    return events[index - 1][1] if index else 0


def _merge(
    hooked: Ordered,
    reading: records.ReadingRecord,
    dumps: list[reader.RecorderDump],
    keys: Mapping[int, str],
    context: _Context,
) -> list[Call] | None:
    """Return all calls in order, as far back as none is missing. None if the last is unknown."""
    known = {(call.channel, call.seq): call for _, call in hooked}
    # The steps of calls from before the oldest step that the agent has kept are unknown.
    since_ns = reading.steps[0][0] if len(reading.steps) >= layout.STEP_ENDS else 0
    unhooked = []
    for key, numbered in _by_channel(reading, dumps, keys, known):
        if not all(_agree(found, known.get((key, seq))) for seq, found in numbered):
            log.warning("the recorded calls on %s do not line up with the journal's", key)
            return None
        unhooked += [
            (found.entry.time_created_ns, context.call(found, key, seq))
            for seq, found in reversed(numbered)
            if (key, seq) not in known and found.entry.time_created_ns >= since_ns
        ]
    unhooked.sort(key=itemgetter(0))
    calls = _interleaved(hooked, [call for _, call in unhooked], reading.calls)
    return calls or None


def _by_channel(
    reading: records.ReadingRecord,
    dumps: list[reader.RecorderDump],
    keys: Mapping[int, str],
    known: Mapping[tuple[str, int], Call],
) -> Iterator[tuple[str, list[tuple[int, RecordedCall]]]]:
    """Yield each channel's key, and its entries with their numbers, the latest first."""
    by_group: dict[tuple[str, str], list[RecordedCall]] = {}
    for dump in dumps:
        for found in entries.collectives(dump, {}):
            by_group.setdefault((found.group, found.backend), []).append(found)
    for number, group, issued, ahead in reading.groups:
        key = keys.get(number, "")
        backend = key.split("/")[-2] if key else ""
        own = next((f for (g, b), f in by_group.items() if g == group and b[:4] == backend[:4]), [])
        has_messages = any(
            part in other
            for other in keys.values()
            for part in (f"/pair/{group}:", f"/any/{group}/")
        )
        fits = own and _is_latest(own[-1].entry, backend, issued - ahead, has_messages)
        yield key, list(_numbered(own, key, backend, issued, ahead, known)) if fits else []


def _is_latest(entry: reader.RecorderEntry, backend: str, number: int, has_messages: bool) -> bool:
    """Return whether a group's last entry fits the last `number` that torch has given there.

    torch numbers a call before it makes the entry, and can block in between. NCCL's last entry may
    then be of an earlier group with the same name. Gloo's entries are counted from the end, so each
    would get the number of the next. Its messages take numbers too, and make no entries.
    """
    if traits_of(backend).entries_have_counts:
        return (entry.collective_seq_id or entry.seq_id) <= number
    return backend != "gloo" or entry.op_id == number or (has_messages and entry.op_id < number)


def _numbered(
    own: list[RecordedCall],
    key: str,
    backend: str,
    issued: int,
    ahead: int,
    known: Mapping[tuple[str, int], Call],
) -> Iterator[tuple[int, RecordedCall]]:
    """Yield a group's entries with their numbers on its channel, the latest first.

    The channel had `issued` calls, and its numbers are `ahead` of torch's by so many.
    """
    seq = issued + 1
    for found in reversed(own):
        entry = found.entry
        if entry.pg_id != own[-1].entry.pg_id:
            return  # It is of an earlier group with the same name.
        if traits_of(backend).entries_have_counts:
            seq = ahead + (entry.collective_seq_id or entry.seq_id)
        else:
            seq -= 1
            while (call := known.get((key, seq))) and call.op == "monitored_barrier":
                seq -= 1  # It leaves no entry.
        if 0 < seq <= issued:
            yield seq, found


def _agree(found: RecordedCall, hooked: Call | None) -> bool:
    """Return whether an entry can be the hooked call with its number."""
    if hooked is None or found.op in entries.BATCH_OPS:
        return True
    return hooked.op in found.op or found.op == "all_reduce"


def _interleaved(hooked: Ordered, unhooked: list[Call], calls: int) -> list[Call]:
    """Put the unhooked calls into the places that the hooked ones leave, working backwards."""
    if not unhooked and (not hooked or hooked[-1][0] < calls):
        return []
    newest_first, earlier = [], list(hooked)
    while unhooked:
        order, call = earlier[-1] if earlier else (0, None)
        # A place may also be that of a call which torch rejected.
        later = call and call.channel == unhooked[-1].channel and call.seq > unhooked[-1].seq
        newest_first.append(earlier.pop()[1] if order >= calls or later else unhooked.pop())
        calls = max(calls - 1, 1)
    newest_first += (call for _, call in reversed(earlier))
    # The journal may reach further back than the recorder, but with holes.
    oldest: dict[str, int] = {}
    whole = []
    for call in newest_first:
        if call.seq >= oldest.get(call.channel, 0) - 1:
            oldest[call.channel] = call.seq
            whole.append(call)
    return whole[::-1]
