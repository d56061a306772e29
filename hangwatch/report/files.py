"""The folder of a job's incidents."""

import codecs
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from hangwatch.model import INCIDENT_FORMAT, Incident, Snapshot, evidence, saved
from hangwatch.model.record import Record
from hangwatch.report import standing, text
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say

T = TypeVar("T")

MAX_INCIDENT_BYTES = 256 * 2**20
STDIN = Path("-")
RECORD = "job.json"
_SAVED_ABRIDGED = 256
_NAME = re.compile(r"incident-(\d+)\.json")


def write(path: Path, data: bytes) -> None:
    """Whole or not at all. Only its owner may read it: it holds source lines."""
    descriptor, name = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(name, path)
    except OSError:
        os.unlink(name)
        raise


def _numbered(folder: Path) -> dict[int, Path]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _claim(folder: Path, prefix: str, number: int) -> int:
    """The first free number. Files of an earlier run, or of another job, are never overwritten."""
    while True:
        try:
            (folder / f"{prefix}-{number:04}.txt").touch(0o600, exist_ok=False)
        except FileExistsError:
            number += 1
        else:
            return number


def as_json(incident: Incident) -> bytes:
    return msgspec.json.format(msgspec.json.encode(incident)) + b"\n"


def save_standing(folder: Path, snapshot: Snapshot) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"standing-{_claim(folder, 'standing', 1):04}.txt"
    write(path, standing.render(snapshot, full=True).encode())
    write(path.with_suffix(".json"), msgspec.json.encode(trimmed(snapshot)))
    return path


def trimmed(snapshot: Snapshot) -> Snapshot:
    """Of a large world, the ranks that were heard out and a few of the others."""
    abridged = sorted(rank for rank, state in snapshot.ranks.items() if state.abridged)
    dropped = set(abridged[_SAVED_ABRIDGED:])
    ranks = {rank: state for rank, state in snapshot.ranks.items() if rank not in dropped}
    return replace(
        snapshot, ranks=ranks, evidence=evidence.without_ranks(snapshot.evidence, dropped)
    )


def save_page(
    path: Path, incident: Incident | None, snapshot: Snapshot | None, record: Record | None
) -> Path:
    from hangwatch.report import page

    write(path, page.render(incident, snapshot, record))
    return path


def load_snapshot(path: Path) -> Snapshot | None:
    """Read the snapshot saved with an incident. It only adds detail, so the page can do without."""
    try:
        with path.open("rb") as file:
            return saved.read_snapshot(file.read(MAX_INCIDENT_BYTES).removeprefix(codecs.BOM_UTF8))
    except OSError:
        return None
    except saved.UnreadableSnapshotError as error:
        say(f"{path} is left out: {error}")
        return None


def load_beside(path: Path, kind: type[T]) -> T | None:
    """A job's record. It only adds to an incident, so one that is lost is no error."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_INCIDENT_BYTES).removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(data, type=kind)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def save(folder: Path, number: int | None, incident: Incident, snapshot: Snapshot | None) -> int:
    """Write an incident, under a new number if it has none yet. Returns the number."""
    folder.mkdir(parents=True, exist_ok=True)
    number = number or _claim(folder, "incident", max(_numbered(folder), default=0) + 1)
    contents = {
        f"incident-{number:04}.txt": text.render(incident, full=True).encode(),
        f"incident-{number:04}.json": as_json(incident),
    }
    if snapshot is not None:
        contents[f"snapshot-{number:04}.json"] = msgspec.json.encode(trimmed(snapshot))
    for name, data in contents.items():
        write(folder / name, data)
    return number


def find(path: Path) -> list[Path]:
    """The incidents at a path: a file, a job's folder, or the newest job in a folder of jobs."""
    try:
        if path == STDIN or path.is_file():
            return [path.with_suffix(".json") if path.suffix == ".txt" else path]
        found = list(_numbered(path).values())
        jobs = [] if found else sorted(path.glob("*/incident-*.json"), key=os.path.getmtime)
        return list(_numbered(jobs[-1].parent).values()) if jobs else found
    except OSError as error:
        remedy = "give the folder that the verdict names"
        raise HangwatchError(f"cannot read {path}: {error.strerror}; {remedy}") from None


class _Format(msgspec.Struct):
    format: int


def load(path: Path) -> Incident:
    try:
        with sys.stdin.buffer if path == STDIN else path.open("rb") as file:
            raw = file.read(MAX_INCIDENT_BYTES + 1)
        if len(raw) > MAX_INCIDENT_BYTES:
            raise HangwatchError(f"{path} is over 256 MiB, so it is no incident; give another path")
        data = raw.decode("utf-8-sig")
        version = msgspec.json.decode(data, type=_Format).format
        if version > INCIDENT_FORMAT:
            raise HangwatchError(f"{path} has format {version}; upgrade hangwatch to read it")
        return msgspec.json.decode(data, type=Incident)
    except OSError as error:
        raise HangwatchError(f"cannot read {path}: {error.strerror}; check its owner") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        remedy = "the .txt file beside it may still be whole"
        raise HangwatchError(f"{path} is no incident of hangwatch's: {error}; {remedy}") from None
