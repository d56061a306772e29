"""What does timing the garbage collector cost a loop that does nothing but allocate?

Usage: python benchmarks/collector.py
"""

import gc
import statistics
import time

from hangwatch.agent.collector import CollectorClock

ROUNDS = 101


def allocate() -> None:
    for _ in range(20):
        [{"tokens": [index]} for index in range(5000)]


def collect() -> None:
    for _ in range(10_000):
        gc.collect(0)


def compare(work) -> tuple[float, float]:
    """Return the median CPU time of `work`, and the median of what the callback adds to it."""
    plain, added = [], []
    for turn in range(ROUNDS):
        took = {}
        for timed in (turn % 2, 1 - turn % 2):
            gc.collect()
            gc.callbacks.clear()
            if timed:
                CollectorClock().start()
            began = time.process_time()
            work()
            took[timed] = time.process_time() - began
        plain.append(took[0])
        added.append(took[1] - took[0])
    return statistics.median(plain), statistics.median(added)


def main() -> None:
    print(f"added to a collection: {compare(collect)[1] / 10_000 * 1e6:.1f} µs")
    plain_s, added_s = compare(allocate)
    print(f"added to a loop that only allocates: {added_s / plain_s:.1%}")


if __name__ == "__main__":
    main()
