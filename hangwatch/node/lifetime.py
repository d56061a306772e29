"""Notices a rank's death, and learns its exit status although the rank is another's child."""

import fcntl
import os
import select
import struct
import time

from hangwatch.probes import procfs

# Linux 6.15 keeps the status for the holder of a pidfd, even once the process has been reaped.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3


class Lifetime:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.died_at: float | None = None
        self.status: int | None = None  # as subprocess gives it: negative for a signal
        self.descriptor: int | None = None  # readable on death
        found = procfs.stat(pid)
        self._started = found.started if found else None
        try:
            self.descriptor = os.pidfd_open(pid)
        except (AttributeError, OSError):
            self.descriptor = None
        self.check()

    def glance(self) -> None:
        """As `check`, but reads /proc only if the kernel does not vouch for the process."""
        if self.descriptor is not None:
            death = select.poll()
            death.register(self.descriptor, select.POLLIN)
            if not death.poll(0):
                return
        self.check()

    def check(self) -> procfs.Stat | None:
        """The state of a live process, or None."""
        if self.died_at is not None:
            return None
        found = procfs.stat(self.pid)
        if found is not None and found.started != self._started:
            found = None  # The pid has been reused.
        if found is not None and not found.dead:
            return found
        self.died_at = time.monotonic()
        wait_status = self._kept_status()
        # A zombie's status reads 0 also where it is hidden, so 0 tells nothing.
        if wait_status is None and found is not None and found.wait_status:
            wait_status = found.wait_status
        if wait_status is not None:
            self.status = os.waitstatus_to_exitcode(wait_status)
        self.close()
        return None

    def _kept_status(self) -> int | None:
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
