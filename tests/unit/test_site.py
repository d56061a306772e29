"""The site's and the user's settings, shared reports, and what a stopped job leaves."""

import os
import stat

import pytest
import states
from fake_job import training
from hypothesis import given
from hypothesis import strategies as st

from hangwatch import demo
from hangwatch.agent import discovery, layout, standalone, unprefixed
from hangwatch.cli import cli
from hangwatch.coordinator.core import effects
from hangwatch.model.ranks import Ending
from hangwatch.report import files, positions
from hangwatch.report.sharing import GroupAccess
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir
from hangwatch.schedulers import kubernetes


@pytest.fixture
def environ(tmp_path):
    (tmp_path / ".config/hangwatch").mkdir(parents=True)
    return {"HOME": str(tmp_path), "HANGWATCH_SITE_CONFIG": str(tmp_path / "site")}


def test_each_source_overrides_those_below_it(tmp_path, environ):
    phases = ["startup", "data", "train", "eval", "checkpoint"]
    limits = [",".join(f"{phase}={n + 1}" for phase in phases[n:]) for n in range(5)]
    for name, limit in zip(
        ("site", ".config/hangwatch/config.toml", "given"), limits, strict=False
    ):
        (tmp_path / name).write_text(f"timeout = '{limit}'\r\n", encoding="utf-8-sig")
    flags = {"config": tmp_path / "given", "timeout": (limits[4],)}
    chosen = settings.load(flags, environ | {"HANGWATCH_TIMEOUT": limits[3]})
    assert [chosen.timeout[phase] for phase in phases] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_bytes(b"\xff\x00"), "not UTF-8"),
        (lambda path: path.write_text("quiet = true\ntimeot = 3"), "did you mean timeout?"),
        (lambda path: path.write_text("out = '/proc/x'"), "set logs instead"),
        (lambda path: path.write_text("on_hang = 'requeue'"), "write kill"),
    ],
)
def test_a_faulty_site_file_costs_one_line_and_none_of_the_users_settings(
    tmp_path, environ, make, cause
):
    make(tmp_path / "site")
    lines = []
    chosen = settings.load({"debug": True}, environ, warn=lines.append)
    assert chosen == settings.Settings(debug=True) and len(lines) == 1 and cause in lines[0]


@pytest.mark.parametrize(("error", "count"), [(FileNotFoundError, 0), (PermissionError, 1)])
def test_a_site_needs_no_file_but_a_closed_folder_costs_one_line(
    monkeypatch, tmp_path, error, count
):
    def lstat(path):
        raise error

    lines = []
    with monkeypatch.context() as patch:  # No folder is closed to root, who may run this test.
        patch.setattr(settings, "SITE_FILE", str(tmp_path / "site"))
        patch.setattr(os, "lstat", lstat)
        chosen = settings.load({}, {}, warn=lines.append)
    assert (chosen, len(lines)) == (settings.Settings(), count)


def test_the_demo_neither_waits_for_a_sites_timeout_nor_alerts_its_staff(
    monkeypatch, tmp_path, environ
):
    (tmp_path / "site").write_text("timeout = '1h'\nnotify_command = 'page'\nlogs = 'there'")
    chosen = []
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(demo, "run", lambda kind, given: chosen.append(given))
    cli.main(["--timeout=data=5", "demo"], standalone_mode=False)
    assert chosen == [settings.Settings(timeout={"data": 5}, logs="there")]


def test_the_variables_of_a_kubernetes_service_are_no_mistaken_settings():
    names = ("HANGWATCH_SERVICE_HOST", "HANGWATCH_METRICS_PORT", "HANGWATCH_PORT_80_TCP_ADDR")
    environ = dict.fromkeys((*names, "KUBERNETES_SERVICE_HOST"), "192.0.2.1")
    assert settings.load({}, environ) == settings.Settings()


def test_a_fault_in_the_users_own_file_is_an_error(tmp_path):
    (tmp_path / "hangwatch").mkdir()
    (tmp_path / "hangwatch/config.toml").write_text("on_hang = 'kil'")
    with pytest.raises(HangwatchError, match=r"config\.toml: on_hang"):
        settings.load({}, {"XDG_CONFIG_HOME": str(tmp_path), "HOME": "/nonexistent"})


