"""Rules for ranks that crashed or left their script while others needed them."""

from collections.abc import Collection

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.blame import blame
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.divergence import with_divergence
from hangwatch.diagnosis.endings import fate, was_told_to_stop
from hangwatch.diagnosis.leftovers import is_left_open, waits_elsewhere
from hangwatch.diagnosis.reading import is_blocked, place
from hangwatch.diagnosis.rules import awaited, communication
from hangwatch.diagnosis.sequences import sides
from hangwatch.diagnosis.streams import chain_through_queues
from hangwatch.model import Ending, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.gaps import Gap
from hangwatch.model.reasons import CommunicationError, RankEnded

_EXITING_S = 6.0  # how long a process may take to free its memory and its GPU


def failed_in_python(context: RuleContext) -> Finding | None:
    """Blame the first rank to fail, if it raised an exception or called an exit function."""
    return _first_failure(context, unless=("signal", "unknown", "return"))


def failed_in_any_way(context: RuleContext) -> Finding | None:
    """Blame the first rank to fail, also if a signal killed it."""
    return _first_failure(context, unless=())


def left_before_the_errors(context: RuleContext) -> Finding | None:
    """Blame the ranks that had left, without failing, when others got communication errors."""
    endings = context.endings
    if not endings.victims or (context.stage == "running" and not context.departed):
        return None
    gone = [rank for rank, ending in endings.early.items() if not was_told_to_stop(ending)]
    # The launcher's own SIGTERM follows a victim's death, so only an earlier one is a cause.
    gone = gone or [r for r, e in endings.early.items() if e.age_s > endings.first_error_age_s]
    needed = [rank for rank in gone if endings.graph.on([rank])]
    return _ended(context, needed or gone, proven=True) if gone else None


def waits_timed_out(context: RuleContext) -> Finding | None:
    """Explain a job that died of communication errors by what the failed ranks had waited for."""
    snapshot, victims, graph = context.snapshot, context.endings.victims, context.endings.graph
    if not victims:
        return None
    needed = graph.downstream(victims)
    if roots := graph.roots(needed) - victims:
        finding = awaited.explain_roots(snapshot, graph, roots)
    elif cycle := graph.cycle(needed):
        finding = awaited.explain_circular_waits(snapshot, graph, cycle)
    elif held := {r for r in needed & snapshot.ranks.keys() if snapshot.ranks[r].in_flight}:
        finding = awaited.explain_blocked(snapshot, graph, held)
    else:
        return _unexplained(context)
    blamed = {suspect.rank for suspect in finding.suspects}
    if not blamed and (
        context.endings.aborted or any(snapshot.ranks[r].in_flight for r in victims)
    ):
        return _unexplained(context, finding.gaps)
    # A suspect whose own GPU is stuck times out like its peers, but not only for their sake.
    innocent = victims if finding.kind == "deadlock" else (r for r in victims if r not in blamed)
    return replace(finding, gave_up=frozenset(innocent))


def died_while_needed(context: RuleContext) -> Finding | None:
    """Blame dead ranks, if a live rank is blocked in a call that they have not made."""
    states, graph = context.snapshot.ranks, context.endings.graph
    needed = [
        rank
        for rank in context.departed
        if states[rank].beat.dead
        if any(
            is_blocked(states[waiter]) and not waits_elsewhere(states[waiter], wait.channel)
            for wait in graph.on([rank])
            for waiter in wait.waiters
        )
    ]
    return _ended(context, needed, proven=True) if needed else None


def left_while_awaited(context: RuleContext) -> Finding | None:
    """Blame ranks that have left their script, if the waits end at them and form no cycle."""
    if not context.departed or context.cycle:
        return None
    return _ended(context, context.departed, proven=False)


def _first_failure(context: RuleContext, unless: Collection[str]) -> Finding | None:
    endings = context.endings
    # A rank that vanished without a status is a cause only if another rank has missed it.
    known = {r: e for r, e in endings.failures.items() if e.how != "unknown" or e.status}
    missed = endings.victims or endings.graph.on(endings.failures)
    causes = known or (endings.failures if missed else {})
    if not causes:
        return None
    first = max(causes.values(), key=lambda ending: ending.age_s)
    if first.how in unless:
        return None
    same = [rank for rank, ending in causes.items() if ending is first or _alike(ending, first)]
    waiting = endings.graph.upstream(same) - set(same)
    if not (endings.job_over or context.snapshot.stall):
        needed = waiting - set(endings.by_rank)
        if not needed or all(_is_exiting(context, rank) for rank in same):
            return None
    later = tuple(causes.keys() - set(same))
    states = context.snapshot.ranks
    held = any(
        not is_left_open(states[waiter], wait.channel)
        for wait in endings.graph.on(same)
        for waiter in waiting.intersection(wait.waiters)
    )
    return _ended(context, same, proven=endings.job_over or held, failed_later=later)


