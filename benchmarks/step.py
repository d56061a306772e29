"""How much CPU time is added to a step? One rank is measured, on one core.

Usage: python benchmarks/step.py [calls|transformer|ddp] [--rounds N] [--ways WAY...]

calls: 1,000 small collectives of three kinds. transformer: four layers under FSDP2 and tensor
parallelism, on four ranks, since torch makes no calls on a mesh of one. ddp: 50 buckets.
"""

import sys

import turns

CALLS = """\
weight, other = torch.nn.Parameter(torch.ones(256)), torch.ones(256)
optimizer = torch.optim.SGD([weight], lr=0.1)
def step():
    weight.sum().backward()
    for _ in range(250):
        dist.all_reduce(weight.grad)
        dist.all_gather([other], weight.grad)
        dist.all_reduce(other)
        dist.broadcast(other, 0)
"""
DDP = """\
model = bucketed(50)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    model().backward()
"""
# Rank 0 is measured. It forks the others, which follow it until it ends.
MESH = """\
import os, sys, time
import torch, torch.distributed as dist, torch._dynamo
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
url = f"file://{os.getcwd()}/store-{os.getpid()}"
rank = next((rank for rank in (1, 2, 3) if not os.fork()), 0)
dist.init_process_group("gloo", init_method=url, rank=rank, world_size=4)
"""
TRANSFORMER = """\
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)
        self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)
    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (-1, 48)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(*heads.chunk(3, -1))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.second(x)).relu())
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(*(Layer() for _ in range(4)))
for layer in model:
    plan = {name: ColwiseParallel() for name in ("qkv", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    fully_shard(parallelize_module(layer, mesh["tp"], plan), mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
def step():
    model(torch.ones(2, 16, 64)).mean().backward()
"""
TURN = """\
def turn():
    began = time.process_time()
    optimizer.zero_grad()
    step()
    optimizer.step()
    return (time.process_time() - began) * 1e3
try:
    while dist.get_rank():
        turn()
except RuntimeError:  # Rank 0 has ended.
    os._exit(0)
"""
JOBS = {
    "calls": (turns.WORLD, CALLS),
    "transformer": (MESH, TRANSFORMER),
    "ddp": (turns.WORLD, DDP),
}
TARGET_PERCENT = 2


def main() -> None:
    parser = turns.parser(__doc__, 60)
    parser.add_argument("job", nargs="?", choices=JOBS, default="calls")
    options = parser.parse_args()
    world, job = JOBS[options.job]
    ratio = turns.on_one_core(options, world, job + TURN, "ms")
    sys.exit(not turns.judge("CPU time added to a step", 100 * (ratio - 1), TARGET_PERCENT, "%"))


if __name__ == "__main__":
    main()
