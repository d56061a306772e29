"""What the command line, the environment and the threads' names say that a process is."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hangwatch.agent import identity, layout
from hangwatch.probes import procfs, spy

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_WITH_VALUE = ("-W", "-X")  # options of Python's
_BACKEND_THREADS = ("pt_gloo", "gloo_", "pt_nccl")


class Seat(NamedTuple):
    launch: tuple[str, ...]  # shared by the ranks of one job
    rank: int
    size: int


@dataclass(eq=False)
class Entry:
    """A live process. Its details are read when they are needed: most never are."""

    pid: int
    stat: procfs.Stat

    @cached_property
    def argv(self) -> list[str]:
        return procfs.read(self.pid, "cmdline").rstrip("\0").split("\0")

    @cached_property
    def environment(self) -> dict[str, str]:
        """Empty for another user's process."""
        return {name: value for name, value in procfs.environment(self.pid).items() if name}

    def number(self, *variables: str) -> int | None:
        values = (self.environment.get(name, "").strip() for name in variables)
        return next((int(v) for v in values if v.isdecimal() and len(v) < 9), None)

    @cached_property
    def python(self) -> bool:
        names = (os.path.basename(self.argv[0]), os.path.basename(link(self.pid, "exe")))
        return any(map(_PYTHON.fullmatch, names))

    @cached_property
    def program(self) -> str:
        """The script, the module after -m or the code after -c."""
        for before, word in zip(self.argv, self.argv[1:], strict=False):
            if word.startswith("-m") and len(word) > 2:
                return word[2:]
            if not word.startswith("-") and before not in _WITH_VALUE:
                return word
        return ""

    @property
    def launcher(self) -> bool:
        return self.python and os.path.basename(self.program) in identity.LAUNCHERS

    @property
    def ours(self) -> bool:
        """One of hangwatch's own processes."""
        wrapper = self.python and os.path.basename(self.program) == "hangwatch"
        return wrapper or layout.HELPER_VARIABLE in self.environment

    @property
    def script(self) -> bool:
        """Whether it could be a rank."""
        return self.python and not (self.launcher or self.ours or self.housekeeper)

    @property
    def spawned(self) -> bool:
        return self.program.startswith(("from multiprocessing.", "from multiprocess."))

    @property
    def housekeeper(self) -> bool:
        return self.spawned and "resource_tracker" in self.program

    @property
    def watched(self) -> bool:
        return layout.SITE_VARIABLE in self.environment

    @cached_property
    def joined(self) -> bool:
        """Whether it has a process group. A fork inherits RANK, but not the backend's threads."""
        names = (procfs.read(self.pid, f"task/{tid}/comm") for tid in spy.thread_ids(self.pid))
        return any(name.startswith(_BACKEND_THREADS) for name in names)

    @cached_property
    def seat(self) -> Seat | None:
        for rank_variable, size_variable, keys in identity.SCHEMES:
            rank, size = self.number(rank_variable), self.number(size_variable)
            if rank_variable == "LOCAL_RANK" and self.number("NODE_RANK"):
                continue
            if rank is not None and size is not None and rank < size:
                values = (self.environment.get(name, "") for name in keys)
                return Seat((*values, str(size), link(self.pid, "ns/net")), rank, size)
        return None


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


class Table:
    """The node's live processes, but for this one."""

    def __init__(self) -> None:
        stats = ((pid, procfs.stat(pid)) for pid in procfs.all_pids() if pid != os.getpid())
        self.entries = {pid: Entry(pid, s) for pid, s in stats if s is not None and not s.dead}
        self._children: dict[int, list[Entry]] = {}
        for entry in sorted(self.entries.values(), key=lambda e: (e.stat.started, e.pid)):
            self._children.setdefault(entry.stat.parent, []).append(entry)

    def children(self, entry: Entry) -> list[Entry]:
        """In the order in which they started."""
        return self._children.get(entry.pid, [])

    def descendants(self, entry: Entry) -> list[Entry]:
        found = [entry]
        for parent in found:
            found += self.children(parent)
        return found[1:]

    def ancestors(self, entry: Entry) -> list[Entry]:
        """The nearest first."""
        found = [entry]
        while (parent := self.entries.get(found[-1].stat.parent)) and parent not in found:
            found.append(parent)
        return found[1:]
