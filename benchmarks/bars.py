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
for line in sys.stdin:
    began = time.thread_time()
    globals()[line.split()[0]](disable="disabled" in line)
    print((time.thread_time() - began) / ITEMS * 1e9, flush=True)
"""
LOOPS = ("iterated", "iterated disabled", "updated", "updated disabled")
TARGET = 1.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    met = []
    with turns.workplace() as folder:
        (folder / "train.py").write_text(turns.ONE_CORE + JOB)
        command = [turns.PYTHON, "train.py"]
        with (
            turns.start(command, folder) as alone,
            turns.start([*turns.WATCH, *command], folder) as watched,
        ):
            for loop in LOOPS:
                results: dict[object, list[float]] = {alone: [], watched: []}
                for index in range(options.rounds):
                    for job in (alone, watched) if index % 2 else (watched, alone):
                        results[job].append(float(turns.ask(job, loop)))
                _, ratio = turns.compare(results[alone], results[watched], "ns")
                met.append(turns.judge(loop, ratio, TARGET, "x"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
