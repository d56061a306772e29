"""What the programs for GPUs share, and how one is run and judged."""

import dataclasses
from unittest.mock import ANY

from jobs import blamed, forked, torchrun

# With too few cards, NCCL is told that each rank has a host of its own, and so lets them share one.
RANK = """\
import os, sys, time
import torch, torch.distributed as dist
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if torch.cuda.device_count() < size:
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
torch.cuda.set_device(rank % torch.cuda.device_count())
def ones(*shape):
    return torch.ones(shape, device="cuda")
def outlast_the_timeout(turn_s=0.2):
    return range(round(1.8 * int(os.environ["TEST_TIMEOUT_S"]) / turn_s))
"""
INIT = RANK + 'dist.init_process_group("nccl")\n'
NET = """\
net = torch.nn.Sequential(torch.nn.Linear(16, 40), torch.nn.Linear(40, 16)).cuda()
"""
TRAIN = """\
optimizer = torch.optim.SGD(net.parameters(), lr=0.001, foreach=False)
def train(steps=4, read=True):
    for _ in range(steps):
        loss = net(ones(2, 16)).mean()  # forward
        loss.backward()  # backward
        optimizer.step()
        if read:
            loss.item()  # read
"""
REPLICATED = NET + "net = torch.nn.parallel.DistributedDataParallel(net)\n" + TRAIN
DDP = INIT + REPLICATED
FSDP = (
    INIT
    + NET
    + """\
from torch.distributed.fsdp import fully_shard
for part in (*net, net):
    fully_shard(part)
"""
    + TRAIN
)
MESH = (
    INIT
    + NET
    + """\
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as tp
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
tp.parallelize_module(net, mesh["tp"], {"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()})
fully_shard(net, mesh=mesh["dp"])
"""
    + TRAIN
)
PIPELINE = (
    INIT
    + NET
    + """\
from torch.distributed import pipelining
stage = pipelining.PipelineStage(net, rank, size, torch.device("cuda", torch.cuda.current_device()))
schedule = pipelining.Schedule1F1B(stage, size, loss_fn=lambda out, _: out.mean())
optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
def train(steps=4):
    for _ in range(steps):
        if rank == 0:
            schedule.step(ones(6, 16))
        else:
            schedule.step(target=ones(6, 16))
        optimizer.step()
        torch.cuda.synchronize()
"""
)
# There is no optimizer, so the job never leaves start-up.
GRAPH = (
    INIT
    + """\
shared, graph = ones(64), torch.cuda.CUDAGraph()
dist.all_reduce(shared)
with torch.cuda.graph(graph):
    dist.all_reduce(shared, dist.ReduceOp.MAX)
def serve(requests=4, pause_s=0):
    for _ in range(requests):
        graph.replay()
        shared.tolist()
        time.sleep(pause_s)
"""
)
# Forked ranks share the slow imports of a script that has these words.
_IMPORTS = {
    "torch.optim": "torch._dynamo",
    "fully_shard": "torch.distributed.fsdp",
    "pipelining": "torch.distributed.pipelining",
}


@dataclasses.dataclass
class Case:
    """A program and its verdict. Without a `kind`, the program is healthy."""

    script: str
    kind: str | None = None
    # For each suspect's rank, the comment that marks its line, or None if any line will do.
    suspects: dict = dataclasses.field(default_factory=dict)
    phases: tuple = ("train",)
    proven: bool = False
    says: str = ""  # A part of the report.
    ranks: int = 3
    env: dict = dataclasses.field(default_factory=dict)
    timeout_s: int = 3
    needs_torchrun: bool = False  # Whether it is about how ranks start or end.
    crashes: bool = False  # Whether it ends by itself, with a failure.

    def check(self, job, real=False):
        """Run the program, on real GPUs if `real` is true, and assert its verdict."""
        timeout_s = self.timeout_s * (3 if real else 1)
        job.env |= {**self.env, "TEST_TIMEOUT_S": str(timeout_s)}
        imports = [module for word, module in _IMPORTS.items() if word in self.script]
        command = forked(self.ranks, *imports)
        if self.ranks == 1:
            command = [command[0], "train.py"]
        elif real or self.needs_torchrun:
            command = torchrun(self.ranks)
        options = [f"--timeout={timeout_s}s", "--on-hang=kill"]
        options += [] if "startup" in self.phases else ["--timeout=startup=2m"]
        # To be slow at exiting is no fault of a healthy job on a busy machine.
        options += [] if self.kind else ["--timeout=shutdown=2m"]
        job.write(self.script).start(command, options)
        if self.kind is None:
            job.assert_healthy()
            return
        status = job.wait()
        assert status != 0 if self.crashes else status == 124
        [incident] = job.incidents()
        lines = [(rank, job.line(mark) if mark else ANY) for rank, mark in self.suspects.items()]
        assert (incident["kind"], blamed(incident)) == (self.kind, lines)
        assert incident["phase"] in self.phases and incident["proven"] == self.proven
        assert self.says in job.stderr
