"""Finds stragglers by the time that the other ranks' GPUs wait for theirs.

A wait is not always a cost. DDP and FSDP go on computing while a collective waits, so a GPU that
is 3% slower than the others can keep them inside collectives for most of a step. A lead therefore
counts only if it came with a rise in the step time, or as far as one call of the step shows it.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median_high
from typing import NamedTuple

from hangwatch.coordinator.core.gpu_shares import Lead, Rate, Totals, Window, aliasing, pooled
from hangwatch.coordinator.core.lateness import LEAST_COST_S, SETTLE_S
from hangwatch.coordinator.core.slowdown import LEAST_S, LEAST_STEPS, Rise, typical
from hangwatch.model import Lag, Step
from hangwatch.model.steps import GpuLag, GpuWaits

_LEAST_GAP = 0.1
_FIXED_SHARE = 0.2  # without a rise
_SURE_PEAK = 0.06  # the least that one call must show beyond the margin of error
_ENOUGH_SAMPLES = 300  # From here on, ranks that are still in doubt do not delay the verdict.
_KEPT_TOTALS = 2**19
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 48


class _Round(NamedTuple):
    step: int
    totals: Totals


class _Cost(NamedTuple):
    share: float
    explains_growth: bool
    at_least: bool


class GpuLatenessTracker:
    """Keeps the ranks' running totals from a few recent moments, and compares the ranks."""

    def __init__(self, hosts_late_s: Callable[[list[int], int], float | None]) -> None:
        """`hosts_late_s` tells how late the hosts of some ranks have been since a step."""
        self._hosts_late_s = hosts_late_s
        self._latest: dict[int, GpuWaits] = {}
        self._step = 0
        self._heard_at: float | None = None
        self._rounds: deque[_Round] = deque()
        self._before: tuple[int, Window] | None = None  # a rise's first step, and the time before
        self._judged: tuple[int, int | None] | None = None  # the last round's step, and the rise's
        self._leads: dict[int, Lead] = {}
        self._lag: Lag | None = None

    @property
    def active(self) -> bool:
        """Whether enough ranks have start events to be compared."""
        return len(self._latest) > 1

    def note(self, rank: int, step: Step, now: float) -> None:
        """Take the totals that a step carries, if it has any."""
        if step.gpu is not None:
            self._latest[rank], self._step = step.gpu, max(self._step, step.number)
            self._heard_at = now if self._heard_at is None else self._heard_at

    def settle(self, now: float, closing: bool) -> None:
        """Keep the latest totals as a round, once all nodes have had time to report."""
        if self._heard_at is None or (now - self._heard_at < SETTLE_S and not closing):
            return
        self._heard_at, rounds = None, self._rounds
        kept = max(_LEAST_ROUNDS, min(_MOST_ROUNDS, _KEPT_TOTALS // len(self._latest)))
        # However few rounds are kept, they must span enough steps.
        if not rounds or closing or (self._step - rounds[-1].step) * (kept - 1) >= LEAST_STEPS:
            rounds.append(_Round(self._step, dict(self._latest)))
        while len(rounds) > kept:
            rounds.popleft()

    def lag(self, steps: Sequence[Step], rise: Rise | None) -> Lag | None:
        """Return the lasting delay that late GPUs cause. `steps` are one rank's recent ones."""
        rounds = self._rounds_of(rise)
        if len(rounds) < 2:
            self._judged, self._leads = None, {}
            return None
        key = (rounds[-1].step, rise.since.number if rise else None)
        if key != self._judged:
            window = Window(rounds[0].totals, rounds[-1].totals)
            within = [step for step in steps if step.number > rounds[0].step]
            self._judged, self._leads = key, window.leads(_LEAST_GAP)
            self._lag = self._judge(rounds, window, within, rise)
        return self._lag

    def doubts(self, ranks: list[int]) -> bool:
        """Return whether these ranks have start events, and the last `lag` saw no wait for them.

        A host that is late does no harm for as long as its GPU has work.
        """
        if not self.active or not all(rank in self._latest for rank in ranks):
            return False
        leads = self._leads
        return not all(rank in leads and leads[rank].gap > 2 * leads[rank].error for rank in ranks)

    def _rounds_of(self, rise: Rise | None) -> list[_Round]:
        """Return the rounds since a rise began, or else all. Keep what came before the rise."""
        if rise is None:
            return list(self._rounds)
        since = rise.since.number
        if self._rounds and (self._before is None or self._before[0] != since):
            earlier = (one for one in reversed(self._rounds) if one.step <= since)
            self._before = since, Window({}, next(earlier, self._rounds[0]).totals)
        return [one for one in self._rounds if one.step >= since]

    def _judge(
        self, rounds: list[_Round], window: Window, steps: list[Step], rise: Rise | None
    ) -> Lag | None:
        if not self._leads or len(steps) < LEAST_STEPS:
            return None
        step_s, count = typical(steps), len(steps)
        if count * step_s < LEAST_S and steps[0].number <= rounds[0].step + 1:
            return None
        margins = _Margins(
            len(window.samples), aliasing([s.length_s for s in steps], step_s, count)
        )
        leads = _first_causes(self._leads, window)
        peaks = _Peaks(rounds[-1].totals, window)
        costs = {}
        for rank, lead in leads.items():
            cost = self._cost_in_rise(rank, lead, margins, rise) if rise else None
            if cost := cost or _steady_cost(lead, peaks.of(rank, lead.channel), margins):
                costs[rank] = cost
        if not costs or not _lasts(rounds, window, {rank: leads[rank] for rank in costs}):
            return None
        worst = max(costs, key=lambda rank: leads[rank].gap)
        lead, cost = leads[worst], costs[worst]
        # Wait for the ranks that may be just as slow, so that a whole node is named as one.
        in_doubt = any(leads[rank].gap > 0.6 * lead.gap for rank in leads.keys() - costs.keys())
        cost_s = cost.share * step_s
        if cost_s < LEAST_COST_S or (in_doubt and lead.own.samples < _ENOUGH_SAMPLES):
            return None
        ranks = sorted(costs)
        late_s = self._hosts_late_s(ranks, rounds[0].step)
        seen = GpuLag(
            lead.channel,
            peaks.position(lead.channel),
            lead.own.share,
            lead.others.share,
            late_s is None or late_s >= cost_s / 3,
            cost.explains_growth,
            cost.at_least,
        )
        return Lag(ranks, True, cost_s, cost.share, count, gpu=seen)

    def _cost_in_rise(self, rank: int, lead: Lead, margins: "_Margins", rise: Rise) -> _Cost | None:
        """Return the cost of a lead that is larger than a slowdown of all ranks would make it."""
        then = self._before[1].lead(rank, lead.channel) if self._before else None
        if then is None:
            return None
        # If all ranks slow down alike, the others wait for the same share of the time as before,
        # and moving the data takes the same number of seconds.
        expected = max(0.0, then.others.share - then.own.share / rise.ratio)
        growth, excess = 1 - 1 / rise.ratio, lead.gap - expected
        if excess < growth / 2 or excess < margins.of(math.hypot(lead.error, then.error)):
            return None
        return _Cost(min(growth, lead.gap), True, False)


class _Margins(NamedTuple):
    ranks: int
    aliasing: float

    def of(self, error: float) -> float:
        """Return the margin for a standard error. Among more ranks, chance goes further."""
        return math.hypot(math.sqrt(2 * math.log(self.ranks) + 10) * error, self.aliasing)


class _Peaks:
    """The share of its time that each GPU spends inside its longest call of a step."""

    def __init__(self, totals: Totals, window: Window) -> None:
        self._totals, self._window = totals, window
        self._usual: dict[int, tuple[Rate, int]] = {}

    def of(self, rank: int, channel: int) -> tuple[Rate, Rate]:
        """Return a rank's peak in a group, and that of the group's usual member."""
        return self._peak(rank, channel)[0], self._usual_member(channel)[0]

    def position(self, channel: int) -> int:
        return self._usual_member(channel)[1]

    def _peak(self, rank: int, channel: int) -> tuple[Rate, int]:
        totals = self._totals[rank]
        group = next(group for group in totals.groups if group.channel == channel)
        return Rate(min(1.0, group.peak / max(1, totals.recent)), totals.recent), group.position

    def _usual_member(self, channel: int) -> tuple[Rate, int]:
        if channel not in self._usual:
            peaks = [self._peak(rank, channel) for rank in self._window.some_members(channel)]
            rate, position = median_high(peaks)
            self._usual[channel] = pooled(*rate, (len(peaks) + 1) // 2), position
        return self._usual[channel]


def _steady_cost(lead: Lead, peaks: tuple[Rate, Rate], margins: _Margins) -> _Cost | None:
    """Return the cost of a large lead of which one call shows enough.

    The ranks meet in every step, so a GPU has lost its delay at any one call since they last met.
    """
    own, others = peaks
    peak, error = others.share - own.share, math.sqrt(own.variance + others.variance)
    if lead.gap < max(_FIXED_SHARE, _LEAST_GAP + margins.of(lead.error)):
        return None
    if peak < _SURE_PEAK + margins.of(error):
        return None
    return _Cost(min(peak, lead.gap), False, peak < 0.8 * lead.gap)


def _first_causes(leads: dict[int, Lead], window: Window) -> dict[int, Lead]:
    """Leave out the ranks that themselves wait, in some group, for another rank that has a lead."""
    victims: set[int] = set()
    for shares in window.groups.values():
        late = [rank for rank in shares if rank in leads]
        if late:
            first = min(late, key=shares.__getitem__)
            most = shares[first] + max(_LEAST_GAP / 2, 2 * leads[first].error)
            victims.update(rank for rank in late if shares[rank] > most)
    return {rank: lead for rank, lead in leads.items() if rank not in victims}


def _lasts(rounds: list[_Round], window: Window, leads: dict[int, Lead]) -> bool:
    """Return whether both halves of the rounds show these leads, which a short spell would not."""
    channels = {lead.channel for lead in leads.values()}
    ranks = sorted(set(leads).union(*map(window.some_members, channels)))
    first, middle, last = (
        {rank: one.totals[rank] for rank in ranks if rank in one.totals}
        for one in (rounds[0], rounds[len(rounds) // 2], rounds[-1])
    )
    for half in (Window(first, middle), Window(middle, last)):
        gaps = [half.lead(rank, lead.channel) for rank, lead in leads.items()]
        if sum(gap.gap for gap in gaps if gap) < sum(lead.gap for lead in leads.values()) / 2:
            return False
    return True
