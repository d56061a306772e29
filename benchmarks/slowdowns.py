"""How soon is a slowdown caught, and how often is a healthy job taken for one? On seeded series.

Usage: python benchmarks/slowdowns.py [--jobs N] [PART...]
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import lost_time
import series

STEPS = 5000
FIRST_SEED = 1_000_000  # The tests use others.


def report_delays(name: str, delays: list[int | None]) -> float:
    """Print how soon a fault was caught, and return the share caught within 50 steps."""
    found = [delay for delay in delays if delay is not None]
    soon = sum(delay <= 50 for delay in found) / len(delays)
    usual = f"{statistics.median(found):.0f}" if found else "-"
    print(
        f"{name}: {soon:.1%} caught within 50 steps, "
        f"{len(found) / len(delays):.1%} within 200; median {usual} steps"
    )
    return soon


def rises(seeds: range) -> bool:
    soon = {
        ratio: report_delays(f"{ratio}x", [series.delay(random.Random(s), ratio) for s in seeds])
        for ratio in (1.2, 1.5, 2.0)
    }
    return soon[1.5] >= 0.99


def hidden(seeds: range) -> bool:
    missed = 0
    for kind in lost_time.FAULTS:
        delays = [lost_time.delay(random.Random(seed), kind) for seed in seeds[::10]]
        report_delays(kind, delays)
        missed = max(missed, delays.count(None) / len(delays))
    return missed <= 0.05


def healthy(seeds: range) -> bool:
    false = sum(bool(lost_time.false_alarm(random.Random(s), "pauses", STEPS)) for s in seeds)
    millions = len(seeds) * STEPS / 1e6
    print(f"{false} false incidents in {millions:g} million healthy steps")
    return false < millions


def alike(seeds: range) -> bool:
    jobs, worst = seeds[::5], 0
    for kind in lost_time.HEALTHY[1:]:
        found = [t for s in jobs if (t := lost_time.false_alarm(random.Random(s), kind, 1000))]
        rose = sum(not (trend.loss or trend.long_steps) for trend in found)
        print(f"{kind}: {len(found)} false incidents in {len(jobs)} jobs, {rose} as a lasting rise")
        worst = max(worst, len(found))
    return worst <= len(jobs) / 100


def main() -> None:
    parts = {part.__name__: part for part in (rises, hidden, healthy, alike)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"one of {', '.join(parts)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}; use {', '.join(parts)}")
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.jobs)
    passed = [parts[name](seeds) for name in arguments.parts or parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
