"""Starts the user's command as a shell would, and the small idle processes that go with it."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Sequence

from hangwatch.agent.discovery import helper_environment
from hangwatch.runtime.errors import EXIT_CANNOT_RUN, EXIT_NOT_FOUND, HangwatchError


def spawn(command: Sequence[str], environment: dict[str, str], mask: Iterable[int]) -> int:
    """Start the command with the given signal mask, and return its pid.

    It inherits the descriptors that the wrapper was given, but not Python's habit of ignoring
    SIGPIPE and SIGXFSZ.
    """
    name = command[0]
    try:
        return os.posix_spawnp(
            name,
            list(command),
            environment,
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None)
        path = shutil.which(name)
        if number == errno.ENOEXEC and path is not None:
            return spawn(["/bin/sh", path, *command[1:]], environment, mask)
        raise failure(name, number) from None


class IdleProcess:
    """A child that waits on a pipe from this process, and so notices however this process dies."""

    def __init__(self, command: Sequence[str], own_session: bool) -> None:
        """Start the child, or raise OSError."""
        source, self._sink = os.pipe()
        try:
            self.process = subprocess.Popen(
                command,
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=helper_environment(),
                start_new_session=own_session,
            )
            os.set_blocking(self._sink, False)
            # Have the kernel send SIGCONT when the pipe closes, in case the child is stopped.
            with contextlib.suppress(OSError):
                fcntl.fcntl(source, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(source, fcntl.F_SETOWN, self.process.pid)
                fcntl.fcntl(source, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            os.close(self._sink)
            raise
        finally:
            os.close(source)

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._sink, f"{line}\n".encode())

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._sink)


def failure(name: str, number: int | None) -> HangwatchError:
    """Return the error, with a shell's exit status, for a program that failed with this errno."""
    if number in (None, errno.ENOENT) and shutil.which(name) is None:
        remedy = "check its spelling, and activate the environment that holds it"
        return HangwatchError(f"{name}: command not found; {remedy}", EXIT_NOT_FOUND)
    remedy = "check its permissions and its #! line, or name its interpreter before it"
    cause = os.strerror(number or errno.EINVAL)
    return HangwatchError(f"cannot run {name}: {cause}; {remedy}", EXIT_CANNOT_RUN)
