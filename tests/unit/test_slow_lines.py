"""Which line a slow rank is given, on seeded jobs without processes."""

import os
import random

import laggards
import pytest
from laggards import CAUSE, COLLECTIVE, ITEM
from seeds import seeds
from states import blamed

from hangwatch.agent.places import CodeMap
from hangwatch.model import Step
from hangwatch.node.history import SampleHistory
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder

WORK_S = [0.02, 0.2, 0.03]


def in_turn(size, line=lambda rank: CAUSE):
    return lambda rank, step: (line(rank), 0.6 * (step % size == rank))


@pytest.mark.parametrize("kind", laggards.KINDS)
def test_generated_faults(kind):
    for seed in seeds(15):
        verdict = laggards.play_a_fault(random.Random(seed), kind, longest_s=0.5)
        assert {suspect.line for suspect in verdict.suspects} - {None} == {CAUSE}, seed


@pytest.mark.parametrize("stride", [1, 4096], ids=["steps", "tokens"])
def test_work_that_all_share_is_not_blamed_though_each_spends_most_time_there(stride):
    verdict = laggards.play(random.Random(0), 8, WORK_S, in_turn(8), stride)
    assert blamed(verdict) == [(rank, CAUSE) for rank in range(8)]


@pytest.mark.parametrize("size", [3, 4, 8])
@pytest.mark.parametrize("wait", [COLLECTIVE, ITEM])
def test_a_delay_after_the_collective_makes_a_rank_late_in_the_next_step(size, wait):
    verdict = laggards.play(random.Random(0), size, WORK_S, in_turn(size), trailing=True, wait=wait)
    assert blamed(verdict) == [(rank, CAUSE) for rank in range(size)]


def test_two_ranks_in_turn_are_not_blamed_for_the_wait_that_precedes_each_turn():
    for seed in seeds(10):
        verdict = laggards.play(random.Random(seed), 2, WORK_S, in_turn(2), wait=ITEM)
        assert blamed(verdict) == [(0, CAUSE), (1, CAUSE)]


def test_samples_from_a_mild_rise_before_the_slowdown_are_left_out():
    for seed in seeds(10):
        verdict = laggards.play(
            random.Random(seed),
            2,
            lambda step: [0.05 + 0.012 * (step > 100)],
            lambda rank, step: (CAUSE, 0.15 * (step > 400)),
        )
        assert blamed(verdict) == [(0, CAUSE), (1, CAUSE)]


def test_ranks_that_take_turns_for_different_reasons_each_get_their_own():
    verdict = laggards.play(random.Random(0), 3, WORK_S, in_turn(3, lambda rank: 5 + rank))
    assert blamed(verdict) == [(0, 5), (1, 6), (2, 7)]


def test_uneven_batches_are_put_at_the_line_that_they_lengthen():
    verdict = laggards.play(random.Random(0), 4, [0.08, 0.2, 0.03], in_turn(4, lambda rank: 1))
    assert blamed(verdict) == [(rank, 1) for rank in range(4)]


def test_no_line_is_guessed_where_the_late_rank_looks_like_those_that_wait():
    verdict = laggards.play(random.Random(0), 4, WORK_S, in_turn(4, lambda rank: COLLECTIVE))
    assert blamed(verdict) == [(rank, None) for rank in range(4)]
    assert any(unknown.startswith("the line:") for unknown in verdict.unknown)


def test_short_steps_are_judged_by_seconds_of_samples():
    """25 such steps hold two or three samples."""
    for seed in seeds(5):
        verdict = laggards.play(
            random.Random(seed),
            4,
            [0.004],
            lambda rank, step: (CAUSE, 0.016 * (step > 700)),
        )
        assert blamed(verdict) == [(rank, CAUSE) for rank in range(4)]
        for suspect in verdict.suspects:
            assert "100%" not in suspect.details[0]


def test_samples_of_a_step_that_is_left_out_count_for_no_other():
    rank = laggards.Rank(random.Random(0))
    rank.stay(5, 60, done=0)
    rank.stay(1, 61, done=1)
    rank.history.by_step.note_steps([Step(2, 0, 1, arrivals=[(1, 61)])])
    [seen] = rank.history.by_step.line_samples(FrameBuilder(CodeMap(["/app"], [])))
    assert seen.frame.line == 1


def test_samples_by_step_stay_bounded(tmp_path):
    history, code = SampleHistory(tmp_path, os.getpid()), CodeMap(["/app"], [])
    for tick in range(1, 20_001):
        line = 1 if tick % 2 else tick
        place = [("/app/train.py", line, "main")]
        history.note(
            records.SampleRecord(tick / 100, (1, tick // 100), place=place), tick // 100, code
        )
        history.by_step.note_steps([Step(tick // 100, 0, 1)] if tick % 100 == 0 else [])
    samples = history.by_step.line_samples(FrameBuilder(code))
    assert sum(len(seen.steps) for seen in samples) == 96 * 16
    [usual] = [seen for seen in samples if seen.frame.line == 1]
    assert usual.steps == tuple((number, 50) for number in range(105, 201))
