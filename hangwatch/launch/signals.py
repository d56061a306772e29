"""Passes a signal on to the command, unless the command has had it already.

The command stays in the wrapper's process group, so Ctrl-C and `kill -- -PGID` reach it directly,
and a second copy could cut short its own clean-up. A signal does not tell whether it was sent to
a group. A witness does: an idle member of the group, on which a blocked signal stays pending.
"""

import contextlib
import os
import signal
import time
from collections.abc import Collection

from hangwatch.launch.spawning import Bystander
from hangwatch.probes import procfs
from hangwatch.runtime import logs, words

ENDING = frozenset((signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM))
FORWARDED = ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU}
_SPREAD_S = 0.05  # Slurm and systemd signal a job's processes one after the other
_SI_KERNEL = 0x80
_POLL_S = 0.05

_log = logs.LazyLogger(__name__)


def describe(info: signal.struct_siginfo) -> str:
    return f"{words.signal_name(info.si_signo)} from pid {info.si_pid}"


def ending() -> set[int]:
    """Less those that are ignored, as under nohup: a blocked signal arrives all the same."""
    return {number for number in ENDING if signal.getsignal(number) != signal.SIG_IGN}


def take(numbers: Collection[int], limit_s: float | None) -> signal.struct_siginfo | None:
    """The next of these blocked signals, or None if none comes in time."""
    if limit_s is None:
        return signal.sigwaitinfo(numbers)
    # Python's sigtimedwait makes a signal up if the process was suspended past the limit.
    give_up_at = time.monotonic() + limit_s
    while (info := signal.sigtimedwait(numbers, 0)) is None and time.monotonic() < give_up_at:
        time.sleep(_POLL_S)
    return info


class Forwarder:
    """The caller must have blocked the signals: the witness inherits that."""

    def __init__(self) -> None:
        self._witness: Bystander | None = None
        self._summon()

    def _summon(self) -> None:
        self.dismiss()
        with contextlib.suppress(OSError):
            self._witness = Bystander(["cat"], own_session=False)

    def dismiss(self) -> None:
        if self._witness is not None:
            self._witness.dismiss()
            self._witness = None

    def forward(self, info: signal.struct_siginfo, command: int) -> None:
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
            self._summon()
            # A copy that came meanwhile, as `timeout` sends one, is the same request.
            signal.sigtimedwait([info.si_signo], 0)
        return seen
