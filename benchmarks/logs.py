"""`hangwatch analyze` on a log of one gigabyte: its time and its memory.

Usage: python benchmarks/logs.py [--megabytes N] [--shape NAME]

The logs are generated. In each, rank 37 of 64 is silent while the others time out at the very end,
and that rank must be named.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RANKS, CULPRIT, TARGET_S, TARGET_MB = 64, 37, 30, 200
CAUGHT = """\
Traceback (most recent call last):
  File "/app/data.py", line 51, in load
    return decode(path)
OSError: image file is truncated
"""


def metrics(step: int) -> str:
    rank, loss = step % RANKS, random.random()
    return (
        f"{rank // 8}: [default{rank % 8}]:2026-03-01 12:00:{step % 60:02} INFO train.py:88 "
        f"iteration {step}/500000 | lm loss: {loss:.6f} | learning rate: 1.5E-04 | "
        f"grad norm: {9 * loss:.3f} | Tokens per second: {5e4 * loss:.1f}\n"
    )


def nccl_info(step: int) -> str:
    return (
        f"node{step % 8}:4121:4188 [{step % 8}] NCCL INFO AllReduce: opCount {step:x} sendbuff "
        f"0x7f{step:010x} count 1024 datatype 7 op 0 root 0 comm 0x55d0 [nranks=64] stream 0x55d1\n"
    )


SHAPES: dict[str, Callable[[int], str]] = {
    "metrics": metrics,
    "nccl-info": nccl_info,
    "short-lines": lambda step: f"[rank{step % RANKS}]: step {step}\n",
    "one-line": lambda step: (
        f"\r\x1b[32m{step % 100}%|###   | {step}/500000 [01:02<09:00, 2.1it/s]"
    ),
    "caught-errors": lambda step: metrics(step) if step % 2000 else CAUGHT,
}


def write(path: Path, shape: str, size: int) -> None:
    block = "".join(map(SHAPES[shape], range(1, 20_001))).encode()
    with path.open("wb") as file:
        file.write(f"world_size={RANKS}\n".encode())
        while file.tell() < size:
            file.write(block)
        for rank in set(range(RANKS)) - {CULPRIT}:
            file.write(
                f"\n[rank{rank}]:[E301 12:10:00.1 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog "
                "caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, "
                "NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600001 milliseconds".encode()
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    args, missed = parser.parse_args(), False
    for shape in args.shape or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            write(log := Path(folder, "job.log"), shape, args.megabytes * 10**6)
            began = time.monotonic()
            command = [sys.executable, "-m", "hangwatch", "analyze", "--json", str(log)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                assert child.stdout is not None
                incident = json.load(child.stdout)
                usage = os.wait4(child.pid, 0)[2]
            wall_s = time.monotonic() - began
        assert [suspect["rank"] for suspect in incident["suspects"]] == [CULPRIT]
        cpu_s, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"{shape:14} {cpu_s:5.1f} s of CPU  {wall_s:5.1f} s in all  {megabytes:4.0f} MB")
        missed |= cpu_s > TARGET_S * args.megabytes / 1000 or megabytes > TARGET_MB
    return missed


if __name__ == "__main__":
    sys.exit(main())
