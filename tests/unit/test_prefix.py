"""Timeouts that are easy to misread, nested prefixes, and scripts with a default PYTHONPATH."""

import os
import sys

import pytest

from hangwatch.agent.discovery import with_agent
from hangwatch.launch import injection, nesting
from hangwatch.launch.slurm import sbatch
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.runtime import search_path, settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1,200", "thousands separator.*write 1200$"),
        ("1,000,000s", "thousands separator.*write 1000000s$"),
        ("1,5m", r"decimal comma.*write 1\.5m$"),
        ("0,125h", r"decimal comma.*write 0\.125h$"),
        ("train=1,200", "thousands separator.*write train=1200$"),
        ("2m,data=10,000", "thousands separator.*write data=10000$"),
        ("data=2,5h,train=90", r"decimal comma.*write data=2\.5h$"),
        ("90s,10m", "every phase two timeouts, 90s and 10m; keep one"),
        ("default=1m,2m", "every phase two timeouts"),
        ("data=1m, DATA=2m", "data two timeouts"),
    ],
)
def test_a_list_with_two_timeouts_for_one_phase_is_refused(tmp_path, text, complaint):
    (file := tmp_path / "a.toml").write_text(f'timeout = "{text}"')
    for source, flags, environ in (
        ("--timeout", {"timeout": (text,)}, {}),
        ("HANGWATCH_TIMEOUT", {}, {"HANGWATCH_TIMEOUT": text}),
        ("a.toml: timeout", {"config": file}, {}),
    ):
        with pytest.raises(HangwatchError, match=f"{source}: .*{complaint}"):
            settings.load(flags, environ)


@pytest.mark.parametrize("text", ["timeout = [1,200]", "[timeout]\ndata = 5\nData = 6"])
def test_so_is_an_array_or_a_table(tmp_path, text):
    (file := tmp_path / "a.toml").write_text(text)
    with pytest.raises(HangwatchError, match="two timeouts"):
        settings.load({"config": file}, {})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("60", "data=5", "90", "data=7"), {"default": 90, "data": 7}),
        (("data=600,90",), {"default": 90, "data": 600}),
        (("data=5s,200,",), {"default": 200, "data": 5}),
        (("5,data=200",), {"default": 5, "data": 200}),
    ],
)
def test_a_repeated_flag_and_a_list_of_different_phases_are_accepted(flags, expected):
    assert settings.load({"timeout": flags}, {}).timeout == expected


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """A function that returns the environment that a wrapper gives its command."""
    monkeypatch.setattr(os, "environ", {})

    def environment(command, **given):
        plan = JobPlan(Settings(**given), "out", "n1", 1, wrapped=True)
        return injection.prepare(command, RunDir(tmp_path), plan)[1]

    return environment


@pytest.mark.parametrize(
    ("outer", "inner", "named"),
    [
        ({}, {"on_hang": "kill"}, None),
        ({"on_hang": "kill", "quiet": True}, {"on_hang": "kill"}, None),
        ({"timeout": {"data": 5.0}}, {"timeout": {"data": 5.0, "eval": 9.0}}, None),
        ({"timeout": {"default": 5.0}, "on_hang": "kill"}, {}, "--timeout, --on-hang;"),
        ({"notify_url": "https://localhost/secret"}, {}, "--notify-url;"),
    ],
)
def test_an_inner_prefix_names_what_it_drops(prepare, capfd, outer, inner, named):
    os.environ.update(prepare(["sh"], **outer))
    nesting.warn_of_dropped_flags(Settings(**inner))
    said = capfd.readouterr().err
    assert f"the outer one's {named}" in said if named else not said


def test_another_slurm_job_has_no_outer_prefix_and_a_submission_has(prepare, capfd):
    os.environ["SLURM_JOB_ID"] = "1"
    os.environ.update(prepare(["sh"], on_hang="kill"), SLURM_JOB_ID="2")
    nesting.warn_of_dropped_flags(Settings())
    assert not capfd.readouterr().err
    os.environ["SLURM_JOB_ID"] = "1"
    with pytest.raises(HangwatchError, match="not found"):
        sbatch.submit(["/missing/sbatch", "--help"], Settings())
    assert "--on-hang" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("#!/bin/sh\nexport PYTHONPATH=${PYTHONPATH:-lib}", with_agent("lib")),
        ('#!/usr/bin/env zsh\n: "${PYTHONPATH:="$PWD"}"', None),
        ('#!/bin/sh\nexport PYTHONPATH="lib:${PYTHONPATH:-}:${PYTHONPATH-""}"', with_agent("")),
        ("#!/bin/sh\necho ${PYTHONPATH:-unset} # PYTHONPATH=${PYTHONPATH:-lib}", with_agent("")),
        ("#!/usr/bin/python\nprint('PYTHONPATH=${PYTHONPATH:-$PWD}')", with_agent("")),
    ],
    ids=["plain", "computed", "empty", "only printed", "no shell"],
)
def test_a_shell_scripts_default_for_pythonpath(prepare, tmp_path, script, expected):
    (file := tmp_path / "job").write_text(script)
    assert prepare([str(file)]).get("PYTHONPATH") == expected


def test_the_jobs_folders_go_last_unless_hangwatch_is_installed_there(monkeypatch, tmp_path):
    root = search_path.__file__.removesuffix("/hangwatch/runtime/search_path.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"src:{root}")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path / "src"), root, "/site-packages"])
    search_path.put_job_last()
    assert sys.path == [root, "/site-packages", "", str(tmp_path / "src")]
