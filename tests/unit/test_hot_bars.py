"""The agent leaves the loop of a hot bar, and still knows its moves and its plan."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from types import SimpleNamespace

import pytest
import tqdm

from hangwatch.agent import layout, plans, process
from hangwatch.agent.hooks import hot_bars
from hangwatch.agent.hooks import tqdm as hooks
from hangwatch.agent.progress import ProgressTracker


@pytest.fixture
def tracker(monkeypatch):
    made = ProgressTracker()
    monkeypatch.setitem(vars(process), "tracker", made)
    monkeypatch.setattr(process, "endpoint", SimpleNamespace(agent_thread=1))
    monkeypatch.setattr(process, "rank", None)
    monkeypatch.setattr(plans, "hot_bars", [])
    for module in (hooks, hot_bars):
        monkeypatch.setattr(module, "monotonic", lambda: 0.0)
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


@pytest.mark.parametrize("disable", [False, True])
@pytest.mark.parametrize(("total", "done"), [(20_000, None), (40_000, 20_000)])
def test_a_hot_bar_keeps_its_position(make, tracker, disable, total, done):
    bar = make(total=total, disable=disable)
    for _ in range(10):
        bar.update()
        tracker.declared_step()
    progress_of(tracker, lambda: bar.update(2), 9995)
    assert (tracker.plans.shortfall(tracker.steps) or {}).get("done") == done


def test_a_hot_bar_keeps_nothing_alive_and_stays_as_it_is(make):
    gc.disable()
    try:
        bar = make(total=9000, disable=True)
        before, gone = (type(bar), dict(vars(bar))), weakref.ref(bar)
        for _ in range(6000):
            bar.update()
        assert (type(bar), vars(bar)) == before  # Dynamo guards on both.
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
    assert inspect.isgenerator(loop) and inspect.getgeneratorstate(loop) == "GEN_CREATED"
    with pytest.raises(TypeError, match="generator"):
        pickle.dumps(loop)
    assert [loop.send(None) for _ in range(500)][-1] == 499
    loop.close()
    assert (bar.disable, bar.n, list(loop)) == (True, 499, [])


@pytest.mark.parametrize("items", [5, 500])
def test_an_error_thrown_into_a_loop_closes_its_bar(make, items):
    bar = make(range(1000))
    loop = iter(bar)
    for _ in range(items):
        next(loop)
    with pytest.raises(KeyError):
        loop.throw(KeyError())
    assert (bar.disable, bar.n, list(loop)) == (True, items - 1, [])


def heat(bar):
    for _ in range(1000):
        bar.update()
    assert plans.hot_bars
    return bar


@pytest.mark.parametrize("disable", [False, True])
def test_a_method_that_was_kept_while_its_bar_was_hot_still_counts(make, tracker, disable):
    callback = heat(make(disable=disable)).update
    process.follow_hot_bars()
    assert progress_of(tracker, lambda: callback(n=1), 3) == 3


def test_an_error_in_a_hot_update_shows_no_frame_of_the_agent(make):
    bar = heat(make())
    with pytest.raises(TypeError) as caught:
        bar.update("one")
    assert not [entry for entry in caught.traceback if "/agent/" in str(entry.path)]


def test_a_copy_that_has_no_counts_still_shows_progress(make, tracker):
    bar = copy.deepcopy(heat(make(disable=True)))
    assert progress_of(tracker, bar.update, 3) == 3


def test_each_of_two_hot_loops_over_one_bar_counts(make, tracker):
    bar = make(range(100_000), disable=True)
    behind, ahead = iter(bar), iter(bar)
    progress_of(tracker, behind.__next__, 1000)
    progress_of(tracker, ahead.__next__, 9000)
    process.follow_hot_bars()
    next(behind)
    assert progress_of(tracker, process.follow_hot_bars, 2) == 1
