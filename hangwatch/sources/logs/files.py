"""Finds the logs and the dumps among the paths that the user gave, and streams their bytes."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say
from hangwatch.sources.logs.labels import Writer

STDIN = Path("-")
MAX_FILES = 10_000
_BLOCK_BYTES = 2**18  # A block that fits the processor's cache is searched much faster.
_GZIP = b"\x1f\x8b"
_LOG_NAME = re.compile(
    r"(?i)(?:log|\.out|\.err|\.txt|stdout|stderr|\.[oe]\d+)(?:[.-]\d+)?(?:\.gz)?$"
)
_OWN_FILE = re.compile(r"(?:incident|standing|snapshot)-\d{4,}\.(?:txt|json|html)|job\.json")
_BINARY = re.compile(rb"[\x00-\x06]")
# torchrun --log-dir writes RUN/attempt_N/LOCAL_RANK/stderr.log, with a RUN for each node.
_LOG_DIR = re.compile(r"(?P<run>.*)/attempt_(?P<attempt>\d{1,6})/(?P<local>\d{1,4})/[^/]+")
_RANK_NAME = re.compile(r"(?i)(?<!node.)(?<!node)(?<!local.)rank[_.-]?(\d{1,6})(?!\d)")


def logs_in(folder: Path) -> list[Path]:
    """Return the logs in a folder and below it. Of torchrun's attempts only the last counts."""
    found = []
    for path in folder.rglob("*"):
        if path.name.startswith(".") or _OWN_FILE.fullmatch(path.name) or not path.is_file():
            continue
        if _is_log(path):
            found.append(path)
        if len(found) > MAX_FILES:
            raise HangwatchError(f"{folder} has over {MAX_FILES} logs; give the folder of one job")
    attempts = {path: _LOG_DIR.fullmatch(str(path.absolute())) for path in found}
    last: dict[str, int] = {}
    for match in filter(None, attempts.values()):
        last[match["run"]] = max(last.get(match["run"], 0), int(match["attempt"]))
    return sorted(p for p, m in attempts.items() if not m or int(m["attempt"]) == last[m["run"]])


def is_report(path: Path) -> bool:
    """Return whether this is a file that hangwatch saved, or a folder with nothing but those."""
    names = [one.name for one in path.glob("*")] if path.is_dir() else [path.name]
    return bool(names) and all(map(_OWN_FILE.fullmatch, names))


def is_dump(path: Path) -> bool:
    """Return whether a file begins as a Flight Recorder dump does, in either format."""
    head = _head(path).lstrip(b"\xef\xbb\xbf")
    keys = (b"entries", b"pg_config", b"pg_status", b"comm_state", b"comm_lib_version")
    return head.startswith((b"\x80", b"{")) and any(key in head for key in keys)


def _is_log(path: Path) -> bool:
    if _LOG_NAME.search(path.name):
        return (head := _head(path)).startswith(_GZIP) or not _is_binary(head)
    head = b"" if path.suffix else _head(path)
    return bool(head) and not (head.startswith((b"{", b"#!", b"\x80")) or _BINARY.search(head))


def _is_binary(head: bytes) -> bool:
    # A network file system may fill a gap in a log with zeros.
    return len(_BINARY.findall(re.sub(rb"\x00{8,}", b"", head))) > len(head) // 50 + 1


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():  # What is read from a pipe would be lost.
            return b""
        with path.open("rb") as file:
            return file.read(1024)
    except OSError:
        return b""


def writer_of(path: Path) -> Writer:
    """Return what the path of a file says about who wrote it."""
    if match := _LOG_DIR.fullmatch(str(path.absolute())):
        return Writer(match["run"], local=int(match["local"]))
    match = _RANK_NAME.search(path.name) or _RANK_NAME.fullmatch(path.parent.name)
    return Writer(str(path), task=int(match[1]) if match else None)


def blocks(path: Path, advance: Callable[[int], None]) -> Iterator[bytes]:
    """Yield a log's bytes, unpacked. `advance` is told how much more of the file has been read."""
    try:
        with (
            cast(io.BufferedReader, sys.stdin.buffer) if path == STDIN else path.open("rb") as file
        ):
            head = file.peek(1024)[:1024]
            if head.startswith(_GZIP):
                yield from _unpacked(path, file, advance)
                return
            if _is_binary(head):
                remedy = "give a text file in UTF-8, a gzipped one, or a folder of logs or dumps"
                raise HangwatchError(f"{path} is no log; {remedy}")
            while block := file.read(_BLOCK_BYTES):
                advance(len(block))
                yield block
    except OSError as error:
        remedy = "give the job's log, or a folder of logs or dumps"
        raise HangwatchError(f"cannot read {path}: {error.strerror}; {remedy}") from None


def _unpacked(
    path: Path, file: io.BufferedReader, advance: Callable[[int], None]
) -> Iterator[bytes]:
    """Yield the content of a gzipped file, as far as it is whole."""
    unpacked, block, done = gzip.GzipFile(fileobj=file), bytearray(), 0
    try:
        while piece := unpacked.read1(_BLOCK_BYTES):
            block += piece
            if len(block) >= _BLOCK_BYTES:
                yield bytes(block)
                block.clear()
                position = file.tell() if file.seekable() else 0
                advance(position - done)
                done = position
    except (EOFError, zlib.error, gzip.BadGzipFile):
        say(f"{path} is cut short or damaged, so only its beginning is read")
    yield bytes(block)
