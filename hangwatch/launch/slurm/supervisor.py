"""The first process of a job submitted by `hangwatch sbatch`. It runs the script in the wrapper.

Scripts that wait in a queue refer to this module by name, so it must not be moved or renamed.
"""

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from hangwatch import schedulers
from hangwatch.agent.discovery import host_name
from hangwatch.launch import wrapper
from hangwatch.launch.plan import out_folder
from hangwatch.launch.slurm import script
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.exiting import exit_with
from hangwatch.runtime.stderr import say

_UNLOCKED_S = 60.0  # A younger folder may be about to be locked.


def main() -> None:
    """Run the job. The arguments are the submitted copy of the script, then the script's own."""
    copy, *args = sys.argv[1:]
    text, settings = script.unwrap(Path(copy).read_bytes())
    try:
        out_folder(settings.out, quiet=True)
    except HangwatchError as error:  # Failing now would waste the job's wait in the queue.
        say(f"{error}. The default folder is used instead")
        settings = replace(settings, out=None)
    with _stored(text, os.path.basename(copy)) as (original, leftovers):
        # The interpreter is named explicitly, since the folder may be mounted noexec.
        command = [*script.interpreter(text), original, *args]
        try:
            status = wrapper.run(
                command, settings, schedulers.current().has_other_nodes(), leftovers
            )
        except HangwatchError as error:
            say(str(error))
            status = error.status
    exit_with(status)


@contextlib.contextmanager
def _stored(text: bytes, name: str) -> Iterator[tuple[str, list[Path]]]:
    """Write the script to a temporary file, or to memory if no disk has room.

    Yields its path, and a list with the folder that was created for it, if any.
    """
    # The name includes the host, since another host may not see a lock on a shared disk.
    prefix = f"hangwatch-job-{os.getuid()}-{host_name()}+"
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix=prefix))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / name).write_bytes(text)
            (folder / name).chmod(0o700)
            _lock_and_sweep(folder, prefix)
            stored = str(folder / name), [folder]
        except OSError:
            descriptor = os.memfd_create(name)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(text)
            stored = f"/proc/{os.getpid()}/fd/{descriptor}", []
        yield stored


def _lock_and_sweep(own: Path, prefix: str) -> None:
    """Lock this job's temporary folder, and remove those that are not locked.

    They are left behind when Slurm kills a job's cleanup process along with the job.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(own, flags), fcntl.LOCK_SH)
        for folder in own.parent.glob(f"{prefix}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(folder, flags))
                found = os.fstat(descriptor)
                if found.st_uid == os.getuid() and time.time() - found.st_mtime > _UNLOCKED_S:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
