"""The key of a job, which its nodes derive from a secret that they share."""

import codecs
import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from hangwatch.runtime.errors import HangwatchError

SECRET_VARIABLE = "HANGWATCH_SECRET"
KEY_VARIABLE = "_HANGWATCH_KEY"  # one job's key, which srun hands to the tasks of a step
SECRET_FILE = "~/.config/hangwatch/secret"
HOW_TO_SHARE = f"copy {SECRET_FILE} to every node, or set {SECRET_VARIABLE} alike on all"
_MAX_SECRET_BYTES = 4096
_ROUNDS = 50_000  # A person may have chosen the secret, and a handshake lets guesses be tested.


def derive(job: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", _secret(), os.fsencode(f"hangwatch {job}"), _ROUNDS)


def of_wrapper(run_dir: Path, job: str) -> bytes:
    """The key of a job that one wrapper spreads. Without a secret, srun can still hand it on."""
    path = run_dir / "key"
    if not path.exists():
        try:
            key = derive(job)
        except HangwatchError:
            key = os.urandom(32)
        _create(path, key)
    return path.read_bytes()


def of_keeper(job: str) -> bytes:
    owner, _, key = os.environ.get(KEY_VARIABLE, "").rpartition(":")
    return bytes.fromhex(key) if owner == job else derive(job)


def _secret() -> bytes:
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return os.fsencode(given)
    try:
        path = Path(SECRET_FILE).expanduser()
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _create(path, os.urandom(32).hex().encode() + b"\n")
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


def _create(path: Path, data: bytes) -> None:
    """Whole and private. Of nodes that try at once the first wins, also on NFS."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
