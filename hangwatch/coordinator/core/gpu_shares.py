"""Compares the shares of their time that the ranks' GPUs spend inside collectives.

All members of a group move the same data, so the member that is inside least is the one that the
others wait for. The shares come from few samples, so each comparison has a margin of error.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import median, median_high, quantiles
from typing import NamedTuple

from hangwatch.model.steps import GpuWaits

_LEAST_SAMPLES = 10
_MOST_PEERS = 4  # More peers than this are not taken to make their median any surer.
# torch's watchdog sleeps for 100 ms between two looks at the GPU. The range allows for its own
# work, and for the error in the measured step time.
_LOOK_S = (0.0997, 0.1013)
_MOST_POINTS = 10
_ENOUGH_MEMBERS = 512  # This many of a group's members tell its median as well as all of them.
_STRIDE = 2_654_435_761  # a prime, so that it does not keep step with any layout of the ranks

Totals = Mapping[int, GpuWaits]  # by rank


class Rate(NamedTuple):
    """A share of the time, and the number of samples that it rests on."""

    share: float
    samples: int

    @property
    def variance(self) -> float:
        """The share's variance. Two samples are added each way, so that it is never zero."""
        share = (self.share * self.samples + 2) / (self.samples + 4)
        return share * (1 - share) / (self.samples + 4)


class Lead(NamedTuple):
    """By how much one GPU is inside collectives less than the other members of a group."""

    channel: int
    own: Rate
    others: Rate
    # The difference of the two, or the same difference over all groups if that is smaller. A rank
    # that is late here because it waits in another group therefore has none.
    gap: float

    @property
    def error(self) -> float:
        return math.sqrt(self.own.variance + self.others.variance)


class Window:
    """The ranks' shares between two sets of running totals."""

    def __init__(self, first: Totals, last: Totals) -> None:
        self.samples: dict[int, int] = {}
        self.groups: dict[int, dict[int, float]] = defaultdict(dict)  # by code, then by rank
        self._overall: dict[int, float] = {}
        self._usual: dict[int, tuple[Rate, float]] = {}
        nothing = GpuWaits(0, 0, 0, ())
        for rank, now in last.items():
            then = first.get(rank, nothing)
            count = now.samples - then.samples
            if count < _LEAST_SAMPLES:
                continue
            self.samples[rank] = count
            self._overall[rank] = (now.inside - then.inside) / count
            # A rank's groups keep their order, and new ones come last.
            for group, before in zip_longest(now.groups, then.groups[: len(now.groups)]):
                inside = group.inside - before.inside if before else group.inside
                if 0 <= inside <= count:
                    self.groups[group.channel][rank] = inside / count

    def lead(self, rank: int, channel: int) -> Lead | None:
        """Compare a rank with a group's usual member, if both have enough samples."""
        shares = self.groups.get(channel, {})
        if rank not in shares or len(shares) < 2:
            return None
        others, overall = self._usual_member(channel)
        gap = min(others.share - shares[rank], overall - self._overall[rank])
        return Lead(channel, Rate(shares[rank], self.samples[rank]), others, gap)

    def leads(self, least: float) -> dict[int, Lead]:
        """Return the largest lead of each rank that has one of at least `least`."""
        found: dict[int, Lead] = {}
        for channel, shares in self.groups.items():
            most = median_high(shares.values()) - least
            for rank in (rank for rank, share in shares.items() if share <= most):
                lead = self.lead(rank, channel)
                if lead and lead.gap >= (found[rank].gap if rank in found else least):
                    found[rank] = lead
        return found

    def some_members(self, channel: int) -> list[int]:
        """Return a group's members, or of a very large group a scattered few of them."""
        members = list(self.groups[channel])
        if len(members) <= _ENOUGH_MEMBERS:
            return members
        return [members[index * _STRIDE % len(members)] for index in range(_ENOUGH_MEMBERS)]

    def _usual_member(self, channel: int) -> tuple[Rate, float]:
        """Return the median share in a group, and the overall share of the members that wait."""
        if channel not in self._usual:
            shares = self.groups[channel]
            members = sorted(self.some_members(channel), key=shares.__getitem__)
            upper = members[len(members) // 2 :]
            rate = pooled(shares[upper[0]], self.samples[upper[0]], len(upper))
            self._usual[channel] = rate, median(self._overall[rank] for rank in upper)
        return self._usual[channel]


def pooled(share: float, samples: int, ranks: int) -> Rate:
    """Return the median share of some ranks that each have about this many samples."""
    return Rate(share, samples * min(ranks, _MOST_PEERS))


def aliasing(lengths_s: Sequence[float], step_s: float, steps: int) -> float:
    """Return by how much two equal shares may differ because the steps keep time with torch.

    If a step takes 100 ms, torch sees the same point of every step, and that point differs
    between ranks. At 150 ms it sees three points, and so on. The error fades as the points drift
    through the step, either steadily or by the jitter of the steps' `lengths_s`.
    """
    low, _, high = quantiles(lengths_s, n=4)
    wander = steps * ((high - low) / 1.35 / step_s) ** 2  # a variance, in steps squared
    looks = steps * step_s / _LOOK_S[0]
    error = 0.0
    for points in range(1, _MOST_POINTS + 1):
        least, most = (points * look_s / step_s for look_s in _LOOK_S)
        drift = max(0.0, min(least % 1, math.floor(least) + 1 - most))
        sweeps = looks * drift + points * math.sqrt(wander)
        error = max(error, 1 / points / max(1.0, 2 * sweeps))
    return error
