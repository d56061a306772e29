"""How often is a slow rank given the line at which it loses its time? Without processes.

Usage: python benchmarks/lines.py [--jobs N]
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import laggards

FIRST_SEED = 1_000_000  # The tests use others.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500, help="of each kind")
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().jobs)
    print(f"{'':10}{'verdicts':>9}{'suspects':>9}{'right':>8}{'no line':>8}{'wrong':>8}")
    for kind in laggards.KINDS:
        played = (laggards.play_a_fault(random.Random(seed), kind) for seed in seeds)
        verdicts = [verdict for verdict in played if verdict is not None]
        lines = Counter(suspect.line for verdict in verdicts for suspect in verdict.suspects)
        total, right, none = lines.total(), lines[laggards.CAUSE], lines[None]
        shares = "".join(f"{count / total:8.1%}" for count in (right, none, total - right - none))
        print(f"{kind:10}{len(verdicts):9}{total:9}{shares}", flush=True)


if __name__ == "__main__":
    main()
