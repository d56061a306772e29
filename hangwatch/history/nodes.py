"""Tells which nodes are blamed more often than their share of the jobs explains.

A job blames a node once at most, and only for a fault that is not the code's. Large and small jobs
fail at different rates, so a node is compared with the others within each class of job sizes. Its
share of a class is by jobs or by time, whichever explains more.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from hangwatch.model.history import JobSummary, NodeSummary

_FALSE_ALARMS = 0.01  # the highest chance of naming any node, where all nodes are alike
_LEAST_BLAMES = 3
# With fewer than these, it says little that no node stands out.
_ENOUGH_JOBS, _ENOUGH_BLAMES = 20, 10


@dataclass
class _SizeClass:
    """The jobs whose numbers of nodes are within a factor of two, counted by node."""

    jobs: Counter[str] = field(default_factory=Counter)
    time_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    blames: Counter[str] = field(default_factory=Counter)


def judge(jobs: list[JobSummary]) -> list[NodeSummary]:
    """Return every node, with the suspects first and then the most blamed."""
    classes: defaultdict[int, _SizeClass] = defaultdict(_SizeClass)
    for job in jobs:
        group, length_s = classes[len(job.hosts).bit_length()], job.gpu_hours / (job.ranks or 1)
        group.jobs.update(job.hosts)
        group.blames.update(job.bad_nodes)
        for host in job.hosts:
            group.time_s[host] += length_s
    used = sum((group.jobs for group in classes.values()), Counter[str]())
    blamed = sum((group.blames for group in classes.values()), Counter[str]())
    suspects: set[str] = set()
    expected: dict[str, float] = {}
    while (
        True
    ):  # One very bad node makes the others look good, so they are judged again without it.
        odds = _odds(classes.values(), suspects)
        expected |= {host: mean for host, (_, mean) in odds.items()}
        found = {
            host
            for host, (trials, mean) in odds.items()
            if blamed[host] >= _LEAST_BLAMES
            and _chance_of_at_least(blamed[host], trials, mean) <= _FALSE_ALARMS / len(used)
        }
        if not found:
            break
        suspects |= found
    nodes = (
        NodeSummary(
            host=host,
            jobs=count,
            blamed=blamed[host],
            expected=round(expected[host], 2),
            suspect=host in suspects,
        )
        for host, count in used.items()
    )
    return sorted(
        nodes, key=lambda node: (not node.suspect, -node.blamed, node.expected, node.host)
    )


def _odds(classes: Collection[_SizeClass], left_out: set[str]) -> dict[str, tuple[int, float]]:
    """Return for each node how many blames could have fallen on it, and how many should have."""
    totals: defaultdict[str, tuple[int, float, float]] = defaultdict(lambda: (0, 0.0, 0.0))
    for group in classes:
        hosts = sorted(group.jobs.keys() - left_out)
        blames = sum(group.blames[host] for host in hosts)
        all_jobs = sum(group.jobs[host] for host in hosts)
        all_s = sum(group.time_s[host] for host in hosts) or 1.0
        for host in hosts:
            trials, by_jobs, by_time = totals[host]
            by_jobs += blames * group.jobs[host] / all_jobs
            totals[host] = (trials + blames, by_jobs, by_time + blames * group.time_s[host] / all_s)
    return {host: (trials, max(means)) for host, (trials, *means) in totals.items()}


def _chance_of_at_least(hits: int, trials: int, mean: float) -> float:
    """Return the upper tail of a binomial distribution, or 1 for a count near the mean.

    The trials really have unequal chances, and Hoeffding has shown that the tail is then thinner.
    """
    if hits < mean + 1:
        return 1.0
    chance = mean / trials
    ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(trials - hits + 1)
    term = math.exp(ways + hits * math.log(chance) + (trials - hits) * math.log1p(-chance))
    total = 0.0
    while term > total * 1e-9:
        total += term
        term *= (trials - hits) / (hits + 1) * chance / (1 - chance)
        hits += 1
    return total


def too_few_to_tell(jobs: list[JobSummary], nodes: list[NodeSummary]) -> bool:
    """Return whether no node is a suspect, but a bad one could well have gone unnoticed."""
    if any(node.suspect for node in nodes):
        return False
    blames = sum(node.blamed for node in nodes)
    return len(jobs) < _ENOUGH_JOBS or (blames > 0 and (blames < _ENOUGH_BLAMES or len(nodes) < 2))