def _alike(one: Ending, other: Ending) -> bool:
    return place(one.stack) is not None and fate(one) == fate(other)


def _is_exiting(context: RuleContext, rank: int) -> bool:
    """Return whether the process is about to end, so that its launcher will end the job itself."""
    state = context.snapshot.ranks[rank]
    in_python = state.process.main is not None and bool(state.process.main.stack)
    return not (state.beat.dead or in_python) and context.endings.by_rank[rank].age_s < _EXITING_S


def _ended(
    context: RuleContext, ranks: list[int], proven: bool, failed_later: tuple[int, ...] = ()
) -> Finding:
    snapshot, endings = context.snapshot, context.endings
    ending, waits = endings.by_rank[ranks[0]], chain_through_queues(snapshot, endings.graph, ranks)
    reason = RankEnded(
        tuple(ranks),
        ending,
        fate(ending),
        waits,
        tuple(endings.victims),
        endings.job_over,
        failed_later=failed_later,
    )
    finding = Finding(
        "rank_exited",
        reason,
        tuple(suspects.ended(snapshot.ranks[rank], endings.by_rank[rank]) for rank in ranks),
        proven,
        waits.ranks,
        phase=ending.phase,
    )
    if not snapshot.ranks[ranks[0]].beat.failed:
        finding = with_divergence(snapshot, finding, (w.channel for w in endings.graph.on(ranks)))
        if ending.how == "return":
            finding = _with_extra_callers(snapshot, finding, reason)
    if ending.how == "unknown" and ending.status is None:
        return replace(finding, gaps=(*finding.gaps, gaps.CauseOfDeath()))
    if ending.how == "return" and _hides_its_last_line(ending):
        return replace(finding, gaps=(*finding.gaps, gaps.ExitLine()))
    return finding


def _with_extra_callers(snapshot: Snapshot, finding: Finding, reason: RankEnded) -> Finding:
    """Blame the waiting ranks if they made a call too many. Those that returned are then right."""
    calls = finding.divergence.calls if finding.divergence else {}
    found = sides({rank: call.site for rank, call in calls.items()})
    odd = set(blame(snapshot, found).ranks) if len(found) > 1 else set()
    callers = sorted(odd & finding.waiting)
    if not callers:
        return finding
    if odd <= finding.waiting:
        reason = replace(reason, extra_callers=tuple(callers))
        finding = replace(finding, kind="collective_mismatch", reason=reason, suspects=())
    named = (suspects.calling(snapshot.ranks[rank], calls[rank]) for rank in callers)
    return replace(finding, suspects=(*finding.suspects, *named), waiting=finding.waiting - odd)


def _hides_its_last_line(ending: Ending) -> bool:
    """Return whether the script's last known line is only its call of `main()`."""
    frame = place(ending.stack)
    return frame is None or (frame.function == "<module>" and "main(" in (frame.code or ""))


def _unexplained(context: RuleContext, unknown: Collection[Gap] = ()) -> Finding:
    """Describe the first failure, when the waits point to no rank. `unknown` says why not."""
    snapshot, endings = context.snapshot, context.endings
    rank = max(endings.victims, key=lambda victim: endings.by_rank[victim].age_s)
    state, ending = snapshot.ranks[rank], endings.by_rank[rank]
    first = communication.first_collective(snapshot, [state]) if state.beat.step == 0 else None
    error = ending.error.text if ending.error else None
    reason = CommunicationError(rank, fate(ending), error, first, aborted=rank in endings.aborted)
    absent = set(range(snapshot.size)) - set(snapshot.ranks)
    absent |= {rank for rank, beat in snapshot.beats.items() if beat.asked is None}
    if absent and any(frame.function == "init_process_group" for frame in ending.stack):
        reason = replace(reason, never_joined=tuple(absent))
        return Finding(
            "missing_rank", reason, suspects.of_ranks(snapshot, absent), phase=ending.phase
        )
    unknown = (gaps.NoFirstCause(), *(g for g in unknown if isinstance(g, gaps.NoStartEvents)))
    return Finding("communication_stall", reason, gaps=unknown, phase=ending.phase)
