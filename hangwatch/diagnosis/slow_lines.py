"""Finds the line at which a slow rank loses its time, from samples of its stack."""

import math
from collections import Counter
from statistics import median
from typing import Literal, NamedTuple

from hangwatch.model import Frame, Lag, RankState, Share, Trend
from hangwatch.model.suspects import Fact, ProcessRole, SeenWhenLate, Suspect, TimeShare

_LEAST_SAMPLES = 3
_LEAST_Z = 2.5  # standard errors, by which a line must stand out in the steps that ranks hold up


class _Found(NamedTuple):
    share: Share
    fact: Fact


def by_gain(state: RankState, trend: Trend, peers: list[RankState]) -> list[Suspect]:
    """Blame the line that has gained most time over the rank's past, or else over its peers."""
    then, now = state.periods
    references = [then] if trend.before else [peer.periods[1] for peer in peers[:16]]
    own = [s for s in now.own if not (trend.lag and (s.communicating or s.awaits_gpu))]
    found = _largest_gain(own, [period.own for period in references], trend)
    worker = _largest_gain(now.workers, [period.workers for period in references], trend)
    return _suspects(state, found, worker)


def by_turns(states: list[RankState], trend: Trend, lag: Lag) -> list[Suspect]:
    """Blame lines for ranks that take turns at being late.

    Such ranks all look alike, so their late steps are compared with their other steps. One rank
    has few samples in those, so the guilty lines are chosen over all ranks, and each rank then
    gets the one at which it was seen.
    """
    late = {state.beat.rank: _samples(state, lag, late=True) for state in states}
    all_late = sum(late.values(), Counter[Frame | None]())
    usual = sum((_samples(state, lag, late=False) for state in states), Counter[Frame | None]())
    causes = {frame for frame in all_late if _stands_out(frame, all_late, usual)}
    suspects = []
    for state in states:
        own = late[state.beat.rank]
        gains = {
            seen: own[seen.frame] / own.total() - usual[seen.frame] / usual.total()
            for seen in state.line_samples
            if seen.frame in causes and own[seen.frame] and not seen.communicating
        }
        # A trailing line may only await the collective, as `loss.item()` does on a GPU.
        best = max(gains, key=lambda seen: (not seen.trailing, gains[seen]), default=None)
        found = None
        if best is not None and best.frame is not None:
            share = Share(best.frame, own[best.frame] / own.total(), False, best.fetching, None)
            found = _Found(share, SeenWhenLate())
        then, now = state.periods
        worker = _largest_gain(now.workers, [then.workers] if trend.before else [], trend)
        suspects += _suspects(state, found, worker)
    return suspects


def _samples(state: RankState, lag: Lag, late: bool) -> Counter[Frame | None]:
    """Count samples by line, in the steps in which this rank was late, or in which another was."""
    found = Counter[Frame | None]()
    for seen in state.line_samples:
        for step, count in seen.steps:
            if step in lag.turns and (state.beat.rank in lag.turns[step]) == late:
                found[None if seen.communicating else seen.frame] += count
    return found


def _stands_out(
    frame: Frame | None, late: Counter[Frame | None], usual: Counter[Frame | None]
) -> bool:
    """Return whether a line is more frequent in late steps, by the z-test of two proportions."""
    if frame is None or late[frame] < _LEAST_SAMPLES or not usual:
        return False
    both = (late[frame] + usual[frame]) / (late.total() + usual.total())
    error = math.sqrt(both * (1 - both) * (1 / late.total() + 1 / usual.total()))
    return late[frame] / late.total() - usual[frame] / usual.total() > _LEAST_Z * error


def _largest_gain(
    shares: list[Share], references: list[list[Share]], trend: Trend
) -> _Found | None:
    def was_s(share: Share) -> float:
        found = [sum(o.share for o in others if o.frame == share.frame) for others in references]
        return (trend.before or trend.now).length_s * median(found or [0.0])

    now_s = trend.now.length_s
    best = max(shares, key=lambda share: share.share * now_s - was_s(share), default=None)
    if best is None:
        return None
    gain: Literal["large", "some", "none"] | None = None
    if references:
        is_s, then_s = best.share * now_s, was_s(best)
        gain = "large" if is_s > 2 * then_s else "some" if is_s > then_s else "none"
    # Samples are few, so a finer figure would only keep similar ranks from being shown together.
    share = round(best.share, 1)
    return _Found(
        best, TimeShare(share, best.communicating, gain, "past" if trend.before else "peers")
    )


def _suspects(state: RankState, own: _Found | None, worker: _Found | None) -> list[Suspect]:
    suspects = [_suspect(state, own, "rank")]
    if own is not None and own.share.fetching and worker is not None:
        suspects.append(_suspect(state, worker, "loader worker"))
    return suspects


def _suspect(state: RankState, found: _Found | None, role: ProcessRole) -> Suspect:
    beat = state.beat
    if found is None:
        return Suspect(beat.rank, "slow", beat.host, beat.pid)
    pid = found.share.pid or beat.pid
    return Suspect(beat.rank, "slow", beat.host, pid, found.share.frame, (found.fact,), role)
