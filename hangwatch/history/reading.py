"""Finds and reads the records in some folders. What cannot be read is named and skipped.

Paths are strings here, because a `Path` takes about as long to make as a record takes to read.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hangwatch.history import folder, job_folders
from hangwatch.model.history import Run
from hangwatch.model.saved import UnreadableFileError
from hangwatch.report import loading
from hangwatch.runtime.errors import HangwatchError

MAX_DEPTH = 4  # enough for /home/USER/.local/state/hangwatch
MAX_FOLDERS = 200_000

# It is told of each file or folder that is left out, and why.
Skip = Callable[[str, str], None]


def read(roots: Iterable[Path], skip: Skip) -> list[Run]:
    """Return the runs that are recorded at or below these paths, each once."""
    records: dict[tuple[str, str], Run] = {}
    converted: list[list[Run]] = []
    seen: set[tuple[int, int]] = set()
    for root in roots:
        for path, names, given in _folders(root, seen, skip):
            if loading.RECORD_NAME in names or any(map(job_folders.is_incident, names)):
                converted.append(job_folders.read(path, names, skip))
                given = False
            for name in names:
                if name.endswith(".json") and (given or name.startswith(folder.PREFIX)):
                    _add(records, f"{path}/{name}", skip)
    # A job with an incident has both a record and a folder, and the record knows more.
    known = set(map(_beginning, records.values()))
    others = {_beginning(runs[-1]): runs for runs in converted if runs}
    unknown = (runs for beginning, runs in others.items() if beginning not in known)
    return [*records.values(), *(run for runs in unknown for run in runs)]


def _beginning(run: Run) -> tuple[str, str, int]:
    return run.job, run.host, int(run.started)


def _add(records: dict[tuple[str, str], Run], path: str, skip: Skip) -> None:
    try:
        run = loading.load_run(path)
    except UnreadableFileError as error:
        skip(path, str(error))
        return
    if run is not None:  # Otherwise its writer has just removed it.
        copy = records.setdefault((run.job, run.id), run)
        records[run.job, run.id] = run if run.updated > copy.updated else copy


def _folders(
    root: Path, seen: set[tuple[int, int]], skip: Skip
) -> Iterator[tuple[str, list[str], bool]]:
    """Yield each folder that is not yet `seen`, its files' names, and whether it is the root."""
    waiting = [(str(root), 0)]
    while waiting:
        path, depth = waiting.pop()
        try:
            status = os.stat(path)
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(path) as listing:
                entries = [e for e in listing if not e.is_symlink() or os.path.exists(e)]
        except OSError as error:
            if depth == 0:
                remedy = "give a folder of records, or one such as hangwatch-logs"
                raise HangwatchError(f"cannot read {root}: {error.strerror}; {remedy}") from None
            skip(path, f"it cannot be read ({error.strerror})")
            continue
        below = [entry.path for entry in entries if entry.is_dir()]
        if len(seen) + len(waiting) + len(below) > MAX_FOLDERS:
            raise HangwatchError(
                f"{root} has over {MAX_FOLDERS:,} folders; name those with the jobs"
            )
        waiting += [(child, depth + 1) for child in below if depth < MAX_DEPTH]
        yield path, [entry.name for entry in entries if entry.is_file()], depth == 0
