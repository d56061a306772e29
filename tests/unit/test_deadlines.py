"""When a deadline has passed, and when a job may be ended for it."""

import pytest
from states import beat, channel

from hangwatch.coordinator.core.deadlines import assess
from hangwatch.coordinator.core.pace import Pace
from hangwatch.coordinator.core.policy import allows_action
from hangwatch.coordinator.core.worlds import Worlds
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Stall
from hangwatch.model.settings import Settings

WORLD = channel(range(3))


def stalled(*beats, timeout=None, idle_is_fine=False):
    beats = {b.rank: b for b in beats}
    settings = Settings(timeout=timeout or {"default": 10.0})
    stall, _ = assess(beats, Graph(beats), settings, Pace(), idle_is_fine)
    return stall and stall.ranks


def waiter(rank, age_s, **fields):
    return beat(rank, [(WORLD, 1)], progress_age_s=age_s, call_age_s=age_s, **fields)


def test_waiting_for_a_rank_that_progresses_is_healthy():
    assert not stalled(waiter(0, 500), beat(1, progress_age_s=9), beat(2, progress_age_s=500))


def test_the_clock_starts_when_the_last_waiter_arrives():
    assert not stalled(waiter(0, 500), waiter(1, 9), beat(2, progress_age_s=500))
    assert stalled(waiter(0, 500), waiter(1, 11), beat(2, progress_age_s=500)) == (0, 1, 2)


@pytest.mark.parametrize(("age_s", "expected"), [(49, None), (51, (0, 1))])
def test_activity_stretches_a_deadline_five_times_at_most(age_s, expected):
    assert stalled(waiter(0, age_s), beat(1, progress_age_s=age_s, active_age_s=0)) == expected


def test_a_waiter_that_spins_stretches_nothing():
    assert stalled(waiter(0, 11, active_age_s=0), beat(1, progress_age_s=11)) == (0, 1)


def test_the_awaited_ranks_phase_decides():
    beats = (waiter(0, 99), beat(1, progress_age_s=99, phase="data"))
    assert not stalled(*beats, timeout={"default": 10.0, "data": "off"})
    assert stalled(*beats, timeout={"default": "off", "data": 10.0}) == (0, 1)


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, (0,)), ({"phase": "eval"}, None), ({"shadowing": True}, None)]
)
def test_collectives_alone_do_not_keep_a_training_step_alive(fields, expected):
    assert stalled(beat(0, progress_age_s=51, call_age_s=0, **fields)) == expected


@pytest.mark.parametrize(("phase", "expected"), [("startup", None), ("data", (0,))])
def test_an_idle_server_is_no_stall_unless_it_converts_data(phase, expected):
    assert stalled(beat(0, progress_age_s=99, phase=phase), idle_is_fine=True) == expected


def paced(lengths_s, **fields):
    pace, now = Pace(), 0.0
    pace.note(beat(0, step=0), now)
    for step, length_s in enumerate(lengths_s, 1):
        pace.note(beat(0, step=step - 1, **fields), now)
        now += length_s
        pace.note(beat(0, step=step), now)
    return pace


@pytest.mark.parametrize(
    ("lengths_s", "expected_s"),
    [
        ([], 300),
        ([200], 300),  # The first step is no measure.
        ([200, 1, 1], 30),
        ([1, 4, 9, 4], 90),
        ([1, 9] + [1] * 1100, 30),
        ([1, 100], 1000),
    ],
)
def test_auto_is_ten_times_the_longest_recent_step(lengths_s, expected_s):
    assert paced(lengths_s).timeout_s("train", compiling=False) == pytest.approx(expected_s)


def test_auto_is_five_minutes_while_compiling_or_in_an_untimed_phase():
    pace = paced([1, 1, 1])
    assert pace.timeout_s("train", compiling=True) == pace.timeout_s("checkpoint", False) == 300
    pace.note(beat(0, phase="checkpoint"), 10)
    pace.note(beat(0, phase="checkpoint", progress_age_s=20), 30)
    pace.note(beat(0), 31)
    assert pace.timeout_s("checkpoint", False) == 200


@pytest.mark.parametrize(
    ("proven", "quiet_s", "stall", "recovers", "expected"),
    [
        (True, 9, None, False, False),
        (True, 10, None, False, True),
        (True, 99, None, True, False),
        (False, 20, Stall((0,), 20, 20, explicit=True), True, True),
        (False, 479, Stall((0,), 479, 30), False, False),
        (False, 480, Stall((0,), 480, 30), False, True),
        (False, 999, None, False, False),
    ],
)
def test_when_a_job_may_be_ended(proven, quiet_s, stall, recovers, expected):
    assert allows_action(proven, quiet_s, stall, recovers) == expected


def test_a_rank_that_left_before_its_peer_began_is_of_the_same_world():
    worlds = Worlds()
    early = beat(0, size=2, asked=None, dead=True, left=True)
    worlds.update("n1", [early], 0)
    worlds.update("n1", [early, beat(1, size=2)], 1)
    assert [sorted(world.ranks()) for world in worlds.all] == [[0, 1]]


@pytest.mark.parametrize(("gpu_worked", "expected"), [(False, (0,)), (True, None)])
def test_a_rank_in_a_collective_is_active_only_through_its_gpu(gpu_worked, expected):
    waiting = beat(0, progress_age_s=11, active_age_s=0, communicating=True, gpu_worked=gpu_worked)
    assert stalled(waiting) == expected
