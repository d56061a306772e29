"""What a run's record says of its time, its faults and its outcome, on a fake clock."""

import pytest
from fake_job import STUCK, FakeJob, training

from hangwatch.coordinator.core import trends
from hangwatch.coordinator.core.events import OwnerExited
from hangwatch.model.findings import Finding, Reason, Verdict
from hangwatch.model.history import Place, places_of, reassign


def seconds(job):
    """Return the time of one rank by use, without the uses that have had under a second."""
    shares = {use: gpu_s / len(job.ranks) for use, gpu_s in job.core.ledger.gpu_s.items()}
    return {use: spent_s for use, spent_s in shares.items() if spent_s >= 1}


def about(**spent_s):
    return pytest.approx(spent_s, abs=1.5)


def outcome(job, has_status=True):
    return job.core.ledger.outcome(job.exited, has_status)


def test_a_healthy_job_is_unknown_until_it_has_finished():
    job = training(size=4, nodes=2)
    job.stick(0, 10, doing="progress", phase="checkpoint")
    assert outcome(job.run(20)) == "unknown"
    job.end()
    ledger = job.run(5).core.ledger
    assert (outcome(job), ledger.ranks, ledger.hosts()) == ("finished", 4, ["n1", "n2"])
    assert seconds(job) == about(training=15, checkpoints=10)


def test_a_stall_counts_from_the_last_progress_although_the_job_is_killed_at_once():
    job = training(timeout=20, on_hang="kill")
    job.stick(1)
    job.run(30, until=lambda: job.kills).run(0.5)
    assert (outcome(job), seconds(job)) == ("hung", about(training=5, stalls=21))
    [fault] = job.core.ledger.faults(lambda _: 7.0)
    assert (fault.effect, fault.open, [p.line for p in fault.places]) == ("hang", True, [STUCK])


def test_a_stall_that_ends_costs_its_time_and_leaves_the_outcome_alone():
    job = training(timeout=5)
    job.stick(1, 20)
    job.run(35).end()
    assert (outcome(job.run(5)), seconds(job)) == ("finished", about(training=19, stalls=21))


def test_slowness_costs_the_growth_of_the_steps_from_the_first_slow_one(
    monkeypatch,
):
    # The simulated ranks have no profiles, from which the diagnosis would explain the trend.
    findings = (Finding("slowdown", Reason()),)
    verdict = Verdict(findings=findings, phase="train", step=None, advisory=True)
    monkeypatch.setattr(trends, "explain_trend", lambda snapshot: verdict)
    job = FakeJob().run(30)
    for rank in job.ranks:
        rank.step_s = 0.4
    assert seconds(job.run(60)) == pytest.approx({"training": 60, "slowness": 30}, abs=4)


@pytest.mark.parametrize(("hangs", "expected"), [(False, "interrupted"), (True, "hung")])
def test_a_job_that_is_stopped_from_outside_is_hung_if_it_was(hangs, expected):
    job = training(timeout=3)
    if hangs:
        job.stick(1)
    job.run(10).nodes["n1"].fields["interrupted"] = True
    job.end(143)
    assert outcome(job.run(20)) == expected


@pytest.mark.parametrize(("has_status", "expected"), [(True, "finished"), (False, "crashed")])
def test_without_an_exit_status_the_ranks_tell_of_a_crash(has_status, expected):
    job = training(size=1)
    job.crash(0)
    job.run(2).end(0)
    assert outcome(job.run(20), has_status) == expected


def test_a_coordinator_that_has_lost_its_relay_does_not_know_the_outcome():
    job = training()
    job.cut("n1", ranks_too=False)
    job.handle(OwnerExited())
    assert job.run(30).exited and outcome(job, has_status=False) == "unknown"


def test_a_lost_node_is_blamed():
    job = training(size=4, nodes=2)
    job.cut("n2")
    assert [fault.bad_nodes for fault in job.run(19).core.ledger.faults(float)] == [["n2"]]


def test_a_stuck_child_stands_for_its_rank():
    loop, item, other = Place("train.py", 5), Place("data.py", 88), Place("train.py", 9)
    suspects = [(1, False, loop), (1, True, item), (2, False, other), (3, False, other)]
    assert places_of(suspects) == [item, other]


def test_reassigned_time_is_never_more_than_there_was():
    gpu_s = {"startup": 4.0, "checkpoints": 2.0, "training": 3.0}
    reassign(gpu_s, 4, "checkpoint", "stalls")
    assert gpu_s == {"startup": 4, "checkpoints": 0, "training": 1, "stalls": 4}
    reassign(gpu_s, 100, "train", "stalls")
    assert gpu_s["stalls"] == sum(gpu_s.values()) == 9
