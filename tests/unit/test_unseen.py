"""A job whose steps cannot be seen is not hung, and its summary does not call it healthy."""

import itertools
import json
import os
import subprocess

import pytest
from fake_job import FakeJob, training
from jobs import until
from msgspec.structs import replace

from hangwatch.coordinator.core import deadlines, effects, pace
from hangwatch.node.pacing import stable_part
from hangwatch.node.unseen_work import LONGEST_PREPARATION_S, UnseenWork
from hangwatch.probes import procfs
from hangwatch.probes.records import SampleRecord
from hangwatch.report.notices import summary_text

NO_THREAD = 2**22 + 1  # above the largest id
ALONE = {"key": None, "rank": 0, "size": 1, "asked": None, "epoch": 0, "counts": []}


def stepless(size=1, **options):
    """Return a job of separate scripts that make no visible progress."""
    job = FakeJob(size=size, tick_s=1, on_hang="kill", **options)
    for rank in job.ranks:
        job.stick(rank.rank, phase="startup")
        rank.fields = {**ALONE, "unseen": True}
    return job


def work(job, seconds):
    job.ranks[0].fields["worked_age_s"] = 0.0
    job.run(seconds).ranks[0].fields["worked_age_s"] = None
    return job


def summary_of(job):
    job.end()
    return summary_text(job.run(5).effects(effects.Exit)[0][1].summary)


def test_a_job_that_works_unseen_is_told_so_once_and_its_idle_processes_are_spared_too():
    job = stepless(size=2)
    for phase, seconds in (("checkpoint", 3), ("startup", 500), ("checkpoint", 3)):
        job.stick(0, phase=phase)
        work(job, seconds)
    assert (job.incidents, job.killed_at) == ([], None)
    [warning] = job.warnings
    assert warning.startswith("cannot judge this job") and "hangwatch.step()" in warning
    assert "it is unknown whether the job was healthy" in summary_of(job)


@pytest.mark.parametrize("worked_s", [0, 250])
def test_a_process_that_gets_stuck_at_start_up_is_hung(worked_s):
    job = work(stepless(), worked_s).run(600)
    assert job.reported_at == pytest.approx(worked_s + 300, abs=3)
    assert job.killed_at == pytest.approx(max(480, worked_s + 300), abs=3)
    assert job.warnings == []


def test_a_standstill_after_long_unseen_work_is_reported_but_not_ended():
    job = work(stepless(), 310).run(350)
    assert (job.reported_at, job.killed_at) == (pytest.approx(610, abs=3), None)


@pytest.mark.parametrize(
    "fields", [{"unseen": False}, {"asked": ("n1", 0)}], ids=["torch", "process group"]
)
def test_a_job_is_judged_again_once_it_can_be_seen(fields):
    job = work(stepless(), 400)
    job.ranks[0].fields |= fields
    assert work(job, 200).killed_at == pytest.approx(480, abs=3)


def test_a_helper_that_polls_does_not_hide_a_stuck_script():
    job = stepless(size=2)
    job.ranks[0].fields["aside"] = True
    assert work(job, 500).killed_at == pytest.approx(480, abs=3)


def test_an_explicit_timeout_holds_and_the_report_says_what_to_add():
    job = work(stepless(timeout=20), 30)
    assert job.killed_at == pytest.approx(20, abs=3)
    assert "call hangwatch.step()" in job.incidents[0].advice[-1]


def test_steps_that_a_bar_has_timed_set_the_deadline():
    job = training(size=1)
    job.ranks[0].fields = {**ALONE, "unseen": True}
    job.run(5).stick(0)
    assert work(job, 60).reported_at == pytest.approx(40, abs=2)


def test_a_summary_is_clean_only_if_every_rank_was_watched_to_its_end():
    assert "incidents: none\n" in summary_of(training())

    partial = FakeJob(size=2)
    for rank in partial.ranks:
        rank.fields["size"] = 4
    text = summary_of(partial.run(3))
    assert "incidents: unknown\n  not watched: ranks 2-3\n" in text

    detached = training()
    detached.nodes["n1"].status = 0
    text = summary_text(detached.run(5).effects(effects.Exit)[0][1].summary)
    assert "incidents: unknown\n  no longer watched: 3 ranks that the command has left" in text


