"""Lets the group of `--report-group` read a job's reports, which are otherwise private."""

import grp
import os
import stat
from collections.abc import Callable
from pathlib import Path


class GroupAccess:
    """Opens files and folders to one group. The first failure is passed to `complain`."""

    def __init__(self, group: str | None, complain: Callable[[str], None]) -> None:
        self._group = group
        self._complain: Callable[[str], None] | None = complain

    def open_file(self, descriptor: int) -> None:
        """Let the group read this file."""
        self._grant(descriptor, stat.S_IRGRP)

    def make_folder(self, folder: Path) -> None:
        """Create a folder and its parents, and let the group into those that are new.

        One that exists is left as it is, since it may be the user's home.
        """
        new = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in new:
            self._grant(path, stat.S_IRGRP | stat.S_IXGRP)

    def _grant(self, target: int | Path, bits: int) -> None:
        if self._group is None:
            return
        try:
            gid = int(self._group) if self._group.isdecimal() else grp.getgrnam(self._group).gr_gid
            found = os.stat(target)
            if found.st_gid != gid:
                os.chown(target, -1, gid)
            # A needless change by somebody outside the group would clear a folder's setgid bit.
            if found.st_mode & bits != bits:
                os.chmod(target, stat.S_IMODE(found.st_mode) | bits)
        except (KeyError, OverflowError):
            self._fail("there is no such group; correct --report-group")
        except OSError as error:
            self._fail(f"{error.strerror}; join it, or use a setgid folder of that group")

    def _fail(self, cause: str) -> None:
        complain, self._complain = self._complain, None
        if complain is not None:
            complain(f"the group {self._group} cannot read the reports: {cause}")


PRIVATE = GroupAccess(None, lambda _: None)
