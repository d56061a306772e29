"""Clears up after a wrapper or a keeper that was killed outright, once the job has ended.

Until then it is a shell that sleeps on a pipe, whose end tells it of the owner's death.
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
from hangwatch.launch.spawning import Bystander
from hangwatch.probes import procfs
from hangwatch.runtime.rundir import journal_owners

_AWAIT = 'while read -r line; do pids=$line; done; exec "$@" "$pids"'
_POLL_S = 0.25
_FAREWELL_S = 30.0  # for helpers that still have a report to write, or other nodes to see off
_LONE_FAREWELL_S = 1.0


class Cleanup(Bystander):
    def __init__(self, leftovers: Iterable[Path]) -> None:
        """The job has not ended while the owner of a journal in the first leftover lives."""
        command = helper_command(__name__, *(str(path.absolute()) for path in leftovers))
        super().__init__(["/bin/sh", "-c", _AWAIT, "sh", *command], own_session=True)

    def tell(self, command: int, helpers: Iterable[int] = ()) -> None:
        """The last word counts. `command` is 0 where there is none."""
        self.write(" ".join(f"{pid}:{_birth(pid)}" for pid in (command, *helpers)))


def _birth(pid: int) -> int | None:
    """With it, a pid that has been reused is not taken for the process that had it."""
    found = procfs.stat(pid)
    return None if found is None or found.dead else found.started


def _living(names: list[str]) -> list[int]:
    pairs = (name.partition(":") for name in names)
    return [int(pid) for pid, _, born in pairs if born != "None" and born == str(_birth(int(pid)))]


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def main() -> None:
    leftovers, names = [Path(word) for word in sys.argv[1:-1]], sys.argv[-1].split()
    command, helpers = names[:1], names[1:]
    while _living(command) or any(map(procfs.alive, journal_owners(leftovers[0]))):
        time.sleep(_POLL_S)
    _send(_living(helpers), signal.SIGCONT)
    # Neither helper can say anything without the other.
    give_up_at = time.monotonic() + _FAREWELL_S
    while (left := _living(helpers)) and time.monotonic() < give_up_at:
        if len(left) == 1:
            give_up_at = min(give_up_at, time.monotonic() + _LONE_FAREWELL_S)
        time.sleep(_POLL_S)
    _send(left, signal.SIGKILL)
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()
