"""`hangwatch history` on simulated jobs: how quick it is, and how well it finds bad nodes.

Usage: python benchmarks/history.py [speed] [nodes] [--jobs N] [--histories N]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import histories
import turns
from histories import Cluster

from hangwatch.history.overview import summarise
from hangwatch.model.history import Run

MAX_S, LEAST_FOUND, MAX_FALSE = 2.0, 0.9, 0.01
RUNS = 5
RELEASED = Path(__file__).parent.parent / "tests/released/job"
CLUSTERS = [
    Cluster(nodes=8, jobs=400),
    Cluster(),
    Cluster(chance="hours"),
    Cluster(chance="job"),
    Cluster(nodes=256, rate=0.001),
    Cluster(jobs=500),
]


def speed(jobs: int) -> bool:
    """Time the whole command, with the start of Python, on files that the kernel has cached."""
    print(f"{jobs:,} jobs on 256 nodes, median of {RUNS} runs")
    print(f"{'arguments':18}{'s':>6}{'of it CPU':>11}")
    within = True
    with turns.workplace() as place:
        runs, _ = Cluster(256, jobs).history(0, bad=2)
        histories.save(place / "records", runs)
        save_as_folders(place / "folders", runs)
        for args in ("records", "records --json", "records --html", "folders --json"):
            command, times = [sys.executable, "-m", "hangwatch", "history", *args.split()], []
            for _ in range(RUNS):
                began_s, used_s = time.perf_counter(), children_cpu_s()
                subprocess.run(command, cwd=place, check=True, stdout=subprocess.DEVNULL)
                times.append((time.perf_counter() - began_s, children_cpu_s() - used_s))
            wall_s, cpu_s = map(statistics.median, zip(*times, strict=True))
            print(f"{args:18}{wall_s:6.2f}{cpu_s:11.2f}", flush=True)
            within = within and wall_s < MAX_S
    return within


def save_as_folders(root: Path, runs: list[Run]) -> None:
    """Give each run a folder like the released version's, with its incident if it has a fault."""
    record = json.loads((RELEASED / "job.json").read_text())
    incident = (RELEASED / "incident-0001.json").read_text()
    for run in runs:
        (folder := root / run.job).mkdir(parents=True)
        nodes = {host: [[8 * index, 8 * index + 8, 1]] for index, host in enumerate(run.hosts)}
        own = {"name": run.job, "size": run.ranks, "nodes": nodes}
        (folder / "job.json").write_text(json.dumps(record | own))
        if run.faults:
            (folder / "incident-0001.json").write_text(incident)


def children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def named(cluster: Cluster, seed: int, bad: int) -> tuple[set[str], set[str]]:
    runs, planted = cluster.history(seed, bad)
    return {node.host for node in summarise(runs).nodes if node.suspect}, planted


def nodes(count: int) -> bool:
    """Judge `count` clean histories of each cluster, and a quarter as many with bad nodes."""
    print(f"{'nodes':>5}{'jobs':>6}  {'faults by':10}{'bad nodes found':>16}", end="")
    print(f"{'good ones named':>17}{'clean histories naming any':>28}")
    within, all_found, all_bad = True, 0, 0
    for cluster in CLUSTERS:
        false = sum(bool(named(cluster, seed, 0)[0]) for seed in range(count))
        results = [named(cluster, count + seed, 1 + seed % 2) for seed in range(count // 4)]
        found = sum(len(suspects & planted) for suspects, planted in results)
        wrong = sum(len(suspects - planted) for suspects, planted in results)
        bad = sum(len(planted) for _, planted in results)
        shares = f"{f'{found} of {bad}':>16}{wrong:17}{f'{false} of {count}':>28}"
        print(f"{cluster.nodes:5}{cluster.jobs:6}  {cluster.chance:10}{shares}", flush=True)
        within &= false <= MAX_FALSE * count
        all_found, all_bad = all_found + found, all_bad + bad
    print(f"In all, {all_found} of {all_bad} bad nodes were found.")
    return within and all_found >= LEAST_FOUND * all_bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="speed, nodes")
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--histories", type=int, default=200)
    options = parser.parse_args()
    parts = {"speed": lambda: speed(options.jobs), "nodes": lambda: nodes(options.histories)}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    met = [parts[name]() for name in options.parts or parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
