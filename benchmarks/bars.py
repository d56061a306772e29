"""How much more CPU time does a hot tqdm loop take when it is watched?

Usage: python benchmarks/bars.py [--rounds N]
"""

import argparse
import sys

import turns

JOB = """\
import os, sys, time
from tqdm import tqdm
ITEMS, sink = 2_000_000, open(os.devnull, "w")
def iterated(disable):
    for _ in tqdm(range(ITEMS), file=sink, disable=disable):
        pass
def updated(disable):
    with tqdm(total=ITEMS, file=sink, disable=disable) as bar:
        for _ in range(ITEMS):
            bar.update(1)
def turn():
    began = time.thread_time()
    {loop}({disable})
    return (time.thread_time() - began) / ITEMS * 1e9
"""
TARGET = 1.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    met = []
    for loop in ("iterated", "updated"):
        for disable in (False, True):
            job = turns.ONE_CORE + JOB.format(loop=loop, disable=disable)
            _, ratio = turns.compare(*turns.take_turns(job, options.rounds), "ns")
            met.append(turns.judge(f"{loop}{', disabled' * disable}", ratio, TARGET, "x"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