class Sleeper:
    """A real process that runs only when the test wakes it, and a meter that follows it."""

    def __init__(self, folder, process):
        self.folder, self.process, self.pid = folder, process, process.pid
        self.meter, self.clock = UnseenWork(folder, self.pid), itertools.count(10, 10)
        self.wake()

    def wake(self):
        self.process.stdin.write(b"x")
        self.process.stdout.read(1)
        until(lambda: procfs.read(self.pid, "stat").split()[2] == "S", pause_s=0.001)

    def worked(self, wakes, left=False, **sample):
        """Take a reading for each of `wakes`, and return whether the last ones showed work."""
        record = SampleRecord(**{"steps": None, **sample})
        for wake in (False, False, *wakes):
            self.wake() if wake else None
            self.meter.follow(now := next(self.clock), False, record, left, frozenset())
        age_s = self.meter.age_s(now)
        return age_s is not None and age_s < 10 * len(wakes)


@pytest.fixture
def sleeper(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["cat"], bufsize=0, **pipes) as process:
        yield Sleeper(tmp_path, process)


@pytest.mark.parametrize(
    ("wakes", "state", "works"),
    [
        ([True, True], {}, True),
        ([True, False, True], {"steps": "bars"}, True),
        ([False, False], {}, False),
        ([True, False], {}, False),
        ([True, True], {"steps": "hooks"}, False),
        ([True, True], {"phase": "data"}, False),
        ([True, True], {"steps": "bars", "flags": ["fetching"]}, False),
        ([True, True], {"left": True}, False),
    ],
)
def test_waking_up_again_and_again_is_work(sleeper, wakes, state, works):
    assert sleeper.worked(wakes, **state) == works


LOADER = [["/lib/torch/utils/data/_utils/worker.py", 300, "_worker_loop"]]


@pytest.mark.parametrize(
    ("own", "place", "works"),
    [(None, [], False), ("bars", [], True), ("bars", LOADER, False)],
    ids=["torch job", "JAX job", "idle loader"],
)
def test_whether_a_child_that_has_imported_torch_works_by_waking_up(sleeper, own, place, works):
    card = {"thread_id": None, "main_thread": 1, "agent_thread": None, "dump_fd": 3, "progress": 0}
    card |= {"place": place, "steps": "hooks"}
    (sleeper.folder / f"{sleeper.pid}.card").write_text(json.dumps(card))
    sleeper.meter = UnseenWork(sleeper.folder, os.getpid())
    assert sleeper.worked([True, True], steps=own, main_thread=NO_THREAD) == works


@pytest.mark.parametrize(
    ("busy", "preparing_s", "phase", "unseen"),
    [
        (True, LONGEST_PREPARATION_S, None, True),
        (True, 600, None, False),
        (False, LONGEST_PREPARATION_S, None, False),
        (True, LONGEST_PREPARATION_S, "checkpoint", False),
    ],
)
def test_a_script_that_stays_busy_without_using_torch_works_unseen(
    tmp_path, busy, preparing_s, phase, unseen
):
    meter, sample = UnseenWork(tmp_path, os.getpid()), SampleRecord(steps="hooks", phase=phase)
    meter.follow(5000, busy, sample, False, frozenset(), preparing_s)
    assert (meter.is_unseen(sample), meter.age_s(5000)) == (unseen, 0 if unseen else None)
    meter.restart()
    assert not meter.is_unseen(sample)
    assert LONGEST_PREPARATION_S + pace.UNTIMED_S <= deadlines.MAX_STRETCH * pace.UNTIMED_S


def test_the_age_of_unseen_work_does_not_make_a_large_job_send_more_heartbeats():
    beat = work(stepless(), 3).core.job.worlds.all[0].beats(0)[0]
    assert stable_part(beat) == stable_part(replace(beat, worked_age_s=9.0))
