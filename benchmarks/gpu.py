"""What do the hook and `--gpu-timing on` cost on NCCL? One rank, on one card.

Ranks that share a card wait for their time slices, which would hide both costs. One rank goes
through all that torch does for a call, events included, but cannot show a loss of overlap.

Usage: python benchmarks/gpu.py [--rounds N] [--stand-in]
"""

import argparse
import contextlib
import os
import statistics
import sys
from pathlib import Path

import turns

JOB = """\
import pickle, sys, time
import torch, torch.distributed as dist
torch.cuda.set_device(0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
class Model(torch.nn.Module):
    '''Its backward pass makes 50 all_reduces.'''
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(256) for _ in range(50))
    def forward(self, scale):
        return sum(weight.sum() for weight in self.weights) * scale
model = torch.nn.parallel.DistributedDataParallel(Model().cuda(), bucket_cap_mb=1 / 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tensor = torch.ones(256, device="cuda")
def step():
    optimizer.zero_grad()
    model(1.0).backward()
    optimizer.step()
def each_s(work, times):
    began = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / times
def turn():
    return each_s(lambda: dist.all_reduce(tensor), 200) * 1e6, each_s(step, 3) * 1e3
def has_start_events():
    # The watchdog notes the calls that have started, once in 100 ms.
    time.sleep(1)
    status = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(False, False))["pg_status"]
    return any(int(row["last_started_collective"]) > 0 for row in status.values())
turn(), turn()  # DDP settles its buckets, and NCCL connects.
print("ready", "_hangwatch_agent" in sys.modules, has_start_events(), flush=True)
for _ in sys.stdin:
    print("took", *turn(), flush=True)
dist.destroy_process_group()
"""
# Each way to run it: the command's prefix, and whether it has the agent and start events.
WAYS = {
    "alone": ((), ["False", "False"]),
    "watched": (turns.WATCH, ["True", "False"]),
    "timed": ((*turns.WATCH[:-1], "--gpu-timing=on", "--"), ["True", "True"]),
}
MEASURES = (("all_reduce of 1 KiB", "µs"), ("DDP step of 50 calls", "ms"))


def hear(job, word: str) -> list[str]:
    """Return the rest of the job's next line that begins with `word`. NCCL may print others."""
    for line in job.stdout:
        if line.startswith(word):
            return line.split()[1:]
    sys.exit("the job has ended early")


def measure(folder: Path, rounds: int) -> dict[str, list[list[float]]]:
    """Let the three jobs take turns, and return what each has measured in each round."""
    (folder / "train.py").write_text(JOB)
    with contextlib.ExitStack() as stack:
        jobs = {
            way: stack.enter_context(turns.start([*prefix, turns.PYTHON, "train.py"], folder))
            for way, (prefix, _) in WAYS.items()
        }
        for way, job in jobs.items():
            if (found := hear(job, "ready")) != WAYS[way][1]:
                sys.exit(f"the job that runs {way} has (agent, start events) = {found}")
        results: dict[str, list[list[float]]] = {way: [] for way in WAYS}
        for index in range(rounds):
            for way in (list(WAYS) * 2)[index % len(WAYS) :][: len(WAYS)]:
                print(file=jobs[way].stdin, flush=True)
                results[way].append([float(word) for word in hear(jobs[way], "took")])
        return results


def added(after: list[float], before: list[float]) -> str:
    """Return the median of each round's difference, with the quartiles that show the noise."""
    low, middle, high = statistics.quantiles(a - b for a, b in zip(after, before, strict=True))
    return f"{middle:+.2f} ({low:+.2f} to {high:+.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--stand-in", action="store_true", help="try this script without a GPU")
    options = parser.parse_args()
    for name in ("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG"):
        os.environ.pop(name, None)
    # Older releases of torch record nothing by default, and then have no status to read.
    os.environ.update(TORCH_FR_BUFFER_SIZE="2000", TORCH_NCCL_TRACE_BUFFER_SIZE="2000")
    with turns.workplace() as folder:
        if options.stand_in:
            sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
            import fake_nccl

            os.environ.update(fake_nccl.build(folder))
        results = measure(folder, options.rounds)
    where = "the CPU stand-in, NOT A GPU" if options.stand_in else "one card"
    print(f"Wall time of one rank on {where}: medians of {options.rounds} rounds, and quartiles.\n")
    row = "| {:24} | {:>8} | {:30} | {:30} |".format
    print(row("cost", "alone", "the hook adds", "--gpu-timing on adds"))
    print(row(*("-" * width for width in (24, 8, 30, 30))))
    for index, (what, unit) in enumerate(MEASURES):
        alone, watched, timed = ([one[index] for one in results[way]] for way in WAYS)
        usual = f"{statistics.median(alone):.2f}"
        print(row(f"{what}, {unit}", usual, added(watched, alone), added(timed, watched)))


if __name__ == "__main__":
    main()
