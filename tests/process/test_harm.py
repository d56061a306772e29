"""Faults in the system around the ranks. The job must compute what it would have alone."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harm import (
    HELPERS,
    KILL,
    ONE_RANK,
    PLAIN,
    RELAY,
    REPORT,
    TIMEOUT_S,
    TORCH,
    assert_ends_unharmed,
    assert_same_weights,
    batch_script,
    faults,
    kill_helper,
    prepare,
    rounds,
    send,
    trains_on,
)
from jobs import ROOT, blamed, needs, until

from hangwatch.probes import procfs

# Past every limit in the relay and the coordinator, of which the longest is 10 s.
STOP_S = int(os.environ.get("TEST_STOP_S", "12"))


def complaints(job):
    trends = ("slowdown", "straggler")
    return [line for line in job.said if not any(word in line.lower() for word in trends)]


def run_dir_of(job):
    return Path(procfs.read(job.helper(RELAY), "cmdline").split("\0")[-2])


def test_watching_resumes_after_helpers_are_killed_and_stopped(job):
    job.start(prepare(job, TORCH), KILL)
    trains_on(job)
    for module in HELPERS:
        for _ in range(6):
            kill_helper(job, module)
        trains_on(job, 4)
        os.kill(helper := job.helper(module), signal.SIGSTOP)
        time.sleep(STOP_S)
        trains_on(job)
        os.kill(helper, signal.SIGCONT)
    trains_on(job, 8)
    assert (faults(job), complaints(job)) == ([], [])
    (job.folder / "hang").touch()
    assert job.wait() == 124
    assert [(i["kind"], blamed(i)) for i in faults(job)] == [("lagging_rank", [(1, job.line())])]
    assert_same_weights(job, TORCH)


def test_a_helper_that_keeps_failing_is_tried_until_it_works(job):
    job.start(prepare(job, PLAIN), REPORT)
    trains_on(job)
    plan = run_dir_of(job) / "plan.json"
    sound = plan.read_bytes()
    plan.write_text("damaged")
    os.kill(job.helper(RELAY), signal.SIGKILL)
    job.until(lambda: job.stderr.count("the relay failed") >= 3)
    plan.write_bytes(sound)
    (job.folder / "hang").touch()
    assert [blamed(i) for i in job.until(lambda: faults(job))] == [[(0, job.line())]]
    (job.folder / "hang").unlink()
    assert_ends_unharmed(job, PLAIN)


def test_a_job_that_is_suspended_in_every_way_while_its_wall_clock_jumps(job):
    needs("cc")
    library, jump = job.folder / "wallclock.so", job.folder / "jump"
    source = ROOT / "tests/support/wallclock.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    jump.write_bytes(bytes(8))
    job.env |= {"LD_PRELOAD": str(library), "JUMP_FILE": str(jump)}
    # With a parent in its session: the kernel drops a Ctrl-Z that no shell could undo.
    shell = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], preexec_fn=os.setpgrp))"
    job.enter = [sys.executable, "-c", f"import os; {shell}"]
    job.start(prepare(job, TORCH), KILL)
    trains_on(job, 5)
    [wrapper] = procfs.children(job.process.pid)
    watched = [p for p in job.processes() if "_HANGWATCH_JOB" in procfs.environment(p)]
    for pids, number, days in (
        ([-wrapper], signal.SIGTSTP, 400),
        (job.processes(), signal.SIGSTOP, 0),
        (watched, signal.SIGSTOP, -400),
    ):
        send(pids, number)
        until(lambda: all(procfs.stat(pid).stopped for pid in watched), "the suspension")
        time.sleep(TIMEOUT_S + 1.5)
        with jump.open("r+b") as file:
            file.write((days * 86400).to_bytes(8, sys.byteorder, signed=True))
        send(pids, signal.SIGCONT)
        trains_on(job, 6)
        assert round((int(rounds(job)[-1][1]) - time.time()) / 86400) == days
    assert_ends_unharmed(job, TORCH)
    assert (faults(job), complaints(job)) == ([], [])


def test_a_suspended_job_that_has_no_prefix(job):
    job.env |= {"HANGWATCH_OUT": "out", "HANGWATCH_ON_HANG": "kill", "HANGWATCH_TIMEOUT": REPORT[1]}
    job.write("import hangwatch; hangwatch.start()\n", PLAIN).launch(ONE_RANK)
    trains_on(job, 5)
    os.killpg(job.process.pid, signal.SIGSTOP)
    time.sleep(TIMEOUT_S + 1.5)
    os.killpg(job.process.pid, signal.SIGCONT)
    assert_ends_unharmed(job, PLAIN)
    until(lambda: not job.processes(), "the node daemon to end")
    assert (faults(job), complaints(job)) == ([], [])


def test_a_wait_for_a_signal_that_is_suspended_past_its_limit_gets_none(job):
    job.write(
        """\
        from hangwatch.launch import signals
        print("ready", flush=True)
        print(signals.take([10], 0.5))
        """
    ).launch(["python", "train.py"])
    job.printed("ready")
    job.process.send_signal(signal.SIGSTOP)
    time.sleep(0.6)
    job.process.send_signal(signal.SIGCONT)
    assert (job.wait(), job.stdout) == (0, "ready\nNone\n")


@pytest.mark.parametrize("redirection", ["2>&-", "<&- 2>&-", "2>/dev/full"])
def test_a_stderr_that_cannot_be_written(job, redirection):
    del job.env["HANGWATCH_QUIET"]
    (job.folder / "stop").touch()
    job.write(PLAIN)
    closed = "[ ! -e /proc/$$/fd/2 ] && " * ("&-" in redirection)
    job.enter = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    assert_ends_unharmed(job.start([*ONE_RANK[:2], closed + ONE_RANK[2]]), PLAIN)


def test_a_hang_is_filed_and_ended_with_all_streams_closed(job):
    job.enter = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    (job.folder / "hang").touch()
    taken = "[fd for fd in range(3) if 'journal' in os.path.realpath(f'/proc/self/fd/{fd}')]"
    job.write(f"import os, hangwatch; hangwatch.step(); assert not {taken}\n", PLAIN)
    assert job.start(options=["--timeout=train=1s", "--on-hang=kill"]).wait() == 124
    assert [blamed(incident) for incident in faults(job)] == [[(0, job.line())]]


def test_a_stderr_that_nobody_reads_holds_up_no_report(job):
    job.write("import fcntl, os; os.write(2, bytes(fcntl.fcntl(2, 1032)))  # all it holds\n", PLAIN)
    job.start(ONE_RANK, ["--timeout=train=2s"], stderr=subprocess.PIPE)
    trains_on(job)
    (job.folder / "hang").touch()
    job.until(lambda: faults(job))
    (job.folder / "hang").unlink()
    job.until(lambda: faults(job)[0]["resolved"])
    job.process.stderr.close()
    assert_ends_unharmed(job, PLAIN)


def test_kill_is_not_held_up_by_a_stderr_that_nobody_reads(job):
    job.write("import os, hangwatch\nhangwatch.step()\nos.write(2, bytes(2**20))  # here\n")
    assert job.start(options=KILL, stderr=subprocess.PIPE).wait() == 124
    assert blamed(job.incidents()[0]) == [(0, job.line())]


def is_waiting(wrapper):
    """While it waits for the signals that it has blocked, they show as not blocked."""
    return not procfs.has_signal(wrapper, "SigBlk", signal.SIGCHLD)


def assert_outlives_its_wrapper(job, *leftovers):
    job.process.kill()
    job.process.wait()
    since = len(rounds(job))
    until(lambda: len(rounds(job)) > since + 2, "more training")
    assert all(path.exists() for path in leftovers)
    (job.folder / "stop").touch()
    until(lambda: not job.processes(), "every process to end")
    assert [path for path in leftovers if path.exists()] == []
    assert_same_weights(job, PLAIN)
    assert (faults(job), complaints(job)) == ([], [])


@pytest.mark.parametrize(
    "fates",
    [("CONT", "CONT"), ("STOP", "STOP"), ("KILL", "STOP"), ("KILL", "KILL")],
    ids="-".join,
)
def test_a_killed_wrapper_leaves_the_job_running_and_nothing_behind(job, fates):
    job.start(prepare(job, PLAIN), [])
    trains_on(job)
    run_dir = run_dir_of(job)
    assert run_dir.stat().st_mode & 0o777 == 0o700
    helpers = [job.helper(module) for module in HELPERS]
    job.until(lambda: is_waiting(job.process.pid), "the wrapper to have set all up")
    job.process.send_signal(signal.SIGSTOP)  # so that it replaces none
    until(lambda: procfs.stat(job.process.pid).stopped)
    if fates[0] == "STOP":  # then so is all else that is hangwatch's
        send(
            [p for p in job.processes() if "_HANGWATCH_HELPER" in procfs.environment(p)],
            signal.SIGSTOP,
        )
    for pid, fate in zip(helpers, fates, strict=True):
        os.kill(pid, signal.Signals[f"SIG{fate}"])
    assert_outlives_its_wrapper(job, run_dir)


def test_a_killed_batch_job_leaves_no_script_behind(job):
    command, scratch = batch_script(job), job.folder / "scratch"
    job.launch(command)
    trains_on(job)
    first, run_dir = [*scratch.iterdir()], run_dir_of(job)
    processes = job.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # as Slurm does, sparing nothing
        send(processes, number)
    job.end()
    until(lambda: not job.processes(), "the first job to end")
    for path in (*first, run_dir / "plan.json"):
        with contextlib.suppress(FileNotFoundError):  # Any job may have swept the second.
            os.utime(path, (0, 0))
    job.launch(command)
    trains_on(job)
    [second] = scratch.iterdir()
    assert [second] != first
    until(lambda: not run_dir.exists(), "the first job's folder to go")
    job.until(lambda: is_waiting(job.process.pid), "the wrapper to have set all up")
    assert_outlives_its_wrapper(job, second, run_dir_of(job))


def test_a_killed_submission_leaves_no_copy_of_the_script(job):
    job.write("#!/bin/sh\necho waiting\nread -r line\n", name="bin/sbatch")
    (job.folder / "bin/sbatch").chmod(0o755)
    job.write("#!/bin/sh\n", name="jobs/a.sh").launch(
        ["hangwatch", "bin/sbatch", "-W", "jobs/a.sh"]
    )
    job.printed("waiting")
    job.helper("launch.cleanup")
    job.process.kill()
    job.process.communicate(b"\n")
    until(lambda: not job.processes(), "every process to end")
    assert os.listdir(job.folder / "jobs") == ["a.sh"]
