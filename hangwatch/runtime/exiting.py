"""Ends one of hangwatch's commands in the way that the job's command ended."""

import contextlib
import os
import resource
import signal
import sys
from typing import NoReturn

from hangwatch.runtime import logs

_PR_SET_DUMPABLE = 4


def shell_status(status: int) -> int:
    """Return a status as a shell shows it. A negative one is a signal, as in `subprocess`."""
    return status if status >= 0 else 128 - status


def exit_with(status: int) -> NoReturn:
    """Exit with this status, or die of the signal that a negative one stands for.

    A shell tells the two apart: after Ctrl-C, it leaves a loop only if its child died of SIGINT.
    """
    if status < 0:
        logs.flush()
        _forbid_core_dump()
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no action to set.
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # The first process of a container lives on, since the kernel drops its signals to itself.
    sys.exit(shell_status(status))


def _forbid_core_dump() -> None:
    """Keep this process from leaving a core file, which could overwrite the job's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The limit does not apply where the kernel pipes core dumps to a program.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
