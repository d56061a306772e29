"""Detects a rank's death and finds its exit status, although the relay is not its parent."""

import fcntl
import os
import select
import struct
import time

from hangwatch.probes import procfs

# Since Linux 6.15, the holder of a pidfd can read the exit status even after the process was
# reaped.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3


class Lifetime:
    """Whether one process is alive, and if not, when and how it died."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.died_at: float | None = None
        self.status: int | None = None  # negative for a signal, as in `subprocess`
        self.descriptor: int | None = None  # a pidfd, which becomes readable when the process dies
        found = procfs.stat(pid)
        self._started = found.started if found else None
        try:
            self.descriptor = os.pidfd_open(pid)
        except (AttributeError, OSError):
            self.descriptor = None
        self.check()

    def poll(self) -> None:
        """Update the state cheaply: skip /proc if the pidfd shows that the process is alive."""
        if self.descriptor is not None:
            death = select.poll()
            death.register(self.descriptor, select.POLLIN)
            if not death.poll(0):
                return
        self.check()

    def check(self) -> procfs.Stat | None:
        """Return the process's state from /proc. If it has died, record that and return None."""
        if self.died_at is not None:
            return None
        found = procfs.stat(self.pid)
        if found is not None and found.started != self._started:
            found = None  # The pid has been reused.
        if found is not None and not found.dead:
            return found
        self.died_at = time.monotonic()
        wait_status = self._kept_status()
        # A zombie's status also reads 0 when the kernel hides it, so 0 is taken as unknown.
        if wait_status is None and found is not None and found.wait_status:
            wait_status = found.wait_status
        if wait_status is not None:
            self.status = os.waitstatus_to_exitcode(wait_status)
        self.close()
        return None

    def _kept_status(self) -> int | None:
        """Return the wait status that the kernel keeps with the pidfd, if it does."""
        if self.descriptor is None:
            return None
        info = bytearray(struct.pack("=Q56x", _PIDFD_INFO_EXIT))
        try:
            fcntl.ioctl(self.descriptor, _PIDFD_GET_INFO, info)
        except OSError:
            return None
        mask, wait_status = struct.unpack("=Q52xi", info)
        return int(wait_status) if mask & _PIDFD_INFO_EXIT else None

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
