"""Does each real fault of the network name the right node, and how soon?

Three nodes in network namespaces run one job on gloo, which forks new ranks for each run. The
fault comes at a random moment, and strikes each node in turn. It needs root, iproute2 and nftables.

Usage: python benchmarks/network.py [--runs N] [FAULT...]
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))

from fabric import Fabric
from jobs import until

JOB = """\
import itertools, multiprocessing, os, time
import torch, torch.distributed as dist
import hangwatch
def train(run):
    os.environ.update(RANK=os.environ["NODE"], MASTER_PORT=str(20000 + run))
    dist.init_process_group("gloo")
    values = torch.zeros(100_000)
    for step in itertools.count():
        values[0] = os.path.exists(f"../end-{run}")
        dist.all_reduce(values)
        hangwatch.step()
        if values[0]:
            break
        if step == 60:
            print(f"steady {run}.", flush=True)
        time.sleep(0.05)
    dist.destroy_process_group()
for run in itertools.count():
    child = multiprocessing.get_context("fork").Process(target=train, args=(run,))
    child.start()
    child.join()
"""
TIMEOUT_S, PATIENCE_S = 5, 25
FAULTS = {
    "down": lambda fabric, host, run: fabric.link_down(host),
    "drop": lambda fabric, host, run: fabric.dropping(host, ("input", "output")[run % 2]),
    "slow": lambda fabric, host, run: fabric.slow(host, "10mbit", inbound=bool(run % 2)),
    # No node is at fault in these two.
    "neighbour": lambda fabric, host, run: fabric.neighbours(),
    "management": lambda fabric, host, run: fabric.link_down(host, ["eth0"]),
}
HARMLESS = ("neighbour", "management")


def measure(fabric: Fabric, fault: str, run: int, world: int) -> float | None:
    """Return the seconds until the verdict, or None if the outcome was wrong."""
    head, host = fabric.alpha, fabric.hosts[run % 3]
    head.printed(f"steady {world}.")
    time.sleep(random.random())
    seen, harmless = len(head.incidents()), fault in HARMLESS
    with FAULTS[fault](fabric, host, run):
        began = time.monotonic()
        with contextlib.suppress(AssertionError):
            until(
                lambda: head.incidents()[seen:], limit_s=15 if harmless else PATIENCE_S, pause_s=0.2
            )
        took_s, found = time.monotonic() - began, head.incidents()[seen:]
    (fabric.folder / f"end-{world}").touch()
    if [incident["bad_nodes"] for incident in found] == ([] if harmless else [[host.name]]):
        return took_s
    for incident in found or [{"headline": "no incident", "evidence": []}]:
        print(f"  {fault} on {host.name}: {incident['headline']}", *incident["evidence"])
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("faults", nargs="*", default=list(FAULTS), metavar="FAULT")
    arguments = parser.parse_args()
    worlds, wrong = itertools.count(), 0
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(Path(folder))
        try:
            fabric.up()
            for host in fabric.hosts:  # The process that forks the ranks is no rank itself.
                host.env["NODE"] = host.env.pop("RANK")
            fabric.start(JOB, options=[f"--timeout=train={TIMEOUT_S}s"])
            for fault in arguments.faults:
                runs = [measure(fabric, fault, run, next(worlds)) for run in range(arguments.runs)]
                right = [took_s for took_s in runs if took_s is not None]
                wrong += len(runs) - len(right)
                timed = right and fault not in HARMLESS
                after = f", after a median of {statistics.median(right):.1f} s" if timed else ""
                print(f"{fault}: right in {len(right)} of {len(runs)} runs{after}", flush=True)
        finally:
            with contextlib.redirect_stdout(None):  # It would print the job's whole log.
                fabric.down()
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
