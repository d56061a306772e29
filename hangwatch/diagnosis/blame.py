"""Decides which side of a disagreement is at fault: the minority, in the group or in the job.

A group of two has no majority. But a rank usually has replicas in other groups: ranks that have
made the same calls from the same lines. A rank that stops doing what its replicas do is at fault.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from hangwatch.diagnosis.sequences import minority
from hangwatch.model import RankState, Snapshot
from hangwatch.model.gaps import Gap, Tie
from hangwatch.model.reasons import TieBreak

_MAX_CANDIDATES = 64
_COMPARED = ("group", "pair")

_History = tuple[tuple[Hashable, ...], ...]  # A rank's calls. Each entry begins with its step.


class Blame(NamedTuple):
    """The ranks at fault, how a tie between them was broken, or the gap that it was not."""

    ranks: list[int]
    tie_break: TieBreak = TieBreak()
    gaps: tuple[Gap, ...] = ()


def blame(snapshot: Snapshot, sides: list[list[int]], majority: bool = True) -> Blame:
    """Choose the ranks to blame among `sides`, which are sorted with the largest first.

    Pass `majority=False` if the sizes of the sides say nothing.
    """
    everyone = sorted(rank for side in sides for rank in side)
    candidates = minority(sides) if majority else everyone
    several = sum(side[0] in candidates for side in sides) > 1
    if several and (odd := _unlike_their_replicas(snapshot, candidates)):
        return Blame(odd, TieBreak(cleared=tuple(rank for rank in candidates if rank not in odd)))
    if several and candidates == everyone:
        return Blame(candidates, TieBreak(changed=_changed_pattern(snapshot, candidates)), (Tie(),))
    return Blame(candidates)


def _unlike_their_replicas(snapshot: Snapshot, candidates: list[int]) -> list[int]:
    """Return the candidates that no replica agrees with.

    The list is empty unless replicas agree with one candidate and contradict another.
    """
    if len(candidates) > _MAX_CANDIDATES or not snapshot.coverage.steps:
        return []
    heard = {r: s for r, s in snapshot.ranks.items() if not (s.abridged or s.beat.unread)}
    if not heard.keys() >= set(candidates):
        return []
    # A journal that has lost its beginning is only complete from its second step on.
    cut = [state.calls[0].step + 1 for state in heard.values() if _lost_its_start(state)]
    first_step = max(cut, default=0)
    recorded = any(state.beat.unhooked for state in heard.values())
    for exact in (True, False):
        histories = {r: _history(state, first_step, exact, recorded) for r, state in heard.items()}
        everyone = Counter(histories.values())
        opinions = {rank: _agrees(histories[rank], everyone) for rank in candidates}
        if {True, False} <= set(opinions.values()):
            return [rank for rank, agrees in opinions.items() if not agrees]
    return []


def _lost_its_start(state: RankState) -> bool:
    return bool(state.calls) and len(state.calls) < sum(c.issued for c in state.beat.counts)


def _history(state: RankState, first_step: int, exact: bool, recorded: bool) -> _History:
    """Return a rank's calls in a form that is equal for its replicas.

    Channels are numbered by their first use, since a replica has groups of its own. So are sizes,
    unless `exact`, since replicas may work on sequences of different lengths. If some calls
    are `recorded`, what Flight Recorder does not keep is left out of all.
    """
    members = {c.channel.key: c.channel for c in state.beat.counts if c.channel.kind in _COMPARED}
    numbers: dict[str, int] = {}
    sizes: dict[int | None, int] = {}
    history = []
    for call in state.calls:
        channel = members.get(call.channel)
        if call.step >= first_step and channel is not None:
            rooted = call.root is not None and channel.kind == "group"
            root = sum(rank < (call.root or 0) for rank in channel.members) if rooted else None
            op, elements = call.op, call.elements
            # Gloo records a reduce_scatter as an all_reduce of its whole input.
            as_one = channel.traits.runs_as_all_reduce == "reduce_scatter"
            if recorded and as_one and op in ("all_reduce", "reduce_scatter"):
                op, elements = "all_reduce", None
            size = elements if exact else sizes.setdefault(elements, len(sizes))
            number = numbers.setdefault(call.channel, len(numbers))
            shape = (size, call.dtype, None if recorded else (call.reduce_op, root))
            history.append((call.step, number, op, call.site, shape))
    return tuple(history)


def _changed_pattern(snapshot: Snapshot, candidates: list[int]) -> tuple[int, ...]:
    """Return the candidates whose latest calls differ from their earlier steps, unless all do.

    This is only a hint, since the fault may be to have left out a call that comes now and then.
    """
    changed = tuple(r for r in candidates[:_MAX_CANDIDATES] if _has_changed(snapshot.ranks[r]))
    return changed if len(changed) < len(candidates) else ()


def _has_changed(state: RankState) -> bool:
    if state.beat.unread:
        return False
    steps: dict[Hashable, list[tuple[Hashable, ...]]] = {}
    recent = _history(state, state.beat.step - 3, exact=True, recorded=bool(state.beat.unhooked))
    for step, *call in recent:
        steps.setdefault(step, []).append(tuple(call))
    usual, *later = steps.values() or [[]]
    return any(calls != usual for calls in later[:-1]) or any(
        calls != usual[: len(calls)] for calls in later[-1:]
    )


def _agrees(history: _History, histories: Counter[_History]) -> bool | None:
    """Return True if a replica made all the same calls, False if one differs, and else None."""
    contradicted = False
    for other, count in histories.items():
        if other == history and count == 1:
            continue  # its own
        pairs = enumerate(zip(history, other, strict=False))
        apart = next((index for index, (mine, theirs) in pairs if mine != theirs), None)
        if apart is None and len(other) >= len(history):
            return True
        # It takes a whole step in common to count as a replica.
        contradicted |= apart is not None and history[apart][0] != history[0][0]
    return False if contradicted else None
