"""The CPU that all hardware probes take in a healthy job, and the time of `doctor --node`.

The node is a stand-in, with 8 GPUs of 18 NVLinks each, and 11 RDMA ports that have old errors or no
cable. Its eight ranks move bytes on every port. It needs cc, and the right to `unshare`.

Usage: python benchmarks/hardware.py [--seconds N]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUPPORT = Path(__file__).parents[1] / "tests/support"
sys.path.insert(0, str(SUPPORT))

from rdma_tree import RdmaTree  # noqa: E402

# A rank with torch and NCCL has hundreds of files and dozens of sockets open.
RANK = """\
import socket, sys
server = socket.create_server(("127.0.0.1", 0))
held = [socket.create_connection(server.getsockname()) for _ in range(20)]
held += [server.accept() for _ in held] + [open(sys.executable, "rb") for _ in range(300)]
held += [open(f"uverbs{number}", "w") for number in range(8)]
print(flush=True)
sys.stdin.read()
"""
# This does with the probes what the relay's loop does, and nothing else.
RELAY = """\
import sys, threading, time
from hangwatch.probes.base import ProbeTarget
from hangwatch.probes.runner import ProbeRunner
seconds, *pids = map(int, sys.argv[1:])
runner = ProbeRunner("n1")
targets = [ProbeTarget(rank, pid, {"LOCAL_RANK": str(rank)}) for rank, pid in enumerate(pids)]
def used():
    clocks = {one.name: time.pthread_getcpuclockid(one.ident) for one in threading.enumerate()}
    return {name: time.clock_gettime(clock) for name, clock in clocks.items()}
def run(seconds):
    began, before = time.monotonic(), used()
    while time.monotonic() < began + seconds:
        runner.watch(targets)
        time.sleep(0.2)
    return {name: 100 * (s - before.get(name, 0)) / seconds for name, s in used().items()}
run(10)
percents = run(seconds)
runner.prepare()
found = runner.collect(targets, 10)
gpus = [one.gpu for one in found if hasattr(one, "gpu")]
assert len(gpus) == 8 and not any(gpu.is_abnormal for gpu in gpus), gpus
assert not any(hasattr(one, "port") for one in found), found
print(", ".join(f"{name} {percent:.3f}%" for name, percent in percents.items()), file=sys.stderr)
print(sum(percents.values()))
"""
TARGET_PERCENT, TARGET_S = 0.5, 2.0
ROUNDS = 7


def probes_percent(tree: RdmaTree, seconds: int) -> float:
    pipe = subprocess.PIPE
    start = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen(start, stdin=pipe, stdout=pipe, cwd=tree.root) for _ in range(8)]
    assert all(rank.stdout and rank.stdout.readline() for rank in ranks)
    arguments = [str(seconds), *(str(rank.pid) for rank in ranks)]
    relay = subprocess.Popen([*tree.enter, sys.executable, "-c", RELAY, *arguments], stdout=pipe)
    while relay.poll() is None:
        for number in range(8):
            tree.add_to(f"mlx5_{number}", port_xmit_data=10**9)
        time.sleep(1)
    for rank in ranks:
        rank.communicate()
    return float(relay.communicate()[0])


def doctor_s(tree: RdmaTree, status: int) -> tuple[float, float]:
    """Return the median wall time and CPU time of the command."""
    times = []
    for _ in range(ROUNDS):
        began, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [*tree.enter, sys.executable, "-m", "hangwatch", "doctor", "--node"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
        times.append((time.monotonic() - began, cpu_s))
    return statistics.median(one[0] for one in times), statistics.median(one[1] for one in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SUPPORT / "nvml.c"], check=True)
        os.environ |= {"LD_LIBRARY_PATH": name, "FAKE_NVML_GPUS": "8"}
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        tree = RdmaTree(folder / "class")
        tree.add_usual()
        percent = probes_percent(tree, seconds)
        print(f"all probes: {percent:.2f}% of a core (target {TARGET_PERCENT}%)")
        for trouble, status in (("", 0), ("blocks", 1)):
            (folder / "trouble").write_text(trouble)
            os.environ["FAKE_NVML"] = str(folder / "trouble")
            wall_s, cpu_s = doctor_s(tree, status)
            case = "a driver that hangs" if trouble else "a healthy node"
            print(
                f"doctor --node, {case}: {wall_s:.2f} s, {cpu_s:.2f} s of CPU (target {TARGET_S} s)"
            )


if __name__ == "__main__":
    main()
