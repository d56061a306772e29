"""From any process of a job to its ranks on this node."""

import re
from dataclasses import dataclass, field

from hangwatch.probes import procfs, spy
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.attach.processes import Entry, Table

_SPAWN = "/torch/multiprocessing/spawn.py"
_SPY_WAIT_S = 20.0
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
_MPI_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_MAX_LOCAL = 4096
_GIVE = "give the pid of the job's launcher or of a rank"


@dataclass
class Job:
    ranks: dict[int, Entry]
    size: int
    gone: set[int] = field(default_factory=set)  # were started on this node, and are no more
    numbered: bool = True  # by the launcher, and not by the order in which they started


def find(pid: int) -> Job:
    table = Table()
    given = _entry(table, pid)
    top = _owner(table, given)
    inside = [e for e in (top, *table.descendants(top)) if _is_rank(table, e)]
    if not inside:
        raise HangwatchError(_why_none(table, given))
    jobs = {_job_of(table, entry): entry for entry in inside[::-1]}
    if len(jobs) > 1:
        pids = ", ".join(map(str, sorted(entry.pid for entry in jobs.values())[:6]))
        raise HangwatchError(f"{len(jobs)} jobs run under pid {pid}; give one of these: {pids}")
    first = inside[0]
    if spawned := _spawned(table, first):
        return spawned
    return _seated(table, first) if first.seat else _unseated(table, first)


def _entry(table: Table, pid: int) -> Entry:
    # Tools such as top show the ids of threads too.
    group = re.search(r"^Tgid:\s*(\d+)", procfs.read(pid, "status"), re.MULTILINE)
    if group is None:
        raise HangwatchError(f"no process has pid {pid} here; run attach on the job's node")
    if int(group[1]) not in table.entries:
        raise HangwatchError(f"process {pid} has exited; {_GIVE} that still runs")
    return table.entries[int(group[1])]


def _why_none(table: Table, given: Entry) -> str:
    family = (given, *table.descendants(given))
    if any(entry.stat.name == "srun" for entry in family):
        return (
            "srun's tasks are not its children; on a node of the job, give a pid "
            "that `scontrol listpids` shows"
        )
    if launcher := next((entry for entry in family if entry.launcher), None):
        return (
            f"the launcher (pid {launcher.pid}) runs no rank here; it may be starting, "
            "or waiting for other nodes, so check that all of them have started"
        )
    return f"pid {given.pid} ({given.stat.name}) runs no Python, nor do its children; {_GIVE}"


def _owner(table: Table, given: Entry) -> Entry:
    """The rank of which this is a worker or a helper, or else the process itself."""
    if any(_is_rank(table, entry) for entry in (given, *table.descendants(given))):
        return given
    for entry in [] if given.launcher else table.ancestors(given):
        # Any Python may stand above a stray process, as a notebook does above its terminals.
        related = given.python or entry.seat is not None or entry.joined
        if entry.launcher or (related and _is_rank(table, entry)):
            return entry
    return given


def _is_rank(table: Table, entry: Entry) -> bool:
    if not entry.script:
        return False
    if entry.joined:
        return True
    parent = next((e for e in table.ancestors(entry) if e.python), None)
    if parent is not None and parent.script and parent.seat == entry.seat:
        forked = entry.spawned or entry.argv == parent.argv
        if forked or entry.seat is not None or parent.joined:
            return False
    if entry.seat is not None and entry.number("LOCAL_RANK") is not None:
        return True
    # A command around a launcher has its node's RANK or its task's, if it has any.
    below = table.descendants(entry)
    return not any(e.launcher or (e.script and (e.seat != entry.seat or e.joined)) for e in below)


def _launcher(table: Table, rank: Entry) -> Entry | None:
    return next((entry for entry in table.ancestors(rank) if entry.launcher), None)


def _job_of(table: Table, rank: Entry) -> object:
    """Alike for the ranks of one job, and for a script and the scripts that it has started."""
    head = [rank, *(e for e in table.ancestors(rank) if _is_rank(table, e))][-1]
    if head.seat is not None:
        return head.seat.launch
    launcher = _launcher(table, head)
    return launcher.pid if launcher else head.stat.parent if head.joined else -head.pid


