"""The main faults on real NCCL: `pytest -m gpu`. With too few cards, the ranks share the first."""

import subprocess

import pytest
from jobs import blamed, summary, torchrun, training_python

pytestmark = pytest.mark.gpu

NCCL = """\
import os, time, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
shared = torch.cuda.device_count() < size
if shared:  # NCCL takes the ranks for hosts of their own, and so lets them share a card.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
torch.cuda.set_device(0 if shared else rank)
dist.init_process_group("nccl")
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
ones = torch.ones(4, device="cuda")
def train(steps=5):
    for _ in range(steps):
        model(torch.randn(2, 8).cuda()).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
train()
"""
OPTIONS = ["--timeout=train=20s"]


@pytest.fixture(scope="module", autouse=True)
def gpu():
    probe = "import torch; exit(not torch.cuda.is_available())"
    if subprocess.run([training_python(), "-c", probe]).returncode:
        pytest.skip("needs an NVIDIA GPU")


def test_a_healthy_job_has_identical_weights(job):
    report = "if rank == 0: print(model.module.weight.tolist())\ndist.destroy_process_group()\n"
    assert job.write(NCCL, report).launch(torchrun(2)).wait() == 0
    alone = job.stdout
    job.start(torchrun(2), OPTIONS).assert_healthy()
    assert job.stdout == alone != ""


def test_a_rank_that_never_issues_the_call(job):
    job.write(NCCL, "if rank == 1:\n    time.sleep(999)  # here\ntrain()\n")
    incident = job.start(torchrun(3), OPTIONS).verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert any("rank 1's: " in line and "% busy" in line for line in incident["evidence"])


def test_a_mismatch_that_blocks_far_from_its_call(job):
    job.write(
        NCCL, "if rank == 1:\n    dist.all_gather([ones.clone()] * 3, ones)  # here\ntrain()\n"
    )
    incident = job.start(torchrun(3), OPTIONS).verdict()
    assert (incident["kind"], blamed(incident)) == ("collective_mismatch", [(1, job.line())])


def test_groups_in_opposite_order_though_every_call_was_issued(job):
    job.write(
        NCCL,
        """\
        groups = [dist.new_group(), dist.new_group()]
        for step in range(9):
            for group in groups[::-1] if rank == 1 and step == 4 else groups:
                dist.all_reduce(ones, group=group)  # here
            train(1)
        """,
    )
    incident = job.start(torchrun(3), OPTIONS).verdict()
    assert (incident["kind"], blamed(incident)) == ("deadlock", [(1, job.line())])


def test_a_call_that_all_issued_and_a_busy_gpu_never_runs(job):
    job.write(
        NCCL, "if rank == 1:\n    torch.cuda._sleep(10**13)\ndist.all_reduce(ones)\nones.cpu()\n"
    )
    incident = job.start(torchrun(2), OPTIONS).verdict()
    assert (incident["kind"], incident["suspects"]) == ("communication_stall", [])


def test_replays_of_a_captured_collective_are_no_stall(job):
    job.write(
        NCCL,
        """\
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(ones)
        for _ in range(150):
            graph.replay()
            time.sleep(0.2)
        torch.cuda.synchronize()
        os._exit(0)
        """,
    )
    job.start(torchrun(2), [*OPTIONS, "--on-hang=kill"]).assert_healthy()
