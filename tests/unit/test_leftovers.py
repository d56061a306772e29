"""hangwatch's variables in `.deepspeed_env`: kept out, taken out, and not believed."""

import os

from golden_files import RELEASED

from hangwatch.agent import discovery, layout, leftovers

COPIED = """\
NCCL_DEBUG=INFO
HANGWATCH_SECRET=s3cret
_HANGWATCH_KEY=job:00ff
PYTHONPATH=/old/hangwatch/agent/site/.:/app
PATH=/old/hangwatch/launch/shell:/bin
BASH_ENV=/old/hangwatch/launch/shell/keep-pythonpath.bash
_HANGWATCH_BASH_ENV=/etc/modules.sh
NOTE=a=b \xff
"""
CLEAN = "NCCL_DEBUG=INFO\nPYTHONPATH=/app\nPATH=/bin\nBASH_ENV=/etc/modules.sh\nNOTE=a=b \xff\n"


def variables(text):
    return dict(line.split("=", 1) for line in text.splitlines())


def test_a_copy_of_the_environment_is_what_it_would_be_without_hangwatch():
    assert leftovers.without_ours(variables(COPIED)) == variables(CLEAN)
    assert leftovers.without_ours({"PYTHONPATH": discovery.with_agent("")}) == {}


def test_a_file_loses_only_what_is_ours_and_keeps_its_mode_and_its_link(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_text(COPIED, "latin-1")
    path.chmod(0o640)
    link.symlink_to(path)
    assert leftovers.clean_file(str(link))
    assert (path.read_text("latin-1"), path.stat().st_mode & 0o777) == (CLEAN, 0o640)
    assert link.is_symlink() and len(list(tmp_path.iterdir())) == 2


def test_a_setting_that_the_user_has_put_in_the_file_stays(tmp_path):
    (tmp_path / "file").write_text("HANGWATCH_SECRET=mine")
    assert not leftovers.clean_file(str(tmp_path / "file"))
    assert (tmp_path / "file").read_text() == "HANGWATCH_SECRET=mine"


def test_a_description_that_the_release_left_in_the_file_watches_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"ACCELERATE_CONFIG_DS_FIELDS": "none"})
    current = discovery.describe(str(tmp_path), "")
    released = (RELEASED / "job-variable.txt").read_text().strip().partition(".")[2]
    os.environ[layout.JOB_VARIABLE] = f"{current.partition('.')[0]}.{released}"
    assert discovery.find_run_dir(needed=False) == "" and layout.JOB_VARIABLE not in os.environ
    os.environ[layout.JOB_VARIABLE] = current
    assert discovery.find_run_dir(needed=False) == str(tmp_path)
