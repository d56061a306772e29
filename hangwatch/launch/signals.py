"""Forwards a signal from the wrapper to the command, unless the command has received it too.

The command stays in the wrapper's process group, so Ctrl-C and `kill -- -PGID` reach it directly. A
second copy could cut its clean-up short. The receiver of a signal cannot tell whether it was sent
to a whole group, so the wrapper keeps a witness: an idle process in the group that blocks these
signals. If the signal is pending there, it went to the group.
"""

import contextlib
import os
import signal
import time
from collections.abc import Collection

from hangwatch.launch.spawning import IdleProcess
from hangwatch.probes import procfs
from hangwatch.runtime import logs, words

ENDING = frozenset((signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM))
# A shell must see the wrapper itself stop, so the signals of job control keep their usual effect.
_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
FORWARDED = frozenset(signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGCHLD})
_SPREAD_S = 0.05  # Slurm and systemd signal a job's processes one after the other
_SI_KERNEL = 0x80
_POLL_S = 0.05

_log = logs.LazyLogger(__name__)


def describe(info: signal.struct_siginfo) -> str:
    return f"{words.signal_name(info.si_signo)} from pid {info.si_pid}"


def ending() -> set[int]:
    """Return the signals that tell the job to stop, except those that are ignored, as under nohup.

    They must be left out here because the kernel queues a blocked signal even if it is ignored.
    """
    return {number for number in ENDING if signal.getsignal(number) != signal.SIG_IGN}


def take(numbers: Collection[int], timeout_s: float | None) -> signal.struct_siginfo | None:
    """Wait for one of these signals, which must be blocked. Return None if the time runs out."""
    if timeout_s is None:
        return signal.sigwaitinfo(numbers)
    # Python's sigtimedwait returns a bogus signal if the process is suspended past its timeout.
    give_up_at = time.monotonic() + timeout_s
    while (info := signal.sigtimedwait(numbers, 0)) is None and time.monotonic() < give_up_at:
        time.sleep(_POLL_S)
    return info


class SignalForwarder:
    """Forwards signals. Block them before creating this, so that the witness inherits the mask."""

    def __init__(self) -> None:
        self._witness: IdleProcess | None = None
        self._replace_witness()

    def _replace_witness(self) -> None:
        self.stop()
        with contextlib.suppress(OSError):
            self._witness = IdleProcess(["cat"], own_session=False)

    def stop(self) -> None:
        if self._witness is not None:
            self._witness.stop()
            self._witness = None

    def forward(self, info: signal.struct_siginfo, command: int) -> None:
        """Send the signal to the pid `command`, unless it has had its own copy."""
        if info.si_pid == os.getpid():
            return  # The wrapper's own write has failed, as with SIGPIPE on a closed stderr.
        with contextlib.suppress(OSError):
            shared = self._went_to_the_group(info)
            if not shared or os.getpgid(command) != os.getpgrp():
                os.kill(command, info.si_signo)
                _log.info("got %s, and passed it on to the command", describe(info))
            else:
                _log.info("got %s, as did the command's whole process group", describe(info))

    def _went_to_the_group(self, info: signal.struct_siginfo) -> bool:
        if self._witness is None:
            return info.si_code == _SI_KERNEL
        time.sleep(_SPREAD_S)
        seen = procfs.has_signal(self._witness.process.pid, "ShdPnd", info.si_signo)
        if seen:
            self._replace_witness()
            # Discard a second copy: `timeout` signals both its child and the group.
            signal.sigtimedwait([info.si_signo], 0)
        return seen
