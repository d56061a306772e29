"""When the coordinator reports, resolves and acts, on a simulated job with a fake clock."""

import math

import pytest
from fake_job import BARRIER, EXIT, FAULT_AT, RAISE, STUCK, FakeJob, after_fault, training
from msgspec.structs import replace
from states import beat, blamed

from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.events import (
    Peer,
    Received,
    Tick,
    TickMeasured,
)
from hangwatch.model import Bar, Count, Process
from hangwatch.model.plan import Reruns, SchedulerInfo
from hangwatch.transport import wire


def test_a_healthy_job_is_never_asked_for_anything_and_ends_with_a_summary():
    job = FakeJob(nodes=2, size=4, timeout=3, on_hang="kill").run(60)
    assert not job.requests and job.states_of() == []
    job.end()
    job.run(1)
    [(_, end)] = job.effects(effects.Exit)
    assert (end.summary.steps, end.summary.size, end.summary.incidents) == (300, 4, [])
    assert job.states_of("job") == ["Active", "Draining", "Finishing", "Done"]


def test_long_steps_never_disturb_the_ranks_for_their_stacks():
    job = FakeJob(step_s=20, tick_s=0.5).run(200)
    assert job.requests and not any(request.stacks for _, request in job.requests)
    assert not job.incidents


@pytest.mark.parametrize(
    ("fault", "kind", "line"),
    [
        (lambda job: job.mismatch(2), "collective_mismatch", BARRIER),
        (lambda job: job.crash(2, stays_alive=True), "rank_exited", RAISE),
        (lambda job: job.leave(2), "rank_exited", EXIT),
    ],
)
def test_a_proof_is_reported_from_two_snapshots_and_acted_on_after_ten_seconds(fault, kind, line):
    job = training(timeout={"default": "off"}, on_hang="kill")
    fault(job)
    job.run(60)
    [incident] = job.incidents
    assert (incident.kind, incident.proven, blamed(incident)) == (kind, True, [(2, line)])
    assert job.reported_at < FAULT_AT + 2 and job.killed_at == after_fault(10.2)
    assert sum(request.stacks for at, request in job.requests if at < job.reported_at) >= 2
    assert job.states_of()[-3:] == ["Checking", "Confirming", "Hung"]
    assert job.states_of("job") == ["Active", "Reporting", "Killing", "Done"]


def test_a_proof_that_only_one_snapshot_shows_is_not_reported():
    job = training()
    job.mismatch(2)
    job.run(5, until=lambda: "Confirming" in job.states_of())
    job.ranks[2].calls[-1], job.ranks[2].next_op = job.ranks[0].calls[-1], "all_reduce"
    job.run(60)
    assert job.states_of() == ["Checking", "Confirming", "Running"] and not job.incidents


@pytest.mark.parametrize(
    ("timeout", "doing", "reported_s", "killed_s"),
    [(3, None, 3, 3), (3, "work", 15, 15), ({}, None, 30, 480), ({}, "work", 150, 480)],
)
def test_a_stuck_rank_is_reported_at_its_deadline(timeout, doing, reported_s, killed_s):
    job = training(timeout=timeout, on_hang="kill", tick_s=0.1 if timeout else 0.2)
    job.stick(1, doing=doing)
    job.run(600)
    [incident] = job.incidents
    assert (incident.kind, incident.proven, blamed(incident)) == (
        "lagging_rank",
        False,
        [(1, STUCK)],
    )
    assert (job.reported_at, job.killed_at) == (
        after_fault(reported_s + 0.3),
        after_fault(killed_s + 0.3),
    )
    assert incident.notes == ["ending the job (--on-hang kill)"]
    assert ("stretched by activity" in incident.evidence[-1]) == bool(doing or not timeout)


def test_a_rank_that_makes_progress_may_keep_the_others_waiting_for_long():
    job = training(timeout=3, on_hang="kill", tick_s=0.2)
    job.stick(0, 120, doing="progress", phase="data")
    assert not job.run(130).incidents and job.ranks[0].step > 50


def test_the_default_action_only_notes_when_it_would_have_killed():
    job = training(timeout=3)
    job.stick(1)
    [incident] = job.run(60).incidents
    assert incident.notes == ["--on-hang kill would have ended the job now"] and not job.kills


