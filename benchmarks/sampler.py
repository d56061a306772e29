"""What do the agent's thread and the relay cost a job that is dear to sample?

The main thread is busy and makes no progress, so the relay measures its activity all the time. A
watched and an unwatched job take turns, and each turn is a fixed CPU time of the main thread. The
figure is the CPU time that the whole rank took for it, watched over unwatched.

Usage: python benchmarks/sampler.py [--rounds N] [JOB...]
"""

import argparse
import sys
import time
from pathlib import Path

import psutil
import turns

JOBS = {
    "plain": "idle(0)",
    "256-threads": "idle(256)",
    "2560-threads": "idle(2560)",
    "deep-stack": "DEPTH = 20_000",
}
SCRIPT = """\
import sys, threading, time
sys.setrecursionlimit(10**6)
DEPTH, never = 0, threading.Event()
def below(depth, call):
    return below(depth - 1, call) if depth else call()
def idle(count):
    for _ in range(count):
        threading.Thread(target=below, args=(50, never.wait), daemon=True).start()
{setup}
def work():
    for line in sys.stdin:
        everyone, mine, sums = time.process_time(), time.thread_time(), 0
        while time.thread_time() - mine < float(line):
            sum(range(10_000))
            sums += 1
        print(time.process_time() - everyone, time.thread_time() - mine, sums, flush=True)
below(DEPTH, work)
"""
TARGET = 1.01
RELAY_TARGET = 1.0  # percent of a core
WARM_UP_S, TURN_S = 1.5, 1.0


def relay_cpu_s(wrapper: int) -> float:
    family = psutil.Process(wrapper).children(recursive=True)
    [relay] = [
        one for one in family if any("hangwatch.node.relay" in word for word in one.cmdline())
    ]
    with open(f"/proc/{relay.pid}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9


def measure(name: str, rounds: int, folder: Path) -> bool:
    """Prints the figures of one job, and returns whether they meet their targets."""
    (folder / "train.py").write_text(SCRIPT.format(setup=JOBS[name]))
    command = [turns.PYTHON, "train.py"]
    with (
        turns.start(command, folder) as alone,
        turns.start([*turns.WATCH, *command], folder) as watched,
    ):
        results: dict[object, list[list[float]]] = {alone: [], watched: []}
        for job in (alone, watched):
            turns.ask(job, str(WARM_UP_S))
        began, before_s = time.monotonic(), relay_cpu_s(watched.pid)
        for index in range(rounds):
            for job in (alone, watched) if index % 2 else (watched, alone):
                results[job].append([float(word) for word in turns.ask(job, str(TURN_S)).split()])
        relay = (relay_cpu_s(watched.pid) - before_s) / (time.monotonic() - began)
    # Totals, since a median would leave out the turns into which a rare, dear sample falls.
    rank, main, sums = (
        sum(turn[i] for turn in results[watched]) / sum(turn[i] for turn in results[alone])
        for i in range(3)
    )
    print(f"{name}: CPU time of the rank {rank / main:.4f}x; for equal work {rank / sums:.3f}x")
    met = turns.judge("  the rank", rank / main, TARGET, "x")
    return turns.judge("  the relay", 100 * relay, RELAY_TARGET, "%") and met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    options = parser.parse_args()
    with turns.workplace() as folder:
        met = [measure(name, options.rounds, folder) for name in options.jobs]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
