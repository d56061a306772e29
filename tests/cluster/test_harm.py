"""Failing disks, and failing helpers on two nodes, must not change what a job computes."""

import os
import re
import signal
import subprocess

import pytest
from harm import (
    COORDINATOR,
    HELPERS,
    KILL,
    ONE_RANK,
    PLAIN,
    REPORT,
    assert_ends_unharmed,
    batch_script,
    faults,
    kill_helper,
    prepare,
    send,
    trains_on,
)
from jobs import WAIT_LIMIT_S, give_mounts, needs, until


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


def small(folder, size="64m"):
    return f"mkdir -p {folder} && mount -t tmpfs -o size={size} small {folder}"


def fill(folder):
    return f"! cat /dev/zero >{folder}/filler 2>/dev/null"


def full(folder):
    return f"{small(folder, '4k')} && {fill(folder)}"


def read_only(folder):
    return f"mount --rbind {folder} {folder} && mount -o remount,bind,ro {folder}"


def change_mounts(job, *commands):
    enter = ["nsenter", f"--target={job.process.pid}", "--mount"]
    subprocess.run([*enter, "sh", "-c", " && ".join(commands)], check=True, timeout=WAIT_LIMIT_S)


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
    until(lambda: not job.processes(), "the node daemon to end")
    assert ["runs unwatched" in line for line in job.stderr.splitlines()] == [True]


def test_disks_that_fail_while_the_job_runs(job):
    disk, spare = job.folder / "disk", job.folder / "spare"
    spare.mkdir()
    job.env["TMPDIR"] = str(spare)
    give_mounts(job, small("/dev/shm"), small(disk, "1m"))
    job.launch(["hangwatch", "run", "--out=disk/out", *REPORT, "--", *prepare(job, PLAIN)])
    trains_on(job)

    def hang_and_find_report(*commands):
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

    assert hang_and_find_report(fill("/dev/shm"), f"rm -r {disk}/out").startswith("disk/out/")
    assert hang_and_find_report(read_only("/dev/shm"), fill(disk)).startswith("spare/")
    assert "failed" not in job.stderr and "Traceback" not in job.stderr
    change_mounts(job, full("/dev/shm"))  # which hides the job's folder
    job.until(lambda: "was removed" in job.stderr)
    trains_on(job, 5)
    assert_ends_unharmed(job, PLAIN)
    assert job.stderr.count("was removed") == 1


def test_a_batch_job_runs_where_its_script_cannot_be_stored(job):
    give_mounts(job, small("scratch", "4k"))
    (job.folder / "stop").touch()
    assert_ends_unharmed(job.launch(batch_script(job, padding=8192)), PLAIN)
    assert job.stderr == ""
