"""The run folder: a job's private folder on one node, usually in /dev/shm.

It holds the plan, the ranks' journals, the coordinator's socket and a few marker files, and is
removed when the job ends. Reports go elsewhere, to the job's `--out` folder.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from hangwatch.model.plan import JobPlan
from hangwatch.runtime import logs
from hangwatch.runtime.stderr import say

_UNCLAIMED_S = 10.0  # A younger folder may be about to be claimed.


class RunDir:
    """The paths in a run folder, and the lock that shows it to be in use."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.endpoint = f"ipc://{self.path}/coordinator"
        self._plan = self.path / "plan.json"
        # Written before the first signal of a kill, so that the wrapper knows why its job ended.
        self.killed = self.path / "killed"
        # The same for `kill-ranks`. It is removed when a new rank shows that the job goes on.
        self.ranks_killed = self.path / "ranks-killed"
        self.left = self.path / "left"  # the launcher that began the job waits for its end
        self.closing = self.path / "closing"  # the node daemon takes no more ranks
        self.key = self.path / "key"  # the job's key, once another node needs it
        self.spread = self.path / "spread"  # the wrapper's variables are going to other nodes
        self.linked = self.path / "linked"  # the job has other nodes, so its end takes longer
        self.nested = self.path / "nested"  # another wrapper runs inside this one
        self.registered = self.path / "registered"  # a rank was seen, or a warning said why not

    def write_plan(self, plan: JobPlan) -> None:
        self._plan.write_bytes(msgspec.json.encode(plan))
        owner = self.path / "owner"  # for the agents, which read no JSON
        owner.unlink(missing_ok=True)
        owner.symlink_to(str(plan.owner))

    def read_plan(self) -> JobPlan:
        return msgspec.json.decode(self._plan.read_bytes(), type=JobPlan)

    def is_gone(self) -> bool:
        """Return whether the folder has been removed or emptied."""
        return not self._plan.exists()

    def claim(self) -> tuple[int, ...]:
        """Lock the folder as in use. Return the descriptors to keep open while it is."""
        try:
            descriptor = os.open(self._plan, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError:
            return ()
        return (descriptor,)

    def is_claimed(self) -> bool:
        """Return whether the folder is this user's, and one of hangwatch's processes uses it."""
        try:
            with open(self._plan, "rb", opener=_open_safely) as file:
                if {os.fstat(file.fileno()).st_uid, self.path.lstat().st_uid} == {os.getuid()}:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    def remove_abandoned_siblings(self) -> None:
        """Remove this user's other run folders that no process uses.

        They are left behind when Slurm ends a node daemon with SIGKILL.
        """
        for plan in self.path.parent.glob(f"hangwatch-{os.getuid()}-*/{self._plan.name}"):
            with contextlib.suppress(OSError), open(plan, "rb", opener=_open_safely) as file:
                found = os.fstat(file.fileno())
                if found.st_uid == os.getuid() and time.time() - found.st_mtime > _UNCLAIMED_S:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(plan.parent)


def claimed(root: str) -> Iterator[tuple[RunDir, JobPlan]]:
    """Yield the run folder and the plan of each of this user's running jobs under `root`."""
    for path in Path(root).glob(f"hangwatch-{os.getuid()}-*"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if (run_dir := RunDir(path)).is_claimed():
                yield run_dir, run_dir.read_plan()


def journal_owners(run_dir: Path) -> set[int]:
    """Return the pids of the processes that have a journal in the folder, alive or not."""
    with contextlib.suppress(OSError):
        pids = (path.name.partition("-")[0] for path in run_dir.glob("*.journal"))
        return set(map(int, filter(str.isdecimal, pids)))
    return set()


def _open_safely(path: str, flags: int) -> int:
    """Open a file without blocking on a pipe or following a link that another user put there."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def mark(path: Path) -> None:
    """Create an empty marker file, if the disk allows it."""
    with contextlib.suppress(OSError):
        path.touch(0o600)


def discard(path: Path) -> None:
    """Remove a file, ignoring errors such as a disk that has become read-only."""
    with contextlib.suppress(OSError):
        path.unlink()


def run_helper(name: str, run: Callable[[RunDir], None]) -> None:
    """Run a relay or a coordinator in the run folder that the command line names, then exit.

    An exception becomes one line on stderr and status 1. Its traceback goes to the debug log.
    """
    # The wrapper imports this module too, and starts faster without these.
    import logging
    import traceback

    log = logging.getLogger(__name__)
    logs.silence()
    # The owner's mask keeps the job's signals away, but a crash should still show as one.
    crashes = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, crashes)
    run_dir, status, hint = RunDir(sys.argv[1]), 0, "rerun with --debug to log the traceback"
    try:
        plan = run_dir.read_plan()
        logs.start(name, plan)
        if plan.settings.debug:
            hint = f"the traceback is in {logs.log_path(name, plan)}"
        run(run_dir)
        log.info("the %s has finished", name)
    except Exception as error:
        log.exception("the %s failed", name)
        last = traceback.extract_tb(error.__traceback__)[-1]
        if not run_dir.is_gone():  # The owner reports a folder that was removed.
            say(f"the {name} failed at {Path(last.filename).name}:{last.lineno}: {error!r}; {hint}")
        status = 1
    logs.flush()
    os._exit(status)  # A normal exit could wait for a thread that is stuck on a dead mount or pipe.