@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=5", "n1:5"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1", None),  # Two jobs could have these alike.
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=n1 MASTER_PORT=5", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0", "7:0"),
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PTY_PORT=1",
            None,
        ),
    ],
)
def test_which_variables_make_a_rank_without_a_prefix(monkeypatch, variables, key):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert getattr(unprefixed.launched_rank(), "key", None) == key


def test_the_variables_of_a_job_count_only_while_it_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {layout.INTERPRETER_VARIABLE: "python"})
    os.environ[layout.JOB_VARIABLE] = discovery.describe(str(tmp_path), "", wrapped=False)
    assert not unprefixed.applies()
    tmp_path.rmdir()
    assert unprefixed.applies() and layout.JOB_VARIABLE not in os.environ


@pytest.mark.parametrize(
    ("mark", "exits"), [("killed", [124]), ("ranks_killed", [124]), ("registered", [])]
)
def test_a_launcher_without_a_prefix_exits_with_124_if_a_hang_has_ended_it(
    monkeypatch, tmp_path, mark, exits
):
    getattr(RunDir(tmp_path), mark).touch()
    found = []
    monkeypatch.setattr(standalone, "_LEAVE_TIMEOUT_S", 0)
    monkeypatch.setattr(os, "_exit", found.append)
    standalone.leave(str(tmp_path), os.getpid())
    assert found == exits


def test_a_group_gets_the_reports_and_only_the_folders_made_for_them(tmp_path):
    gid = 4242 if os.geteuid() == 0 else os.getgroups()[-1]
    access, folder = GroupAccess(str(gid), pytest.fail), tmp_path / "logs/7"
    tmp_path.chmod(0o700)
    job = training()
    job.mismatch(1)
    [(_, saved), *_] = job.run(5).effects(effects.SaveIncident)
    before = os.umask(0o077)
    try:
        files.save_positions(folder, saved.snapshot, access)
    finally:
        os.umask(before)
    found = [path.stat() for path in (folder.parent, folder, *folder.iterdir())]
    modes = [(one.st_gid, stat.S_IMODE(one.st_mode)) for one in found]
    assert modes == [(gid, 0o750)] * 2 + [(gid, 0o640)] * 2
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_an_unknown_group_costs_one_line_and_the_reports_stay_private(tmp_path):
    lines = []
    access = GroupAccess("no such group", lines.append)
    for name in "ab":
        files.write(tmp_path / name, b"text", access)
    assert stat.S_IMODE((tmp_path / "b").stat().st_mode) == 0o600
    assert len(lines) == 1 and "there is no such group" in lines[0]


@given(st.lists(st.tuples(st.text(max_size=3), st.integers(0, 3000)), max_size=4))
def test_a_termination_message_keeps_the_beginning_that_fits(parts):
    text = "hangwatch: HANG\n" + "\n".join(part * count for part, count in parts)
    message = kubernetes.shortened(text)
    assert len(message.encode()) <= 4096 and text.startswith(message.partition("\n[cut short")[0])
    assert (message == text) == (len(text.encode()) <= 4096)


@pytest.mark.parametrize(
    ("stuck", "terminated", "saved"), [(True, True, 1), (False, True, 0), (True, False, 0)]
)
def test_without_a_scheduler_only_sigterm_to_a_stalled_job_leaves_positions(
    stuck, terminated, saved
):
    job = training()
    if stuck:
        job.stick(1)
    job.run(6).nodes["n1"].fields.update(interrupted=True, terminated=terminated)
    job.run(2).end(143)
    assert len(job.run(5).effects(effects.SavePositions)) == saved and not job.incidents


def test_a_rank_that_fails_as_its_peer_is_stopped_stood_in_the_phase_of_its_failure():
    ending = Ending("exception", 0.0, "eval", status=1)
    failed = states.dead(states.state(0), ending)
    assert "  eval, step " in positions.render(states.snapshot(failed))
