"""The key of a job, which its nodes derive from a secret that they share."""

import hashlib
import os
from pathlib import Path

from hangwatch.runtime import secret
from hangwatch.runtime.errors import HangwatchError

KEY_VARIABLE = "_HANGWATCH_KEY"  # one job's key, which srun hands to the tasks of a step
_ROUNDS = 50_000  # A person may have chosen the secret, and a handshake lets guesses be tested.


def derive(job: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", secret.read(), os.fsencode(f"hangwatch {job}"), _ROUNDS)


def of_wrapper(run_dir: Path, job: str) -> bytes:
    """The key of a job that one wrapper spreads. Without a secret, srun can still hand it on."""
    path = run_dir / "key"
    if not path.exists():
        try:
            key = derive(job)
        except HangwatchError:
            key = os.urandom(32)
        secret.create_private(path, key)
    return path.read_bytes()


def of_keeper(job: str) -> bytes:
    owner, _, key = os.environ.get(KEY_VARIABLE, "").rpartition(":")
    return bytes.fromhex(key) if owner == job else derive(job)
