"""Seeded series of step times, as healthy jobs have them."""

import math

from hangwatch.coordinator.core.slowdown import SlowdownDetector
from hangwatch.model import Step


def healthy(dice):
    """Yield step times with a warm-up, heavy tails, periodic pauses and varying batch lengths."""
    usual_s = math.exp(dice.uniform(math.log(0.2), math.log(5)))
    warm_up, extra = dice.randint(1, 30), dice.uniform(0.5, 10)
    jitter, lengths = dice.uniform(0.01, 0.06), dice.choice([0, 0, 0.05, 0.1, 0.2])
    every, width, pause = dice.randint(20, 500), dice.randint(1, 3), dice.uniform(2, 100)
    spikes = dice.uniform(0, 0.05)
    other_kind = dice.choice([1, 1, 1, 1.2])  # every second step, as with two optimizers
    step = 0
    while True:
        step += 1
        factor = math.exp(dice.gauss(0, jitter) + dice.gauss(0, lengths))
        factor *= other_kind if step % 2 else 1
        factor *= 1 + extra * math.exp(-3 * step / warm_up)
        factor *= dice.paretovariate(1.2) if dice.random() < spikes else 1
        yield usual_s * (factor + (pause if step % every < width else 0))


def false_alarm(dice, steps):
    """Return whether the detector reports a slowdown in this many healthy steps."""
    detector = SlowdownDetector()
    times = zip(range(steps), healthy(dice), strict=False)
    return any(detector.add(Step(number, 0, length_s)) for number, length_s in times)


def delay(dice, ratio, limit=200):
    """Return how many steps the detector needs to find a lasting slowdown, or None at `limit`."""
    detector, start = SlowdownDetector(), dice.randint(100, 1000)
    for number, length_s in zip(range(start + limit), healthy(dice), strict=False):
        slowed = number >= start
        if detector.add(Step(number, 0, length_s * (ratio if slowed else 1))) and slowed:
            return number - start + 1
    return None
