"""Blames the ranks that have raised an exception, even if they are the majority.

A rank that cleans up after an error waits for its peers, which wait for it in the step that it has
left. Its exception is then never printed.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.causes import parties
from hangwatch.diagnosis.endings import is_own_failure, was_told_to_stop
from hangwatch.diagnosis.reading import is_blocked, place
from hangwatch.model import Error, RankState, Snapshot, Stack
from hangwatch.model.causes import RaisedFirst
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import Cycle, Lagging, Mismatch
from hangwatch.model.suspects import Handling, Raised, Suspect, WentOnTo

_DISAGREEMENTS = ("collective_mismatch", "deadlock")
_STALLS = ("lagging_rank", "missing_rank", "all_stalled", "communication_stall")
# Code catches these to learn that something is not there yet, and then makes it.
_LOOKUPS = frozenset(
    (
        *("KeyError", "AttributeError", "ImportError", "ModuleNotFoundError"),
        *("FileNotFoundError", "FileExistsError"),
    )
)


class _Failure(NamedTuple):
    error: Error
    went_on: bool = False  # the rank is no longer handling it

    @property
    def outline(self) -> object:
        return self.error.type_name, place(self.error.stack)


def raised_first(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Blame the ranks whose own exception has taken them out of line with the others."""
    if finding.kind not in (*_DISAGREEMENTS, *_STALLS):
        return None
    states = {rank: snapshot.ranks[rank] for rank in parties.involved(snapshot, finding)}
    steps = {rank: side.call.step for side in parties.at_the_hang(finding) for rank in side.ranks}
    sides = (*parties.where_it_began(finding), *parties.at_the_hang(finding))
    odd = {(side.call.channel, side.call.seq) for side in sides}
    failures = {
        rank: failure
        for rank, state in states.items()
        if (failure := next(_failures(state, steps.get(rank, state.beat.step), odd), None))
    }
    if not failures:
        return None
    shared = len(failures) == len(states) and len({f.outline for f in failures.values()}) == 1
    if shared and finding.kind != "all_stalled":
        return None  # What every rank did cannot be what sets some of them apart.
    sound = [state for rank, state in states.items() if rank not in failures]
    explain = _explain_disagreement if finding.kind in _DISAGREEMENTS else _explain_stall
    ranks = explain(snapshot, finding, failures, sound)
    if not ranks:
        return None
    first, before = failures[ranks[0]], parties.blamed(finding)
    alike = all(failures[rank].outline == first.outline for rank in ranks)
    stuck = finding.kind in ("lagging_rank", "all_stalled") and before.issuperset(ranks)
    cause = RaisedFirst(tuple(ranks), first.error, alike, first.went_on, stuck)
    known = {s.rank: s for s in finding.suspects if s.role == "rank"}
    found = [_suspect(states[rank], failures[rank].error, known.get(rank)) for rank in ranks]
    found += (s for s in finding.suspects if s.role != "rank" and s.rank in failures)
    divergence = finding.divergence if before == set(ranks) else None
    return replace(parties.blaming(finding, cause, found), divergence=divergence)


def _failures(state: RankState, step: int, odd: set[tuple[str, int]]) -> Iterator[_Failure]:
    """Yield the rank's own errors that it has not got over, the surest first.

    `step` is that of its call in the hang. On NCCL its host may have run some steps further. `odd`
    has the calls on which the ranks disagree. A foreseen error is over with its handler, unless
    that made one of them.
    """
    found = [_Failure(error) for error in _being_handled(state)]
    past = state.last_error
    if past is not None and step <= past.step and past.is_recent:
        held = past.in_handler and past.calls_since <= 1 and (state.beat.dead or is_blocked(state))
        first = state.calls[-(past.calls_since or 1) :][:1]
        if held or past.error.caught != "as foreseen" or {(c.channel, c.seq) for c in first} & odd:
            found.append(_Failure(past.error, went_on=not held))
    return (failure for failure in found if is_own_failure(failure.error))


