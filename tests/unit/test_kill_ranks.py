"""`--on-hang kill-ranks`, on the real coordinator core and a simulated job."""

import math

import pytest
from fake_job import FakeJob, after_fault, training

from hangwatch.coordinator.core import effects
from hangwatch.transport.wire import LauncherInfo

ENDING = "ending the ranks, for their launcher to restart (--on-hang kill-ranks)"


def elastic(**options):
    job = training(size=4, nodes=2, on_hang="kill-ranks", **options)
    for rank in job.ranks:
        rank.fields["recovers"] = True
    return job


def test_a_proof_ends_the_ranks_of_every_node_after_10_s_although_restarts_are_left():
    job = elastic()
    job.mismatch(3)
    job.run(30)
    assert job.kills == [(after_fault(10.5), "n1"), (after_fault(10.5), "n2")]
    assert all(rank.dead for rank in job.ranks)
    assert (job.killed_at, job.states_of("job")) == (None, ["Active"])
    assert [(one.kind, one.notes) for one in job.incidents] == [("collective_mismatch", [ENDING])]


def test_the_restarted_ranks_are_a_new_world_that_is_watched_and_ended_in_its_turn():
    job = elastic(timeout=3)
    job.stick(0)
    job.run(5).restart()
    job.run(10)
    assert (len(job.kills), len(job.incidents)) == (2, 1)
    job.stick(2)
    job.run(5)
    assert [(one.world, one.suspects[0].rank) for one in job.incidents] == [(0, 0), (1, 2)]
    assert all(rank.dead for rank in job.ranks)


def test_a_stall_without_proof_is_left_alone_for_8_minutes():
    job = elastic(tick_s=0.5)
    job.stick(1)
    job.run(500, until=lambda: job.kills)
    assert job.kills[0][0] == pytest.approx(485, abs=2)


@pytest.mark.parametrize(("saving_s", "delay_s"), [(2, 2), (math.inf, 5)])
def test_the_kill_waits_for_the_report_but_not_for_ever(saving_s, delay_s):
    job = elastic(timeout=3)
    job.saving_takes_s = saving_s
    job.stick(1)
    job.run(15)
    assert job.kills[0][0] - job.reported_at == pytest.approx(delay_s, abs=0.3)


def test_a_node_that_missed_the_order_gets_it_when_it_is_back():
    job = elastic(timeout=3)
    job.saving_takes_s = 1
    job.stick(1)
    job.run(10, until=lambda: job.reported_at).cut("n2", 30)
    job.run(25)
    assert [rank.dead for rank in job.ranks] == [True, True, False, False]
    job.run(10)
    assert all(rank.dead for rank in job.ranks)
    assert len(job.incidents) == 1


def test_another_world_is_spared():
    job = elastic(timeout=3)
    job.ranks[3].fields |= {"key": "other", "rank": 0, "size": 1, "counts": [], "idle": True}
    for rank in job.ranks[:3]:
        rank.fields["size"] = 3
    job.stick(1)
    job.run(10)
    assert [rank.dead for rank in job.ranks] == [True, True, True, False]


def test_launchers_that_wait_for_a_node_are_not_ended():
    job = FakeJob(size=0, timeout=3, on_hang="kill-ranks")
    job.nodes["n1"].fields["launcher"] = LauncherInfo(1, "torchrun", min_nodes=2, waiting=True)
    [incident] = job.run(15).incidents
    assert incident.notes == ["--on-hang kill-ranks ends nothing, since no rank has started"]
    assert not job.kills and not job.effects(effects.Kill)
