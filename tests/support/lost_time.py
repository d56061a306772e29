"""Seeded jobs that lose time in ways that the median hides, and healthy ones that look alike."""

import math
from itertools import count, islice

import series

from hangwatch.coordinator.core.trends import TrendMonitor
from hangwatch.model import Step

HEALTHY = (
    "pauses",
    "buckets",
    "rare bucket",
    "sorted",
    "compiled buckets",
    "runs ahead",
    "garbage",
)
FAULTS = ("recompiles", "garbage", "garbage in turns", "long steps")


def trends(rows, every=1):
    """Yield each step's number and the trend that is due then. A row has each rank's step."""
    monitor, now = TrendMonitor(), 0.0
    for row in rows:
        now += row[0].length_s
        for rank, step in enumerate(row):
            monitor.note(rank, [step], 0, True, now)
        if not row[0].number % every and (trend := monitor.check(now, closing=False)):
            yield row[0].number, trend


def step(number, work_s, compile_s=0.0, gc_s=0.0):
    return Step(number, 0, work_s + compile_s + gc_s, compile_s=compile_s, gc_s=gc_s)


def healthy(dice, kind):
    """Yield the rows of one rank, with the noise and the periodic pauses of `series.healthy`."""
    sizes = [math.exp(dice.uniform(0, math.log(8))) for _ in range(dice.randint(2, 16))]
    every, compiled = dice.randint(2, 50), set()
    for number, work_s in zip(count(1), series.healthy(dice)):
        size, compile_s, gc_s = dice.choice(sizes), 0.0, 0.0
        if kind == "sorted":  # Each group of batches is sorted by length, longest first.
            work_s *= 1 + (sizes[0] - 1) * (1 - number % every / every) ** 3
        elif kind == "runs ahead":  # The host waits for its GPU only when it logs the loss.
            work_s *= 0.2 + 0.8 * every * (number % every == 0)
        elif kind == "garbage":  # All ranks collect on a schedule, for 5% of the time.
            gc_s = 0.05 * every * min(work_s, 0.2) * (number % every == 0)
        elif kind == "rare bucket":  # One batch in 5 to 20 is far longer than the rest.
            work_s *= 8 if dice.random() < 1 / (4 + every / 3) else 1
        elif "buckets" in kind:
            work_s *= size
            if kind == "compiled buckets" and size not in compiled:
                compiled.add(size)
                compile_s = dice.uniform(5, 60)
        yield [step(number, work_s, compile_s, gc_s)]


def false_alarm(dice, kind, steps):
    """Return the first trend in this many healthy steps, or None."""
    found = trends(islice(healthy(dice, kind), steps), every=10)
    return next((trend for _, trend in found), None)


def delay(dice, kind, limit=200):
    """Return after how many steps a fault that doubles the mean is named, or None at `limit`."""
    start, every = dice.randint(100, 300), dice.randint(3, 8)
    usual_s = math.exp(dice.uniform(math.log(0.05), math.log(2)))

    def row(number):
        work_s = usual_s * math.exp(dice.gauss(0, 0.1))
        lost_s = usual_s * every * (number >= start and dice.random() < 1 / every)
        if kind == "long steps":
            return [step(number, work_s + lost_s)]
        if kind == "recompiles":
            return [step(number, work_s, compile_s=lost_s)]
        late = dice.randrange(4) if kind == "garbage in turns" else 1
        return [
            step(number, work_s, gc_s=lost_s) if rank == late else step(number, work_s + lost_s)
            for rank in range(4)
        ]

    named = {"recompiles": "compile", "long steps": None}.get(kind, "gc")
    for number, trend in trends(map(row, range(1, start + limit))):
        if trend.loss.kind == named if trend.loss else trend.long_steps and not named:
            return number - start + 1
    return None
