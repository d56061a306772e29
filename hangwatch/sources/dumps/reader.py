"""Loads one Flight Recorder dump, in pickle or JSON format.

The file may come from anywhere, so loading never runs code from it, and its use of memory is
bounded.
"""

import codecs
import contextlib
import gc
import io
import pickle
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from hangwatch.runtime.errors import HangwatchError

MAX_DUMP_BYTES = 256 * 2**20
# How many times larger than its file a dump may be. A pickle repeats a whole frame in two bytes.
_MAX_EXPANSION = 200

ShortText = Annotated[str, Meta(max_length=4096)]
CallNumber = Annotated[int, Meta(ge=-1, le=2**48)]
Sizes = tuple[Annotated[tuple[int, ...], Meta(max_length=64)], ...]


class RecorderFrame(Struct):
    """A frame of the stack from which a call was made."""

    name: ShortText = "?"
    filename: ShortText = "?"
    line: int | None = None


class RecorderEntry(Struct, gc=False):
    """One record of a dump, with Flight Recorder's own field names."""

    profiling_name: ShortText
    record_id: int = 0
    process_group: tuple[ShortText, ShortText] | None = (
        None  # its name and description, since torch 2.4
    )
    pg_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0  # torch 2.3's name for collective_seq_id
    p2p_seq_id: int = 0
    op_id: int = 0
    time_created_ns: int = 0
    thread_id: ShortText | int = ""  # since torch 2.8
    input_sizes: Sizes = ()
    output_sizes: Sizes = ()
    input_dtypes: tuple[ShortText, ...] | ShortText = ()
    output_dtypes: tuple[ShortText, ...] | ShortText = ()
    state: str = "scheduled"
    retired: bool = False
    time_discovered_started_ns: int | None = None  # set only if timing is on
    # After `load`, a list of RecorderFrame, innermost first. Entries with one stack share the list.
    frames: Any = None


class GroupConfig(Struct):
    """A process group, with its members as text such as "[0, 1]"."""

    desc: str = ""
    ranks: str = ""


class GroupStatus(Struct):
    """The numbers of a group's latest calls. -1 means none, or that start events are off."""

    last_enqueued_collective: CallNumber
    last_completed_collective: CallNumber
    last_started_collective: CallNumber = -1


class _Unlisted(list[RecorderEntry]):
    """The entries of a dump that was taken without them, as opposed to one that has none."""


class RecorderDump(Struct):
    """The parts of one rank's dump that hangwatch uses."""

    version: str
    entries: list[RecorderEntry] = msgspec.field(default_factory=_Unlisted)
    pg_config: dict[Any, GroupConfig | list[int]] | list[Any] | None = None
    # Since torch 2.5. After `load`, each sound row as a GroupStatus, by its number as text.
    pg_status: Any = None

    @property
    def lists_entries(self) -> bool:
        return not isinstance(self.entries, _Unlisted)


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function, so that it only builds plain data."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for the code {module}.{name}, and a dump is data")


def load(path: Path) -> RecorderDump:
    """Read and validate a dump. Raise HangwatchError, with the cause, if the file is unusable."""
    try:
        if path.stat().st_size > MAX_DUMP_BYTES:
            raise HangwatchError(f"{path} is over 256 MiB, which no dump is")
        data = path.read_bytes()
    except OSError as error:
        raise HangwatchError(f"{path} cannot be read ({error.strerror})") from None
    try:
        with _memory_limit(2**28 + 100 * len(data)), _without_gc():
            return _validated(_decode(data), 2**24 + _MAX_EXPANSION * len(data))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cut = isinstance(error, EOFError) or "truncated" in str(error) or not data.strip()
        cause = str(error)[:200] or type(error).__name__
        what = "is cut short" if cut else f"is no Flight Recorder dump ({cause})"
        raise HangwatchError(f"{path} {what}") from None


def _decode(data: bytes) -> RecorderDump:
    if data.startswith(b"\x80"):
        # The unpickler is slow on a file without `peek`: it calls `read` for every few bytes.
        file = io.BufferedReader(io.BytesIO(data))
        return msgspec.convert(_PlainUnpickler(file).load(), RecorderDump, strict=False)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=RecorderDump, strict=False)


def _validated(dump: RecorderDump, remaining_bytes: int) -> RecorderDump:
    """Convert each entry's frames, and reject a dump that expands beyond `remaining_bytes`.

    Sizes are measured by encoding as MessagePack, which is also the quickest way to reject numbers
    over 64 bits and text that is not valid Unicode.
    """
    pack = msgspec.msgpack.Encoder().encode
    dump.pg_status = _sound_rows(dump.pg_status)
    remaining_bytes -= len(pack((dump.pg_config, dump.pg_status)))
    # torch pickles each frame once, so the ids of its frames identify a stack. The raw stack is
    # kept alive here, so that Python cannot reuse those ids.
    stacks: dict[tuple[int, ...], tuple[list[RecorderFrame], int, object]] = {}
    for entry in dump.entries:
        raw, entry.frames = entry.frames or (), None
        identity = (*map(id, raw),)
        known = stacks.get(identity)
        if known is None:
            frames = msgspec.convert(raw, list[RecorderFrame], strict=False)
            known = stacks[identity] = (frames, len(pack(frames)), raw)
        remaining_bytes -= len(pack(entry)) + known[1]
        entry.frames = known[0]
        if remaining_bytes < 0:
            raise ValueError(f"it repeats itself to over {_MAX_EXPANSION} times its size")
    return dump


def _sound_rows(status: object) -> dict[str, GroupStatus]:
    """Return the rows of a status that can be read. A damaged one must not cost the entries."""
    rows = {}
    for number, row in status.items() if isinstance(status, dict) else ():
        with contextlib.suppress(msgspec.ValidationError):
            key = msgspec.convert(number, int, strict=False)
            rows[str(key)] = msgspec.convert(row, GroupStatus, strict=False)
    return rows


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Pause the garbage collector, which would rescan a dump's many lists as they are built."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _memory_limit(size: int) -> Iterator[None]:
    """Limit this process to `size` more bytes of address space.

    A pickle of a few bytes can ask for a memo table, or repeat a list, of many gigabytes.
    """
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if before[0] == resource.RLIM_INFINITY or before[0] > used + size:
        resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
