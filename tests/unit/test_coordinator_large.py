"""How the coordinator treats a very large world. The limits are lowered, so four ranks are one."""

import pytest
from fake_job import STUCK, FakeJob
from states import blamed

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
