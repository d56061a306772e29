"""The probe of a host's free space, in /dev/shm and on its local disks."""

import contextlib
import os
import time
from collections.abc import Sequence

from hangwatch.model import Evidence, Unavailable
from hangwatch.model.host import SHARED_MEMORY, LowSpace
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.mounts import MountTable

_LOCAL = ("tmpfs", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/run/")
_MAX_MOUNTS = 16
_FULL_SHARE, _FULL_BYTES = 0.02, 2**28  # It is full if less than both of these is free.
_LITTLE_SHARED_MEMORY = 2**30


class SpaceProbe(Probe):
    """Returns `LowSpace` for what has filled up, and for what the job needs and has found full.

    It polls because a job that fails for lack of space often removes its files as it ends.
    """

    name = "space"
    interval_s = 2.0

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._mounts: list[str] = []
        self._needed: set[str] = set()
        self._sizes: dict[str, tuple[int, int]] = {}  # in all, and free
        self._had_room: set[str] = set()
        self._full_at: dict[str, float] = {}
        self._read_at = 0.0

    def start(self) -> None:
        table = MountTable(os.getpid())
        paths = (SHARED_MEMORY, os.environ.get("TMPDIR", "/tmp"), "/proc/self/cwd")
        needed = [mount for mount in map(table.holding, paths) if mount]
        others = (m for m in table.mounts.values() if not f"{m.point}/".startswith(_SYSTEM))
        by_device: dict[str, str] = {}
        for mount in (*needed, *sorted(others, key=lambda mount: len(mount.point))):
            # Even a local mount is reached through the folder above it.
            above = table.holding(os.path.dirname(mount.point))
            if mount.type in _LOCAL and mount.writable and not (above and above.remote):
                by_device.setdefault(mount.device, mount.point)
        self._mounts = list(by_device.values())[:_MAX_MOUNTS]
        self._needed = {mount.point for mount in needed}

    def poll(self, targets: Sequence[ProbeTarget]) -> None:
        self._read_at = time.monotonic()
        for point in self._mounts:
            with contextlib.suppress(OSError):
                found = os.statvfs(point)
                size, free = found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize
                self._sizes[point] = size, free
                no_bytes = free < min(_FULL_SHARE * size, _FULL_BYTES)
                if no_bytes or (found.f_files and not found.f_favail):
                    self._full_at[point] = self._read_at
                elif point not in self._full_at:
                    self._had_room.add(point)

    def collect(
        self, targets: Sequence[ProbeTarget], timeout_s: float
    ) -> list[Evidence] | Unavailable:
        self.poll(targets)
        if self._mounts and not self._sizes:
            return Unavailable(self.name, self.host, "no file system answers")
        found: list[Evidence] = []
        for point, (size, free) in self._sizes.items():
            full_at, filled = self._full_at.get(point), point in self._had_room
            if full_at is not None and (filled or point in self._needed):
                age_s = self._read_at - full_at or None
                found.append(
                    LowSpace(host=self.host, mount=point, size=size, filled=filled, age_s=age_s)
                )
            elif point == SHARED_MEMORY and size and free <= _LITTLE_SHARED_MEMORY:
                found.append(
                    LowSpace(host=self.host, mount=point, size=size, seen_full=False, free=free)
                )
        return found
