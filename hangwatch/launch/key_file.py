"""Hands a job's key to its other nodes in a private file, where only this node has the secret.

That is so if the secret is in a variable and DeepSpeed starts the other nodes. It exports variables
on a command line, which it logs, so neither the secret nor the key may travel that way. The file
lies in a folder that the nodes usually share, and is removed when the job ends.
"""

import contextlib
import os
import sys
from pathlib import Path

from hangwatch.model.plan import JobPlan
from hangwatch.runtime import secret
from hangwatch.runtime.rundir import RunDir, discard
from hangwatch.transport import keys


def path(plan: JobPlan, job: str) -> Path:
    """Return the file's place: in the `--out` folder, or else where hangwatch was started."""
    out = Path(plan.out)
    return (out if plan.settings.out else out.parent.parent) / f".{job}.key"


def main() -> None:
    """Write the file. The argument is the wrapper's run folder."""
    run_dir = RunDir(sys.argv[1])
    job = run_dir.path.name
    with contextlib.suppress(OSError):  # The other nodes then say that they share no secret.
        file = path(run_dir.read_plan(), job)
        secret.create_private(file, keys.of_wrapper(run_dir.path, job))
        if file.stat().st_mode & 0o077:  # Some file systems ignore modes.
            discard(file)


def inherit(plan: JobPlan, job: str) -> None:
    """Give this node's helpers the key from the file, if there is one and it is this user's."""
    with contextlib.suppress(OSError):
        file = path(plan, job)
        if file.lstat().st_uid == os.getuid():
            os.environ[keys.KEY_VARIABLE] = f"{job}:{file.read_bytes().hex()}"
