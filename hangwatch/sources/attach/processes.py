"""Lists this node's processes, and tells launchers, ranks and helpers apart.

No agent runs in them, so it goes by command lines, environments and the names of threads.
"""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hangwatch.agent import identity, layout
from hangwatch.probes import procfs

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_WITH_VALUE = ("-W", "-X")  # Python's options that take the next word as their value
_BACKEND_THREADS = ("pt_gloo", "gloo_", "pt_nccl")


class RankVariables(NamedTuple):
    """What the variables that a launcher has set say about a process."""

    launch: tuple[str, ...]  # These values are the same in all ranks of one job.
    rank: int
    size: int


@dataclass(eq=False)
class LocalProcess:
    """A live process. Its details are read on first use, since most are never needed."""

    pid: int
    stat: procfs.Stat

    @cached_property
    def argv(self) -> list[str]:
        return procfs.read(self.pid, "cmdline").rstrip("\0").split("\0")

    @cached_property
    def environment(self) -> dict[str, str]:
        """The variables that it started with. Empty for another user's process."""
        return {name: value for name, value in procfs.environment(self.pid).items() if name}

    def int_variable(self, *variables: str) -> int | None:
        """Return the value of the first of these variables that holds a number."""
        values = (self.environment.get(name, "").strip() for name in variables)
        return next((int(v) for v in values if v.isdecimal() and len(v) < 9), None)

    @cached_property
    def is_python(self) -> bool:
        names = (os.path.basename(self.argv[0]), os.path.basename(read_link(self.pid, "exe")))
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
    def is_launcher(self) -> bool:
        return self.is_python and os.path.basename(self.program) in identity.LAUNCHERS

    @property
    def is_hangwatch(self) -> bool:
        """Whether it is hangwatch's own wrapper or one of its helpers."""
        wrapper = self.is_python and os.path.basename(self.program) == "hangwatch"
        return wrapper or layout.HELPER_VARIABLE in self.environment

    @property
    def is_script(self) -> bool:
        """Whether it runs the user's Python code, and so could be a rank."""
        return self.is_python and not (
            self.is_launcher or self.is_hangwatch or self.is_resource_tracker
        )

    @property
    def is_spawned(self) -> bool:
        """Whether multiprocessing started it as a new interpreter."""
        return self.program.startswith(("from multiprocessing.", "from multiprocess."))

    @property
    def is_resource_tracker(self) -> bool:
        return self.is_spawned and "resource_tracker" in self.program

    @property
    def is_watched(self) -> bool:
        """Whether it runs under hangwatch."""
        return layout.SITE_VARIABLE in self.environment

    @cached_property
    def has_process_group(self) -> bool:
        """Whether it runs the threads of a torch.distributed backend.

        This tells a rank from its forked workers, which inherit RANK but not those threads.
        """
        names = (procfs.read(self.pid, f"task/{tid}/comm") for tid in procfs.thread_ids(self.pid))
        return any(name.startswith(_BACKEND_THREADS) for name in names)

    @cached_property
    def rank_variables(self) -> RankVariables | None:
        """Its rank and world size, by the first launcher's variables that it has."""
        for rank_variable, size_variable, keys in identity.RANK_VARIABLES:
            rank, size = self.int_variable(rank_variable), self.int_variable(size_variable)
            if rank_variable == "LOCAL_RANK" and self.int_variable("NODE_RANK"):
                continue
            if rank is not None and size is not None and rank < size:
                values = (self.environment.get(name, "") for name in keys)
                return RankVariables(
                    (*values, str(size), read_link(self.pid, "ns/net")), rank, size
                )
        return None


def read_link(pid: int, name: str) -> str:
    """Return the target of the link /proc/PID/NAME, or an empty string."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


class ProcessTable:
    """All live processes of the node except this one, as a tree."""

    def __init__(self) -> None:
        stats = ((pid, procfs.stat(pid)) for pid in procfs.all_pids() if pid != os.getpid())
        self.by_pid = {
            pid: LocalProcess(pid, s) for pid, s in stats if s is not None and not s.dead
        }
        self._children: dict[int, list[LocalProcess]] = {}
        for process in sorted(self.by_pid.values(), key=lambda e: (e.stat.started, e.pid)):
            self._children.setdefault(process.stat.parent, []).append(process)

    def children(self, process: LocalProcess) -> list[LocalProcess]:
        """Return its children, in the order in which they started."""
        return self._children.get(process.pid, [])

    def descendants(self, process: LocalProcess) -> list[LocalProcess]:
        found = [process]
        for parent in found:
            found += self.children(parent)
        return found[1:]

    def ancestors(self, process: LocalProcess) -> list[LocalProcess]:
        """Return its ancestors, the nearest first."""
        found = [process]
        while (parent := self.by_pid.get(found[-1].stat.parent)) and parent not in found:
            found.append(parent)
        return found[1:]
