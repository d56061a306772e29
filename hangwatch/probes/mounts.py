"""Tells which mount holds a path, without touching a file system that could hang."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from hangwatch.probes import procfs

# The types whose files are served by another machine or by a process.
_REMOTE = re.compile(
    r"nfs4?|lustre|gpfs|fuse(blk)?(\..*)?|virtiofs|ceph|cifs|smb3|9p|beegfs|wekafs|panfs|afs|autofs"
)
_ESCAPE = re.compile(r"\\([0-7]{3})")
_MAX_LINKS = 40


class Mount(NamedTuple):
    """One line of /proc/PID/mountinfo."""

    point: str
    type: str
    device: str
    writable: bool

    @property
    def remote(self) -> bool:
        return _REMOTE.fullmatch(self.type) is not None


class MountTable:
    """The mounts that one process sees, by their mount points."""

    def __init__(self, pid: int) -> None:
        self._root = f"/proc/{pid}/root"
        self.mounts: dict[str, Mount] = {}  # A later mount on one point hides an earlier one.
        for line in procfs.read(pid, "mountinfo").splitlines():
            head, _, tail = line.partition(" - ")
            _, _, device, _, point, options, *_ = head.split(" ")
            point = _ESCAPE.sub(lambda code: chr(int(code[1], 8)), point)
            self.mounts[point] = Mount(point, tail.split(" ")[0], device, options.startswith("rw"))

    def holding(self, path: str) -> Mount | None:
        """Return the mount of an absolute path. Links are followed only on local file systems."""
        here, mount, links = PurePosixPath("/"), self.mounts.get("/"), 0
        parts = path.split("/")[::-1]
        while parts and links < _MAX_LINKS:
            part = parts.pop()
            here = here.parent if part == ".." else here / part
            mount = self._above(here)
            if mount is None or mount.remote or mount.point == str(here):
                continue
            try:
                target = os.readlink(f"{self._root}{here}")
            except (OSError, ValueError):
                continue
            here, links = PurePosixPath("/") if target.startswith("/") else here.parent, links + 1
            parts += target.split("/")[::-1]
        return mount

    def _above(self, path: PurePosixPath) -> Mount | None:
        return next(
            (self.mounts[p] for p in map(str, (path, *path.parents)) if p in self.mounts), None
        )
