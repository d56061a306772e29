"""How soon is a slowdown caught, and how often is a healthy job taken for one? On seeded series.

Usage: python benchmarks/slowdowns.py [--jobs N]
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import series

STEPS = 5000
FIRST_SEED = 1_000_000  # The tests use others.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().jobs)
    caught = {}
    for ratio in (1.2, 1.5, 2.0):
        delays = [series.delay(random.Random(seed), ratio) for seed in seeds]
        found = [delay for delay in delays if delay is not None]
        caught[ratio] = sum(delay <= 50 for delay in found) / len(seeds)
        usual = f"{statistics.median(found):.0f}" if found else "-"
        print(
            f"{ratio}x: {caught[ratio]:.1%} caught within 50 steps, "
            f"{len(found) / len(seeds):.1%} within 200; median {usual} steps",
            flush=True,
        )
    false = sum(series.false_alarm(random.Random(seed), STEPS) for seed in seeds)
    millions = len(seeds) * STEPS / 1e6
    print(f"{false} false incidents in {millions:g} million healthy steps")
    sys.exit(caught[1.5] < 0.99 or false >= millions)


if __name__ == "__main__":
    main()
