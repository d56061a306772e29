"""Finds a job's ranks on this node, given the pid of any process of the job."""

import re
from dataclasses import dataclass, field

from hangwatch.probes import procfs, pyspy
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.attach.processes import LocalProcess, ProcessTable

_SPAWN = "/torch/multiprocessing/spawn.py"
_SPY_TIMEOUT_S = 20.0
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
_MPI_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_MAX_LOCAL = 4096
_REMEDY = "give the pid of the job's launcher or of a rank"


@dataclass
class LocalRanks:
    """The processes of one job's ranks on this node."""

    ranks: dict[int, LocalProcess]
    size: int  # of the world, over all nodes
    exited: set[int] = field(default_factory=set)  # ranks of this node that no longer run
    numbered: bool = True  # False if no launcher set the ranks' numbers, so they are inferred.


def find(pid: int) -> LocalRanks:
    """Return the ranks of the job to which `pid` belongs.

    The process may be a launcher, a shell around one, a rank or a rank's worker. Raise
    HangwatchError unless it leads to exactly one job.
    """
    table = ProcessTable()
    given = _look_up(table, pid)
    top = _owner(table, given)
    inside = [p for p in (top, *table.descendants(top)) if _is_rank(table, p)]
    if not inside:
        raise HangwatchError(_why_no_ranks(table, given))
    jobs = {_job_key(table, process): process for process in inside[::-1]}
    if len(jobs) > 1:
        pids = ", ".join(map(str, sorted(process.pid for process in jobs.values())[:6]))
        raise HangwatchError(f"{len(jobs)} jobs run under pid {pid}; give one of these: {pids}")
    first = inside[0]
    if spawned := _by_spawn_frames(table, first):
        return spawned
    return _by_variables(table, first) if first.rank_variables else _by_process_tree(table, first)


def _look_up(table: ProcessTable, pid: int) -> LocalProcess:
    """Return the process with this id. A thread's id will do, since `top` shows those too."""
    group = re.search(r"^Tgid:\s*(\d+)", procfs.read(pid, "status"), re.MULTILINE)
    if group is None:
        raise HangwatchError(f"no process has pid {pid} here; run attach on the job's node")
    if int(group[1]) not in table.by_pid:
        raise HangwatchError(f"process {pid} has exited; {_REMEDY} that still runs")
    return table.by_pid[int(group[1])]


def _why_no_ranks(table: ProcessTable, given: LocalProcess) -> str:
    family = (given, *table.descendants(given))
    if any(process.stat.name == "srun" for process in family):
        return (
            "srun's tasks are not its children; on a node of the job, give a pid "
            "that `scontrol listpids` shows"
        )
    if launcher := next((process for process in family if process.is_launcher), None):
        return (
            f"the launcher (pid {launcher.pid}) runs no rank here; it may be starting, "
            "or waiting for other nodes, so check that all of them have started"
        )
    return f"pid {given.pid} ({given.stat.name}) runs no Python, nor do its children; {_REMEDY}"


def _owner(table: ProcessTable, given: LocalProcess) -> LocalProcess:
    """Return the process from which to search down: for a worker, its rank or its launcher."""
    if any(_is_rank(table, process) for process in (given, *table.descendants(given))):
        return given
    for process in [] if given.is_launcher else table.ancestors(given):
        # A Python ancestor may be unrelated, as a notebook server is to its terminals.
        related = given.is_python or process.rank_variables is not None or process.has_process_group
        if process.is_launcher or (related and _is_rank(table, process)):
            return process
    return given


def _is_rank(table: ProcessTable, process: LocalProcess) -> bool:
    """Return whether a process is a rank, and not a rank's worker or a script around ranks."""
    if not process.is_script:
        return False
    if process.has_process_group:
        return True
    parent = next((p for p in table.ancestors(process) if p.is_python), None)
    if parent is not None and parent.is_script and parent.rank_variables == process.rank_variables:
        forked = process.is_spawned or process.argv == parent.argv
        if forked or process.rank_variables is not None or parent.has_process_group:
            return False
    if process.rank_variables is not None and process.int_variable("LOCAL_RANK") is not None:
        return True
    # A script that starts a launcher may have a RANK too, its node's or its Slurm task's.
    below = table.descendants(process)
    return not any(
        p.is_launcher
        or (p.is_script and (p.rank_variables != process.rank_variables or p.has_process_group))
        for p in below
    )


def _launcher(table: ProcessTable, rank: LocalProcess) -> LocalProcess | None:
    return next((process for process in table.ancestors(rank) if process.is_launcher), None)


def _job_key(table: ProcessTable, rank: LocalProcess) -> object:
    """Return a value that a job's ranks share, with any scripts that they have started."""
    head = [rank, *(p for p in table.ancestors(rank) if _is_rank(table, p))][-1]
    if head.rank_variables is not None:
        return head.rank_variables.launch
    launcher = _launcher(table, head)
    return launcher.pid if launcher else head.stat.parent if head.has_process_group else -head.pid


