"""Names an overhead as the cause of slow steps: compiling, garbage, or a thread with the GIL.

The lines that gain time are then only victims, so each suspect is placed where the overhead arises.
"""

import re
from collections import Counter
from statistics import median

from hangwatch.model import RankState, Trend
from hangwatch.model.findings import Finding
from hangwatch.model.overhead_reasons import TimeLost
from hangwatch.model.reasons import Slowdown, Straggler
from hangwatch.model.steps import Loss, Overhead, OverheadKind
from hangwatch.model.suspects import Fact, InLibrary, InThread, Suspect

_UNSEEN = Overhead(0.0, (), "")
_LEAST_GIL_SHARE = 0.15
_STANDS_OUT = 3  # times the share that the rank had before, or that its peers have
_COLLECT = re.compile(r"\bcollect\(")


def by_loss(states: list[RankState], trend: Trend, loss: Loss, size: int) -> Finding:
    """Return the finding for a trend that compiling or garbage accounts for."""
    ranks = range(size) if loss.ranks is None else loss.ranks
    return _finding(loss.kind, set(ranks), size, loss.cost_s, states, trend)


def by_rivals(finding: Finding, states: list[RankState], size: int) -> Finding | None:
    """Return a better finding than this one, if threads that hold the GIL account for its cost."""
    reason = finding.reason
    if isinstance(reason, Straggler) and reason.shown_by in ("arrivals", "stacks"):
        trend, cost_s = reason.trend, reason.lag.cost_s
        blamed = set(reason.ranks)
    elif isinstance(reason, Slowdown) and reason.part != "gpu" and reason.trend.before:
        trend, cost_s = reason.trend, reason.trend.now.length_s - reason.trend.before.length_s
        blamed = {state.beat.rank for state in states}
    else:
        return None
    shares = {state.beat.rank: _seen(state, "gil").share for state in states}
    peers = median([share for rank, share in shares.items() if rank not in blamed] or [1.0])
    # The samples understate the share on a busy machine, so a third of the cost is enough.
    least = max(_LEAST_GIL_SHARE, cost_s / trend.now.length_s / 3)

    def stands_out(state: RankState) -> bool:
        usual = _seen(state, "gil", period=0).share if trend.before else peers
        return shares[state.beat.rank] >= max(least, _STANDS_OUT * usual)

    ranks = blamed & {state.beat.rank for state in states if stands_out(state)}
    if len(ranks) == len(states):  # In a large world, only some ranks have been looked at.
        ranks = set(range(size))
    return _finding("gil", ranks, size, cost_s, states, trend) if ranks else None


def _seen(state: RankState, kind: OverheadKind, period: int = 1) -> Overhead:
    return state.periods[period].overheads.get(kind, _UNSEEN)


def _finding(
    kind: OverheadKind,
    ranks: set[int],
    size: int,
    cost_s: float,
    states: list[RankState],
    trend: Trend,
) -> Finding:
    blamed = [state for state in states if state.beat.rank in ranks]
    seen = [_seen(state, kind) for state in blamed] or [_UNSEEN]
    suspects = tuple(_suspect(state, kind) for state in blamed)
    places = Counter(suspect.place for suspect in suspects if suspect.place)
    place = places.most_common(1)[0][0] if places else None
    usual = next((one for one in seen if place in one.frames), seen[0])
    reason = TimeLost(
        trend,
        place,
        (),
        None,
        kind,
        ranks=tuple(sorted(ranks)),
        everyone=len(ranks) >= size,
        cost_s=cost_s,
        own_share=median(one.share for one in seen),
        detail=usual.detail,
        explicit=any(_COLLECT.search(frame.code or "") for frame in usual.frames[-1:]),
    )
    in_turns = trend.loss is not None and trend.loss.in_turns
    return Finding(
        "slowdown" if reason.everyone and not in_turns else "straggler",
        reason,
        suspects,
        waiting=frozenset(state.beat.rank for state in states) - ranks,
        phase="train",
        step=trend.now.last_step,
    )


def _suspect(state: RankState, kind: OverheadKind) -> Suspect:
    beat, seen = state.beat, _seen(state, kind)
    place = next((frame for frame in seen.frames if frame.user), None)
    facts: list[Fact] = [InThread(seen.detail)] if kind == "gil" else []
    if kind != "compile" and (library := tuple(f for f in seen.frames if not f.user)):
        facts.append(InLibrary(library))
    return Suspect(beat.rank, "slow", beat.host, beat.pid, place, tuple(facts))
