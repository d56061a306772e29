"""Rules that blame a host's memory, disks or mounts.

A reading is about a whole node, so it counts against a rank only if the rank's own state fits it.
"""

import re
import signal
from collections.abc import Iterator

from hangwatch.diagnosis import processes
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.rules.hardware import accusing
from hangwatch.model import Process, RankState
from hangwatch.model.findings import Effect, Finding
from hangwatch.model.host import SHARED_MEMORY, LowSpace, MountWait, OomKill, Pressure
from hangwatch.model.host_reasons import MountStalled, OutOfMemory, OutOfSpace, UnderPressure
from hangwatch.model.stacks import stuck_children

# How torch's loader, the standard library, datasets and subprocess report a child that was killed.
_CHILD_KILLED = re.compile(
    r"killed by signal: Killed|exited unexpectedly|BrokenProcessPool|abruptly died|SIGKILL"
)
_NO_SHARED_MEMORY = re.compile(r"/dev/shm|</torch_|[Bb]us error|shared memory(?!, Required)")
# torch.save hides the system's error behind its own.
_NO_SPACE = re.compile(r"No space left|PytorchStreamWriter failed writing|unexpected pos \d+")
_HIGH_PRESSURE = 0.5
# The measure of a rank's load that shows its part in each kind of pressure, and its least rate.
_FELT_AS = {"memory": ("faults", 20), "io": ("disk", 2**20)}


def out_of_memory(context: RuleContext) -> Iterator[Finding]:
    """Match the out-of-memory killer's work with ranks that were killed, or lost a child."""
    for reading in context.snapshot.evidence_of(OomKill):
        states = context.on_host(reading.host)
        killed = [state.beat.rank for state in states if _was_killed(state)]
        bereft = [state.beat.rank for state in states if _lost_a_child(state)]
        if killed or bereft or reading.in_job:
            fault = OutOfMemory(
                hosts=(reading.host,),
                ranks=tuple(sorted({*killed, *bereft})),
                effects=("kills", "stops"),
                blames_node=False,
                age_s=reading.age_s,
                first_age_s=reading.first_age_s,
                reading=reading,
                of_children=not killed,
            )
            yield accusing(context, fault)


def _was_killed(state: RankState) -> bool:
    """A shell passes the signal on as a status, and a rank's status is not always seen."""
    ending = state.ending
    if ending is None or ending.how not in ("signal", "unknown"):
        return False
    if ending.signal is not None:
        return ending.signal == signal.SIGKILL
    return ending.status in (None, 128 + signal.SIGKILL)


def _lost_a_child(state: RankState) -> bool:
    killed = any(party.status == -signal.SIGKILL for party in state.process.parties)
    return killed or _CHILD_KILLED.search(_errors(state)) is not None


def _errors(state: RankState) -> str:
    """Return the text of the errors that have ended the rank, or one of its threads or children."""
    process = state.process
    errors = [
        state.ending and state.ending.error,
        state.thread_error and state.outlived_thread_s is None and state.thread_error[1],
        process.main and process.main.handling,
        *(party.error for party in process.parties),
    ]
    return "\n".join(text for error in errors if error for text in (error.text, *error.causes))


def out_of_space(context: RuleContext) -> Iterator[Finding]:
    """Put a full file system down to the ranks that have failed for lack of space."""
    for reading in context.snapshot.evidence_of(LowSpace):
        states = context.on_host(reading.host)
        ranks = tuple(state.beat.rank for state in states if _lacks_space(state, reading))
        if ranks or (reading.seen_full and reading.filled):
            # NCCL reports a full /dev/shm as an error of communication.
            cuts: tuple[Effect, ...] = ("cuts",) if context.endings.victims & {*ranks} else ()
            fault = OutOfSpace(
                hosts=(reading.host,),
                ranks=ranks,
                effects=("kills", "stops", *cuts),
                blames_node=False,
                age_s=reading.age_s if reading.seen_full else None,
                reading=reading,
            )
            yield accusing(context, fault)


