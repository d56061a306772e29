"""Protects a living rank's journal from being truncated, which would kill the rank with SIGBUS.

The journal is replaced by an empty file of the same name, so nothing can reach it by its path. The
rank still holds a descriptor for it, through which a restarted relay finds it again. When the rank
has ended, the relay copies the content back.
"""

from pathlib import Path

from hangwatch.agent.journal import replace_file
from hangwatch.probes import procfs


def pid_of(path: Path) -> int:
    """Return the pid in a journal's file name. Raise ValueError if there is none."""
    return int(path.name.partition("-")[0])


def _descriptor_path(path: Path, suffix: str) -> Path | None:
    pid = pid_of(path)
    for descriptor, target in procfs.open_files(pid).items():
        if target.endswith(f"/{path.name}{suffix}"):
            return Path(f"/proc/{pid}/fd/{descriptor}")
    return None


def locate(path: Path) -> Path:
    """Return a path that opens the real journal, whether it has been hidden or not."""
    return _descriptor_path(path, " (deleted)") or path


def hide(path: Path) -> None:
    """Replace the journal with an empty file, provided that `locate` could find it afterwards."""
    if _descriptor_path(path, ""):
        replace_file(str(path), b"")
