"""Finds a process's cgroups and reads their files, in version 1, version 2 or a mix of both."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from hangwatch.probes import procfs

ROOT = Path("/sys/fs/cgroup")
PROC = Path("/proc")


def folders(pid: int, controller: str) -> list[Path]:
    """Return the process's own folder for a controller, and then those above it.

    A container may see only the end of its path, as the root. Missing folders are left out.
    """
    found: list[Path] = []
    for line in procfs.read(pid, "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        roots = [ROOT / controller] if controller in controllers.split(",") else []
        path = PurePosixPath(name.lstrip("/"))
        for root in roots if controllers else [ROOT / "unified", ROOT]:
            found += (root / part for part in (path, *path.parents) if ".." not in part.parts)
    return [folder for folder in found if folder.is_dir()]


def read(path: Path) -> list[str]:
    """Return the words of a file, or none if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").split()
    except OSError:
        return []


def number(path: Path) -> int | None:
    """Return the number that a file begins with. "max" and -1, which mean no limit, are None."""
    words = read(path)
    return int(words[0]) if words and words[0].isdecimal() else None


def counters(path: Path) -> dict[str, int]:
    """Return the counters of a file that has a name and a number on each line."""
    words = read(path)
    return {k: int(v) for k, v in zip(words[::2], words[1::2], strict=False) if v.isdecimal()}


def files(among: Iterable[Path], *names: str) -> list[Path]:
    """Return the files with these names that the folders have."""
    return [folder / name for folder in among for name in names if (folder / name).exists()]
