"""Reads who takes part in a finding and with which calls, and moves the blame among them."""

from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.model import Call, Snapshot
from hangwatch.model.causes import Cause
from hangwatch.model.findings import Finding
from hangwatch.model.gaps import Tie
from hangwatch.model.reasons import Cycle, Mismatch, RankEnded, Side, TieBreak
from hangwatch.model.suspects import Suspect

# The functions from which torch makes the calls of a backward pass.
_BACKWARD_FUNCTIONS = ("backward", "foreach_reduce", "_reduce_grad", "_reduce_grad_no_shard")


def blamed(finding: Finding) -> set[int]:
    """Return the ranks of the finding's suspects."""
    return {suspect.rank for suspect in finding.suspects if suspect.rank is not None}


def involved(snapshot: Snapshot, finding: Finding) -> list[int]:
    """Return the suspects and the ranks that wait for them, as far as the snapshot has them."""
    return sorted((blamed(finding) | finding.waiting) & snapshot.ranks.keys())


def at_the_hang(finding: Finding) -> list[Side]:
    """Return the calls that cannot finish, if ranks disagree on which calls to make."""
    reason = finding.reason
    if isinstance(reason, Mismatch):
        return list(reason.sides)
    if isinstance(reason, Cycle):
        return [Side(link.ranks, link.call) for link in reason.links if link.call]
    if isinstance(reason, RankEnded) and reason.ending.how == "return":
        return [Side(wait.waiters, wait.call) for wait in reason.waits.calls if wait.call]
    return []


def where_it_began(finding: Finding) -> list[Side]:
    """Return the calls at which the ranks first disagreed, which may be those of the hang."""
    last, divergence = at_the_hang(finding), finding.divergence
    if divergence is None or not last:
        return last
    return [Side(ranks, divergence.calls[ranks[0]]) for ranks in divergence.comparison.sides]


def is_from_backward(call: Call) -> bool:
    """Return whether a backward pass made the call."""
    if not call.site:
        return False
    by_name = (
        call.site[-1].function in _BACKWARD_FUNCTIONS or "/ddp_comm_hooks/" in call.site[-1].file
    )
    return by_name or "backward(" in (call.site[0].code or "")


def blaming(finding: Finding, cause: Cause, suspects: Iterable[Suspect]) -> Finding:
    """Return the finding with these suspects. Evidence has chosen them, so no vote is shown."""
    reason, ranks = finding.reason, set(cause.ranks)
    if isinstance(reason, Mismatch):
        sides = sorted(reason.sides, key=lambda side: ranks.isdisjoint(side.ranks))
        reason = replace(reason, sides=tuple(sides), tie_break=TieBreak())
    elif isinstance(reason, Cycle):
        reason = replace(reason, tie_break=TieBreak())
    cleared = blamed(finding) if finding.kind != "all_stalled" else set()
    return replace(
        finding,
        reason=reason,
        cause=cause,
        suspects=tuple(suspects),
        waiting=(finding.waiting | cleared) - ranks,
        gaps=tuple(gap for gap in finding.gaps if not isinstance(gap, Tie)),
    )
