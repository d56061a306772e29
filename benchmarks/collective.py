"""How much longer does the cheapest collective take? A 1 KiB all_reduce on one rank and one core.

The job makes 100 of them in each step.

Usage: python benchmarks/collective.py [--rounds N] [--ways WAY...] [--floor kernel|hook]
"""

import sys

import turns

JOB = """\
tensor = torch.ones(256)
def turn():
    began = time.process_time()
    for _ in range(5):
        for _ in range(100):
            dist.all_reduce(tensor)
        hangwatch.step()
    return (time.process_time() - began) / 500 * 1e6
"""
TARGET = 1.1


def main() -> None:
    ratio = turns.on_one_core(turns.parser(__doc__, 200).parse_args(), turns.WORLD, JOB, "µs")
    sys.exit(not turns.judge("CPU time, watched over alone", ratio, TARGET, "x"))


if __name__ == "__main__":
    main()
