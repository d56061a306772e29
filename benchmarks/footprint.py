"""The agent's memory, the relay's memory and CPU, and whether they grow over 10 million calls.

Eight ranks step ten times a second. They import no torch: each hands its collectives to the agent
directly, for speed. The agent's own figures come from a rank with torch, against the same alone.

Usage: python benchmarks/footprint.py [--calls N] [--real-calls N]
"""

import argparse
import math
import sys
import time

import psutil
import turns

RANKS = 8
RANK = """\
import os, sys, threading, time
agent = sys.modules["_hangwatch_agent"]
rank, size = agent.process.rank, int(os.environ["WORLD_SIZE"])
number = rank.identity.rank
rank.end_rendezvous(rank.begin_rendezvous(rank.identity.key, number, size, None), number)
journal, members = rank.journal, list(range(size))
channel = rank.channel("group", "0", members, label="default", backend="gloo")
rank.note_group(channel, members)
kind = journal.kind(journal.name("all_reduce"), journal.name("float32"), -1, journal.name("sum"))
for _ in range(8):  # A rank with torch has idle threads, which the relay must look through.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print(flush=True)
for line in sys.stdin:
    began, steps, calls = map(float, line.split())
    for step in range(int(steps)):
        time.sleep(max(began + step / 10 - time.monotonic(), 0))  # all ranks together
        for _ in range(int(calls)):
            journal.issue_kind(channel, rank.site(sys._getframe()), 256, kind)
        agent.step()
    print(flush=True)
"""
LAUNCHER = f"""\
import os, subprocess, sys
def start(number):
    variables = os.environ | {{"RANK": str(number), "WORLD_SIZE": "{RANKS}"}}
    return subprocess.Popen([sys.executable, "rank.py"], env=variables, stdin=-1, stdout=-1)
def await_all():
    assert all(rank.stdout.readline() for rank in ranks)
    print(*(rank.pid for rank in ranks), flush=True)
ranks = [start(number) for number in range({RANKS})]
await_all()
for line in sys.stdin.buffer:
    for rank in ranks:
        os.write(rank.stdin.fileno(), line)
    await_all()
for rank in ranks:
    rank.communicate()
"""
REAL = """\
tensor = torch.ones(256)
def turn():
    for _ in range({calls}):
        dist.all_reduce(tensor)
    status = dict(line.split(":") for line in open("/proc/self/status"))
    # Not the libraries' pages, whose number depends on what the page cache holds.
    return sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024 / 1e6
"""
AGENT_TARGET_MB, RELAY_TARGET_MB, RELAY_TARGET_PERCENT, FLAT_MB = 5.0, 60.0, 1.0, 1.0
STEADY_S = 15


def resident_mb(process: psutil.Process) -> float:
    return float(process.memory_info().rss / 1e6)


def cpu_s(process: psutil.Process) -> float:
    """From the process's CPU clock, which is finer than the ticks in /proc."""
    return time.clock_gettime(~process.pid << 3 | 2)


def measure_agent(calls: int) -> bool:
    script = turns.ONE_CORE + turns.WORLD + REAL.format(calls=calls // 10)
    alone, watched = turns.take_turns(script, 10)
    added = [w - a for a, w in zip(alone, watched, strict=True)]
    met = turns.judge("agent's memory", max(added), AGENT_TARGET_MB, "MB")
    return met & turns.judge(f"  growth, {calls:,} calls", added[-1] - added[0], FLAT_MB, "MB")


def measure_relay(calls: int) -> bool:
    with turns.workplace() as folder:
        (folder / "rank.py").write_text(RANK)
        (folder / "launch.py").write_text(LAUNCHER)
        with turns.start([*turns.WATCH, sys.executable, "launch.py"], folder) as job:
            ranks = [psutil.Process(int(pid)) for pid in turns.hear(job).split()]
            helpers = psutil.Process(job.pid).children()
            [relay] = [one for one in helpers if "node.relay" in " ".join(one.cmdline())]

            def train(seconds: int, calls_a_step: int) -> None:
                turns.ask(job, f"{time.monotonic() + 0.1} {seconds * 10} {calls_a_step}")

            def steady() -> tuple[float, float, float]:
                before, began = cpu_s(relay), time.monotonic()
                train(STEADY_S, 50)
                percent = (cpu_s(relay) - before) / (time.monotonic() - began) * 100
                return percent, resident_mb(relay), max(map(resident_mb, ranks))

            train(8, 200)  # Everything has started, and the rings are full.
            first = steady()
            train(math.ceil(calls / RANKS / 25_000), 2500)
            last = steady()
    print(f"{RANKS} ranks, before and after {calls:,} calls")
    return all(
        [
            turns.judge("relay's CPU, before", first[0], RELAY_TARGET_PERCENT, "%"),
            turns.judge("relay's CPU, after", last[0], RELAY_TARGET_PERCENT, "%"),
            turns.judge("relay's memory", last[1], RELAY_TARGET_MB, "MB"),
            turns.judge("  growth", last[1] - first[1], FLAT_MB, "MB"),
            turns.judge("a rank's growth", last[2] - first[2], FLAT_MB, "MB"),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000, help="of all eight ranks")
    parser.add_argument("--real-calls", type=int, default=500_000, help="through torch")
    options = parser.parse_args()
    sys.exit(not all([measure_agent(options.real_calls), measure_relay(options.calls)]))


if __name__ == "__main__":
    main()
