"""Rules for what a log shows to have broken: a node, a port, or a rank by itself."""

import re
import signal
from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.logs.story import ABORTED, Story
from hangwatch.diagnosis.reading import place
from hangwatch.model import Error
from hangwatch.model.findings import Finding
from hangwatch.model.log_reasons import LogCause
from hangwatch.model.logs import Clue
from hangwatch.model.suspects import Raised, Suspect

_MAX_PORT_HOSTS = 2  # Ports that fail on more hosts at once point to a switch.
_BROKEN_GPU = re.compile(r"uncorrectable ECC|fallen off the bus")
# A launcher ends ranks with these, and NCCL's watchdog aborts the ranks that only waited.
_NO_CAUSE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGABRT)
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def node_failed(context: RuleContext) -> Finding | None:
    """Blame the nodes that the scheduler or the launcher has lost."""
    story = context.story
    failed = story.waits or story.failed_exits or story.of("error", "seen")
    gone = [clue for clue in story.of("node gone") if failed and not story.went_on(clue)]
    clues = story.of("node") or gone
    nameless = [clue for clue in story.of("outside") if clue.detail == "NODE FAILURE"]
    if not clues and not nameless:
        return None
    hosts = tuple(dict.fromkeys(clue.host for clue in clues))
    suspects = [Suspect(None, "lost", host) for host in hosts]
    finding = story.finding("node_lost", "node", suspects, clues=tuple(clues or nameless))
    return replace(finding, bad_nodes=hosts)


def raised_first(context: RuleContext) -> Finding | None:
    """Blame the ranks that an error of their own has ended, before any rank had given up."""
    story = context.story
    gave_up = {wait.rank: wait for wait in story.waits if wait.rank is not None}
    errors = [
        (clue, error)
        for clue, error in story.own_errors
        if _ended_its_rank(story, clue)
        if clue.rank not in gave_up or not gave_up[clue.rank].quote.precedes(clue.quote)
    ]
    # What C++ prints as it aborts has no rank and no stack, so any other error tells more.
    errors = [(clue, e) for clue, e in errors if clue.rank is not None or e.stack] or errors
    firsts: dict[str, tuple[Clue, Error]] = {}
    for clue, error in errors:
        late = story.follows(clue, "timeout", "stop", "outside")
        if not late or clue.first or clue.detail == "handling":
            firsts.setdefault(clue.quote.file, (clue, error))
    outlines = {_outline(error) for _, error in firsts.values()}
    same = [(clue, error) for clue, error in errors if _outline(error) in outlines]
    if not same:
        return None
    by_rank = {clue.rank: (clue, error) for clue, error in reversed(same)}
    if (nameless := by_rank.pop(None, None)) and len(outlines) == 1:
        by_rank |= {
            c.rank: (c, nameless[1]) for c in _exits_with(story, same) if c.rank not in by_rank
        }
    suspects = [
        Suspect(rank, "raised", clue.host or None, clue.pid, place(error.stack), (Raised(error),))
        for rank, (clue, error) in sorted(by_rank.items(), key=lambda item: item[0] or 0)
    ]
    everyone = (
        len(outlines) == 1
        and not story.waits
        and 1 < story.log.size <= (len(suspects) or len(same))
    )
    differ = len(outlines) > 1 and len(suspects) > 1
    finding = story.finding(
        "rank_exited",
        "all raised" if everyone else "raised differently" if differ else "raised",
        suspects,
        clues=tuple(clue for clue, _ in same),
        error=same[0][1],
    )
    broken = (clue.host for clue, error in same if clue.host and _BROKEN_GPU.search(error.text))
    return replace(finding, bad_nodes=tuple(dict.fromkeys(broken)))


def _outline(error: Error) -> object:
    frame = place(error.stack)
    return error.type_name, frame and frame.location


def _ended_its_rank(story: Story, clue: Clue) -> bool:
    """Return whether the error was left uncaught. Programs also log errors, and go on."""
    if clue.fatal != "maybe":
        return clue.fatal == "yes"
    if story.rejoined(clue.rank):
        return False
    if not story.went_on(clue):
        return True
    # Other ranks may have trained on, or flushed their output, but then the launcher has a status.
    return bool(_unexplained_exits(story, clue.rank)) and all(
        wait.rank is not None for wait in story.waits
    )


def _unexplained_exits(story: Story, rank: int | None) -> list[Clue]:
    """Return the exits with an error status, for which no other line accounts."""
    if rank is not None:
        exits = (clue for clue in story.exits_by_rank.get(rank, ()) if (clue.status or 0) > 0)
        return [] if rank in story.waiting else list(exits)
    return story.bare_exits


