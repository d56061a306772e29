"""The parts of the debug log: its format, its file, and the thread that writes it."""

import logging
import os
import queue
import subprocess
import sys
import threading
import time

import msgspec
import pytest

from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.runtime import logfile, settings


def record(message, *args, error=None):
    raised = error and (type(error), error, None)
    return logging.LogRecord("hangwatch.test", logging.INFO, "", 0, message, args, raised)


def test_debug_is_a_setting_like_the_others(tmp_path):
    (tmp_path / "settings.toml").write_text("debug = true\n")
    assert settings.load({"config": tmp_path / "settings.toml"}, {}).debug
    assert settings.load({}, {"HANGWATCH_DEBUG": "1"}).debug
    assert not settings.load({}, {}).debug


def test_a_plan_from_before_the_setting_still_decodes():
    old = b'{"settings":{"quiet":true},"out":"o","node":"n","owner":1,"wrapped":true,"slurm":true}'
    assert msgspec.json.decode(old, type=JobPlan).settings == Settings(quiet=True)


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028", "\x1b[1E"])
def test_the_users_text_cannot_pass_for_a_record(line_break):
    forged = f"x{line_break}2030-01-01 [1] INFO forged"
    text = logfile.LineFormatter().format(record("in %s", forged, error=ValueError(forged)))
    first, *rest = text.splitlines()
    assert first.endswith("INFO forged") and "\x1b" not in text
    assert rest and all(line.startswith("    ") for line in rest)


def test_a_secret_that_an_exception_quotes_is_hidden():
    command = "notify --token 'abc\\def'"
    entry = record("ran %r", command, error=OSError(f"{command} failed"))
    text = logfile.LineFormatter([command]).format(entry)
    assert "token" not in text and text.count(logfile.HIDDEN) == 2


def test_two_writers_share_a_file_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_FILE_BYTES", 100)
    path = tmp_path / "new" / "debug.log"
    writers = [logfile.RotatingFile(path), logfile.RotatingFile(path)]
    for number in range(95):
        writers[number % 2].append(b"%9d\n" % number)
    newer, older = sorted(path.parent.iterdir())
    assert (older.read_text() + newer.read_text()).split() == [str(n) for n in range(80, 95)]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("other")])
def test_a_pipe_or_a_link_in_the_logs_place_is_left_alone(tmp_path, make):
    (tmp_path / "other").write_text("kept")
    make(tmp_path / "debug.log")
    with pytest.raises(OSError):
        logfile.RotatingFile(tmp_path / "debug.log").append(b"line\n")
    assert (tmp_path / "other").read_text() == "kept"


def test_a_disk_that_does_not_answer_holds_up_nothing(monkeypatch, capfd):
    monkeypatch.setattr(logfile, "MAX_QUEUED_RECORDS", 3)
    monkeypatch.setattr(logfile, "FLUSH_TIMEOUT_S", 0.05)
    mounted, written = threading.Event(), queue.SimpleQueue()
    handler = logfile.BackgroundHandler(lambda data: (written.put(data), mounted.wait()))
    handler.handle(record("first"))
    assert written.get(timeout=10) == b"first\n"
    began = time.monotonic()
    for _ in range(10):
        handler.handle(record("later"))
    handler.drain()
    assert time.monotonic() - began < 5
    mounted.set()
    assert written.get(timeout=10) == b"later\n    (7 records were lost)\n"
    assert capfd.readouterr().err == ""


def test_logging_goes_on_once_a_full_disk_has_room():
    written = queue.SimpleQueue()

    def write(data):
        if data.startswith(b"while full"):
            raise OSError("No space left on device")
        written.put(data)

    handler = logfile.BackgroundHandler(write)
    handler.handle(record("while full"))
    handler.handle(record("afterwards"))
    assert written.get(timeout=10) == b"afterwards\n    (1 records were lost)\n"


def test_the_wrapper_starts_without_importing_logging():
    code = "import sys, hangwatch.cli, hangwatch.launch.wrapper; print('logging' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
