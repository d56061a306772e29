"""Works out which rank each clue is about, and how many ranks the job has.

A log numbers its processes in several ways: by task, by local rank, by pid and within a group. Such
a number becomes a rank only where other lines show how the two go together.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from hangwatch.model.logs import DEFAULT_GROUP, Clue
from hangwatch.sources.logs.runs import Entry

T = TypeVar("T")

_STARTS_RANKS = ("torchrun", "deepspeed")


def resolve(entries: Sequence[Entry]) -> int:
    """Fill in the clues' ranks and hosts, and return the least size that the job can have."""
    for clue, who in entries:
        if clue.group == DEFAULT_GROUP and clue.rank is None:
            clue.rank = clue.group_rank
        clue.pid = clue.pid or who.pid
    _by_local_rank(entries)
    _by_pid(entries)
    _by_task(entries)
    clues = [clue for clue, _ in entries]
    _by_repetition(clues)
    size = max(
        _torchruns_processes(entries),
        len({who for _, who in entries if who.local is not None and who.pid is None}),
        *(clue.size or 0 for clue in clues),
        *(clue.rank + 1 for clue in clues if clue.rank is not None),
        0,
    )
    _by_group_rank(clues, size)
    _by_local_rank(entries)
    hosts: dict[int, set[str]] = defaultdict(set)
    for clue, who in entries:
        clue.host = clue.host or who.host
        if clue.rank is not None and clue.host and clue.kind not in ("outside", "node"):
            hosts[clue.rank].add(clue.host)
    for clue in clues:
        if clue.rank is not None and not clue.host:
            clue.host = min(hosts[clue.rank], key=len, default="")
    return size


def _is_torchruns(clue: Clue) -> bool:
    """Return whether this is torchrun's word on one of its processes."""
    return clue.launcher == "torchrun" and bool(clue.pid)


def _torchruns_processes(entries: Sequence[Entry]) -> int:
    """Count the pids that torchrun mentions. A line that has lost its label is of no new node."""
    pids = {(who.node, c.pid) for c, who in entries if _is_torchruns(c)}
    return len({(node, pid) for node, pid in pids if node.host or node.task is not None} or pids)


def _only(values: set[T]) -> T | None:
    return next(iter(values)) if len(values) == 1 else None


def _by_local_rank(entries: Sequence[Entry]) -> None:
    """The ranks of a node are consecutive, so one known rank gives all the others.

    A pid that torchrun's summary lacks is another node's, in a log whose lines have no labels.
    """
    summarised = {who.node for clue, who in entries if _is_torchruns(clue) and clue.host}
    offsets: dict[Hashable, set[int]] = defaultdict(set)
    for clue, who in entries:
        if clue.rank is not None and who.local is not None:
            offsets[who.node].add(clue.rank - who.local)
    for clue, who in entries:
        if _is_torchruns(clue) and who.node in summarised:
            continue
        offset = _only(offsets[who.node])
        if clue.rank is None and who.local is not None and offset is not None and offset >= 0:
            clue.rank = offset + who.local


def _by_pid(entries: Sequence[Entry]) -> None:
    """A pid gives a rank if only one rank has it, on its node or else in the whole log."""
    ranks: dict[Hashable, set[int]] = defaultdict(set)
    for clue, who in entries:
        if clue.rank is not None and clue.pid is not None:
            ranks[who.node, clue.pid].add(clue.rank)
            ranks[clue.host or who.host, clue.pid].add(clue.rank)
    for clue, who in entries:
        if clue.rank is None and clue.pid is not None:
            on_host = ranks[clue.host or who.host, clue.pid]
            clue.rank = _only(on_host or ranks[who.node, clue.pid])


def _by_task(entries: Sequence[Entry]) -> None:
    """A task of srun or mpirun is a rank, unless it runs a launcher or some line says otherwise."""
    tasks = [(clue, who.task) for clue, who in entries if who.task is not None]
    if any(clue.launcher in _STARTS_RANKS for clue, _ in entries):
        return
    if any(clue.rank not in (None, task) for clue, task in tasks):
        return
    # If the ranks' errors have no labels, then the job itself prints lines such as `3: ...`.
    if any(who.task is None and clue.kind in ("error", "timeout") for clue, who in entries):
        tasks = [(clue, task) for clue, task in tasks if clue.launcher]
    # A task that was killed outright may have been a launcher that had no time to say so.
    spoke = any(not clue.launcher for clue, _ in tasks)
    on_hosts = {(clue.host, task) for clue, task in tasks if clue.host}
    share_hosts = len(on_hosts) > len({host for host, _ in on_hosts})
    ranks = {clue.rank for clue, _ in entries if clue.rank is not None}
    numbers = {task for _, task in tasks}
    size = max((clue.size or 0 for clue, _ in entries), default=0)
    by_mpirun = any(clue.launcher == "mpirun" for clue, _ in tasks)
    as_many = bool(ranks) and ranks <= numbers and size <= len(numbers)
    if spoke or share_hosts or as_many or by_mpirun:
        for clue, task in tasks:
            if clue.kind not in ("outside", "node"):  # Slurm's own lines get a task's label too.
                clue.rank = task


def _by_repetition(clues: Sequence[Clue]) -> None:
    """As the watchdog aborts its rank, C++ prints its message once more, without the rank's tag."""
    said = [(c, (c.kind, c.group_rank, c.seq, c.op)) for c in clues if c.group_rank is not None]
    ranks = {what: clue.rank for clue, what in said if clue.rank is not None}
    # A line that was cut short has no call.
    ranks |= {(kind, number, None, ""): rank for (kind, number, *_), rank in ranks.items()}
    for clue, what in said:
        if clue.rank is None:
            clue.rank = ranks.get(what)


def _by_group_rank(clues: Sequence[Clue], size: int) -> None:
    """Before torch 2.2 a timeout has only the rank in its group, which may be the whole world.

    It is taken to be, if it holds more than half of the ranks and no number comes twice.
    """
    bare = [clue for clue in clues if clue.kind == "timeout" and clue.rank is None]
    numbers = [clue.group_rank or 0 for clue in bare]
    tagged = any(clue.kind == "timeout" and clue.rank is not None for clue in clues)
    if tagged or not bare or len(set(numbers)) < len(numbers):
        return
    if max(numbers) < size < 2 * max(max(numbers) + 1, 2):
        for clue in bare:
            clue.rank = clue.group_rank