def _exits_with(story: Story, same: list[tuple[Clue, Error]]) -> list[Clue]:
    """Return the exits that go with tracebacks without a rank, if no other can go with them."""
    nameless = [c for c, _ in story.own_errors if c.rank is None and c.fatal != "no"]
    count = sum(clue.rank is None for clue, _ in same)
    unexplained = story.bare_exits
    if all(clue.fatal == "yes" and not error.stack for clue, error in same):
        unexplained = [c for c in story.failed_exits if c.status in ABORTED]
    exits = {c.rank: c for c in unexplained if c.rank is not None and c.rank not in story.waiting}
    if any(wait.rank is None for wait in story.waits) or len(nameless) > count:
        return []
    return list(exits.values()) if len(exits) <= count else []


def port_failed(context: RuleContext) -> Finding | None:
    """Blame a host whose network port went down as communication failed."""
    story = context.story
    ports = {(clue.host, clue.detail, clue.status): clue for clue in story.of("port")}
    transfers_failed = bool(story.of("network"))
    clues = []
    for (host, port, is_down), clue in ports.items():
        up = ports.get((host, port, 0))
        stayed_down = not (up and clue.quote.precedes(up.quote))
        # NCCL reports every port of the host, also one that the job does not need.
        signs = stayed_down + transfers_failed + (not story.went_on(clue))
        clues += [clue] if is_down and signs >= 2 else []
    if not clues or not (story.waits or transfers_failed):
        return None
    hosts = tuple(dict.fromkeys(clue.host for clue in clues))
    hosts = hosts if len(hosts) <= _MAX_PORT_HOSTS else ()
    suspects = [Suspect(None, "cut off", host) for host in hosts]
    finding = story.finding("communication_stall", "port", suspects, clues=tuple(clues))
    return replace(finding, bad_nodes=hosts)


def died_first(context: RuleContext) -> Finding | None:
    """Blame the processes that were killed or left with an error, unasked and not after a wait."""
    story = context.story
    stopped = {clue.pid for clue in story.of("stop")} - {None}
    memory = [clue for clue in story.of("oom") if not story.went_on(clue)]
    deaths = [clue for clue in story.failed_exits if _died_unasked(story, clue, stopped)]
    deaths += [clue for clue in memory if clue.launcher and clue.rank not in story.waiting]
    if not deaths and not (memory and (story.failed_exits or story.of("error", "seen"))):
        return None
    # Beside a crash, Python's status for any error is that of a victim whose traceback is lost.
    deaths = [clue for clue in deaths if clue.status != 1] or deaths
    deaths = [clue for clue in deaths if clue.rank is not None] or deaths
    cause: LogCause = "memory" if memory else "died"
    return story.finding("rank_exited", cause, _ended(deaths), clues=(*memory[:1], *deaths))


def _died_unasked(story: Story, clue: Clue, stopped: set[int | None]) -> bool:
    status = clue.status or 0
    number = status - 128 if status > 128 else -status
    # Processes in different containers have the same pids, but a launcher's first was not stopped.
    was_stopped = clue.pid in stopped and not clue.first
    if clue.rank in story.waiting or was_stopped or number in _NO_CAUSE:
        return False
    if story.follows(clue, "outside", "timeout"):
        return False
    if clue.launcher == "srun" and story.follows(clue, "stop"):
        return False
    if clue.launcher == "ray":  # It gives no status, and may replace the worker.
        return not story.of("timeout") and not story.went_on(clue)
    if number in _CRASHES:
        return not story.of("timeout") or clue.rank is not None
    # Python's status for any error. It shows a cause only beside the errors of the other ranks.
    told = bool(story.waits) and all(w.kind == "lost" and w.rank is not None for w in story.waits)
    told = told and story.has_beginning and clue.rank not in story.cut
    return status > 0 and clue.rank is not None and (told or (status > 1 and not story.waits))


def _ended(exits: Iterable[Clue]) -> list[Suspect]:
    """Return a suspect for each rank, and for the node of each task that is no rank."""
    known = (clue for clue in exits if clue.rank is not None or clue.launcher == "srun")
    by_name = {clue.host if clue.rank is None else clue.rank: clue for clue in known}
    return [
        Suspect(clue.rank, "exited", clue.host or None, clue.pid)
        for name, clue in by_name.items()
        if name != ""
    ]
