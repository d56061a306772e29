"""Removes what a wrapper or a node daemon leaves behind if it is killed with SIGKILL.

The cleanup process begins as a shell that sleeps on a pipe, which costs almost nothing. The pipe
closes when the owner dies. Only then does the shell start Python, to run `main`.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from hangwatch.agent.discovery import helper_command
from hangwatch.launch.spawning import IdleProcess
from hangwatch.probes import procfs
from hangwatch.runtime.rundir import journal_owners

_WAIT_FOR_OWNER = 'while read -r line; do pids=$line; done; exec "$@" "$pids"'
_POLL_S = 0.25
_EXIT_TIMEOUT_S = 30.0  # Helpers may have a report to write, or other nodes to notify.
_LONE_EXIT_TIMEOUT_S = 1.0


class CleanupProcess(IdleProcess):
    """The owner's handle on its cleanup process. An owner that ends normally stops it."""

    def __init__(self, leftovers: Iterable[Path]) -> None:
        """Start the process. `leftovers` are the files and folders that it will remove.

        If the first is a run folder, the job counts as running while any rank with a journal there
        is alive.
        """
        command = helper_command(__name__, *(str(path.absolute()) for path in leftovers))
        super().__init__(["/bin/sh", "-c", _WAIT_FOR_OWNER, "sh", *command], own_session=True)

    def wait_for(self, command: int, helpers: Iterable[int] = ()) -> None:
        """Name the pids to wait for, replacing any named before. `command` is 0 for none."""
        self.write(" ".join(f"{pid}:{_start_time(pid)}" for pid in (command, *helpers)))


def _start_time(pid: int) -> int | None:
    """Return when a live process started, which tells it from a later one with the same pid."""
    found = procfs.stat(pid)
    return None if found is None or found.dead else found.started


def _still_running(names: list[str]) -> list[int]:
    """Return the pids of those processes, each written as `PID:START_TIME`, that still run."""
    pairs = (name.partition(":") for name in names)
    return [
        int(pid)
        for pid, _, started in pairs
        if started != "None" and started == str(_start_time(int(pid)))
    ]


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def main() -> None:
    """Wait for the job to end, give the helpers time to finish, then remove the leftovers."""
    leftovers, names = [Path(word) for word in sys.argv[1:-1]], sys.argv[-1].split()
    command, helpers = names[:1], names[1:]
    while _still_running(command) or any(map(procfs.alive, journal_owners(leftovers[0]))):
        time.sleep(_POLL_S)
    _send(_still_running(helpers), signal.SIGCONT)
    # A report needs both helpers, so the last one left is not waited for long.
    give_up_at = time.monotonic() + _EXIT_TIMEOUT_S
    while (left := _still_running(helpers)) and time.monotonic() < give_up_at:
        if len(left) == 1:
            give_up_at = min(give_up_at, time.monotonic() + _LONE_EXIT_TIMEOUT_S)
        time.sleep(_POLL_S)
    _send(left, signal.SIGKILL)
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()