def test_a_job_that_can_recover_is_not_killed_for_a_proof_alone():
    job = training(timeout=30, on_hang="kill")
    job.ranks[0].fields["recovers"] = True
    job.mismatch(2)
    job.run(60)
    assert job.reported_at < FAULT_AT + 2 and job.killed_at == after_fault(30.3)


def test_a_hang_that_ends_is_resolved_and_the_next_one_is_a_new_incident():
    job = training(timeout=3)
    job.stick(1, 6)
    [first] = job.run(10).incidents
    assert first.resolved and first.notes[-1] == "the hang is resolved, after 6.9 s"
    assert job.states_of() == ["Checking", "Hung", "Recovering", "Running"]
    job.stick(2)
    assert [(one.resolved, blamed(one)) for one in job.run(10).incidents] == [
        (True, [(1, STUCK)]),
        (False, [(2, STUCK)]),
    ]


@pytest.mark.parametrize(("saving_s", "delay_s"), [(2, 2), (math.inf, 5)])
def test_a_kill_waits_for_its_report_but_not_for_a_dead_disk(saving_s, delay_s):
    job = training(timeout=3, on_hang="kill")
    job.saving_takes_s = saving_s
    job.stick(1)
    job.run(30)
    assert job.killed_at - job.reported_at == pytest.approx(delay_s, abs=0.15)


@pytest.mark.parametrize("why", ["interrupted", "recovers"])
def test_a_hung_job_is_not_rerun_if_it_was_interrupted_or_restarts_its_own_ranks(why):
    job = training(on_hang="restart")
    job.mismatch(2)
    assert job.run(3).incidents
    (job.nodes["n1"] if why == "interrupted" else job.ranks[0]).fields[why] = True
    for rank in range(3):
        job.crash(rank)
    job.run(0.1 if why == "interrupted" else 2).end(130)
    assert job.run(5).exited and job.killed_at is None


def test_an_interrupted_job_has_not_crashed():
    job = training(on_hang="restart")
    job.nodes["n1"].fields["interrupted"] = True
    job.crash(0)
    job.end(130)
    assert job.run(5).exited and not job.incidents and not job.kills


def test_a_crash_that_ends_the_job_names_the_first_rank_to_fail():
    job = training(size=4, nodes=2, on_hang="restart")
    job.crash(3)
    job.run(0.3)
    job.end(1)
    [incident] = job.run(5).incidents
    assert (incident.kind, incident.crashed, blamed(incident)) == (
        "rank_exited",
        True,
        [(3, RAISE)],
    )
    assert job.exited and not job.kills


def test_a_job_that_its_scheduler_stops_leaves_the_positions_once_and_no_incident():
    job = training(scheduler=SchedulerInfo("slurm", "7", stops_by_signal=True))
    job.nodes["n1"].fields["interrupted"] = True
    job.run(2).end(143)
    job.run(5)
    [(_, saved)] = job.effects(effects.SavePositions)
    assert len(saved.snapshot.ranks) == 3 and job.exited and not job.incidents


def test_a_groups_own_timeout_is_foreseen_once():
    job = training(tick_s=0.5)
    job.ranks[0].fields["bar"] = Bar("Map", 10, 1000, 3000.0)
    job.stick(0, doing="progress", phase="data")
    assert not job.run(55).warnings
    [warning] = job.run(60).warnings
    assert "rank 0 needs about 50 min more (Map 10/1000)" in warning and "in 9 min" in warning


@pytest.mark.parametrize(("loaded_at", "warned"), [(0, True), (1001, False)])
def test_a_rerun_that_loads_no_checkpoint_is_warned_of(loaded_at, warned):
    job = FakeJob(reruns=Reruns(1, since=1000, step=40))
    job.ranks[1].fields["loaded_at"] = loaded_at
    assert ["reached step 40" in line for line in job.run(5).warnings] == [True] * warned


def test_commands_that_ask_for_stacks_together_share_one_request():
    job, commands = training(), [Peer(True, b"a"), Peer(True, b"b")]
    job.deliver([(peer, wire.Query("stacks")) for peer in commands])
    [(_, answer)] = job.run(1).effects(effects.AnswerStacks)
    assert answer.peers == commands and len(answer.snapshots[0].ranks) == 3
    assert len(job.requests) == 1


