"""A busy rank is named at its timeout, in one line that is no incident."""

import pytest
import states
from fake_job import STUCK, after_fault, training
from msgspec.structs import replace

from hangwatch.coordinator.core import effects
from hangwatch.model import Thread


def notices(job):
    return [(at, effect.warning) for at, effect in job.effects(effects.Warn)]


def test_a_spinning_rank_is_named_at_its_timeout_and_reported_when_that_said():
    job = training(timeout=20, on_hang="kill")
    job.stick(2, doing="work")
    job.run(90)
    [(at, notice)] = notices(job)
    assert at == after_fault(20)
    assert job.warnings == [
        "rank 2 is busy at train.py:20 with no progress for 20 s; ranks 0-1 wait for it. "
        "If this goes on, it counts as hung in 80 s."
    ]
    assert (job.incidents, job.killed_at) == ([], None)
    assert job.run(20).reported_at == pytest.approx(at + notice.left_s, abs=0.7)


def test_a_place_that_has_recovered_is_not_named_again_on_any_rank_but_another_is():
    job = training(timeout=5)
    for rank in (2, 2, 0):
        job.stick(rank, 8, doing="work")
        job.run(12)
    job.ranks[1].fields["place"] = states.at(77)
    job.stick(1, 8, doing="work")
    job.run(12)
    assert [(n.ranks, n.place.line) for _, n in notices(job)] == [((2,), STUCK), ((1,), 77)]
    assert not job.incidents


@pytest.mark.parametrize(
    ("spells", "stuck_s"),
    [
        (((30, 31, 32, 32, 32, 32, 33, 33), (31,) * 8, (33,) * 8), 16),
        (((30, 31, 32, 33), (34, 31, 35, 36), (36, 37, 38, 39)), 8),
    ],
    ids=["at lines that were seen", "at a line that was never seen"],
)
def test_a_loop_of_several_lines_is_not_named_again(spells, stuck_s):
    job = training(timeout=5)
    for lines in spells:
        job.stick(2, stuck_s, doing="work")
        for line in lines:
            job.ranks[2].fields["place"] = states.at(line)
            job.run(2)
        job.run(3)
    assert len(job.warnings) == 1


def test_a_rank_is_named_at_a_new_place_even_if_its_progress_was_heard_of_late():
    job = training(timeout=5)
    job.stick(2, doing="work")
    job.run(8)
    job.ranks[2].fields.update(place=states.at(77), progress_age_s=2.0)
    job.run(2)
    del job.ranks[2].fields["progress_age_s"]
    job.run(2)
    assert [notice.place.line for _, notice in notices(job)] == [STUCK, 77]


def test_nothing_is_said_once_the_job_has_been_told_to_stop():
    job = training(timeout=5, size=4, nodes=2)
    job.stick(3, doing="work")
    job.nodes["n1"].fields["interrupted"] = True
    assert not job.run(15).warnings


@pytest.mark.parametrize("doing", [None, "progress"])
def test_nothing_is_said_of_a_rank_that_sleeps_or_progresses(doing):
    job = training(timeout=5)
    job.stick(2, doing=doing)
    assert not job.run(30).warnings


def test_nothing_is_said_if_the_work_has_ended_before_the_timeout():
    job = training(timeout=10)
    job.stick(2, doing="work")
    job.run(4).stick(2)
    assert job.run(20).incidents
    assert not job.warnings


def test_waiters_that_spin_outside_their_call_are_named_only_as_waiters():
    job = training(timeout=5)
    job.stick(2, doing="work")
    for one in job.ranks[:2]:
        one.fields.update(communicating=False, active_age_s=0.0)
    [(_, notice)] = notices(job.run(10))
    assert (notice.ranks, notice.others, notice.waiters) == ((2,), (), (0, 1))


@pytest.mark.parametrize("wait", ["awaits_gpu", "communicating"])
def test_an_awaited_rank_that_itself_waits_is_not_named(wait):
    job = training(timeout=5)
    job.stick(2, doing="work")
    job.ranks[2].fields.update({wait: True, "gpu_worked": True})
    job.run(15)
    assert (job.warnings, job.incidents) == ([], [])


@pytest.mark.parametrize(("backend", "named"), [("gloo", [(0, 1, 2)]), ("nccl", [])])
def test_if_nobody_waits_ranks_are_named_unless_they_may_poll_a_call(backend, named):
    job = training(timeout=5)
    job.group = replace(job.group, backend=backend)
    for rank in range(3):
        job.stick(rank, doing="work")
    assert [notice.ranks for _, notice in notices(job.run(15))] == named


def show_stacks(job, monkeypatch, lines):
    state_of = job.state_of

    def with_true_line(one, stacks):
        state = state_of(one, stacks)
        state.process.threads = [Thread("MainThread", (states.at(n),), main=True) for n in lines]
        return state

    monkeypatch.setattr(job, "state_of", with_true_line)


@pytest.mark.parametrize(("read", "where"), [(True, "at train.py:99"), (False, "(last seen at")])
def test_the_line_of_a_rank_that_holds_the_gil_comes_from_its_stack(monkeypatch, read, where):
    job = training(timeout=5)
    show_stacks(job, monkeypatch, [99] * read)
    job.ranks[2].fields["holds_gil"] = True
    for _ in range(2):
        job.stick(2, 8, doing="work")
        job.run(12)
    [line] = job.warnings
    assert line.startswith(f"rank 2 is busy {where}")
    assert {id for _, asked in job.requests if asked.stacks for id in asked.ids} == {"n1/102"}
    assert not job.incidents


def test_the_line_from_before_a_rank_took_the_gil_does_not_count_as_named(monkeypatch):
    job = training(timeout=5)
    for line in (98, 99):
        with monkeypatch.context() as patch:
            show_stacks(job, patch, [line])
            job.stick(2, 8, doing="work")
            for holds_gil, seconds in ((False, 3), (True, 9)):
                job.ranks[2].fields["holds_gil"] = holds_gil
                job.run(seconds)
    assert [notice.place.line for _, notice in notices(job)] == [98, 99]