def _by_variables(table: ProcessTable, first: LocalProcess) -> LocalRanks:
    """Find the ranks whose launcher's variables name the same job as those of `first`."""
    assert first.rank_variables is not None
    launch, _, size = first.rank_variables
    launcher, near = _launcher(table, first), table.ancestors(first)

    def is_peer(process: LocalProcess) -> bool:
        variables = process.rank_variables if process.is_python else None
        if variables is None or variables.launch != launch:
            return False
        if launcher is not None and _launcher(table, process) is not launcher:
            # One job may have two launchers on a node. If their GROUP_RANK is the same,
            # they are two jobs that happen to use the same port.
            return process.int_variable("GROUP_RANK") != first.int_variable("GROUP_RANK")
        # Where the variables name no job (the last two are the size and the network
        # namespace), only siblings can be taken to belong together.
        return any(launch[:-2]) or process.stat.parent == first.stat.parent

    def distance(process: LocalProcess) -> int:
        common = (near.index(p) for p in table.ancestors(process) if p in near)
        return min(common, default=len(near))

    peers = [p for p in table.by_pid.values() if is_peer(p) and _is_rank(table, p)]
    ranks: dict[int, LocalProcess] = {}
    # If two processes claim one rank, the closer relative of `first` wins.
    for process in sorted([first, *peers], key=lambda p: (p is not first, distance(p))):
        ranks.setdefault(process.rank_variables.rank if process.rank_variables else 0, process)
    parent = table.by_pid.get(first.stat.parent)
    if 0 not in ranks and parent is not None and parent.is_script and parent.has_process_group:
        ranks[0] = parent  # Lightning's first rank starts the others.
    return LocalRanks(dict(sorted(ranks.items())), size, _exited(table, first, ranks))


def _exited(table: ProcessTable, first: LocalProcess, ranks: dict[int, LocalProcess]) -> set[int]:
    """Return the ranks that the launcher's variables place on this node, and that are missing."""
    assert first.rank_variables is not None
    _, rank, size = first.rank_variables
    local, count = first.int_variable("LOCAL_RANK"), first.int_variable(*_LOCAL_SIZES)
    if local is not None and count is not None:
        expected = range(max(0, rank - local), min(size, rank - local + count))
    elif first.int_variable(*_MPI_LOCAL_SIZES) == size or (
        first.int_variable("SLURM_STEP_NUM_NODES") == 1
        and first.int_variable("SLURM_STEP_NUM_TASKS") == size
    ):
        expected = range(size)
    else:
        return set()
    starter = _launcher(table, first) or table.by_pid.get(first.stat.parent)
    others = table.children(starter) if starter else []
    # A missing rank may still run: it may have overwritten its environment, or be a shell that
    # has not started Python yet.
    if any(p.is_script and p.rank_variables is None and p not in ranks.values() for p in others):
        return set()
    starting = {p.rank_variables.rank for p in others if p.rank_variables}
    return set(expected[:_MAX_LOCAL]) - set(ranks) - starting


def _by_process_tree(table: ProcessTable, first: LocalProcess) -> LocalRanks:
    """Find a script that runs alone, or ranks whose variables cannot be read."""
    below = [process for process in table.descendants(first) if _is_rank(table, process)]
    if first.has_process_group and (
        numbered := next((p for p in below if p.rank_variables and p.has_process_group), None)
    ):
        return _by_variables(table, numbered)
    parent = table.by_pid.get(first.stat.parent)
    starter = _launcher(table, first) or (parent if first.has_process_group else None)
    family = [starter, *table.descendants(starter)] if starter else []
    job = _job_key(table, first)
    found = [p for p in family if _is_rank(table, p) and _job_key(table, p) == job]
    # A script that a rank has started is no rank, unless it has a process group of its own.
    found = [p for p in found if p.has_process_group or set(found).isdisjoint(table.ancestors(p))]
    found = found or [first]
    alone = len(found) == 1 and not first.has_process_group
    return LocalRanks(dict(enumerate(found)), len(found), numbered=alone)


def _by_spawn_frames(table: ProcessTable, first: LocalProcess) -> LocalRanks | None:
    """Find the ranks of `mp.spawn` by its stack frames, since it sets no variables for them."""
    parent = table.by_pid.get(first.stat.parent)
    for starter in (first, *([parent] if parent and parent.is_script else [])):
        children = [process for process in table.children(starter) if process.is_script]
        size = _spawn_variable([starter], "nprocs").get(starter) if children else None
        if size is None:
            continue
        indexes = _spawn_variable(children, "i")
        if ranks := {index: process for process, index in indexes.items()}:
            complete = len(ranks) == len(children)
            exited = set(range(min(size, _MAX_LOCAL))) - set(ranks) if complete else set()
            return LocalRanks(dict(sorted(ranks.items())), size, exited, numbered=False)
        return LocalRanks(dict(enumerate(children)), size, numbered=False)
    if parent is None or not (first.has_process_group and parent.is_script):
        return None
    # Without those frames, siblings that each have a process group are taken for its ranks.
    joined = (process for process in table.children(parent) if process.has_process_group)
    alike = [process for process in joined if process.rank_variables == first.rank_variables]
    return LocalRanks(dict(enumerate(alike)), len(alike), numbered=False) if alike[1:] else None


def _spawn_variable(processes: list[LocalProcess], name: str) -> dict[LocalProcess, int]:
    """Read a local variable of `mp.spawn`: `nprocs` in the parent, or the index `i` in a rank."""
    dumps = pyspy.read([process.pid for process in processes], _SPY_TIMEOUT_S, with_locals=True)
    functions = ("_wrap",) if name == "i" else ("start_processes",)
    return {
        process: int(local.repr)
        for process in processes
        for thread in dumps[process.pid].threads
        for frame in thread.frames
        if frame.filename.endswith(_SPAWN) and frame.name in functions
        for local in frame.locals or ()
        if local.name == name and local.repr is not None and local.repr.isdecimal()
    }
