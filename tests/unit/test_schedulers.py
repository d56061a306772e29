"""Which scheduler a process runs under, and what the plan then says of it."""

import os
import re

import pytest

from hangwatch import schedulers
from hangwatch.launch.plan import make_plan
from hangwatch.model.plan import Meeting, SchedulerInfo
from hangwatch.model.settings import Settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.schedulers.base import QueuedJob

BATCH = {"SLURM_JOB_ID": "48"}
TASK = BATCH | {
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_NODEID": "0",
    "SLURM_LOCALID": "0",
}


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("variables", "program", "expected", "own_log"),
    [
        ({}, "python", SchedulerInfo("local", "", stops_by_signal=False), True),
        ({}, "/usr/bin/srun", SchedulerInfo("local", "", stops_by_signal=True), True),
        (BATCH, "python", SchedulerInfo("slurm", "48", stops_by_signal=True), True),
        (TASK, "python", SchedulerInfo("slurm", "48", stops_by_signal=True), False),
    ],
)
def test_the_plan_describes_the_scheduler(environ, variables, program, expected, own_log):
    environ |= variables
    plan = make_plan(Settings(), [program])
    assert (plan.scheduler, plan.own_log) == (expected, own_log)
    assert plan.name == (expected.job_id or str(os.getpid()))
    assert re.fullmatch(expected.job_id or r"\d+-\d+-\d+", os.path.basename(plan.out))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Meeting("slurm 48.2 0", ("gpu07",), hosting=True)),
        ({"SLURM_NODEID": "1"}, Meeting("slurm 48.2 0", ("gpu07",), hosting=False)),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"RANK": "0", "TORCHELASTIC_RUN_ID": "x"}, None),
    ],
)
def test_the_wrappers_of_a_step_meet_at_its_first_task(environ, variables, expected):
    environ |= TASK | variables
    assert make_plan(Settings(), ["python"]).meeting == expected


def test_requeue_is_refused_outside_a_job(environ):
    with pytest.raises(HangwatchError, match="needs a Slurm batch job"):
        make_plan(Settings(on_hang="requeue"), ["python"])


def test_the_queue_is_read_where_its_programs_are_installed(environ, tmp_path):
    environ["PATH"] = str(tmp_path)
    assert schedulers.installed().queued() == []
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 51 48_3 RUNNING gpu07\necho a notice\n")
    (tmp_path / "squeue").chmod(0o700)
    assert schedulers.installed().queued() == [QueuedJob("51", "48_3", "RUNNING", "gpu07")]


def test_a_remote_command_drops_the_variables_of_another_allocation(environ):
    environ |= BATCH
    given = {"SLURM_NTASKS": "8", "SRUN_DEBUG": "1", "SLURM_CONF": "c", "HOME": "h"}
    job = QueuedJob("51", "51", "RUNNING", "gpu07")
    command, environment = schedulers.current().remote_command(job, ["true"], given)
    assert command[:3] == ["srun", "--jobid=51", "--nodelist=gpu07"] and command[-1] == "true"
    assert environment == {"SLURM_CONF": "c", "HOME": "h"}
