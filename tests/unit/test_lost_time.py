"""Finding and naming the lost time that a median hides."""

import gc
import random
import sys
import threading
from itertools import islice

import laggards
import lost_time
import pytest
import states
from lost_time import step
from msgspec.structs import replace
from seeds import seeds

from hangwatch.agent import places
from hangwatch.agent.collector import CollectorClock
from hangwatch.agent.overheads import OverheadSampler
from hangwatch.agent.progress import StepClock
from hangwatch.coordinator.core.incidents import Incidents
from hangwatch.coordinator.core.trends import TrendMonitor
from hangwatch.diagnosis import explain_trend
from hangwatch.model import Frame, Gpu, GpuReading, Lag, Parts, Period, Trend
from hangwatch.model.notices import ClosingSummary
from hangwatch.model.steps import Loss, Overhead
from hangwatch.report import render
from hangwatch.report.notices import summary_text

PLACE = Frame("/app/train.py", 7, "main", True, "batch = parse(line)")


def first_trend(row, steps=200):
    return next((trend for _, trend in lost_time.trends(map(row, range(1, steps)))), None)


def snapshot(trend, size=2, seen=None, earlier=None, vitals=None):
    """Return a snapshot in which each rank has the overheads that `seen` has for it."""
    found = states.snapshot(*map(states.state, range(size)), trend=trend)
    for rank, state in found.ranks.items():
        state.periods = [
            Period([], [], vitals or {}, (overheads or {}).get(rank, {}))
            for overheads in (earlier, seen)
        ]
    return found


def incident(found):
    verdict = explain_trend(found)
    return verdict and render(verdict, found)


@pytest.mark.parametrize("kind", lost_time.HEALTHY)
def test_healthy_jobs_stay_silent(kind):
    assert not any(lost_time.false_alarm(random.Random(seed), kind, 400) for seed in seeds(10))


@pytest.mark.parametrize("kind", lost_time.FAULTS)
def test_faults_are_named(kind):
    assert all(lost_time.delay(random.Random(seed), kind, limit=300) for seed in seeds(10))


def test_recompilation_that_never_ends_is_reported_though_there_is_no_baseline():
    trend = first_trend(lambda number: [step(number, 0.1, compile_s=1.0)])
    assert (trend.loss.kind, trend.before) == ("compile", None)


def test_a_few_late_recompilations_are_not_reported():
    assert not first_trend(lambda number: [step(number, 0.1, compile_s=9.0 * (60 <= number < 68))])


@pytest.mark.parametrize(("every", "reported"), [(3, True), (9, True), (10, False), (25, False)])
def test_pauses_that_begin_late_count_only_if_they_are_frequent(every, reported):
    trend = first_trend(lambda n: [step(n, 0.1 + 2.0 * (n > 40 and n % every == 0))], 400)
    assert bool(trend and trend.long_steps) == reported


def test_a_host_that_begins_to_run_ahead_has_long_steps_and_the_same_mean():
    assert not first_trend(lambda n: [step(n, 0.2 if n < 60 else 0.05 + 0.75 * (n % 5 == 0))])


@pytest.mark.parametrize(
    ("is_late", "blamed"),
    [
        (lambda rank, number: rank == 1 and random.Random(number).random() < 0.25, [1]),
        (lambda rank, number: rank == 0 and number % 5 == 0, None),
        (lambda rank, number: rank == 0 and 0 in (number % 7, number % 11), None),
        (lambda rank, number: random.Random(3 * number + rank).random() < 0.1, None),
    ],
    ids=["fitful", "one schedule", "two schedules", "each rank's own batches"],
)
def test_long_steps_from_the_start_count_only_if_one_rank_makes_them_at_random(is_late, blamed):
    def delay(rank, number):
        return laggards.CAUSE, 0.8 * is_late(rank, number)

    found = laggards.play(random.Random(0), 3, [0.1], delay, steps=300)
    assert (found and [suspect.rank for suspect in found.suspects]) == blamed
    assert not found or found.suspects[0].line == laggards.CAUSE


def test_long_steps_on_all_ranks_are_placed_at_the_line_that_makes_them():
    def delay(rank, number):
        return laggards.CAUSE, 0.8 * (number > 50 and number % 5 == 0)

    found = laggards.play(random.Random(0), 2, [0.1], delay)
    assert found.headline.startswith("frequent long steps have raised the mean")
    assert [suspect.line for suspect in found.suspects] == [laggards.CAUSE] * 2


