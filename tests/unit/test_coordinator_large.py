"""How the coordinator treats a very large world. The limits are lowered, so four ranks are one."""

import pytest
from fake_job import STUCK, FakeJob
from states import blamed, channel

from hangwatch.coordinator.core import heartbeats, schedule


@pytest.fixture
def job(monkeypatch):
    """A job with a timeout of 20 s whose rank 1 sticks at 5 s. Stacks are taken 4 s early."""
    monkeypatch.setattr(schedule, "SMALL_WORLD", 1)
    monkeypatch.setattr(schedule, "_LEAD_S_PER_RANK", 1.0)
    monkeypatch.setattr(heartbeats, "_BEATS_PER_S", 1)
    job = FakeJob(size=4, timeout=20).run(5)
    job.stick(1)
    return job


def test_the_verdict_is_prepared_early_and_reported_at_the_deadline_without_another_request(job):
    [incident] = job.run(20.5).incidents
    [(asked_at, request)] = job.requests
    assert request.stacks and request.full_ids and asked_at == pytest.approx(21.2, abs=0.3)
    assert job.reported_at == pytest.approx(25.2, abs=0.2) and blamed(incident) == [(1, STUCK)]
    assert job.states_of() == ["Checking", "AwaitingDeadline", "Hung"]
    assert "no progress for 20 s" in incident.evidence[-1]


@pytest.mark.parametrize("afterwards", [{"seconds": 0}, {"doing": "progress"}])
def test_a_prepared_verdict_is_dropped_if_the_rank_moves_in_time(job, afterwards):
    job.run(18)
    assert job.states_of()[-1] == "AwaitingDeadline"
    job.stick(1, **afterwards)
    assert not job.run(60).incidents and job.states_of()[2] == "Checking"


def test_a_rank_whose_gpu_is_stuck_is_fetched_in_full_before_it_is_reported(monkeypatch):
    monkeypatch.setattr(schedule, "SMALL_WORLD", 1)
    job = FakeJob(size=8, timeout=20)
    job.group = channel(range(8), backend="nccl")
    state_of = job.state_of

    def with_gpu_6_stuck(one, stacks):
        state, key = state_of(one, stacks), job.group.key
        state.outstanding, state.unstarted = {key: 1}, {key: int(one.rank == 6)}
        state.abridged = state.beat.id not in job.requests[-1][1].full_ids
        return state

    job.run(5)
    monkeypatch.setattr(job, "state_of", with_gpu_6_stuck)
    for rank in range(8):
        job.stick(rank)
    [incident] = job.run(25).incidents
    assert [suspect.rank for suspect in incident.suspects] == [6]
    first, second = (set(request.full_ids) for _, request in job.requests if request.stacks)
    assert second - first == {job.state_of(job.ranks[6], False).beat.id}
