"""Decides which side of a disagreement is at fault: the minority, in the group or in the job.

A group of two has no majority. But a rank has twins in other groups: ranks that have made the same
calls from the same lines. One that has stopped doing what its twins do is the odd one.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from hangwatch.diagnosis.sequences import minority
from hangwatch.model import RankState, Snapshot
from hangwatch.runtime import words

TIE = "which side is at fault: neither has a majority, so each is named"
_MAX_CANDIDATES = 64
_COMPARED = ("group", "pair")

Trace = tuple[tuple[Hashable, ...], ...]  # Each entry begins with its step.


@dataclass
class Blame:
    ranks: list[int]
    evidence: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def blame(snapshot: Snapshot, found: list[list[int]], majority: bool = True) -> Blame:
    """`found` are the sides, the largest first. `majority`: their sizes can be compared."""
    everyone = sorted(rank for side in found for rank in side)
    candidates = minority(found) if majority else everyone
    several = sum(side[0] in candidates for side in found) > 1
    if several and (odd := _odd_ones(snapshot, candidates)):
        others = words.ranks(set(candidates) - set(odd))
        line = f"Ranks that ran the same code side with {others}."
        return Blame(odd, [line])
    if several and candidates == everyone:
        return Blame(candidates, _habits(snapshot, candidates), [TIE])
    return Blame(candidates)


def _odd_ones(snapshot: Snapshot, candidates: list[int]) -> list[int]:
    """Those that no twin speaks for. Empty unless twins speak for one, and against another."""
    if len(candidates) > _MAX_CANDIDATES or not snapshot.coverage.steps:
        return []
    heard = {rank: state for rank, state in snapshot.ranks.items() if not state.abridged}
    if not heard.keys() >= set(candidates):
        return []
    # A journal that has lost its beginning is only whole from its second step on.
    cut = [state.calls[0].step + 1 for state in heard.values() if _is_cut(state)]
    first_step = max(cut, default=0)
    for exact in (True, False):
        traces = {r: _trace(state, first_step, exact) for r, state in heard.items()}
        everyone = Counter(traces.values())
        opinions = {rank: _agrees(traces[rank], everyone) for rank in candidates}
        if {True, False} <= set(opinions.values()):
            return [rank for rank, agrees in opinions.items() if not agrees]
    return []


def _is_cut(state: RankState) -> bool:
    return bool(state.calls) and len(state.calls) < sum(c.issued for c in state.beat.counts)


def _trace(state: RankState, first_step: int, exact: bool) -> Trace:
    """Channels are numbered by their first use, so that a twin's group stands for the rank's.

    So are sizes, unless `exact`: replicas may work on sequences of different lengths.
    """
    members = {c.channel.key: c.channel for c in state.beat.counts if c.channel.kind in _COMPARED}
    numbers: dict[str, int] = {}
    sizes: dict[int | None, int] = {}
    trace = []
    for call in state.calls:
        channel = members.get(call.channel)
        if call.step >= first_step and channel is not None:
            rooted = call.root is not None and channel.kind == "group"
            root = sum(rank < (call.root or 0) for rank in channel.members) if rooted else None
            size = call.elements if exact else sizes.setdefault(call.elements, len(sizes))
            number = numbers.setdefault(call.channel, len(numbers))
            shape = (size, call.dtype, call.reduce_op, root)
            trace.append((call.step, number, call.op, call.site, shape))
    return tuple(trace)


def _habits(snapshot: Snapshot, candidates: list[int]) -> list[str]:
    """Only a hint: a rank may also be the one that has left out a call which comes now and then."""
    changed = [r for r in candidates[:_MAX_CANDIDATES] if _has_changed(snapshot.ranks[r])]
    if not changed or len(changed) == len(candidates):
        return []
    return [f"Only {words.ranks(changed, 'has', 'have')} left the pattern of the earlier steps."]


def _has_changed(state: RankState) -> bool:
    steps: dict[Hashable, list[tuple[Hashable, ...]]] = {}
    for step, *call in _trace(state, state.beat.step - 3, exact=True):
        steps.setdefault(step, []).append(tuple(call))
    usual, *later = steps.values() or [[]]
    return any(calls != usual for calls in later[:-1]) or any(
        calls != usual[: len(calls)] for calls in later[-1:]
    )


def _agrees(trace: Trace, traces: Counter[Trace]) -> bool | None:
    """Whether a twin has done all that it has, or one has done otherwise. None if neither."""
    contradicted = False
    for other, count in traces.items():
        if other == trace and count == 1:
            continue  # its own
        pairs = enumerate(zip(trace, other, strict=False))
        parted = next((index for index, (mine, theirs) in pairs if mine != theirs), None)
        if parted is None and len(other) >= len(trace):
            return True
        # It takes a whole step in common to make a twin.
        contradicted |= parted is not None and trace[parted][0] != trace[0][0]
    return False if contradicted else None
