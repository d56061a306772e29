"""The secret that a user's nodes share, from which each job's key is derived.

`launch/shell/srun` imports this without site-packages, so it uses the standard library alone.
"""

import codecs
import contextlib
import os
import tempfile
from pathlib import Path

from hangwatch.runtime.errors import HangwatchError

SECRET_VARIABLE = "HANGWATCH_SECRET"
SECRET_FILE = "~/.config/hangwatch/secret"
HOW_TO_SHARE = f"copy {SECRET_FILE} to every node, or set {SECRET_VARIABLE} alike on all"
_MAX_SECRET_BYTES = 4096


def read() -> bytes:
    """Return the secret from its variable, or else from its file, which is created if missing."""
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return os.fsencode(given)
    try:
        path = Path(SECRET_FILE).expanduser()
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            create_private(path, os.urandom(32).hex().encode() + b"\n")
        with path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read(_MAX_SECRET_BYTES)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        remedy = f"set {SECRET_VARIABLE} alike on all nodes"
        raise HangwatchError(f"cannot use {SECRET_FILE}: {cause}; {remedy}") from None
    if status.st_mode & 0o077:
        raise HangwatchError(f"other users may read {SECRET_FILE}; run chmod 600 on it")
    if not (secret := data.removeprefix(codecs.BOM_UTF8).strip()):
        raise HangwatchError(f"{SECRET_FILE} is empty; delete it, and a new one is made")
    return secret


def create_private(path: Path, data: bytes) -> None:
    """Create a file that only this user can read, unless it exists.

    The file appears complete or not at all. If several nodes try at once the first wins, even on
    NFS.
    """
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
