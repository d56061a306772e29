"""Finds stragglers, by comparing the times at which the ranks reach the same collective."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import pairwise
from math import gcd
from statistics import fmean, median, median_high, median_low

from hangwatch.coordinator.core.long_steps import LEAST_EXCESS_S, SELDOM
from hangwatch.coordinator.core.slowdown import LEAST_S, LEAST_STEPS, round_of
from hangwatch.model import Lag, Parts, Step, Trend
from hangwatch.model.steps import LongSteps

SETTLE_S = 2.5  # how long a step waits for every node's heartbeat
_AHEAD_S = 30.0  # and how long for a host that is behind, since with NCCL the others run ahead
LEAST_COST_S = 0.02  # Smaller delays are within the noise of clocks and scheduling.
_FIXED_SHARE, _ROTATING_SHARE = 0.2, 0.5
_LEAST_SHARE_GAP = 0.3  # three standard errors of a difference between sampled shares
_ALWAYS = 0.8
_STREAK = 5  # steps
_KEPT_ROWS = 512
_LEAST_FITS, _FIT_SHARE = 12, 0.6  # A fit is a delay of this share of its step.
_MAX_PENDING, _MAX_LATE = 4096, 1024


@dataclass
class _Pending:
    heard_at: float
    round: int
    ranks: int = 0
    total_s: float = 0.0  # Ranks' steps differ by any delay after the last collective.
    arrivals: dict[int, dict[int, float]] = field(default_factory=dict)  # by call, then rank
    shares: dict[int, dict[int, float]] = field(default_factory=dict)  # of waiting, by group

    @property
    def length_s(self) -> float:
        return self.total_s / self.ranks


@dataclass
class _Row:
    step: int
    length_s: float
    cost_s: float  # how much later than the median the last rank arrived
    late: frozenset[int]
    late_now: frozenset[int]  # in this step alone; the other fields average a loader's round
    complete: bool  # Every rank has reported the step.


class LatenessTracker:
    """Records, for each recent step, which ranks arrived late and what that cost."""

    def __init__(self, waited: Callable[[int, float], None] = lambda step, seconds: None) -> None:
        """`waited` is called with each step, and the time that an average rank waited in it."""
        self._waited = waited
        self._pending: dict[int, _Pending] = {}
        self._reached: dict[int, int] = {}  # by rank, its latest step that had a collective
        self._rows: deque[_Row] = deque(maxlen=_KEPT_ROWS)
        self._round: list[tuple[float, dict[int, float]]] = []  # the last steps' lengths and lags
        self._waited_s = self._compared_s = 0.0

    @property
    def waiting_share(self) -> float | None:
        """The share of its time in steps that an average rank has spent waiting for others."""
        return self._waited_s / self._compared_s if self._compared_s else None

    def note(self, rank: int, step: Step, clock_offset_s: float, now: float) -> None:
        """Take one rank's step. The offset converts its node's clock to the coordinator's."""
        timed = bool(step.arrivals or step.waiting)
        if timed:
            self._reached[rank] = step.number
        pending = self._pending.get(step.number)
        if pending is None and timed and len(self._pending) < _MAX_PENDING:
            pending = self._pending[step.number] = _Pending(now, round_of(step))
        if pending is not None:
            pending.ranks, pending.total_s = pending.ranks + 1, pending.total_s + step.length_s
            for call, at in step.arrivals:
                pending.arrivals.setdefault(call, {})[rank] = at + clock_offset_s
            if step.waiting is not None:
                pending.shares.setdefault(step.waiting[0], {})[rank] = step.waiting[1]

    def settle(self, now: float, closing: bool = False) -> None:
        """Evaluate the steps that all nodes have had time to report."""
        reached = min(self._reached.values(), default=0)
        for number, pending in list(self._pending.items()):
            if closing or now - pending.heard_at >= (SETTLE_S if number <= reached else _AHEAD_S):
                self._add(number, self._pending.pop(number))

    def _add(self, number: int, pending: _Pending) -> None:
        lags: dict[int, float] = {}
        waits: dict[int, float] = {}
        estimated = (_estimated_arrivals(s, pending.length_s) for s in pending.shares.values())
        for times in (t for t in (*pending.arrivals.values(), *estimated) if len(t) > 1):
            usual, last = median_low(times.values()), max(times.values())
            for rank, at in times.items():
                lags[rank] = max(lags.get(rank, 0.0), at - usual)
                waits[rank] = max(waits.get(rank, 0.0), last - at)
        if not lags:
            return
        waited_s = min(sum(waits.values()) / len(waits), pending.length_s)
        self._waited(number, waited_s)
        self._waited_s += waited_s
        self._compared_s += pending.length_s
        cost_s, late_now = _cost_and_late(lags, pending.length_s)
        late = late_now
        steps = self._round = [*self._round, (pending.length_s, lags)][-pending.round :]
        length_s = fmean(length_s for length_s, _ in steps)
        if len(steps) > 1:
            lags = {
                rank: sum(each.get(rank, 0.0) for _, each in steps) / len(steps) for rank in lags
            }
            cost_s, late = _cost_and_late(lags, length_s)
        complete = pending.ranks >= len(self._reached)
        self._rows.append(_Row(number, length_s, cost_s, late, late_now, complete))

    def lag(self, growth_s: float | None = None) -> Lag | None:
        """Return the lasting delay that late ranks cause, if there is one.

        `growth_s` is the time that a slowdown has added to a step. If it is given, a delay counts
        only if it explains at least half of that.
        """
        rows: list[_Row] = []
        seconds = 0.0
        for row in reversed(self._rows):
            if len(rows) >= LEAST_STEPS and (growth_s is not None or seconds >= LEAST_S):
                break
            rows.append(row)
            seconds += row.length_s
        lasting = len(rows) >= LEAST_STEPS and (seconds >= LEAST_S or len(rows) == _KEPT_ROWS)
        if not rows or not (lasting or growth_s):
            return None
        cost_s = median(row.cost_s for row in rows)
        shares = sorted(row.cost_s / max(row.length_s, 1e-6) for row in rows)
        # A rank that was only just last, as in the steps before the delay began, is not late.
        held = [row for row in rows if row.cost_s >= cost_s / 2]
        times_late = Counter(rank for row in held for rank in row.late)
        fixed = sorted(rank for rank, count in times_late.items() if count >= _ALWAYS * len(held))
        # Among noisy ranks one is always the last, so a rotating straggler must be much later.
        significant = shares[len(rows) // 4] >= (_FIXED_SHARE if fixed else _ROTATING_SHARE)
        if growth_s is not None:
            significant = cost_s - self._earlier_cost_s(rows[-1].step) >= growth_s / 2
        if cost_s < LEAST_COST_S or not significant:
            return None
        if not fixed and len({row.late for row in held[:_STREAK]}) == 1:
            return None  # Ranks that have only just become the late ones do not take turns.
        ranks = fixed or sorted(times_late)
        share = sum(row.cost_s for row in rows) / seconds
        turns = {} if fixed else {row.step: sorted(row.late_now) for row in held if row.late_now}
        return Lag(ranks, bool(fixed), cost_s, share, len(rows), turns)

    def lag_in_long_steps(self, first_step: int, excess_s: float, growth_s: float) -> Lag | None:
        """Return the delay by late ranks, if they cause the steps that are `excess_s` too long."""
        rows = [row for row in self._rows if row.step >= first_step]
        held = [row for row in rows if row.cost_s >= excess_s / 2 and row.late_now]
        cost_s = sum(row.cost_s for row in held) / max(1, len(rows))
        if not held or cost_s < growth_s / 2:
            return None
        times_late = Counter(rank for row in held for rank in row.late_now)
        fixed = sorted(rank for rank, count in times_late.items() if count >= _ALWAYS * len(held))
        turns = {} if fixed else {row.step: sorted(row.late_now) for row in held}
        share = cost_s / fmean(row.length_s for row in rows)
        return Lag(fixed or sorted(times_late), bool(fixed), cost_s, share, len(rows), turns)

    def fitful_lag(self) -> Trend | None:
        """Return the trend of ranks that make steps long, often and at irregular intervals.

        No schedule does that, so it is a fault even if it has been so from the start.
        """
        rows = list(self._rows)
        held = [row for row in rows if row.cost_s >= max(LEAST_EXCESS_S, _FIT_SHARE * row.length_s)]
        steps = {row.step for row in held}
        gaps = [b - a for a, b in pairwise(sorted(s for s in steps if s - 1 not in steps))]
        if len(gaps) < _LEAST_FITS or _may_be_scheduled(gaps):
            return None
        rows = [row for row in rows if row.step >= held[0].step]
        others = [row.length_s for row in rows if row.step not in steps]
        if len(others) <= len(held) or rows[-1].step - held[-1].step > 2 * max(gaps):
            return None
        long = LongSteps(len(held), median(row.length_s for row in held), fmean(others))
        now = Parts(rows[0].step, rows[-1].step, fmean(row.length_s for row in rows), 0.0)
        excess_s = long.length_s - long.others_s
        lag = self.lag_in_long_steps(now.first_step, excess_s, now.length_s - long.others_s)
        lasting = len(rows) * now.length_s >= LEAST_S
        if lag is None or not (lag.fixed and lasting and lag.share >= _FIXED_SHARE):
            return None
        # Where each rank draws batches of its own, one may by chance have most of the long ones.
        own = sum(not row.late_now.isdisjoint(lag.ranks) for row in held)
        return Trend(now, None, None, lag, long_steps=long) if own >= 0.95 * len(held) else None

    def late_s(self, ranks: list[int], first_step: int) -> float | None:
        """Return the mean delay that these ranks' hosts have caused since a step, if known."""
        rows = [row for row in self._rows if row.step >= first_step and row.complete]
        chosen = set(ranks)
        delays = [0.0 if chosen.isdisjoint(row.late) else row.cost_s for row in rows]
        return fmean(delays) if delays else None

    def _earlier_cost_s(self, before: int) -> float:
        costs = [row.cost_s for row in self._rows if row.step < before][:LEAST_STEPS]
        return min(median(costs), costs[0]) if costs else 0.0


def _estimated_arrivals(shares: dict[int, float], length_s: float) -> dict[int, float]:
    """Return when the ranks reach a step's collectives, from the share of time that each waits."""
    usual = median_high(shares.values())
    gaps = {rank: usual - share for rank, share in shares.items()}
    return {rank: gap * length_s if gap >= _LEAST_SHARE_GAP else 0.0 for rank, gap in gaps.items()}


def _may_be_scheduled(gaps: list[int]) -> bool:
    """Return whether pauses this many steps apart may come from one schedule or two.

    Two that overlap leave no gap of twice the average. Steps that were left out make longer gaps,
    but those are multiples of the period.
    """
    return fmean(gaps) >= SELDOM or max(gaps) <= 2 * fmean(gaps) or gcd(*gaps) > 1


def _cost_and_late(lags: dict[int, float], length_s: float) -> tuple[float, frozenset[int]]:
    cost_s = min(max(lags.values()), length_s)
    if 2 * cost_s < LEAST_COST_S:
        return cost_s, frozenset()
    late = [rank for rank, lag in lags.items() if lag > cost_s / 2]
    return cost_s, frozenset(nlargest(_MAX_LATE, late, key=lags.__getitem__))
