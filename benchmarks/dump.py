"""How long does a dump of a full Flight Recorder hold the GIL? The calls are 40 frames deep.

Usage: python benchmarks/dump.py [ENTRIES]
"""

import os
import statistics
import sys
import tempfile
import time

from hangwatch.agent import recorded

ENTRIES = int(sys.argv[1]) if sys.argv[1:] else 2000
os.environ["TORCH_FR_BUFFER_SIZE"] = str(ENTRIES)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def call(depth: int) -> None:
    call(depth - 1) if depth else dist.all_reduce(torch.ones(4))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        for _ in range(ENTRIES):
            call(40)
        costs_s = []
        for _ in range(5):
            began = time.thread_time()
            dump = recorded.dump_with_stacks("gloo")
            costs_s.append(time.thread_time() - began)
        dist.destroy_process_group()
    cost_ms = 1000 * statistics.median(costs_s)
    print(f"{ENTRIES} entries: {cost_ms:.0f} ms of CPU time, {len(dump) // 1024} KiB")


if __name__ == "__main__":
    main()
