"""Writes the files in a job's folder: incidents, snapshots, pages and the ranks' positions."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from hangwatch.model import Incident, Snapshot, evidence
from hangwatch.model.record import Record
from hangwatch.model.saved import UnreadableFileError
from hangwatch.report import loading, positions, text
from hangwatch.report.sharing import PRIVATE, GroupAccess
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say

T = TypeVar("T")

_MAX_SAVED_ABRIDGED = 256


def write(path: Path, data: bytes, access: GroupAccess = PRIVATE) -> None:
    """Write a file atomically. It is private by default, because it can hold source lines."""
    descriptor, name = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            access.open_file(descriptor)
        os.replace(name, path)
    except OSError:
        os.unlink(name)
        raise


def as_json(incident: Incident) -> bytes:
    """Return the incident as its `.json` file holds it."""
    return msgspec.json.format(msgspec.json.encode(incident)) + b"\n"


def trimmed(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with all its detailed ranks, but only some of the abridged ones.

    This keeps the saved snapshot of a very large world small.
    """
    abridged = sorted(rank for rank, state in snapshot.ranks.items() if state.abridged)
    dropped = set(abridged[_MAX_SAVED_ABRIDGED:])
    ranks = {rank: state for rank, state in snapshot.ranks.items() if rank not in dropped}
    return replace(
        snapshot, ranks=ranks, evidence=evidence.without_ranks(snapshot.evidence, dropped)
    )


def save(
    folder: Path,
    number: int | None,
    incident: Incident,
    snapshot: Snapshot | None,
    access: GroupAccess = PRIVATE,
) -> int:
    """Write an incident and its snapshot, and return its number. Without one, it gets a new one."""
    access.make_folder(folder)
    if not number:
        highest = max(loading.numbered_incidents(folder), default=0)
        number = _reserve_number(folder, "incident", highest + 1)
    contents = {
        f"incident-{number:04}.txt": text.render(incident, full=True).encode(),
        f"incident-{number:04}.json": as_json(incident),
    }
    if snapshot is not None:
        contents[f"snapshot-{number:04}.json"] = msgspec.json.encode(trimmed(snapshot))
    for name, data in contents.items():
        write(folder / name, data, access)
    return number


def save_positions(
    folder: Path, snapshot: Snapshot, access: GroupAccess = PRIVATE, by_slurm: bool = True
) -> Path:
    """Write where the ranks were when the job was told to stop. Return the text's path."""
    access.make_folder(folder)
    path = folder / f"standing-{_reserve_number(folder, 'standing', 1):04}.txt"
    write(path, positions.render(snapshot, full=True, by_slurm=by_slurm).encode(), access)
    write(path.with_suffix(".json"), msgspec.json.encode(trimmed(snapshot)), access)
    return path


def _reserve_number(folder: Path, prefix: str, number: int) -> int:
    """Return the first free number from `number` on, and reserve it by creating its `.txt` file.

    An earlier run or another job may use the same folder, and its files must not be overwritten.
    """
    while True:
        try:
            (folder / f"{prefix}-{number:04}.txt").touch(0o600, exist_ok=False)
        except FileExistsError:
            number += 1
        else:
            return number


def save_page(
    path: Path,
    incident: Incident | None,
    snapshot: Snapshot | None,
    record: Record | None,
    access: GroupAccess = PRIVATE,
) -> Path:
    """Write an HTML page, and return its path."""
    from hangwatch.report import page  # Jinja2 is slow to import, and few callers need it.

    write(path, page.render(incident, snapshot, record), access)
    return path


def rebuild_pages(path: Path, live_record: Record | None, out: Path | None) -> list[Path]:
    """Write the pages for `hangwatch report --html`, and return their paths.

    Each incident at `path` gets a page, and a job that has no incident gets `job.html`.
    `live_record` comes from a job that still runs, so it is newer than the saved record.
    """
    folder = loading.job_folder(path)
    incidents = loading.find_incidents(folder if path.is_dir() else path)
    saved_record = None
    if path != loading.STDIN:
        saved_record = _load_or_warn(loading.load_record, folder / loading.RECORD_NAME)
    numbers, record = saved_record.incidents if saved_record else [], live_record or saved_record
    if not incidents and record is None:
        remedy = "a healthy job leaves one only with --out"
        raise HangwatchError(f"{path} holds no incident and no job's record; {remedy}")
    target = out or folder
    try:
        target.mkdir(parents=True, exist_ok=True)
        written = [_rebuild_page(file, target, record, numbers) for file in incidents]
        if record is not None and path.is_dir() and not (numbers and incidents):
            written.append(save_page(target / "job.html", None, None, record))
    except OSError as error:
        remedy = "name another folder, as in `hangwatch --out DIR report ...`"
        raise HangwatchError(f"cannot write to {target}: {error.strerror}; {remedy}") from None
    return written


def _rebuild_page(file: Path, target: Path, record: Record | None, numbers: list[int]) -> Path:
    """Write the page of one incident file. `numbers` are the incidents of the record's run."""
    incident, number = loading.load_incident(file), file.stem.rpartition("-")[2]
    snapshot = _load_or_warn(loading.load_snapshot, file.with_name(f"snapshot-{number}.json"))
    page = target / f"{'incident' if file == loading.STDIN else file.stem}.html"
    if snapshot is not None and len(incident.waiting) > len(snapshot.ranks) and page.exists():
        return page  # The existing page was drawn from all ranks, and this snapshot is trimmed.
    # The incident may be from an earlier run that used the same folder.
    same_run = number.isdecimal() and int(number) in numbers
    return save_page(page, incident, snapshot, record if same_run else None)


def _load_or_warn(load: Callable[[Path], T | None], path: Path) -> T | None:
    """Read a file that only adds detail to a page. If it is unreadable, say why and go on."""
    try:
        return load(path)
    except UnreadableFileError as error:
        say(f"{path} is left out: {error}")
        return None