def _seated(table: Table, first: Entry) -> Job:
    assert first.seat is not None
    launch, _, size = first.seat
    launcher, near = _launcher(table, first), table.ancestors(first)

    def is_peer(entry: Entry) -> bool:
        if not entry.python or entry.seat is None or entry.seat.launch != launch:
            return False
        if launcher is not None and _launcher(table, entry) is not launcher:
            # A second launcher on this node, unless it is another job with the same port.
            return entry.number("GROUP_RANK") != first.number("GROUP_RANK")
        return any(launch[:-2]) or entry.stat.parent == first.stat.parent

    def distance(entry: Entry) -> int:
        return min((near.index(e) for e in table.ancestors(entry) if e in near), default=len(near))

    peers = [e for e in table.entries.values() if is_peer(e) and _is_rank(table, e)]
    ranks: dict[int, Entry] = {}
    for entry in sorted([first, *peers], key=lambda e: (e is not first, distance(e))):
        ranks.setdefault(entry.seat.rank if entry.seat else 0, entry)
    parent = table.entries.get(first.stat.parent)
    if 0 not in ranks and parent is not None and parent.script and parent.joined:
        ranks[0] = parent  # Lightning's first rank starts the others.
    return Job(dict(sorted(ranks.items())), size, _gone(table, first, ranks))


def _gone(table: Table, first: Entry, ranks: dict[int, Entry]) -> set[int]:
    assert first.seat is not None
    _, rank, size = first.seat
    local, count = first.number("LOCAL_RANK"), first.number(*_LOCAL_SIZES)
    if local is not None and count is not None:
        expected = range(max(0, rank - local), min(size, rank - local + count))
    elif first.number(*_MPI_LOCAL_SIZES) == size or (
        first.number("SLURM_STEP_NUM_NODES") == 1 and first.number("SLURM_STEP_NUM_TASKS") == size
    ):
        expected = range(size)
    else:
        return set()
    starter = _launcher(table, first) or table.entries.get(first.stat.parent)
    others = table.children(starter) if starter else []
    # One may have written over its environment, and one may be a shell that runs no Python yet.
    if any(e.script and e.seat is None and e not in ranks.values() for e in others):
        return set()
    return set(expected[:_MAX_LOCAL]) - set(ranks) - {e.seat.rank for e in others if e.seat}


def _unseated(table: Table, first: Entry) -> Job:
    """A script on its own, or ranks whose variables cannot be read."""
    below = [entry for entry in table.descendants(first) if _is_rank(table, entry)]
    if first.joined and (seated := next((e for e in below if e.seat and e.joined), None)):
        return _seated(table, seated)
    parent = table.entries.get(first.stat.parent)
    starter = _launcher(table, first) or (parent if first.joined else None)
    family = [starter, *table.descendants(starter)] if starter else []
    job = _job_of(table, first)
    found = [e for e in family if _is_rank(table, e) and _job_of(table, e) == job]
    found = [e for e in found if e.joined or not set(table.ancestors(e)) & set(found)] or [first]
    return Job(dict(enumerate(found)), len(found), numbered=len(found) == 1 and not first.joined)


def _spawned(table: Table, first: Entry) -> Job | None:
    """The ranks of `mp.spawn` have no variables of their own, so its frames must tell."""
    parent = table.entries.get(first.stat.parent)
    for starter in (first, *([parent] if parent and parent.script else [])):
        children = [entry for entry in table.children(starter) if entry.script]
        size = _spawn_numbers([starter], "nprocs").get(starter) if children else None
        if size is None:
            continue
        indexes = _spawn_numbers(children, "i")
        if ranks := {index: entry for entry, index in indexes.items()}:
            complete = len(ranks) == len(children)
            gone = set(range(min(size, _MAX_LOCAL))) - set(ranks) if complete else set()
            return Job(dict(sorted(ranks.items())), size, gone, numbered=False)
        return Job(dict(enumerate(children)), size, numbered=False)
    siblings = table.children(parent) if parent and first.joined and parent.script else []
    alike = [entry for entry in siblings if entry.joined and entry.seat == first.seat]
    return Job(dict(enumerate(alike)), len(alike), numbered=False) if alike[1:] else None


def _spawn_numbers(entries: list[Entry], name: str) -> dict[Entry, int]:
    dumps = spy.read([entry.pid for entry in entries], _SPY_WAIT_S, with_locals=True)
    functions = ("_wrap",) if name == "i" else ("start_processes",)
    return {
        entry: int(local.repr)
        for entry in entries
        for thread in dumps[entry.pid].threads
        for frame in thread.frames
        if frame.filename.endswith(_SPAWN) and frame.name in functions
        for local in frame.locals or ()
        if local.name == name and local.repr is not None and local.repr.isdecimal()
    }
