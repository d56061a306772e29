"""Faults in the system around the ranks. The job must compute what it would have alone."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from jobs import PATIENCE_S, WORLD, Job, blamed, free_port, needs, until

from hangwatch.launch.slurm import script
from hangwatch.model.settings import Settings
from hangwatch.probes import procfs

TIMEOUT_S = 4
REPORT = ("--timeout", f"train={TIMEOUT_S}s")
KILL = (*REPORT, "--on-hang", "kill")
# Past every limit in the relay and the coordinator, of which the longest is 10 s.
STOP_S = int(os.environ.get("TEST_STOP_S", "12"))
HELPERS = RELAY, COORDINATOR = "node.relay", "coordinator.server"
OWN_STATUS = 7

# Every round trains from the same seed, so each step of a run of any length can be compared.
ROUNDS = """\
import zlib
stop = False
while not stop:
    weights = begin()
    for _ in range(2):
        while rank == last and os.path.exists("hang"):
            time.sleep(0.1)  # here
        weights, stop = step(weights, os.path.exists("stop"))
        hangwatch.step()
        time.sleep(0.1)
    if rank == last:
        print(zlib.crc32(repr(weights).encode()), int(time.time()), flush=True)
end()
"""
TORCH = (
    WORLD
    + """\
last, end = 1, dist.destroy_process_group
def begin():
    torch.manual_seed(rank)
    return [0.5] * 8
def step(weights, stop):
    weights = torch.tensor(weights, requires_grad=True)
    (torch.randn(4, 8) @ weights).tanh().sum().backward()
    sums = torch.cat([weights.grad, torch.tensor([float(stop)])])
    dist.all_reduce(sums)
    return (weights - 0.1 * sums[:-1]).tolist(), bool(sums[-1])
"""
    + ROUNDS
)
PLAIN = (
    """\
import os, random, time, hangwatch
rank, last, end = 0, 0, lambda: None
def begin():
    random.seed(0)
    return [0.5] * 8
def step(weights, stop):
    return [weight - 0.1 * random.gauss(weight, 1) for weight in weights], stop
"""
    + ROUNDS
)
ONE_RANK = ("sh", "-c", f"python train.py && exit {OWN_STATUS}")
# Unlike torchrun's, these ranks stay in the job's process group, where Ctrl-Z reaches them.
TWO_RANKS = (
    *("sh", "-c"),
    f"RANK=0 python train.py & RANK=1 python train.py && wait $! && exit {OWN_STATUS}",
)


def prepare(job, trainer):
    """Returns the command."""
    job.write(trainer)
    if trainer is not TORCH:
        return ONE_RANK
    job.env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return TWO_RANKS


def rounds(job):
    """For each, a digest of its weights and the job's wall clock."""
    return [line.split() for line in job.stdout.split("\n")[:-1]]


@functools.cache
def unwatched_weights(trainer):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            (job.folder / "stop").touch()
            assert job.launch(prepare(job, trainer)).wait() == OWN_STATUS
            return rounds(job)[0][0]
        finally:
            job.end()


def trains_on(job, count=2):
    since = len(rounds(job))
    job.until(lambda: len(rounds(job)) >= since + count, "more training")


def faults(job):
    """A busy machine may truly slow a job down."""
    return [i for i in job.incidents() if i["kind"] not in ("slowdown", "straggler")]


def complaints(job):
    trends = ("slowdown", "straggler")
    return [line for line in job.said if not any(word in line.lower() for word in trends)]


def assert_same_weights(job, trainer):
    assert {digest for digest, _ in rounds(job)} == {unwatched_weights(trainer)}


def assert_ends_unharmed(job, trainer):
    (job.folder / "stop").touch()
    assert job.wait() == OWN_STATUS, job.stderr
    assert_same_weights(job, trainer)


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_helper(job, module):
    """Returns when another has taken its place."""
    old = job.helper(module)
    os.kill(old, signal.SIGKILL)
    job.until(lambda: job.find_helper(module) not in (old, None), f"a new {module}")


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


def hears_the_head(host):
    """More packets have come than a handshake has."""
    counts = re.findall(r"data_segs_in:(\d+)", host.run("ss", "-tin").stdout)
    return any(int(count) >= 7 for count in counts)


