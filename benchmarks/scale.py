"""What does the coordinator cost at thousands of nodes, and how soon is its verdict there?

The coordinator, its sockets and CURVE are real, with one connection a node over loopback. The
relays and their ranks are simulated; see tests/support/crowd.py.

Usage: python benchmarks/scale.py [--mismatch] [--recorded] [RANKS...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
from crowd import LOADING, ODD, Crowd

DEADLINE_S, WINDOW_S = 30.0, 64.0  # In the window, each node sends at least one heartbeat.
MAX_CPU, MAX_BYTES, MAX_DELAY_S = 0.7, 2 * 10**9, 5.0
MAX_PROOF_S = 10.0  # from a mismatch to its report
COLUMNS = (
    *("  ranks", "connections", "messages/s", "CPU well", "CPU hung", " memory", "status"),
    *("after fault", "after deadline", "verdict"),
)


def wait(condition: Callable[[], object], what: str, limit_s: float = 180) -> None:
    limit = time.monotonic() + limit_s
    while not condition():
        if time.monotonic() > limit:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(0.02)


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(crowd: Crowd, out: Path, mismatch: bool, window_s: float) -> bool:
    coordinator = psutil.Process(crowd.coordinator.pid)
    own, *others = coordinator.cpu_affinity()
    wait(lambda: coordinator.num_threads() > 2, "the coordinator")
    for process in (crowd.coordinator, *crowd.workers):  # The simulation is kept off its core.
        for thread in psutil.Process(process.pid).threads() if others else ():
            os.sched_setaffinity(thread.id, [own] if process is crowd.coordinator else others)
    wait(lambda: crowd.connected.value == crowd.nodes, "every node")
    time.sleep(20)  # for the first heartbeats
    began_s, sent = cpu_s(coordinator), crowd.messages.value
    time.sleep(window_s)
    rate = (crowd.messages.value - sent) / window_s
    healthy = (cpu_s(coordinator) - began_s) / window_s
    connections = sum(c.status == "ESTABLISHED" for c in coordinator.net_connections("tcp"))

    began = time.monotonic()
    shown = subprocess.run(["hangwatch", "status", str(out)], capture_output=True, text=True)
    status_s = time.monotonic() - began
    incident = out / "incident-0001.json"
    if "RUNNING" not in shown.stdout or incident.exists():
        sys.exit(f"the job was taken for unhealthy:\n{shown.stdout}{shown.stderr}")

    culprit = crowd.size * 5 // 7
    began_s, fault_at = cpu_s(coordinator), crowd.hang(culprit, mismatch)
    wait(incident.exists, "the verdict")
    delay_s = time.monotonic() - fault_at - DEADLINE_S
    hung = (cpu_s(coordinator) - began_s) / (delay_s + DEADLINE_S + 3)
    wait(incident.with_suffix(".html").exists, "the page")
    facts = Path(f"/proc/{coordinator.pid}/status").read_text()
    peak = 1024 * int(facts.partition("VmHWM:")[2].split()[0])
    verdict = json.loads(incident.read_text())
    suspects = [(suspect["rank"], suspect["line"]) for suspect in verdict["suspects"]]
    right = suspects == [(culprit, (ODD if mismatch else LOADING).line)]
    cells = [f"{number:,.0f}" for number in (crowd.size, connections, rate)]
    cells += [f"{healthy:.1%}", f"{hung:.1%}", f"{peak / 1e6:.0f} MB", f"{status_s:.2f} s"]
    cells += [f"{delay_s + DEADLINE_S:.1f} s", f"{delay_s:+.1f} s", "right" if right else "WRONG"]
    print(*map(str.rjust, cells, map(len, COLUMNS)), sep="  ", flush=True)
    in_time = delay_s < (MAX_PROOF_S - DEADLINE_S if mismatch else MAX_DELAY_S)
    cheap = healthy < MAX_CPU and (mismatch or hung < MAX_CPU) and peak < MAX_BYTES
    return right and in_time and cheap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1024, 16384, 131072])
    parser.add_argument("--mismatch", action="store_true", help="instead of a rank that sticks")
    parser.add_argument("--recorded", action="store_true", help="calls come from Flight Recorder")
    parser.add_argument("--window", type=float, default=WINDOW_S, help="of healthy steps, in s")
    parser.add_argument("--show", action="store_true", help="what the coordinator prints")
    options = parser.parse_args()
    print(*COLUMNS, sep="  ")
    met = True
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as out:
            crowd = Crowd(size, out, recorded=options.recorded)
            try:
                crowd.start(None if options.show else subprocess.DEVNULL)
                met &= measure(crowd, Path(out), options.mismatch, options.window)
            finally:
                crowd.end()
    sys.exit(not met)


if __name__ == "__main__":
    main()
