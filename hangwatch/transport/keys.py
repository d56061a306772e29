"""Derives a job's key, which encrypts and authenticates the traffic between its nodes."""

import hashlib
import os
from pathlib import Path

from hangwatch.runtime import secret
from hangwatch.runtime.errors import HangwatchError

KEY_VARIABLE = "_HANGWATCH_KEY"  # With this, srun hands one job's key to the tasks of a step.
# A person may have chosen the secret, and a captured handshake lets an attacker test guesses.
_ROUNDS = 50_000


def derive(job: str) -> bytes:
    """Return the key for this job id. Every node that has the same secret gets the same key."""
    return hashlib.pbkdf2_hmac("sha256", secret.read(), os.fsencode(f"hangwatch {job}"), _ROUNDS)


def of_wrapper(run_dir: Path, job: str) -> bytes:
    """Return the key of a job that one wrapper starts on all nodes, and keep it in the run folder.

    Without a usable secret the key is random, which works as long as srun hands it on.
    """
    path = run_dir / "key"
    if not path.exists():
        try:
            key = derive(job)
        except HangwatchError:
            key = os.urandom(32)
        secret.create_private(path, key)
    return path.read_bytes()


def inherit_or_derive(job: str) -> bytes:
    """Return the key that srun handed to this node for the job, or else derive it."""
    owner, _, key = os.environ.get(KEY_VARIABLE, "").rpartition(":")
    return bytes.fromhex(key) if owner == job else derive(job)
