"""Finds and reads the files that a job has left in its folder. `model/saved.py` decodes them."""

import codecs
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hangwatch.model import Incident, Snapshot, saved
from hangwatch.model.history import Run
from hangwatch.model.record import Record
from hangwatch.runtime.errors import HangwatchError

T = TypeVar("T")

STDIN = Path("-")
RECORD_NAME = "job.json"
_SMALL_BYTES, _MAX_RUN_BYTES, _MAX_BYTES = 2**16, 16 * 2**20, 256 * 2**20
INCIDENT_NAME = re.compile(r"incident-(\d+)\.json")


def numbered_incidents(folder: Path) -> dict[int, Path]:
    """Return the incident files in a folder by their number, in order."""
    matches = ((INCIDENT_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def find_incidents(path: Path) -> list[Path]:
    """Return the incident files at a path: a file, a job's folder, or a folder of jobs.

    In a folder of jobs, the job with the newest incident is chosen.
    """
    try:
        if path == STDIN or path.is_file():
            return [path.with_suffix(".json") if path.suffix == ".txt" else path]
        found = list(numbered_incidents(path).values())
        jobs = [] if found else sorted(path.glob("*/incident-*.json"), key=os.path.getmtime)
        return list(numbered_incidents(jobs[-1].parent).values()) if jobs else found
    except OSError as error:
        remedy = "give the folder that the verdict names"
        raise HangwatchError(f"cannot read {path}: {error.strerror}; {remedy}") from None


def job_folder(path: Path) -> Path:
    """Return the folder of the job at a path: a file, a job's folder, or a folder of jobs.

    In a folder of jobs, the newest is chosen, even if it has a record and no incident.
    """
    if not path.is_dir():
        return path.parent
    own = [*path.glob("incident-*.json"), *path.glob(RECORD_NAME)]
    below = [*path.glob("*/incident-*.json"), *path.glob(f"*/{RECORD_NAME}")]
    return path if own or not below else max(below, key=lambda file: file.stat().st_mtime).parent


def load_incident(path: Path) -> Incident:
    """Read an incident from a file or from stdin. An error says what the user can do about it."""
    try:
        data = _read(path)
        if data is None:
            raise HangwatchError(f"{path} is over 256 MiB, so it is no incident; give another path")
        return saved.read_incident(data)
    except OSError as error:
        raise HangwatchError(f"cannot read {path}: {error.strerror}; check its owner") from None
    except saved.NewerFormatError as error:
        remedy = "upgrade hangwatch to read it"
        raise HangwatchError(f"{path} has format {error.format}; {remedy}") from None
    except saved.DamagedFileError as error:
        remedy = "the .txt file beside it may still be whole"
        problem = f"{path} is no incident of hangwatch's: {error.detail}"
        raise HangwatchError(f"{problem}; {remedy}") from None


def load_snapshot(path: Path) -> Snapshot | None:
    """Read a snapshot. Return None if the file does not exist, or raise `UnreadableFileError`."""
    return _load_optional(path, saved.read_snapshot)


def load_record(path: Path | str) -> Record | None:
    """Read a job's record. Return None if it does not exist, or raise `UnreadableFileError`."""
    return _load_optional(path, saved.read_record)


def load_run(path: str) -> Run | None:
    """Read a record of the history. Return None if it is gone, or raise `UnreadableFileError`."""
    return _load_optional(path, saved.read_run, _MAX_RUN_BYTES)


def _load_optional(
    path: Path | str, decode: Callable[[bytes], T], limit: int = _MAX_BYTES
) -> T | None:
    try:
        data = _read(path, limit)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise saved.UnreadableFileError(f"it cannot be read ({error.strerror})") from None
    if data is None:
        raise saved.UnreadableFileError(f"it is over {limit >> 20} MiB")
    return decode(data)


def _read(path: Path | str, limit: int = _MAX_BYTES) -> bytes | None:
    """Return a file's content without the mark that some editors add, or None if it is too big."""
    piped = isinstance(path, Path) and path == STDIN
    with sys.stdin.buffer if piped else open(path, "rb", buffering=_SMALL_BYTES) as file:
        # A read sets aside as much memory as it asks for, which takes longer than a small file.
        data = file.read(_SMALL_BYTES)
        data += file.read(limit + 1 - _SMALL_BYTES) if len(data) == _SMALL_BYTES else b""
    return None if len(data) > limit else data.removeprefix(codecs.BOM_UTF8)