def _being_handled(state: RankState) -> Iterator[Error]:
    ending = state.ending
    if ending is not None and not was_told_to_stop(ending):  # Its exit handlers run.
        if ending.error is not None:
            yield ending.error
        elif ending.status and ending.how in ("sys.exit", "exit"):
            yield Error(f"SystemExit: {ending.status}", ending.stack)
    caller = state.calls[-1].thread if state.calls else None
    for thread in state.process.threads:
        if thread.handling is not None and (thread.main or thread.name == caller):
            yield thread.handling


def _last_site(state: RankState) -> Stack | None:
    return state.calls[-1].site if state.calls else None


def _explain_disagreement(
    snapshot: Snapshot, finding: Finding, failures: dict[int, _Failure], sound: list[RankState]
) -> list[int]:
    """Leave out a rank that has recovered, and now waits where a rank without an error does.

    So too one that has gone on and kept to the pattern of its steps, while another has left it.
    """
    reason = finding.reason
    changed = reason.tie_break.changed if isinstance(reason, (Mismatch, Cycle)) else ()
    ranks = [r for r, one in failures.items() if not (one.went_on and changed) or r in changed]
    usual, blamed = set(map(_last_site, sound)) - {None, ()}, parties.blamed(finding)
    # On NCCL the hosts run on past the calls that differ, and may meet again at a later line.
    sides = (side.ranks for side in parties.at_the_hang(finding))
    alone = {rank for side in sides if sound and all(r in failures for r in side) for rank in side}
    apart = [r for r in ranks if r in alone or _last_site(snapshot.ranks[r]) not in usual]
    return apart or [rank for rank in ranks if rank in blamed]


def _explain_stall(
    snapshot: Snapshot, finding: Finding, failures: dict[int, _Failure], sound: list[RankState]
) -> list[int]:
    """Return the failed ranks that are stuck, or else those that have left the others stranded.

    A rank that only waits must be in a call of its handler's own. Its error may also follow from
    the stall, so it does not outrank a rank that something visibly holds up. An error that the
    code has foreseen may move a suspect's place, but never clears another suspect.
    """
    current = [
        rank
        for rank, (error, went_on) in failures.items()
        if not went_on and not (error.caught and error.type_name in _LOOKUPS)
    ]
    blamed = parties.blamed(finding)
    heard = (snapshot.ranks[rank] for rank in blamed & snapshot.ranks.keys())
    if any(state.process.state in ("stopped", "disk") for state in heard):
        return []
    if not blamed.issubset(current):
        current = [rank for rank in current if failures[rank].error.caught != "as foreseen"]
    if stuck := [rank for rank in current if rank in blamed]:
        return stuck
    if finding.kind == "missing_rank" or _is_held_up(finding):
        return []
    usual = {call.site for state in sound for call in state.calls}
    return [
        rank
        for rank in current
        if "timeout" not in failures[rank].error.text.lower().replace("timed out", "timeout")
        if _last_site(snapshot.ranks[rank]) not in usual
    ]


def _is_held_up(finding: Finding) -> bool:
    """Return whether a suspect's own state explains it. A peer may be what a socket leads to."""
    obstacles = finding.reason.stuck.obstacles if isinstance(finding.reason, Lagging) else ()
    return any(obstacle.kind not in ("unknown", "working", "socket") for obstacle in obstacles)


def _suspect(state: RankState, error: Error, known: Suspect | None) -> Suspect:
    """Return the rank at the line that raised, with what is known of where it is now."""
    if known is None:
        known = (
            suspects.calling(state, state.calls[-1]) if state.calls else suspects.stuck(state)[0]
        )
    later = [WentOnTo(known.place)] if known.place else []
    rest = (fact for fact in known.facts if not isinstance(fact, Handling))
    return suspects.at(state, error.stack, "raised", [Raised(error), *later, *rest])
