"""Settings and the command line: what is accepted, and the one line for what is not."""

import json
import subprocess
from pathlib import Path

import pytest
from jobs import KILL, PATIENCE_S

from hangwatch.model.settings import Settings
from hangwatch.runtime import settings

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90", 90),
        ("90s", 90),
        ("10m", 600),
        ("1h30m", 5400),
        (" 1.5 H ", 5400),
        ("OFF", "off"),
        (45, 45),
    ],
)
def test_durations(text, expected):
    assert settings.parse_duration(text) == expected


@pytest.mark.parametrize(
    "text", ["", "0", "-5", "10ms", "nan", "1e9", "30m1h", "s", True, "9" * 99]
)
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="off"):
        settings.parse_duration(text)


def test_flags_win_over_variables_which_win_over_the_file(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        'out = "f"\non_hang = "kill"\n[timeout]\ndefault = 1\ndata = "2s"\neval = "3s"\n'
    )
    environ = {
        "HANGWATCH_CONFIG": str(file),
        "HANGWATCH_OUT": "v",
        "HANGWATCH_TIMEOUT": "data=20,eval=30",
    }
    loaded = settings.load({"out": None, "timeout": ("eval=300", "7")}, environ)
    assert (loaded.out, loaded.on_hang) == ("v", "kill")
    assert [loaded.timeout_for(phase) for phase in ("train", "data", "eval")] == [7, 20, 300]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    file = tmp_path / "a.toml"
    file.write_bytes('\r\nOn-Hang = "Kill"\r\n\r\n[Timeout]\r\nData = "10M"\r\n'.encode(encoding))
    assert settings.load({"config": file}, {}) == Settings(None, {"data": 600}, "kill")


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.toml")), ids=lambda file: file.name)
def test_the_shipped_settings_load(file):
    assert settings.load({"config": file}, {}).timeout


def hangwatch(job, *args):
    return subprocess.run(
        ["hangwatch", *args],
        cwd=job.folder,
        env=job.env,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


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
    assert again.partition("  Try:")[0] in job.stderr and "3 | time.sleep(999)" in again
    full = hangwatch(job, "report", "--full", str(file.parent)).stdout
    assert full.strip() == file.with_suffix(".txt").read_text().strip()
    file.write_text(json.dumps({"format": 2}))
    assert "upgrade hangwatch" in hangwatch(job, "report").stderr


def test_the_demo_lists_its_kinds(job):
    kinds = [line.split()[0] for line in hangwatch(job, "demo", "--list").stdout.splitlines()]
    assert kinds == ["mismatch", "loader", "crash", "startup"]
