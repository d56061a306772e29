"""How long after a fault, or after its deadline, is the incident on disk?

Usage: python benchmarks/latency.py [--runs N] [--collectives MODE]... [FAULT...]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """\
import os, random, re, signal, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
weight = torch.nn.Parameter(torch.ones(8))
optimizer = torch.optim.SGD([weight], lr=0.1)
done = threading.Event()
for step in range(999):
    weight.sum().backward()
    if rank == 1 and step == 30:
        time.sleep(random.uniform(0, 0.2))  # anywhere within the relay's round
        with open("fault", "w") as file:
            file.write(repr(time.time()))
        {fault}
    dist.all_reduce(weight.grad)
    optimizer.step()
    time.sleep(0.1)
"""
# The statement, and the deadline that applies: none for a proof, 30 s, or 5 times that if busy.
FAULTS = {
    "mismatch": ("dist.barrier()", 0),
    "deadlock": ("dist.recv(torch.ones(1), 0)", 0),
    "crash": ("threading.Thread(target=done.wait).start(); raise ValueError", 0),
    "sleep": ("time.sleep(999)", 30),
    "stopped": ("os.kill(os.getpid(), signal.SIGSTOP)", 30),
    "gil": ("re.match('(a+)+$', 'a' * 99 + '!')", 150),
}
PROOF_TARGETS_S = {"auto": 1.5, "hook": 1.5, "recorder": 3.0}
DEADLINE_TARGET_S = 2.0


def measure(fault: str, mode: str) -> float:
    statement, deadline_s = FAULTS[fault]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(JOB.format(fault=statement))
        incident = folder / "out/incident-0001.json"
        command = [
            "hangwatch",
            "--out",
            "out",
            f"--collectives={mode}",
            "torchrun",
            "--standalone",
            "--nproc-per-node=3",
            "train.py",
        ]
        job = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        try:
            limit = time.monotonic() + deadline_s + 120
            while not incident.exists():
                if job.poll() is not None or time.monotonic() > limit:
                    sys.exit(f"{fault}: no incident")
                time.sleep(0.02)
            return time.time() - float((folder / "fault").read_text()) - deadline_s
        finally:
            job.terminate()
            job.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--collectives", action="append", choices=PROOF_TARGETS_S)
    options = parser.parse_args()
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    for name in [name for name in os.environ if name.startswith("HANGWATCH_")]:
        del os.environ[name]
    os.environ["HANGWATCH_HISTORY"] = "off"
    print(f"{'fault':10}{'mode':10}{'counted from':22}{'median':>8}{'worst':>8}{'target':>8}")
    met = True
    for fault, mode in itertools.product(options.faults or FAULTS, options.collectives or ["auto"]):
        delays = [measure(fault, mode) for _ in range(options.runs)]
        deadline_s = FAULTS[fault][1]
        since = f"its {deadline_s} s deadline" if deadline_s else "the fault"
        target_s = DEADLINE_TARGET_S if deadline_s else PROOF_TARGETS_S[mode]
        figures = "".join(f"{s:6.1f} s" for s in (statistics.median(delays), max(delays), target_s))
        print(f"{fault:10}{mode:10}{since:22}{figures}", flush=True)
        met &= max(delays) <= target_s
    sys.exit(not met)


if __name__ == "__main__":
    main()
