"""What share of a core do the agent's thread and the relay take, in jobs that are dear to sample?

The main thread is busy and makes no progress, so the relay measures its activity all the time. The
agent's share is the CPU time of the whole process, less that of the main thread.

Usage: python benchmarks/sampler.py [--seconds N] [JOB...]
"""

import argparse
import sys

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
        began, others = time.monotonic(), time.process_time() - time.thread_time()
        while time.monotonic() - began < float(line):
            sum(range(1000))
        others = time.process_time() - time.thread_time() - others
        print(others / (time.monotonic() - began), flush=True)
below(DEPTH, work)
"""
TARGET = 1.0  # percent of a core, for each
WARM_UP_S = 3


def relay_cpu_s(wrapper: int) -> float:
    family = psutil.Process(wrapper).children(recursive=True)
    [relay] = [
        one for one in family if any("hangwatch.node.relay" in word for word in one.cmdline())
    ]
    with open(f"/proc/{relay.pid}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    options = parser.parse_args()
    met = []
    with turns.workplace() as folder:
        for name in options.jobs:
            (folder / "train.py").write_text(SCRIPT.format(setup=JOBS[name]))
            with turns.start([*turns.WATCH, turns.PYTHON, "train.py"], folder) as job:
                turns.ask(job, str(WARM_UP_S))
                before = relay_cpu_s(job.pid)
                agent = float(turns.ask(job, str(options.seconds)))
                relay = (relay_cpu_s(job.pid) - before) / options.seconds
            met.append(turns.judge(f"{name}: the agent", 100 * agent, TARGET, "%"))
            met.append(turns.judge(f"{name}: the relay", 100 * relay, TARGET, "%"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
