"""Real hangs under the real torchrun, one for each way to a verdict."""

import json
import os

import msgspec
import pytest
from jobs import (
    KILL,
    PACED_WORLD,
    QUICK,
    WORLD,
    blamed,
    details,
    forked,
    on_both_backends,
    summary,
    torchrun,
)

from hangwatch.diagnosis import diagnose
from hangwatch.model import Snapshot
from hangwatch.report import render

DDP = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
BEFORE_INIT = """\
import os, sys, time
import torch.distributed as dist
rank = int(os.environ["RANK"])
"""
MEET = "dist.barrier()\n"  # On NCCL the ranks meet in their first call, and not before.


@on_both_backends
def test_a_rank_that_skips_backward_is_proven_against_calls_from_cpp(job):
    job.write(
        DDP,
        """\
        for step in range(9):
            loss = model(torch.randn(2, 4)).sum()
            if rank == 1 and step == 4:
                dist.barrier()  # here
            loss.backward()  # backward
            optimizer.step()
        """,
    ).launch(["hangwatch", "--out", "out", "--on-hang=kill", *torchrun(3)])
    assert job.wait() == 124
    [incident] = job.incidents()
    assert summary(incident) == ("collective_mismatch", "train", [(1, job.line())])
    assert (incident["format"], incident["world"], incident["step"]) == (1, 0, 4)
    assert incident["proven"] and not incident["resolved"]
    *_, buffers, odd = incident["calls"]["rows"]
    assert buffers[1].startswith("broadcast")
    assert odd[1:] == [
        f"all_reduce f32[28]\ttrain.py:{job.line('backward')}",
        f"barrier\ttrain.py:{job.line()}",
    ]
    assert job.said[0].startswith("hangwatch: HANG in train, step 4: rank 1 called barrier where")
    assert job.processes() == []

    saved = msgspec.json.decode((job.folder / "out/snapshot-0001.json").read_bytes(), type=Snapshot)
    replayed = json.loads(msgspec.json.encode(render(diagnose(saved), saved)))
    assert (replayed["headline"], replayed["suspects"]) == (
        incident["headline"],
        incident["suspects"],
    )


@on_both_backends
def test_a_lagging_rank_is_named_and_the_incident_resolves(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        while rank == 1 and not os.path.exists("go"): time.sleep(0.2)  # here
        train()
        """,
    ).start(torchrun(3))
    incident = job.verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert incident["headline"].endswith("ranks 0,2 wait for it in all_reduce #4")
    assert [group["who"] for group in incident["stacks"]] == ["rank 1", "ranks 0,2"]
    assert not incident["proven"]
    job.until(lambda: "would have ended the job" in job.stderr)
    (job.folder / "go").touch()
    assert job.wait() == 0
    assert [incident["resolved"] for incident in job.incidents()] == [True]
    assert "resolved" in job.said[-1]


@on_both_backends
def test_blame_follows_waits_through_another_group(job):
    job.write(
        PACED_WORLD,
        """\
        pair = dist.new_group([1, 2])
        train()
        if rank == 2:
            time.sleep(999)  # here
        if rank == 1:
            dist.all_reduce(torch.ones(1), group=pair)
        dist.barrier()
        """,
    ).start(forked(3))
    incident = job.verdict()
    assert summary(incident) == ("lagging_rank", "train", [(2, job.line())])
    assert incident["waiting"] == [0, 1]


@on_both_backends
def test_a_rank_that_progresses_hides_no_wait_among_the_others(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        while rank == 0:
            hangwatch.step()
            time.sleep(0.1)
        if rank == 1:
            dist.recv(torch.ones(1), 2)
        time.sleep(999)  # here
        """,
    ).start(forked(3))
    assert summary(job.verdict()) == ("lagging_rank", "train", [(2, job.line())])


def test_a_rank_stuck_before_init_is_missing(job):
    job.write(
        BEFORE_INIT,
        """\
        if rank == 1:
            time.sleep(999)  # here
        dist.init_process_group("gloo")
        """,
    ).start(torchrun(2), ["--timeout", "10s"])
    assert summary(job.verdict()) == ("missing_rank", "startup", [(1, job.line())])


