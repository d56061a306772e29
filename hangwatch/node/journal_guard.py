"""Takes a live rank's journal out of reach: were the file truncated, the rank would die of SIGBUS.

An empty file keeps the name. The rank's mapping holds a descriptor, through which a relay that has
been restarted finds the journal again. Once the rank has ended, the content goes back.
"""

from pathlib import Path

from hangwatch.agent.journal import replace_file
from hangwatch.probes import procfs


def pid_of(path: Path) -> int:
    """Raises ValueError where the name is no journal's."""
    return int(path.name.partition("-")[0])


def _held(path: Path, suffix: str) -> Path | None:
    pid = pid_of(path)
    for descriptor, target in procfs.open_files(pid).items():
        if target.endswith(f"/{path.name}{suffix}"):
            return Path(f"/proc/{pid}/fd/{descriptor}")
    return None


def locate(path: Path) -> Path:
    return _held(path, " (deleted)") or path


def hide(path: Path) -> None:
    """Only if it could be found again."""
    if _held(path, ""):
        replace_file(str(path), b"")
