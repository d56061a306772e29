"""How often is the rank with the fault the only suspect? On generated programs, without processes.

Usage: python benchmarks/blame.py [--programs N]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

from simulation import play_a_fault


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=1_000_000, help="The tests use others.")
    options = parser.parse_args()
    runs, named, alone, harmless = Counter(), Counter(), Counter(), 0
    for seed in range(options.first_seed, options.first_seed + options.programs):
        layout, fault, rank, blamed = play_a_fault(seed)
        if blamed is None:
            harmless += 1
            continue
        shape = "3 or more ranks a stage" if layout.dp * layout.tp > 2 else "1 or 2 ranks a stage"
        for row in ("all", f"rules: {layout.backend}", f"layout: {shape}", f"fault: {fault}"):
            runs[row] += 1
            named[row] += rank in blamed
            alone[row] += blamed == {rank}
        if rank not in blamed:
            print(f"seed {seed}: {fault} on rank {rank}, but the suspects are {sorted(blamed)}")
    print(f"{harmless} faults changed nothing.\n{'':34}{'faults':>7}{'named':>8}{'alone':>8}")
    for row, count in sorted(runs.items()):
        print(f"{row:34}{count:7}{named[row] / count:8.1%}{alone[row] / count:8.1%}")
    sys.exit(named["all"] != runs["all"])


if __name__ == "__main__":
    main()