@on_both_backends
def test_a_rank_that_never_started_has_no_place(job):
    job.write(BEFORE_INIT, 'dist.init_process_group("gloo", rank=rank, world_size=3)\n', MEET)
    incident = job.start(torchrun(2), ["--timeout", "10s"]).verdict()
    assert summary(incident) == ("missing_rank", "startup", [(2, None)])
    assert incident["suspects"][0]["pid"] is None


@on_both_backends
def test_a_rank_that_goes_to_another_port_never_joins(job):
    job.write(
        BEFORE_INIT,
        """\
        if rank == 2:
            import socket
            deaf = socket.create_server(("127.0.0.1", 0))
            os.environ["MASTER_PORT"] = str(deaf.getsockname()[1])
        dist.init_process_group("gloo")  # here
        """,
        MEET,
    ).start(torchrun(3), ["--timeout", "10s"])
    assert summary(job.verdict()) == ("missing_rank", "startup", [(2, job.line())])


def test_a_rank_that_skips_new_group(job):
    job.write(
        WORLD,
        """\
        train()
        if rank == 0:
            dist.new_group([0, 1])
        time.sleep(999)  # here
        """,
    ).start(forked(2))
    incident = job.verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert incident["headline"].endswith("in new_group")


@on_both_backends
def test_ranks_that_wait_for_each_other(job):
    job.write(PACED_WORLD, "train()\ndist.recv(torch.ones(1), 1 - rank)  # here\n")
    incident = job.start(torchrun(2), []).verdict()
    assert summary(incident) == ("deadlock", "train", [(0, job.line()), (1, job.line())])
    assert incident["proven"]


@on_both_backends
def test_all_ranks_stuck_alike(job):
    job.write(PACED_WORLD, "train()\nthreading.Event().wait()  # here\n").start(torchrun(2))
    assert summary(job.verdict()) == ("all_stalled", "train", [(0, job.line()), (1, job.line())])


@on_both_backends
def test_an_endless_loop_of_collectives_blames_nobody_in_particular(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        while True:
            dist.all_reduce(torch.zeros(1))  # here
            time.sleep(0.05 * rank)
        """,
    ).start(forked(2), ["--timeout", "train=2s"])
    assert summary(job.verdict()) == ("all_stalled", "train", [(0, job.line()), (1, job.line())])


@on_both_backends
def test_a_rank_stopped_inside_a_collective(job):
    job.write(
        PACED_WORLD,
        """\
        import signal
        train()
        if rank == 1:
            work = dist.all_reduce(torch.ones(4), async_op=True)
            os.kill(os.getpid(), signal.SIGSTOP)  # here
        time.sleep(1)
        train()
        """,
    ).start(torchrun(2), KILL)
    assert job.wait() == 124
    [incident] = job.incidents()
    assert (incident["kind"], blamed(incident)[0][0]) == ("lagging_rank", 1)
    assert "stopped" in details(incident) and len(incident["suspects"]) == 1
    assert job.processes() == []


@on_both_backends
def test_the_holder_of_a_lock_is_blamed_and_not_its_waiter(job):
    job.write(
        PACED_WORLD,
        """\
        import fcntl
        lock = open("cache.lock", "w")
        if rank == 1:
            fcntl.flock(lock, fcntl.LOCK_EX)
        train()
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        time.sleep(999)  # here
        """,
    ).start(forked(2))
    assert summary(job.verdict()) == ("lagging_rank", "train", [(1, job.line())])


@pytest.mark.parametrize(
    ("job", "context"), [("gloo", "fork"), ("gloo", "spawn"), ("nccl", "fork")], indirect=["job"]
)
def test_a_stuck_loader_worker_is_a_further_suspect_and_an_idle_one_is_none(job, context):
    job.write(
        f"""\
        import time, torch, torch.distributed as dist
        class Rows:
            def __init__(self, rank):
                self.rank = rank
            def __len__(self):
                return 8
            def __getitem__(self, index):
                if self.rank == 1 and index == 4:
                    time.sleep(999)  # worker
                return torch.ones(1)
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            rows = Rows(dist.get_rank())
            loader = torch.utils.data.DataLoader(
                rows, num_workers=2, multiprocessing_context="{context}"
            )
            for batch in loader:  # here
                dist.all_reduce(batch)
                batch.item()
        """
    ).start(forked(2), ["--timeout", "train=5s"])
    incident = job.verdict()
    assert summary(incident) == (
        "lagging_rank",
        "train",
        [(1, job.line()), (1, job.line("worker"))],
    )
    assert incident["suspects"][1]["process"] == "loader worker"
    assert "waiting for its loader workers" in details(incident)
    [worker] = [g for g in incident["stacks"] if g["notable"] and "worker" in g["who"]]
    assert [frame["function"] for frame in worker["stack"] if "user" in frame] == ["__getitem__"]


@on_both_backends
def test_a_rank_stuck_in_an_exit_handler(job):
    job.write(
        PACED_WORLD,
        """\
        import atexit
        def upload():
            time.sleep(999)  # here
        train()
        if rank == 1:
            atexit.register(upload)
        dist.destroy_process_group()
        """,
    ).start(torchrun(2))
    assert summary(job.verdict()) == ("all_stalled", "shutdown", [(1, job.line())])


@on_both_backends
def test_a_rank_that_misses_the_second_rendezvous(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        dist.destroy_process_group()
        if rank == 1:
            time.sleep(999)  # here
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        """,
        MEET,
    ).start(forked(2))
    assert summary(job.verdict()) == ("lagging_rank", "shutdown", [(1, job.line())])


