"""A training job whose weights show whether anything that was done to hangwatch has harmed it."""

import contextlib
import functools
import os
import signal
import tempfile
from pathlib import Path

from jobs import WORLD, Job, free_port

from hangwatch.launch.slurm import script
from hangwatch.model.settings import Settings

TIMEOUT_S = 4
REPORT = ("--timeout", f"train={TIMEOUT_S}s")
KILL = (*REPORT, "--on-hang", "kill")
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
    """Write the script TORCH or PLAIN, and return the command that runs it."""
    job.write(trainer)
    if trainer is not TORCH:
        return ONE_RANK
    job.env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return TWO_RANKS


def rounds(job):
    """Return a digest of the weights and the job's wall clock for each finished round."""
    return [line.split() for line in job.stdout.split("\n")[:-1]]


@functools.cache
def unwatched_weights(trainer):
    """Return the digest of the weights that the script computes without hangwatch."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            (job.folder / "stop").touch()
            assert job.launch(prepare(job, trainer)).wait() == OWN_STATUS
            return rounds(job)[0][0]
        finally:
            job.end()


def trains_on(job, count=2):
    """Wait until the job has finished `count` more rounds."""
    since = len(rounds(job))
    job.until(lambda: len(rounds(job)) >= since + count, "more training")


def faults(job):
    """Return the incidents except those of speed, since a busy machine does slow a job down."""
    return [i for i in job.incidents() if i["kind"] not in ("slowdown", "straggler")]


def assert_same_weights(job, trainer):
    assert {digest for digest, _ in rounds(job)} == {unwatched_weights(trainer)}


def assert_ends_unharmed(job, trainer):
    """Tell the job to stop, and check its exit status and the weights of every round."""
    (job.folder / "stop").touch()
    assert job.wait() == OWN_STATUS, job.stderr
    assert_same_weights(job, trainer)


def send(pids, number):
    """Send a signal to those of the processes that still exist."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_helper(job, module):
    """Kill a helper, and wait until another has replaced it."""
    old = job.helper(module)
    os.kill(old, signal.SIGKILL)
    job.until(lambda: job.find_helper(module) not in (old, None), f"a new {module}")


def batch_script(job, padding=0):
    """Write what `hangwatch sbatch` submits, and return the command with which Slurm runs it."""
    text = f"#!/bin/sh\n{'#' * padding}\n{ONE_RANK[2]}\n".encode()
    (job.folder / "copy").write_bytes(script.wrap(text, "job.sh", Settings(out="out", quiet=True)))
    (job.folder / "scratch").mkdir()
    job.write(PLAIN).env["TMPDIR"] = str(job.folder / "scratch")
    return ["bash", "copy"]