def test_checks_are_spaced_out_by_what_they_cost():
    class Slow(FakeJob):
        def deliver(self, messages):
            for event in (Received(messages, self.now), Tick(), TickMeasured(0.5)):
                self.handle(event)
            checks.update(one.schedule.checked_at for one in self.core.monitors.values())

    checks = set()
    Slow().run(15)
    assert 8 <= len(checks) <= 11  # one each 1.5 s, where free ones would be 150


@pytest.mark.parametrize(
    ("options", "fault", "expected"),
    [
        ({"timeout": {"default": "off"}}, {}, "no deadline: the timeout of this phase is off"),
        ({"timeout": 60}, {}, "s if nothing moves"),
        ({"timeout": 3}, {"doing": "progress"}, "rank 1 is awaited"),
        ({"on_hang": "kill"}, {}, "too early for the --on-hang action"),
    ],
)
def test_the_debug_log_says_why_nothing_has_happened(options, fault, expected):
    logs = {}
    for debug in (True, False):
        job = training(debug=debug, **options)
        job.stick(1, **fault)
        logs[debug] = [one.text for _, one in job.run(35).effects(effects.Observation)]
    assert any(expected in text for text in logs[True]) and not logs[False]


def test_a_slowdown_is_asked_about_once_and_again_when_it_is_much_worse():
    job = FakeJob(timeout=3, on_hang="kill").run(30)
    for step_s, asked in ((0.4, 1), (0.5, 1), (0.8, 2)):
        for rank in job.ranks:
            rank.step_s = step_s
        assert sum(bool(request.periods) for _, request in job.run(40).requests) == asked
    assert not job.kills


def test_a_slow_diagnosis_does_not_use_up_the_wait_for_the_report():
    job = training(timeout=3, on_hang="kill")
    job.saving_takes_s, original = math.inf, job.handle

    def handle(event):
        job.now += 6 * (isinstance(event, TickMeasured) and job.core.job.is_killing)
        original(event)

    job.handle = handle
    job.stick(1)
    job.run(10, until=lambda: job.reported_at)
    for delay_s, killed in ((4.9, False), (0.2, True)):
        job.now += delay_s
        original(Tick())
        assert (job.killed_at is not None) == killed


@pytest.mark.parametrize(("phase", "overdue"), [("startup", False), ("data", True)])
def test_an_idle_helper_beside_a_job_has_no_deadline_unless_it_converts_data(phase, overdue):
    job = training(timeout=3)
    helper = beat(9, key=None, asked=None, epoch=0, step=0, phase=phase, size=1)
    for second in range(10):
        idle = replace(helper, rank=0, progress_age_s=float(second))
        job.deliver([(Peer(False, b"other"), wire.Heartbeat("other", "other", [idle]))])
        job.run(1)
    assert job.states_of() == ["Checking"] * overdue


def test_a_stall_that_nothing_explains_is_examined_less_and_less_often():
    job = FakeJob(timeout=3)
    for rank in job.ranks:
        rank.fields["size"] = 4  # The fourth rank has joined, but is not watched.
    job.run(FAULT_AT).stick(0)
    job.ranks[0].fields["counts"] = [Count(job.group, 26)]
    job.ranks[0].in_call = True
    job.ranks[0].calls[-1] = replace(job.ranks[0].calls[-1], op="never finishes", seq=0)
    asked = [at for at, request in job.run(70).requests if request.stacks]
    assert not job.incidents and 5 <= len(asked) <= 7 and asked[-1] - asked[-2] > 15


def test_a_tie_is_held_back_for_five_seconds_while_a_rank_has_not_shown_its_calls():
    class Unread(FakeJob):
        def state_of(self, one, stacks):
            state = super().state_of(one, stacks)
            return replace(state, calls=[], process=Process(102)) if one.rank == 2 else state

    job = Unread(timeout=3).run(FAULT_AT)
    job.mismatch(1)
    [incident] = job.run(20).incidents
    assert {rank for rank, _ in blamed(incident)} == {0, 1} and job.reported_at == after_fault(8.4)


def test_a_verdict_is_kept_when_a_victim_fails_afterwards():
    job = training(timeout=3)
    job.stick(1)
    job.run(5).crash(0)
    [incident] = job.run(10).incidents
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(1, STUCK)])