@on_both_backends
def test_ranks_of_mp_spawn_are_found_and_their_parent_is_none(job):
    job.write(
        """\
        import os, time, torch.distributed as dist, torch.multiprocessing as mp
        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            if rank == 0:
                time.sleep(999)  # here
            dist.barrier()
        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
        """
    ).start(options=["--timeout", "10s"])
    assert summary(job.verdict()) == ("lagging_rank", "startup", [(0, job.line())])


@pytest.mark.skipif("TEST_TORCH_PYTHON" in os.environ, reason="that Python lacks our libraries")
def test_start_needs_no_wrapper(job):
    job.env |= {
        "HANGWATCH_OUT": "out",
        "HANGWATCH_TIMEOUT": "train=3s",
        "HANGWATCH_ON_HANG": "kill",
    }
    job.write(
        "import hangwatch; hangwatch.start()\n",
        WORLD,
        """\
        train()
        if rank == 1:
            time.sleep(999)  # here
        train()
        """,
    ).launch(torchrun(2))
    assert job.wait() != 0
    [incident] = job.incidents()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])


@on_both_backends
def test_a_later_world_that_hangs_in_its_first_collective_is_no_idle_server(job):
    job.write("import hangwatch; hangwatch.step()", name="first.py")
    job.write(
        PACED_WORLD,
        """\
        if rank == 1:
            os.kill(os.getpid(), 19) if dist.all_reduce(torch.ones(4), async_op=True) else None
        time.sleep(1)
        train()
        """,
    )
    command = ["sh", "-c", f"python first.py; {' '.join(torchrun(2))}"]
    assert blamed(job.start(command, ["--timeout=10s"]).verdict())[0][0] == 1


def test_a_stack_that_breaks_off_is_not_the_end_of_the_script(job):
    """A greenlet's does for as long as it runs, and a generator's for a moment."""
    job.write(
        """\
        import greenlet, hangwatch, sys, time
        exits = sys.modules["_hangwatch_agent"].process.rank.exits
        while exits.script is None:
            time.sleep(0.01)
        def wait():
            time.sleep(999)  # here
        hangwatch.step()
        greenlet.greenlet(wait).switch()
        """
    ).start(options=[*QUICK, "--timeout=shutdown=4s"])
    assert summary(job.verdict())[1:] == ("train", [(0, job.line())])
