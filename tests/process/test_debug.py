"""`--debug` on real jobs: what the logs hold, and that writing them harms nothing."""

import os
import re
import signal
import stat
import subprocess
import sys

import pytest
from jobs import KILL, until

HANGS = "import time, hangwatch\nhangwatch.step()\nprint('ready', flush=True)\ntime.sleep(999)\n"
WAITS = ("sh", "-c", "echo ready; exec cat")
# Python loads this into the first coordinator, which then fails as it opens its socket.
BREAKS_THE_COORDINATOR = """\
import os, sys, threading
if "coordinator" in " ".join(sys.orig_argv) and not os.path.exists("broken"):
    import zmq
    def in_a_thread():
        raise KeyError("of the thread")
    def fail(*args, **kwargs):
        open("broken", "w").close()
        thread = threading.Thread(target=in_a_thread)
        thread.start()
        thread.join()
        raise RuntimeError("on purpose")
    zmq.Context.socket = fail
"""


def log_of(job, role):
    return "".join(path.read_text() for path in job.folder.glob(f"out/debug-{role}-*.log"))


def test_each_process_logs_its_settings_and_the_wrapper_its_decisions(job):
    secrets = {
        "HANGWATCH_SECRET": "the-shared-secret",
        "HANGWATCH_NOTIFY_COMMAND": "true the-private-command",
    }
    job.env |= {**secrets, "HANGWATCH_DEBUG": "1"}
    options = (*KILL, "--on-hang=restart", "--max-restarts=1")
    job.write(HANGS).start(("python", "train.py", "the-users-token"), options)
    assert job.wait() == 124
    assert [line for line in job.said if "debug" in line] == [
        "hangwatch: debug logs go to out/debug-*.log"
    ]
    for role in ("wrapper", "relay", "coordinator"):
        [path] = job.folder.glob(f"out/debug-{role}-*.log")
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        version, plan, *_ = path.read_text().splitlines()
        assert re.match(rf"\d{{4}}-\S+ \[\d+\] INFO \S+ hangwatch \d\S+, {role} on ", version)
        assert "on_hang='restart'" in plan
        assert not re.search("shared-secret|private-command", path.read_text())
    wrapper = log_of(job, "wrapper")
    assert wrapper.count("started hangwatch.node.relay") == 2 and "users-token" not in wrapper
    assert re.search("(?s)ended the hung job.*restart 1 of 1.*no further restart", wrapper)


@pytest.mark.parametrize("debug", [False, True])
def test_a_helper_that_raises(job, debug):
    job.write(BREAKS_THE_COORDINATOR, name="fault/sitecustomize.py")
    job.env["PYTHONPATH"] = str(job.folder / "fault")
    job.start(WAITS, ["--debug"] if debug else [])
    [line] = job.until(lambda: [line for line in job.said if "coordinator failed" in line])
    if debug:
        job.until(lambda: log_of(job, "wrapper").count("started hangwatch.coordinator") == 2)
    job.process.stdin.close()
    assert job.wait() == 0
    assert "RuntimeError('on purpose')" in line
    if debug:
        assert "the traceback is in" in line and "debug-coordinator-" in line
        log = log_of(job, "coordinator")
        assert re.search("(?s)Traceback.*in in_a_thread.*Traceback.*in fail.*on purpose", log)
        assert re.search(r"server \(pid \d+\) ended with status 1", log_of(job, "wrapper"))
    else:
        assert "rerun with --debug" in line and not list(job.folder.glob("out/debug-*"))


def test_signals_are_logged_and_still_forwarded(job):
    job.start(WAITS, ["--debug"]).printed("ready")
    job.until(lambda: log_of(job, "relay"))
    os.kill(job.helper("node.relay"), signal.SIGABRT)
    job.until(lambda: "Fatal Python error: Aborted" in log_of(job, "relay"))
    job.process.terminate()
    assert job.wait() == -signal.SIGTERM
    assert f"got SIGTERM from pid {os.getpid()}, and passed it on" in log_of(job, "wrapper")


def test_a_log_that_cannot_be_written_changes_nothing(job):
    job.write("", name="hangwatch-logs")  # a file, where the default folder would go
    assert job.launch(["hangwatch", "run", "--debug", "--", "sh", "-c", "exit 3"]).wait() == 3
    assert [line for line in job.stderr.splitlines() if "debug logs go to" in line] == job.said[:1]
    assert "Traceback" not in job.stderr and "Logging error" not in job.stderr


def test_the_node_daemon_logs_where_no_wrapper_runs(job):
    job.env |= {"HANGWATCH_DEBUG": "1", "HANGWATCH_OUT": "out"}
    job.write("import hangwatch\nhangwatch.start()\n").launch(["python", "train.py"])
    assert job.wait() == 0
    until(lambda: "no process of the job is left" in log_of(job, "daemon"), "the daemon's end")
    assert "started hangwatch.node.relay" in log_of(job, "daemon")


def test_the_relay_logs_what_it_saw_and_did(job):
    assert job.write(HANGS).start(options=[*KILL, "--debug"]).wait() == 124
    events = (
        r"registered rank 0 of 1 \(pid (?P<pid>\d+)\)",
        r"asks about 1 ranks; stacks: True",
        r"pid (?P=pid): stacks from \w+",
        r"ending the job: ",
        r"the kill is over; surviving pids: \[\]",
        r"the relay has finished",
    )
    assert re.search(".*".join(events), log_of(job, "relay"), re.DOTALL)


def test_the_coordinator_logs_its_transitions_and_its_recording_repeats_them(job):
    assert job.write(HANGS).start(options=[*KILL, "--debug"]).wait() == 124
    logged = re.findall(r"server: (.* -> .*)", log_of(job, "coordinator"))
    # A busy machine may add a detour, or be too slow to save the report in time.
    changes = {line.split(": ", 1)[1] for line in logged}
    assert changes >= {
        "Standby -> Active: this node's relay reports",
        "Running -> Checking: a deadline has passed",
        "Checking -> Hung: all_stalled: a deadline has passed or a node is lost",
        "Active -> Reporting: --on-hang kill is due",
        "Killing -> Done: the job has been killed",
    }
    [path] = job.folder.glob("out/debug-events-*.msgpack")
    command = [sys.executable, "-m", "hangwatch.coordinator.recording", path]
    replayed = subprocess.check_output(command, text=True)
    assert re.findall(r" s  (.* -> .*)", replayed) == logged and "kill order" in replayed
