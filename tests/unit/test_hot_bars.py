"""The agent leaves the loop of a hot bar, and still knows its moves and its plan."""

import copy
import gc
import io
import weakref
from collections.abc import Generator
from types import SimpleNamespace

import pytest
import tqdm

from hangwatch.agent import layout, plans, process
from hangwatch.agent.hooks import tqdm as hooks
from hangwatch.agent.progress import ProgressTracker


@pytest.fixture
def tracker(monkeypatch):
    made = ProgressTracker()
    monkeypatch.setitem(vars(process), "tracker", made)
    monkeypatch.setattr(process, "endpoint", SimpleNamespace(agent_thread=1))
    monkeypatch.setattr(process, "rank", None)
    monkeypatch.setattr(plans, "hot_bars", [])
    monkeypatch.setattr(hooks, "monotonic", lambda: 0.0)
    return made


@pytest.fixture
def make(tracker, monkeypatch):
    """Make bars of a class that is hooked for this test alone."""
    monkeypatch.setattr("os.register_at_fork", lambda **calls: None)
    kind = type("Bar", (tqdm.tqdm,), {"monitor_interval": 0})
    hooks.watch_bars(SimpleNamespace(tqdm=kind))
    return lambda *args, **options: kind(*args, file=io.StringIO(), mininterval=999, **options)


def progress_of(tracker, move, times):
    before = tracker.counters[layout.PROGRESS]
    for _ in range(times):
        move()
    return tracker.counters[layout.PROGRESS] - before


@pytest.mark.parametrize("disable", [False, True])
@pytest.mark.parametrize("how", ["iterated", "updated"])
def test_a_hot_bar_runs_no_hook_and_still_counts_once_it_is_slow(make, tracker, how, disable):
    bar = make(range(100_000), disable=disable)
    move = iter(bar).__next__ if how == "iterated" else lambda: bar.update()
    progress_of(tracker, move, 6000)
    assert progress_of(tracker, move, 1000) == 0
    process.follow_hot_bars()
    assert progress_of(tracker, process.follow_hot_bars, 3) == 0
    for _ in range(3):
        assert progress_of(tracker, lambda: (move(), process.follow_hot_bars()), 1) == 1


def test_without_the_agents_thread_each_move_counts_at_once(make, tracker):
    process.endpoint.agent_thread = None
    assert progress_of(tracker, iter(make(range(9000), disable=True)).__next__, 8001) == 8000


@pytest.mark.parametrize("disable", [False, True])
@pytest.mark.parametrize("how", ["iterated", "updated"])
def test_a_job_that_skips_ahead_keeps_its_plan(make, tracker, how, disable):
    bar = make(range(9000), disable=disable)
    move = iter(bar).__next__ if how == "iterated" else lambda: bar.update()
    progress_of(tracker, move, 1000)
    for _ in range(50):
        move()
        tracker.declared_step()
    plan = tracker.plans.shortfall(tracker.steps)
    assert (plan["done"], plan["total"]) == (pytest.approx(1050, abs=1), 9000)


def test_a_disabled_bar_whose_position_is_lost_is_no_plan(make, tracker):
    bar = make(total=20_000, disable=True)
    progress_of(tracker, lambda: bar.update(), 19_990)
    for _ in range(10):
        bar.update()
        tracker.declared_step()
    assert tracker.plans.shortfall(tracker.steps) is None


def test_a_hot_bar_keeps_nothing_alive_and_is_copied_as_itself(make):
    gc.disable()
    try:
        bar = make(total=9000, disable=True)
        kind, gone = type(bar), weakref.ref(bar)
        for _ in range(6000):
            bar.update()
        assert type(bar) is not kind and type(copy.copy(bar)) is kind
        for item in make(range(999), disable=True):
            if item == 900:
                break
        del bar
        assert gone() is None
    finally:
        gc.enable()
    process.follow_hot_bars()
    assert not plans.hot_bars


def test_a_loop_gives_every_item_and_closes_like_a_generator(make):
    assert list(make(range(1000))) == list(range(1000))
    bar = make(range(1000))
    loop = iter(bar)
    assert isinstance(loop, Generator)
    assert [loop.send(None) for _ in range(500)][-1] == 499
    loop.close()
    assert (bar.disable, bar.n, list(loop)) == (True, 499, [])
