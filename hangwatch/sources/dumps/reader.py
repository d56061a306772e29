"""Reads one dump, pickle or JSON. It may come from anywhere, so it only ever yields plain data."""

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
_MAX_SWELLING = 200  # A pickle names a frame again in two bytes.

Text = Annotated[str, Meta(max_length=4096)]
Sizes = tuple[Annotated[tuple[int, ...], Meta(max_length=64)], ...]


class StackFrame(Struct):
    name: Text = "?"
    filename: Text = "?"
    line: int | None = None


class Entry(Struct, gc=False):
    profiling_name: Text
    record_id: int = 0
    process_group: tuple[Text, Text] | None = None  # since torch 2.4
    pg_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0  # in torch 2.3
    p2p_seq_id: int = 0
    input_sizes: Sizes = ()
    output_sizes: Sizes = ()
    input_dtypes: tuple[Text, ...] | Text = ()
    output_dtypes: tuple[Text, ...] | Text = ()
    state: str = "scheduled"
    retired: bool = False
    # Once loaded, a list of StackFrame, innermost first, which entries with one stack share.
    frames: Any = None


class GroupConfig(Struct):
    desc: str = ""
    ranks: str = ""


class Dump(Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[Any, GroupConfig | list[int]] | list[Any] | None = None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for the code {module}.{name}, and a dump is data")


def load(path: Path) -> Dump:
    try:
        if path.stat().st_size > MAX_DUMP_BYTES:
            raise HangwatchError(f"{path} is over 256 MiB, which no dump is")
        data = path.read_bytes()
    except OSError as error:
        raise HangwatchError(f"{path} cannot be read ({error.strerror})") from None
    try:
        with _memory_for(2**28 + 100 * len(data)), _without_gc():
            return _checked(_decode(data), 2**24 + _MAX_SWELLING * len(data))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cut = isinstance(error, EOFError) or "truncated" in str(error) or not data.strip()
        cause = str(error)[:200] or type(error).__name__
        what = "is cut short" if cut else f"is no Flight Recorder dump ({cause})"
        raise HangwatchError(f"{path} {what}") from None


def _decode(data: bytes) -> Dump:
    if data.startswith(b"\x80"):
        # Where it cannot peek, the unpickler makes a call for every few bytes.
        file = io.BufferedReader(io.BytesIO(data))
        return msgspec.convert(_PlainUnpickler(file).load(), Dump, strict=False)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=Dump, strict=False)


def _checked(dump: Dump, room_bytes: int) -> Dump:
    """Packing it is the quickest way to refuse numbers past 64 bits and text that is no Unicode."""
    pack = msgspec.msgpack.Encoder().encode
    room_bytes -= len(pack(dump.pg_config))
    # torch pickles each frame once, so a stack is known by its frames' identities. The raw stack
    # is kept, so that they stay its own.
    stacks: dict[tuple[int, ...], tuple[list[StackFrame], int, object]] = {}
    for entry in dump.entries:
        raw, entry.frames = entry.frames or (), None
        identity = (*map(id, raw),)
        known = stacks.get(identity)
        if known is None:
            frames = msgspec.convert(raw, list[StackFrame], strict=False)
            known = stacks[identity] = (frames, len(pack(frames)), raw)
        room_bytes -= len(pack(entry)) + known[1]
        entry.frames = known[0]
        if room_bytes < 0:
            raise ValueError(f"it repeats itself to over {_MAX_SWELLING} times its size")
    return dump


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """It would walk a dump's many lists again and again while they are made."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _memory_for(size: int) -> Iterator[None]:
    """A pickle of a few bytes can ask for a memo, or repeat a list, to many gigabytes."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if before[0] == resource.RLIM_INFINITY or before[0] > used + size:
        resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
