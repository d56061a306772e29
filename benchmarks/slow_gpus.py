"""On NCCL, how often is a slow GPU or host named, and how often a wrong one? Without processes.

Usage: python benchmarks/slow_gpus.py [--jobs N] [--by-layout]
"""

import argparse
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import gpu_jobs

FIRST_SEED = 1_000_000  # The tests use others.
OUTCOMES = ("right", "slowdown", "nothing", "wrong cause", "wrong rank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--jobs", type=int, default=200, help="of each fault, with and without events"
    )
    parser.add_argument("--by-layout", action="store_true")
    options = parser.parse_args()
    print(f"{'':44}" + "".join(f"{name:>13}" for name in OUTCOMES))
    wrong = 0
    for events in (True, False):
        for fault in gpu_jobs.FAULTS:
            rows = defaultdict(Counter)
            for seed in range(FIRST_SEED, FIRST_SEED + options.jobs):
                dice = random.Random(seed)
                job = gpu_jobs.generate(dice, fault, events=events, nvml=bool(seed % 4))
                name = fault if job.since else f"{fault} at once"
                name += f", {job.layout}" if options.by_layout else ""
                rows[name][gpu_jobs.outcome(job, gpu_jobs.play(dice, job))] += 1
            for name, counts in sorted(rows.items()):
                cells = "".join(f"{counts[outcome]:13}" for outcome in OUTCOMES)
                print(f"{'events on' if events else 'events off':12}{name:32}{cells}", flush=True)
                wrong += counts["wrong rank"]
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