@pytest.mark.parametrize(
    ("collects", "kind", "where"),
    [
        (lambda rank, number: rank == 2, "straggler", "on rank 2 at"),
        (lambda rank, number: rank == number % 3, "straggler", "on every rank in turn at"),
        (lambda rank, number: number % 4 == 0, "slowdown", "on every rank at"),
    ],
)
def test_garbage_is_one_incident_that_blames_the_ranks_which_collect(collects, kind, where):
    monitor, incidents, now = TrendMonitor(), Incidents(lambda effect: None), 0.0
    seen = {rank: {"gc": Overhead(0.3, (PLACE,), "")} for rank in range(3)}
    for number in range(1, 200):
        pauses = [0.5 * (number > 50 and collects(rank, number)) for rank in range(3)]
        for rank, gc_s in enumerate(pauses):
            made = step(number, 0.1 + max(pauses) - gc_s, gc_s=gc_s)
            monitor.note(rank, [replace(made, arrivals=[(number, now + gc_s)])], 0, True, now)
        now += 0.1 + max(pauses)
        if trend := monitor.check(now, closing=False):
            monitor.examine(trend, snapshot(trend, 3, seen), incidents, now)
    [only] = incidents.all
    found = render(only.verdict, snapshot(None, 3))
    assert found.kind == kind and found.headline.startswith(f"garbage collection {where}")


def test_garbage_from_the_first_step_is_named_in_the_first_report():
    def row(number):
        late = (0.3 * (rank == number % 2) for rank in range(2))
        return [
            replace(step(number, 0.4 - gc_s, gc_s=gc_s), arrivals=[(number, number + gc_s)])
            for gc_s in late
        ]

    assert first_trend(row).loss.in_turns


def test_ranks_that_report_more_steps_than_others_are_not_blamed_for_that():
    monitor = TrendMonitor()
    monitor.stride = 8
    for number in range(1, 60):
        for rank in range(1 if number % 8 else 4):
            monitor.note(rank, [step(number, 0.1, gc_s=0.5)], 0, rank == 0, number)
    assert monitor.check(60, closing=False).loss.ranks == [0, 1, 2, 3]


@pytest.mark.parametrize(("gpu_percent", "reported"), [(99, False), (65, True)])
def test_garbage_costs_nothing_while_the_gpu_has_queued_work(gpu_percent, reported):
    steps = Parts(20, 60, 1.0, 0.0)
    trend = Trend(steps, None, None, None, loss=Loss("gc", [0], False, 0.3, 40, 0.3, steps))
    found = snapshot(trend, vitals={"gpu": gpu_percent})
    readings = [GpuReading(rank, Gpu(f"GPU-{rank}", rank)) for rank in range(2)]
    assert bool(incident(replace(found, evidence=readings))) == reported


@pytest.mark.parametrize(("earlier", "named"), [(0.0, True), (0.6, False)])
def test_a_thread_is_blamed_only_if_it_has_not_always_held_the_gil(earlier, named):
    lag = Lag([1], True, 0.4, 0.8, 25)
    trend = Trend(Parts(60, 85, 0.5, 0.0), Parts(5, 30, 0.1, 0.0), 60, lag)
    now, then = ({1: {"gil": Overhead(share, (PLACE,), "uploader")}} for share in (0.8, earlier))
    found = incident(snapshot(trend, seen=now, earlier=then))
    assert ("GIL" in found.headline) == named
    assert [(s.rank, s.line) for s in found.suspects] == [(1, PLACE.line if named else None)]


def test_the_summary_shows_what_compiling_has_cost():
    monitor = TrendMonitor()
    for number in range(1, 121):
        monitor.note(0, [step(number, 0.1, compile_s=0.9 * (number > 70))], 0, True, number)
    text = summary_text(ClosingSummary(120, 1, {}, [], monitor.step_times(), None, None))
    assert "a step: 100 ms at the start, 1 s at the end, 550 ms on average" in text
    assert "lost, of the time in steps: 82% to recompilation" in text


def test_collections_are_timed_without_running_python_code(monkeypatch):
    """Python code in a callback would run a signal's handler, whose exception is then lost."""
    clock, calls, others = CollectorClock(), [], gc.callbacks[:]
    gc.collect()
    gc.callbacks.clear()
    clock.start()
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        gc.collect()
    finally:
        sys.setprofile(None)
        gc.callbacks[:] = others
    assert "call" not in calls
    assert clock.total_s >= clock.latest()[1] > 0


def test_a_thread_that_computes_without_the_gil_is_no_rival():
    import ctypes  # noqa: F401
    import hashlib

    data, done = bytes(2**26), threading.Event()

    def digest():
        while not done.is_set():
            hashlib.sha256(data)

    def samples():
        sampler = OverheadSampler(StepClock(), threading.get_ident())
        while not done.wait(0.01):
            others = {thread.ident: None}
            rows = sampler.sample([], others, places.CodeMap([], []), False, True)[1]
            yield from (seconds for kind, seconds, *_ in rows if kind == "gil")

    thread = threading.Thread(target=digest)
    thread.start()
    try:
        held = list(islice(samples(), 10))
    finally:
        done.set()
        thread.join()
    assert sum(map(bool, held)) < 5
