"""Properties of the diagnosis, over generated programs for data, tensor and pipeline layouts."""

import random

import pytest
from seeds import seeds
from simulation import Layout, Play, Recorder, abridged, play_a_fault, play_a_stuck_gpu

from hangwatch.coordinator.core.focus import worth_a_second_look
from hangwatch.diagnosis import diagnose, wrong_data


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_no_moment_of_a_healthy_program_yields_a_verdict(backend):
    for seed in seeds(40):
        dice = random.Random(seed)
        layout = Layout(dice, backend)
        play = Play(layout, dice, Recorder(*[seed % 2] * 2, lagging=(0, 1)))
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


def suspects_of(snapshot):
    verdict = diagnose(snapshot)
    assert not verdict.proven
    return {suspect.rank for suspect in verdict.suspects}


def test_a_stuck_gpu_is_among_the_suspects_if_there_are_any():
    named = 0
    for seed in seeds(400):
        layout, recorder, rank, snapshot = play_a_stuck_gpu(seed)
        # A large world's verdict comes from abridged states, and then from a second look.
        first = abridged(snapshot, keep={0})
        second = abridged(snapshot, keep={0} | worth_a_second_look(diagnose(first), first))
        found = [suspects_of(one) for one in (snapshot, first, second)]
        assert all(rank in blamed for blamed in found if blamed), seed
        named += bool(found[0])
        if snapshot.ranks[rank].unstarted and (recorder.messages or layout.pp == 1):
            assert layout.pp > 1 or found[0] == {rank}, seed
            assert found[2] == found[0], seed
    assert named > len(seeds(400)) / 3
