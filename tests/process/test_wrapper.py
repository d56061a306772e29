"""The wrapper as a process: statuses, signals, the kill, and its own helpers' failures."""

import os
import pty
import signal
import subprocess

import pytest
from jobs import KILL, WORLD, blamed, torchrun

SOLO = "import os, signal, subprocess, sys, time, hangwatch\nhangwatch.step()\n"
COUNTS_SIGNALS = """\
import signal, sys, time
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: seen.append(number))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(1)
sys.exit(len(seen) * 20 + seen[0])
"""


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 37", 37), ("kill -9 $$", -9), ("kill -PIPE $$", -13)],
)
def test_the_status_is_the_commands_own(job, script, status):
    assert (
        job.start(["sh", "-c", f"python -c 'import time; time.sleep(1)'; {script}"]).wait()
        == status
    )
    assert job.stderr == ""


def test_a_script_without_a_shebang_runs_as_in_a_shell(job):
    job.write("exit 5\n", name="job.sh")
    (job.folder / "job.sh").chmod(0o755)
    assert job.start(["./job.sh"]).wait() == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(job, send, number):
    job.write(COUNTS_SIGNALS).start(options=[]).printed("ready")
    job.helper("node.relay")
    send(job.process.pid, number)
    assert job.wait() == 20 + number
    assert job.stderr == ""


def test_ctrl_c_on_a_terminal_arrives_exactly_once(job):
    ours, theirs = pty.openpty()
    job.write("import os; assert os.isatty(0)\n", COUNTS_SIGNALS)
    job.start(options=[], stdin=theirs, preexec_fn=lambda: open(os.ttyname(theirs)).close())
    job.printed("ready")
    job.helper("node.relay")
    os.write(ours, b"\x03")
    assert job.wait() == 20 + signal.SIGINT
    os.close(ours)
    os.close(theirs)


def test_sigterm_to_a_torchrun_job_is_no_crash(job):
    job.write(WORLD, "train()\nprint('ready', flush=True)\ntrain(10**9)\n").start(torchrun(2))
    job.printed("ready")
    job.process.terminate()
    assert job.wait() == 1  # torchrun's own answer to SIGTERM
    assert (job.incidents(), job.said) == ([], [])


def test_kill_ends_every_process_of_the_job_and_no_other(job):
    job.write(
        SOLO,
        """\
        signal.signal(signal.SIGTERM, lambda *args: print(os.listdir("out"), flush=True))
        stopped = subprocess.Popen(["sleep", "999"], start_new_session=True)
        stopped.send_signal(signal.SIGSTOP)
        stubborn = 'sh -c "trap : TERM; while :; do sleep 9; done"'
        os.system(f'env -i TEST_JOB="$TEST_JOB" setsid {stubborn} &')
        time.sleep(999)
        """,
    )
    with subprocess.Popen(["sleep", "999"]) as bystander:
        try:
            status = job.start(["sh", "-c", "setsid python train.py & wait"], KILL).wait()
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert (status, job.processes()) == (124, [])
    assert "incident-0001.json" in job.stdout  # The report was there before the first signal.
    assert job.said[-1].startswith("hangwatch: ended the hung job: rank 0 is stuck at train.py")


def test_an_earlier_incident_is_never_overwritten(job):
    job.write("earlier", name="out/incident-0001.txt")
    assert job.write(SOLO, "time.sleep(999)\n").start(options=KILL).wait() == 124
    assert (job.folder / "out/incident-0001.txt").read_text() == "earlier"
    assert (job.folder / "out/incident-0002.json").stat().st_mode & 0o777 == 0o600


def test_ranks_that_start_after_the_script_has_cleared_its_folder_are_watched(job):
    job.write(SOLO, "time.sleep(999)  # here\n")
    script = """sleep 1; rm -r "$_HANGWATCH_RUN_DIR"
        until [ -e "$_HANGWATCH_RUN_DIR/plan.json" ]; do sleep 0.1; done; python train.py"""
    assert blamed(job.start(["sh", "-c", script]).verdict()) == [(0, job.line())]
    assert "was removed" in job.said[0] and "HANG" in job.said[1]
