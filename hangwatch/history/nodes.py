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
    hours: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    blaming: list[list[str]] = field(default_factory=list)  # the bad nodes of each job with any

    def unexplained(self, suspects: set[str]) -> list[list[str]]:
        return [hosts for hosts in self.blaming if suspects.isdisjoint(hosts)]


def judge(jobs: list[JobSummary]) -> list[NodeSummary]:
    """Return every node, with the suspects first and then the most blamed."""
    classes: defaultdict[int, _SizeClass] = defaultdict(_SizeClass)
    for job in jobs:
        group, hours = classes[len(job.hosts).bit_length()], job.gpu_hours / (job.ranks or 1)
        group.jobs.update(job.hosts)
        group.blaming += [job.bad_nodes] if job.bad_nodes else []
        for host in job.hosts:
            group.hours[host] += hours
    used = sum((group.jobs for group in classes.values()), Counter[str]())
    blamed = Counter(host for job in jobs for host in job.bad_nodes)
    suspects, expected = _find_suspects(classes.values(), _FALSE_ALARMS / (len(used) or 1))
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


def _find_suspects(
    classes: Collection[_SizeClass], level: float
) -> tuple[set[str], dict[str, float]]:
    """Return the nodes whose blames have a chance under `level`, and what each node should get.

    The others are then judged again, without the suspects and the jobs that blame them. A very bad
    node would otherwise make a lesser one look good, and its neighbours look bad.
    """
    suspects: set[str] = set()
    expected: dict[str, float] = {}
    while True:
        blaming = [hosts for group in classes for hosts in group.unexplained(suspects)]
        blamed = Counter(host for hosts in blaming for host in hosts)
        odds = _odds(classes, suspects)
        expected |= {host: mean for host, (_, mean) in odds.items()}
        found = {
            host
            for host, count in blamed.items()
            if count >= _LEAST_BLAMES and _chance_of_at_least(count, *odds[host]) <= level
        }
        if not found:
            return suspects, expected
        # A failing connection blames both its ends, so the one with fewer blames has to wait.
        overshadowed: set[str] = set()
        for hosts in map(found.intersection, blaming):
            most = max(map(blamed.__getitem__, hosts), default=0)
            overshadowed.update(host for host in hosts if blamed[host] < most)
        suspects |= found - overshadowed


def _odds(classes: Collection[_SizeClass], suspects: set[str]) -> dict[str, tuple[int, float]]:
    """Return for each other node how many blames could have fallen on it, and how many should."""
    totals: defaultdict[str, tuple[int, float, float]] = defaultdict(lambda: (0, 0.0, 0.0))
    for group in classes:
        hosts = sorted(group.jobs.keys() - suspects)
        blames = sum(map(len, group.unexplained(suspects)))
        all_jobs = sum(group.jobs[host] for host in hosts)
        all_hours = sum(group.hours[host] for host in hosts) or 1.0
        for host in hosts:
            trials, by_jobs, by_time = totals[host]
            by_jobs += blames * group.jobs[host] / all_jobs
            by_time += blames * group.hours[host] / all_hours
            totals[host] = (trials + blames, by_jobs, by_time)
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
