"""`hangwatch history` on simulated jobs: how quick it is, and how well it finds bad nodes.

Usage: python benchmarks/history.py [speed] [nodes] [--jobs N] [--histories N]
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import histories
from histories import Cluster

from hangwatch.history.overview import summarise

MAX_S, LEAST_FOUND, MAX_FALSE = 2.0, 0.9, 0.01
RUNS = 5
CLUSTERS = [
    Cluster(nodes=8, jobs=400),
    Cluster(),
    Cluster(chance="hours"),
    Cluster(chance="job"),
    Cluster(nodes=256, jobs=1000, rate=0.001),
]


def speed(jobs: int) -> bool:
    """Time the whole command, with the start of Python, on records that the kernel has cached."""
    print(f"{jobs:,} jobs on 256 nodes, median of {RUNS} runs")
    print(f"{'output':8}{'s':>6}{'of it CPU':>11}")
    within = True
    with tempfile.TemporaryDirectory() as name:
        histories.save(Path(name, "records"), Cluster(256, jobs).history(0, bad=2)[0])
        for flags in ([], ["--json"], ["--html"]):
            command, runs = [sys.executable, "-m", "hangwatch", "history", "records", *flags], []
            for _ in range(RUNS):
                began_s, used_s = time.perf_counter(), children_cpu_s()
                subprocess.run(command, cwd=name, check=True, stdout=subprocess.DEVNULL)
                runs.append((time.perf_counter() - began_s, children_cpu_s() - used_s))
            wall_s, cpu_s = map(statistics.median, zip(*runs, strict=True))
            print(f"{''.join(flags) or 'text':8}{wall_s:6.2f}{cpu_s:11.2f}")
            within = within and wall_s < MAX_S
    return within


def children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def named(cluster: Cluster, seed: int, bad: int) -> tuple[set[str], set[str]]:
    runs, planted = cluster.history(seed, bad)
    return {node.host for node in summarise(runs).nodes if node.suspect}, planted


def nodes(count: int) -> bool:
    """Judge `count` clean histories of each cluster, and a quarter as many with bad nodes."""
    print(f"{'nodes':>5}{'jobs':>6}  {'faults by':10}{'bad nodes found':>16}", end="")
    print(f"{'good ones named':>17}{'clean histories naming any':>28}")
    within = True
    for cluster in CLUSTERS:
        false = sum(bool(named(cluster, seed, 0)[0]) for seed in range(count))
        results = [named(cluster, count + seed, 1 + seed % 2) for seed in range(count // 4)]
        found = sum(len(suspects & planted) for suspects, planted in results)
        wrong = sum(len(suspects - planted) for suspects, planted in results)
        bad = sum(len(planted) for _, planted in results)
        shares = f"{f'{found} of {bad}':>16}{wrong:17}{f'{false} of {count}':>28}"
        print(f"{cluster.nodes:5}{cluster.jobs:6}  {cluster.chance:10}{shares}", flush=True)
        within = within and found >= LEAST_FOUND * bad and false <= MAX_FALSE * count
    return within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="speed, nodes")
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--histories", type=int, default=400)
    options = parser.parse_args()
    parts = {"speed": lambda: speed(options.jobs), "nodes": lambda: nodes(options.histories)}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    met = [parts[name]() for name in options.parts or parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
