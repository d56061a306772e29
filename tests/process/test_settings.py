"""The command line: what is accepted, and the one-line error for what is not."""

import json

import pytest
from commands import hangwatch
from jobs import KILL

START = ("--", "touch", "started")


@pytest.mark.parametrize(
    ("args", "status", "expected"),
    [
        (("run", "--timeout", "soon", *START), 125, "--timeout: 'soon' is no duration; write 90"),
        (("run", "--timeout", "trian=5", *START), 125, "did you mean train?"),
        (("--on-hang", "kil", "run", *START), 125, "did you mean kill?"),
        (("run", "--timout", "5", *START), 125, "--timeout"),
        (
            ("run", "--config", "typo.toml", *START),
            125,
            "unknown key 'timeot'; did you mean timeout?",
        ),
        (("run", "--config", "broken.toml", *START), 125, "line 1"),
        (("run", "--config", "absent.toml", *START), 125, "absent.toml: No such file"),
        (("run", "--config", "/dev/zero", *START), 125, "over 64 KiB"),
        (("run", "--out", "typo.toml/logs", *START), 125, "cannot write to typo.toml/logs"),
        (("run", "--out", "/proc", *START), 125, "cannot write to /proc"),
        (("run", "--out", "", *START), 125, "no folder's name"),
        (("run", "--on-hang", "requeue", *START), 125, "needs a Slurm batch job"),
        (("run", "--max-restarts", "-1", *START), 125, "give 0 to 1000"),
        (("run", "--notify-url", "file:///T0KEN", *START), 125, "--notify-url: that is no URL"),
        (("run", "--coordinator", "n1:99999", *START), 125, "HOST:PORT"),
        (("run",), 125, "no command to run"),
        ((), 125, "no command"),
        (("python", "train.py"), 125, "hangwatch run -- python"),
        (("torchrnu",), 125, "did you mean torchrun?"),
        (("run", "--", "no-such-program"), 127, "command not found"),
        (("run", "--", "./typo.toml"), 126, "Permission denied"),
        (("report", "absent"), 125, "cannot read absent"),
        (("report", "broken.toml"), 125, "is no incident"),
        (("demo", "loadr"), 125, "did you mean loader?"),
    ],
)
def test_a_mistake_gets_one_line_and_starts_nothing(job, args, status, expected):
    job.write("timeot = 5\n", name="typo.toml").write("timeout = 5m\n", name="broken.toml")
    done = hangwatch(job, *args)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (status, "")
    assert expected in line and not (job.folder / "started").exists()


def test_a_misspelt_variable(job):
    job.env["HANGWATCH_TIMOUT"] = "5"
    assert "did you mean HANGWATCH_TIMEOUT?" in hangwatch(job, "run", *START).stderr


def test_a_launchers_arguments_are_its_own(job):
    job.write('#!/bin/sh\nprintf "%s|" "$@"\n', name="bin/torchrun")
    (job.folder / "bin/torchrun").chmod(0o755)
    done = hangwatch(job, "--timeout", "9", "bin/torchrun", "--help", "--", "--out", "a b")
    assert done.stdout == "--help|--|--out|a b|"


def test_report_prints_the_saved_verdict_again(job):
    job.write("import time, hangwatch\nhangwatch.step()\ntime.sleep(999)\n")
    assert job.launch(["hangwatch", "run", *KILL, "python", "train.py"]).wait() == 124
    [file] = job.folder.glob("hangwatch-logs/*/incident-0001.json")
    again = hangwatch(job, "report").stdout
    assert again.partition("  Unknown:")[0] in job.stderr and "3 | time.sleep(999)" in again
    full = hangwatch(job, "report", "--full", str(file.parent)).stdout
    assert full.strip() == file.with_suffix(".txt").read_text().strip()
    file.write_text(json.dumps({"format": 2}))
    assert "upgrade hangwatch" in hangwatch(job, "report").stderr


def test_the_demo_lists_its_kinds(job):
    kinds = [line.split()[0] for line in hangwatch(job, "demo", "--list").stdout.splitlines()]
    assert kinds == ["mismatch", "loader", "crash", "startup"]
