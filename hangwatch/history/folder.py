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

MAX_RECORDS = 20_000
PREFIX = "run-"
# A draft is left behind if its writer is killed, and is removed in its turn like a record.
_OWN_NAME = re.compile(rf"{PREFIX}\d{{8}}-\d{{6}}-[0-9a-f]+\.(json|[0-9a-f]+\.draft)")


def location(setting: str | None) -> Path:
    """Return the folder that the `history` setting names, or else the user's state folder."""
    if setting not in (None, "off"):
        return Path(os.path.expanduser(setting))
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(
        state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "hangwatch"
    )


def file_name(run: Run) -> str:
    """Return the name of a run's file. Names sort by age.

    All the nodes that have lost one head node use one name, since there can be thousands.
    """
    if run.witness:
        hour = time.strftime("%Y%m%d-%H0000", time.gmtime(run.faults[-1].time))
        return f"{PREFIX}{hour}-{run.meeting or run.id}.json"
    return f"{PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime(run.started))}-{run.id}.json"


class RecordFile:
    """The file in which one coordinator keeps its record."""

    def __init__(self, setting: str | None) -> None:
        self._folder = location(setting)
        # A folder that the user has named may be meant for others too, so the umask decides.
        self._mode = 0o700 if setting is None else 0o777
        self._path: Path | None = None

    def replace(self, run: Run | None) -> None:
        """Write the record, or remove it if there is none."""
        before, path = self._path, None
        if run is not None:
            path = self._folder / file_name(run)
            self._folder.mkdir(self._mode, parents=True, exist_ok=True)
            _write(path, msgspec.json.encode(run) + b"\n")
        self._path = path
        if before is not None and before != path:
            before.unlink(missing_ok=True)
        elif before is None and run is not None and not run.witness:
            _prune(self._folder)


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
    """Remove the oldest records beyond the limit. No other file is touched."""
    names = os.listdir(folder)
    if len(names) > MAX_RECORDS:
        for name in sorted(filter(_OWN_NAME.fullmatch, names))[:-MAX_RECORDS]:
            with contextlib.suppress(OSError):  # Another job may have been first.
                (folder / name).unlink()
