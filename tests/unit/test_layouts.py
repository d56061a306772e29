"""Properties of the diagnosis, over generated programs for data, tensor and pipeline layouts."""

import random

import pytest
from seeds import seeds
from simulation import Layout, Play, play_a_fault

from hangwatch.diagnosis import diagnose, wrong_data


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_no_moment_of_a_healthy_program_yields_a_verdict(backend):
    for seed in seeds(40):
        dice = random.Random(seed)
        layout = Layout(dice, backend)
        play = Play(layout, dice)
        for _ in play.run():
            # Every moment of a small layout, and a sample of a large one's.
            if dice.random() < 16 / len(layout.places) ** 2.5:
                snapshot = play.snapshot()
                assert (diagnose(snapshot), wrong_data(snapshot)) == (None, []), seed
        assert not (play.hung or play.crashed), seed


def test_the_rank_with_the_fault_is_always_a_suspect():
    outcomes = {seed: play_a_fault(seed)[2:] for seed in seeds(500)}
    seen = {seed: outcome for seed, outcome in outcomes.items() if outcome[1] is not None}
    assert [seed for seed, (rank, blamed) in seen.items() if rank not in blamed] == []
    assert sum(blamed == {rank} for rank, blamed in seen.values()) > 0.8 * len(seen)
