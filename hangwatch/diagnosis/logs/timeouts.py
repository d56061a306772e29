"""Rules for a log in which ranks gave up waiting, or that just ends."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.logs.story import ABORTED, Story
from hangwatch.diagnosis.reading import place
from hangwatch.model import Kind
from hangwatch.model.findings import Finding
from hangwatch.model.log_reasons import LogCause
from hangwatch.model.logs import DEFAULT_GROUP, Clue
from hangwatch.model.suspects import Suspect

# Messages differ between ranks by right, and are numbered apart from collectives.
_MESSAGES = ("SEND", "RECV", "COALESCED", "send", "recv", "isend", "irecv", "batch_isend_irecv")
# In these calls every member must give the same number of elements.
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_LEAST_SILENCE_S = 300.0
_SILENCE_WITHOUT_PACE_S = 1800.0


def calls_differ(context: RuleContext) -> Finding | None:
    """Blame the minority, where members of a group timed out in calls that cannot match."""
    story = context.story
    for waits in _by_group(story).values():
        seq = min(wait.seq or 0 for wait in waits)
        at_first = [wait for wait in waits if wait.seq == seq and wait.op]
        if any(wait.elements is not None for wait in at_first):  # A cut line lacks the size.
            at_first = [wait for wait in at_first if wait.elements is not None]
        sides = _sides(at_first)
        if len(sides) > 1:
            size = max(wait.group_rank or 0 for wait in waits) + 1
            size = max(size, story.log.size) if waits[0].group == DEFAULT_GROUP else size
            return _mismatch(story, sides, unheard=size - len(at_first))
    # Gloo numbers no calls, so only the tracebacks show where the ranks were.
    waits = [w for w in story.waits if w.seq is None and w.rank is not None and w.op]
    if len(waits) == story.log.size and story.of("timeout") and len(sides := _sides(waits)) > 1:
        in_pipeline = any(wait.op in _MESSAGES for wait in waits)
        return _mismatch(story, sides, unheard=len(waits) * in_pipeline)
    return None


def _by_group(story: Story) -> dict[str, list[Clue]]:
    """Return the timeouts of collectives by their group, as far as the log names it.

    Before torch 2.5 it does not. Ranks whose number in the group is their rank are then taken to
    share one, unless some other rank shows that there are several. So are three or more that are
    evenly spaced and wait at the same number.
    """
    groups: dict[str, list[Clue]] = defaultdict(list)
    for wait in story.waits:
        if wait.seq is not None and wait.rank is not None and wait.op not in _MESSAGES:
            groups[wait.group].append(wait)
    unnamed = groups.get("", [])
    in_step = len(unnamed) > 2 and len({wait.seq for wait in unnamed}) == 1
    are_one = in_step and story.members("", ()) is not None
    if not are_one and any(wait.rank != wait.group_rank for wait in unnamed):
        del groups[""]
    return groups


def _sides(waits: list[Clue]) -> list[list[Clue]]:
    sides: dict[Hashable, list[Clue]] = defaultdict(list)
    for wait in waits:
        sides[wait.op, wait.elements if wait.op in _SAME_SIZE else None].append(wait)
    return sorted(sides.values(), key=len, reverse=True)


def _mismatch(story: Story, sides: list[list[Clue]], unheard: int) -> Finding:
    """Name the minority, unless there is none or the `unheard` members could outvote the rest."""
    odd = [wait for side in sides[1:] for wait in side]
    odd = odd if len(sides[0]) > len(odd) + unheard else []
    suspects = [
        Suspect(w.rank, "earlier", w.host or None, place=place(w.errors[0].stack))
        if w.errors
        else Suspect(w.rank, "timed out", w.host or None)
        for w in odd
    ]
    facts = {"sides": tuple(map(tuple, sides)), "clues": tuple(odd)}
    return story.finding("collective_mismatch", "mismatch", suspects, **facts)


def ranks_awaited(context: RuleContext) -> Finding | None:
    """Blame the ranks that the desync report, a monitored barrier or the store names."""
    story = context.story
    # A rank that is named may wait itself, which a line without a rank would hide. That is not so
    # for the store, in which each rank writes its key before it waits.
    by_store = all(clue.op == "init_process_group" for clue in story.of("awaited"))
    if not story.waits or (len(story.waiting) < len(story.waits) and not by_store):
        return None
    groups = {wait.group for wait in story.waits}
    named: dict[int, Clue] = {}
    unfinished = {clue.seq for clue in story.of("unfinished")}
    for clue in story.of("awaited"):
        if unfinished and clue.seq in (*unfinished, None):
            continue  # These have finished a call that others are still in.
        ranks = story.members(clue.group or min(groups), clue.ranks)
        # If nearly all ranks wait or are named, the group is the world.
        heard = story.waiting.union(clue.ranks)
        if ranks is None and story.waiting and len(heard) >= story.log.size:
            ranks = set(clue.ranks)
        if ranks is not None and (clue.group or len(groups) == 1):
            named |= dict.fromkeys(ranks - story.waiting - named.keys(), clue)
    if not named:
        return None
    kind: Kind = "missing_rank" if by_store else "lagging_rank"
    return _blame(story, kind, "awaited", named, tuple(named.values())[:1])


def ranks_behind(context: RuleContext) -> Finding | None:
    """Blame the few ranks whose counts are lower than those of the ranks that timed out."""
    story = context.story
    for group, waits in _by_group(story).items():
        seq, ahead = Counter(wait.seq or 0 for wait in waits).most_common(1)[0]
        # These have not made the call, and have none open.
        idle = {
            clue.rank: clue
            for clue in story.of("counts")
            if clue.group == group and clue.rank is not None and clue.rank not in story.waiting
            if (clue.enqueued or 0) < seq and (clue.enqueued or 0) <= (clue.completed or 0)
        }
        # These have not finished a call that the others have. One broken link can hold up several.
        stuck = {wait.rank or 0: wait for wait in waits if (wait.seq or 0) < seq}
        if idle and _are_few(story, idle) and len(idle) <= len(waits):
            return _blame(story, "lagging_rank", "behind", idle, tuple(idle.values()))
        if len(stuck) == 1 < ahead and not _silent(story) and len(waits) == len(story.waits):
            return _blame(story, "lagging_rank", "behind", stuck, tuple(stuck.values()))
    return None


def ranks_silent(context: RuleContext) -> Finding | None:
    """Blame the few ranks that did not give up, where the log would show it if they had."""
    story = context.story
    if not story.waits or story.of("hidden"):
        return None
    silent = _silent(story)
    if nameless := len(story.waits) - len(story.waiting):
        # Then the others must be known to have left, and the numbers must add up.
        left_early = {clue.rank for clue in story.of("exit") if clue.status == 0}
        if len(silent - left_early) != nameless:
            return None
        silent &= left_early
    # Ranks here and there rarely hang at once. More likely they were ended before their timeouts.
    scattered = len(silent) > 2 and max(silent) - min(silent) >= len(silent)
    if scattered or not _are_few(story, silent):
        silent = _missing_member(story)
    # One rank's timeout does not show that the job has only two ranks.
    counted = story.of("size", "stop") or not silent.isdisjoint(story.exits_by_rank)
    if len(story.waits) == len(story.log.files) == 1 and not counted:
        return None
    mentioned = {clue.rank for clue in story.log.clues}
    # A rank's own file may have been left out, but not its lines from among its neighbours'.
    shared = Counter(wait.quote.file for wait in story.waits).most_common(1)[0][1] > 1
    shared |= len(story.log.files) == story.log.size == len(story.waits) + 1
    # Where torchrun tells of every process, their output is here too.
    pids = {clue.pid for clue in story.of("stop", "exit") if clue.launcher == "torchrun"} - {None}
    shared |= len(pids) == story.log.size
    for rank in silent:
        flanked = len(silent) == 1 or {rank - 1, rank + 1} <= story.waiting
        if rank not in mentioned and not (shared and flanked):
            return None
    exits = [clue for rank in silent for clue in story.exits_by_rank.get(rank, ())]
    aborted = any(clue.status in ABORTED for clue in exits)  # as by the watchdog
    alive = any(clue.status != 0 for clue in exits)
    raised = any(clue.status == 1 for clue in exits)  # perhaps for a timeout, whose lines are lost
    if raised and (len(silent) > 1 or not story.has_beginning):
        return None
    if not silent or aborted or (alive and not story.of("timeout")):
        return None
    left = [clue for clue in exits if clue.status == 0]
    kind: Kind = "rank_exited" if left or not story.of("timeout") else "lagging_rank"
    if all(wait.op == "init_process_group" for wait in story.waits):
        kind = "missing_rank"
    return _blame(story, kind, "silent", silent, tuple(exits[:1]))


def _are_few(story: Story, ranks: Collection[int]) -> bool:
    """Among many ranks that did not time out, some probably waited in a way that left no line."""
    return len(ranks) <= max(story.log.size // 4, 1)


def _silent(story: Story) -> set[int]:
    """Return the ranks that have not given up, begun a traceback or told of an open call."""
    counts = story.of("counts")
    in_a_call = {clue.rank for clue in counts if (clue.enqueued or 0) > max(clue.completed or 0, 0)}
    return set(range(story.log.size)) - story.waiting - story.cut - in_a_call


def _missing_member(story: Story) -> set[int]:
    """Return the one rank that is missing among the members of subgroups that timed out."""
    missing: set[int] = set()
    for group, waits in _by_group(story).items():
        numbers = {wait.group_rank or 0 for wait in waits}
        ranks = story.members(group, set(range(max(numbers))) - numbers)
        if ranks is None or all(wait.rank == wait.group_rank for wait in waits):
            return set()  # The group may be the world, most of which is silent.
        missing |= ranks - story.waiting
    return missing if len(missing) == 1 else set()


def _blame(
    story: Story, kind: Kind, cause: LogCause, ranks: Collection[int], clues: tuple[Clue, ...]
) -> Finding:
    known = [clue for clue in story.log.clues if clue.rank in ranks]
    hosts = {clue.rank: clue.host for clue in known if clue.host}
    pids = {clue.rank: clue.pid for clue in known if clue.pid}
    suspects = [Suspect(r, "awaited", hosts.get(r), pids.get(r)) for r in sorted(ranks)]
    return story.finding(kind, cause, suspects, clues=clues)


def nobody_to_blame(context: RuleContext) -> Finding | None:
    """Say what is known of a job that failed or fell silent, where no line shows the cause."""
    story = context.story
    if story.waits:
        known = all(wait.rank is not None for wait in story.waits) and not story.of("hidden")
        silent = tuple(sorted(_silent(story))) if known else ()
        return story.finding("communication_stall", "unexplained", silent=silent)
    outside = story.of("outside")
    exits = [clue for clue in story.failed_exits if not story.follows(clue, "outside")]
    exits = [clue for clue in exits if clue.launcher != "ray" or not story.went_on(clue)]
    # Lines of several sources can change places, so a kill may come before its announcement.
    if exits := [c for c in exits if not outside or c.status not in (-9, -15, 137, 143, None)]:
        return story.finding("rank_exited", "ended", clues=tuple(exits[:1]))
    if outside and _is_long(story):
        return story.finding("all_stalled", "quiet", clues=tuple(outside[:1]))
    return None


def _is_long(story: Story) -> bool:
    """Return whether the silence before the end was far longer than the job's usual pauses."""
    silence = story.log.silence
    if silence is None or silence.may_be_zone:
        return False
    if not (pauses := silence.pauses_s):
        return silence.duration_s >= _SILENCE_WITHOUT_PACE_S
    usual_s = max(10 * statistics.median(pauses), 2 * max(pauses))
    return silence.duration_s >= max(usual_s, _LEAST_SILENCE_S)
