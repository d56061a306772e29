"""The folder of records: where it is, how a record is written, and how their number is bounded.

Each run has a file of its own, which is replaced by a rename. So writers need no lock, which NFS
may not grant, and a reader never sees half a record.
"""

import contextlib
import os
import re
import time
from pathlib import Path

import msgspec

from hangwatch.model.history import Run
from hangwatch.runtime.errors import HangwatchError

MAX_RECORDS = 20_000
PREFIX = "run-"
_STEM = rf"{PREFIX}\d{{8}}-\d{{6}}-[0-9a-f]+"
_RECORD_NAME, _DRAFT_NAME = re.compile(rf"{_STEM}\.json"), re.compile(rf"{_STEM}\.\w+\.draft")
_ABANDONED_S = 86400  # A younger draft may be another writer's, whatever the nodes' clocks say.


def location(setting: str | None) -> Path:
    """Return the folder that the `history` setting names, or else the user's state folder."""
    state = os.environ.get("XDG_STATE_HOME", "")
    default = Path(state if os.path.isabs(state) else "~/.local/state", "hangwatch")
    path = default if setting in (None, "off") else Path(os.path.expandvars(setting))
    try:
        return path.expanduser()
    except RuntimeError:  # as for a container's user, who may have neither HOME nor a name
        raise HangwatchError(f"no home folder is known for {path}; set --history") from None


def file_name(run: Run) -> str:
    """Return the name of a run's file. Names sort by age.

    The nodes that lose one head node in the same minute use one name, since there can be thousands.
    """
    if run.witness:
        minute = time.strftime("%Y%m%d-%H%M00", time.gmtime(run.faults[-1].time))
        return f"{PREFIX}{minute}-{run.meeting or run.id}.json"
    return f"{PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime(run.started))}-{run.id}.json"


class RecordFile:
    """The file in which one coordinator keeps its record."""

    def __init__(self, setting: str | None) -> None:
        self._setting = setting
        # A folder that the user has named may be meant for others too, so the umask decides.
        self._mode = 0o700 if setting is None else 0o777
        self._path: Path | None = None

    def replace(self, run: Run | None) -> None:
        """Write the record, or remove it if there is none."""
        before, path, folder = self._path, None, location(self._setting)
        if run is not None:
            path = folder / file_name(run)
            folder.mkdir(self._mode, parents=True, exist_ok=True)
            _write(path, msgspec.json.encode(run) + b"\n")
        self._path = path
        if before is not None and before != path:
            before.unlink(missing_ok=True)
        elif before is None and run is not None and not run.witness:
            _prune(folder)


def _write(path: Path, data: bytes) -> None:
    draft = path.with_suffix(f".{os.urandom(4).hex()}.draft")
    try:
        with draft.open("xb") as file:
            file.write(data)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _prune(folder: Path) -> None:
    """Remove the oldest records beyond the limit, and the drafts that killed writers have left."""
    names = os.listdir(folder)
    for name in sorted(filter(_RECORD_NAME.fullmatch, names))[:-MAX_RECORDS]:
        with contextlib.suppress(OSError):  # Another job may have been first.
            (folder / name).unlink()
    for name in filter(_DRAFT_NAME.fullmatch, names):
        with contextlib.suppress(OSError):
            if time.time() - (folder / name).stat().st_mtime > _ABANDONED_S:
                (folder / name).unlink()
