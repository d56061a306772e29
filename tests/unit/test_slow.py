"""Finding slowdowns and late ranks in series of step times."""

import os
import random

import pytest
import series
from seeds import seeds

from hangwatch.agent.places import CodeMap
from hangwatch.coordinator.core.lateness import LatenessTracker
from hangwatch.coordinator.core.slowdown import SlowdownDetector
from hangwatch.model import Step
from hangwatch.node.history import MAX_SPANS, SampleHistory
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder


@pytest.mark.parametrize("slow_steps", [14, 18, 25])
def test_the_steps_before_a_lag_do_not_make_a_fixed_laggard_rotate(slow_steps):
    lateness = LatenessTracker()
    for number in range(40 + slow_steps):
        last, late_s = (1, 0.24) if number >= 40 else (number % 2 * 2, 0.001)
        for rank in range(3):
            arrivals = [(number, number + late_s * (rank == last))]
            lateness.note(rank, Step(number, 0, 0.06 + late_s, arrivals=arrivals), 0, now=0)
    lateness.settle(0, closing=True)
    lag = lateness.lag(growth_s=0.24)
    assert (lag.ranks, lag.fixed) == ([1], True)


def test_seeded_series_of_step_times():
    assert not any(series.false_alarm(random.Random(seed), 2000) for seed in seeds(50))
    delays = [series.delay(random.Random(seed), 1.5, limit=50) for seed in seeds(100)]
    assert delays.count(None) <= 1


def test_history_stays_bounded_and_keeps_the_beginning(tmp_path):
    history, code = SampleHistory(tmp_path, os.getpid()), CodeMap(["/app"], [])
    for second in range(1, 3000):
        sample = records.SampleRecord(
            second, place=[("/app/train.py", min(second // 20, 99), "main")]
        )
        history.note(sample, second, code)
    assert len(history.spans) == MAX_SPANS
    identity = records.IdentityRecord(1, None, None, 0, 1, None, None, 0, False, ["/app"], [], [])
    [share] = history.period(1, 19, FrameBuilder(identity)).own
    assert (share.frame.line, share.share) == (0, 1.0)


def test_a_steep_drift_from_the_first_step_is_not_taken_for_noise():
    detector = SlowdownDetector()
    changes = [detector.add(Step(number, 0, 0.1 * number)) for number in range(1, 50)]
    assert changes[-1].since.number < 20


def alarms(steps):
    detector = SlowdownDetector()
    return any(detector.add(Step(number, 0, *step)) for number, step in enumerate(steps))


def test_two_kinds_of_step_are_no_slowdown():
    dice = random.Random(0)
    assert not alarms((0.3 if number % 2 else 0.1,) for number in range(3000))
    assert not any(alarms((dice.choice([0.1, 0.3]),) for _ in range(2000)) for _ in seeds(20))


def test_workers_that_deliver_in_bursts_are_averaged_and_an_epochs_start_is_not_a_slowdown():
    def steps(wait_s):
        return ((0.2 + wait_s(number), wait_s(number), 8) for number in range(300))

    assert alarms(steps(lambda number: 2.0 * (number > 100 and number % 8 == 0)))
    assert not alarms(steps(lambda number: 30.0 * (number % 100 == 0)))