def test_two_nodes_whose_helpers_are_stopped_and_killed(network):
    needs("ss")
    alpha, beta = network.hosts
    for rank, host in enumerate(network.hosts):
        host.env |= {"RANK": str(rank), "WORLD_SIZE": "2"}
        host.env |= {"MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
        host.start(prepare(host, PLAIN), KILL)
    beta.until(lambda: hears_the_head(beta))
    os.kill(head := alpha.helper(COORDINATOR), signal.SIGSTOP)
    beta.until(lambda: "the head node alpha has not answered" in beta.stderr)
    os.kill(head, signal.SIGCONT)
    beta.until(lambda: "in touch with the head node again" in beta.stderr)
    for host in network.hosts:
        for module in HELPERS:
            kill_helper(host, module)
    beta.until(lambda: hears_the_head(beta))
    for host in network.hosts:
        send([host.helper(module) for module in HELPERS], signal.SIGSTOP)
        (host.folder / "stop").touch()
    for host in network.hosts:
        assert_ends_unharmed(host, PLAIN)
        assert faults(host) == []
        host.assert_left_nothing()


def test_a_job_that_is_suspended_in_every_way_while_its_wall_clock_jumps(job):
    needs("cc")
    library, jump = job.folder / "wallclock.so", job.folder / "jump"
    source = Path(__file__).with_name("wallclock.c")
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
    until(lambda: not job.processes(), "the keeper to end")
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


def small(folder, size="64m"):
    return f"mkdir -p {folder} && mount -t tmpfs -o size={size} small {folder}"


def fill(folder):
    return f"! cat /dev/zero >{folder}/filler 2>/dev/null"


def full(folder):
    return f"{small(folder, '4k')} && {fill(folder)}"


def read_only(folder):
    return f"mount --rbind {folder} {folder} && mount -o remount,bind,ro {folder}"


def give_mounts(job, *commands):
    """In a mount namespace of the job's own."""
    needs("unshare", "nsenter", root=True)
    setup = " && ".join(commands)
    job.enter = ["unshare", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"]


def change_mounts(job, *commands):
    enter = ["nsenter", f"--target={job.process.pid}", "--mount"]
    subprocess.run([*enter, "sh", "-c", " && ".join(commands)], check=True, timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("mounts", "out", "warning"),
    [
        ([full("/dev/shm")], [], None),
        ([small("/dev/shm", "64k")], [], None),
        ([read_only("/dev/shm")], [], None),
        ([read_only("/dev/shm"), read_only("/tmp")], [], "the job runs unwatched"),
        ([full("/dev/shm"), read_only("/tmp")], [], "the job runs unwatched"),
        ([small("/dev/shm", "64k"), read_only("/tmp")], [], "runs unwatched"),
        ([small("disk"), read_only("disk")], ["--out=disk/out"], "cannot write to disk/out"),
    ],
    ids=["full", "cramped", "read-only", "both read-only", "both", "no journal", "out"],
)
def test_disks_that_cannot_be_written_at_the_start(job, mounts, out, warning):
    give_mounts(job, *mounts)
    (job.folder / "stop").touch()
    job.launch(["hangwatch", "run", *out, "--", *prepare(job, PLAIN)])
    assert_ends_unharmed(job, PLAIN)
    assert [warning in line for line in job.stderr.splitlines()] == [True] * bool(warning)


def test_a_rank_that_has_no_prefix_and_no_room(job):
    give_mounts(job, full("/dev/shm"))
    (job.folder / "stop").touch()
    job.write("import hangwatch; hangwatch.start()\n", PLAIN).launch(ONE_RANK)
    assert_ends_unharmed(job, PLAIN)
    until(lambda: not job.processes(), "the keeper to end")
    assert {"runs unwatched" in line for line in job.stderr.splitlines()} == {True}


def test_disks_that_fail_while_the_job_runs(job):
    disk, spare = job.folder / "disk", job.folder / "spare"
    spare.mkdir()
    job.env["TMPDIR"] = str(spare)
    give_mounts(job, small("/dev/shm"), small(disk, "1m"))
    job.launch(["hangwatch", "run", "--out=disk/out", *REPORT, "--", *prepare(job, PLAIN)])
    trains_on(job)

    def hangs_and_is_told(*commands):
        change_mounts(job, *commands)
        trains_on(job, 4)
        before = job.stderr
        (job.folder / "hang").touch()
        job.until(lambda: "Full report" in job.stderr[len(before) :], "a verdict")
        (job.folder / "hang").unlink()
        job.until(lambda: "the hang is resolved" in job.stderr[len(before) :])
        news = job.stderr[len(before) :]
        assert f"train.py:{job.line()}" in news
        return news.partition("Full report: ")[2].split()[0]

    assert hangs_and_is_told(fill("/dev/shm"), f"rm -r {disk}/out").startswith("disk/out/")
    assert hangs_and_is_told(read_only("/dev/shm"), fill(disk)).startswith("spare/")
    assert "failed" not in job.stderr and "Traceback" not in job.stderr
    change_mounts(job, full("/dev/shm"))  # which hides the job's folder
    job.until(lambda: "was removed" in job.stderr)
    trains_on(job, 5)
    assert_ends_unharmed(job, PLAIN)
    assert job.stderr.count("was removed") == 1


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


def batch_script(job, padding=0):
    """What `hangwatch sbatch` submits, to be run here as Slurm would run it."""
    text = f"#!/bin/sh\n{'#' * padding}\n{ONE_RANK[2]}\n".encode()
    (job.folder / "copy").write_bytes(script.wrap(text, "job.sh", Settings(out="out", quiet=True)))
    (job.folder / "scratch").mkdir()
    job.write(PLAIN).env["TMPDIR"] = str(job.folder / "scratch")
    return ["bash", "copy"]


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


def test_a_batch_job_runs_where_its_script_cannot_be_stored(job):
    give_mounts(job, small("scratch", "4k"))
    (job.folder / "stop").touch()
    assert_ends_unharmed(job.launch(batch_script(job, padding=8192)), PLAIN)
    assert job.stderr == ""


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
