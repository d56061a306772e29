"""`hangwatch report --html`: pages from what a job has left in its folder."""

from pathlib import Path

from hangwatch.model.record import Record
from hangwatch.report import files
from hangwatch.runtime.errors import HangwatchError


def job_folder(path: Path) -> Path:
    """The folder itself, that of an incident's file, or the newest in a folder of jobs."""
    if not path.is_dir():
        return path.parent
    own = [*path.glob("incident-*.json"), *path.glob(files.RECORD)]
    below = [*path.glob("*/incident-*.json"), *path.glob(f"*/{files.RECORD}")]
    return path if own or not below else max(below, key=lambda file: file.stat().st_mtime).parent


def write(path: Path, record: Record | None, out: Path | None) -> list[Path]:
    """One page an incident, or one of the job. `record` is newer than the one in the folder."""
    folder = job_folder(path)
    incidents = files.find(folder if path.is_dir() else path)
    saved = files.load_beside(folder / files.RECORD, Record) if path != files.STDIN else None
    numbers, record = saved.incidents if saved else [], record or saved
    if not incidents and record is None:
        remedy = "a healthy job leaves one only with --out"
        raise HangwatchError(f"{path} holds no incident and no job's record; {remedy}")
    target = out or folder
    try:
        target.mkdir(parents=True, exist_ok=True)
        written = [_of_incident(file, target, record, numbers) for file in incidents]
        if record is not None and path.is_dir() and not (numbers and incidents):
            written.append(files.save_page(target / "job.html", None, None, record))
    except OSError as error:
        remedy = "name another folder, as in `hangwatch --out DIR report ...`"
        raise HangwatchError(f"cannot write to {target}: {error.strerror}; {remedy}") from None
    return written


def _of_incident(file: Path, target: Path, record: Record | None, numbers: list[int]) -> Path:
    number = file.stem.rpartition("-")[2]
    snapshot = files.load_snapshot(file.with_name(f"snapshot-{number}.json"))
    # An earlier run may have used the same folder.
    own = record if number.isdecimal() and int(number) in numbers else None
    name = "incident" if file == files.STDIN else file.stem
    page, incident = target / f"{name}.html", files.load(file)
    trimmed = snapshot is not None and len(incident.waiting) > len(snapshot.ranks)
    if trimmed and page.exists():
        return page  # It was drawn from all ranks, which a large job's saved snapshot lacks.
    return files.save_page(page, incident, snapshot, own)