def _lacks_space(state: RankState, reading: LowSpace) -> bool:
    errors = _errors(state)
    bus_error = state.ending is not None and state.ending.signal == signal.SIGBUS
    no_shared_memory = _NO_SHARED_MEMORY.search(errors) is not None
    if reading.mount != SHARED_MEMORY:
        return _NO_SPACE.search(errors) is not None and not no_shared_memory
    # A loader's worker that cannot share its batch drops it, and waits for the next request.
    starved = processes.waits_for_workers(state.process) and not stuck_children(state)
    if no_shared_memory or (starved and any(child.python for child in state.children)):
        return True
    return reading.seen_full and (bus_error or _NO_SPACE.search(errors) is not None)


def stalled_mount(context: RuleContext) -> Iterator[Finding]:
    """Find the ranks that sleep on a mount, in their main thread or in what that waits for."""
    states = context.snapshot.ranks
    alike: dict[tuple[str, str | None, bool], list[MountWait]] = {}
    for wait in context.snapshot.evidence_of(MountWait):
        if wait.rank in states:
            holds = _holds_up(states[wait.rank], wait)
            alike.setdefault((wait.file_system, wait.mount, holds), []).append(wait)
    for (*mount, holds), waits in alike.items():
        if not holds and (*mount, True) in alike:
            continue
        hosts = tuple(dict.fromkeys(wait.host for wait in waits))
        ranks = tuple(sorted({wait.rank for wait in waits}))
        first = min(waits, key=lambda wait: (wait.guessed, wait.rank))
        fault = MountStalled(
            hosts=hosts,
            ranks=ranks,
            effects=("stops",) if holds else (),
            blames_node=_is_only_there(context, ranks),
            first=first,
        )
        yield accusing(context, fault)


def _holds_up(state: RankState, wait: MountWait) -> bool:
    process = state.process
    if wait.main:
        return True
    if wait.pid == process.pid:
        return process.holds_gil or any(party.kind != "process" for party in process.parties[1:])
    awaited = {child.pid for child in stuck_children(state)} | {p.pid for p in process.parties}
    return wait.pid in awaited or processes.waits_for_workers(process)


def _is_only_there(context: RuleContext, ranks: tuple[int, ...]) -> bool:
    """Return whether the job has several nodes, and threads wait for a mount on only one of them.

    A wait for any mount counts, since one server may be behind several. Rank 0 often has files to
    itself, so its wait alone may as well be the server's fault.
    """
    host, *others = {wait.host for wait in context.snapshot.evidence_of(MountWait)}
    has_peers = len(context.on_host(host)) < len(context.snapshot.ranks)
    return has_peers and not others and ranks != (0,)


def under_pressure(context: RuleContext) -> Iterator[Finding]:
    """Put pressure down to the ranks that sleep in the kernel, or that page or read a lot."""
    trend = context.snapshot.trend
    on_mounts = {wait.rank for wait in context.snapshot.evidence_of(MountWait)}
    for reading in context.snapshot.evidence_of(Pressure):
        states = [s for s in context.on_host(reading.host) if s.beat.rank not in on_mounts]
        if trend is None:
            enough = reading.share >= _HIGH_PRESSURE
            felt = [s for s in states if any(p.state == "disk" for p in _stuck_processes(s))]
        else:
            enough = reading.share >= trend.cost / 2
            measure, least = _FELT_AS[reading.resource]
            felt = [
                s for s in states if s.periods and s.periods[-1].vitals.get(measure, 0) >= least
            ]
        ranks = tuple(state.beat.rank for state in felt if enough)
        if ranks or reading.share >= _HIGH_PRESSURE:
            fault = UnderPressure(
                hosts=(reading.host,),
                ranks=ranks,
                effects=("stops", "slows"),
                blames_node=False,  # The job's own reading and writing raise it too.
                reading=reading,
            )
            yield accusing(context, fault)


def _stuck_processes(state: RankState) -> list[Process]:
    return [state.process, *stuck_children(state)]
