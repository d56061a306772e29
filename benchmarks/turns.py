"""Runs one script twice, watched and alone, and lets the two take turns on a machine.

Whatever else the machine does then falls on both alike. A watched job that waits for its turn may
report that wait as a slowdown, which does not spoil the figures.
"""

import argparse
import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import hangwatch

WATCH = (str(Path(sys.executable).with_name("hangwatch")), "run", "--")
# The ranks may run on another release of torch, as in the tests.
PYTHON = os.environ.get("TEST_TORCH_PYTHON", sys.executable)
# The ways to run a job. Alone, it has torch's defaults, so Flight Recorder is on from torch 2.11.
WAYS = {
    "alone": (),
    "watched": WATCH,
    "hook": (*WATCH[:-1], "--collectives=hook", "--"),
    "recorder": (*WATCH[:-1], "--collectives=recorder", "--"),
    "no-recorder": ("env", "TORCH_FR_BUFFER_SIZE=0"),
    "detail": ("env", "TORCH_DISTRIBUTED_DEBUG=DETAIL"),
}
WARM_UP_S = 8  # By then `auto` has settled what it hooks.

WORLD = """\
import os, sys, threading, time
import torch, torch.distributed as dist
import hangwatch
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
def bucketed(count):
    '''A model whose backward pass makes that many all_reduces.'''
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.ones(256) for _ in range(count))
        def forward(self):
            return sum(weight.sum() for weight in self.weights)
    model = torch.nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1 / 1024)
    for _ in range(3):  # DDP settles its buckets in the first two.
        before = dist.group.WORLD._get_sequence_number_for_group()
        model().backward()
    assert dist.group.WORLD._get_sequence_number_for_group() - before == count
    return model
"""
ONE_CORE = "import os\nos.sched_setaffinity(0, {max(os.sched_getaffinity(0))})\n"
FLOOR_HELP = (
    "show torch's share: put in the agent's place a kernel that records nothing, "
    "or such a native hook (torch 2.14 and later)"
)
_FLOOR = """\
if "_hangwatch_agent" in sys.modules:
    sys.modules["_hangwatch_agent.process"].tracker.on_step = None
    library = torch._C._dispatch_library("IMPL", "c10d", "")
"""
FLOORS = {
    "kernel": _FLOOR
    + """\
    later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    keys = torch._C._dispatch_keys(torch.ones(1)) & later
    redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed
    library.impl("allreduce_", "BackendSelect", lambda *args: redispatch(keys, *args))
""",
    "hook": _FLOOR
    + """\
    library.impl("allreduce_", "BackendSelect", torch.library.fallthrough_kernel)
    dist.group.WORLD.register_pre_hook(1 << 20, lambda call: None)
""",
}
_SERVE = """
print(torch.__version__, "_hangwatch_agent" in sys.modules, flush=True)
for _ in sys.stdin:
    print(turn(), flush=True)
dist.destroy_process_group()
"""


@contextlib.contextmanager
def workplace() -> Iterator[Path]:
    """A folder to run in, default settings, and the bytecode that an installation has."""
    for name in [name for name in os.environ if name.startswith("HANGWATCH_")]:
        del os.environ[name]
    os.environ.update(HANGWATCH_QUIET="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    compileall.compile_dir(Path(hangwatch.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_STATE_HOME"] = name  # These jobs do not belong in the user's history.
        yield Path(name)


def start(command: Sequence[str], folder: Path) -> "subprocess.Popen[str]":
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True, bufsize=1)


def hear(job: "subprocess.Popen[str]") -> str:
    assert job.stdout is not None
    return job.stdout.readline().strip() or sys.exit("the job has ended early")


def ask(job: "subprocess.Popen[str]", line: str = "") -> str:
    print(line, file=job.stdin, flush=True)
    return hear(job)


def in_turns(
    script: str, rounds: int, ways: Sequence[str], warm_up_s: float = 0
) -> dict[str, list[float]]:
    """What the script's `turn()` returns in each round, for each way to run it."""
    with workplace() as folder, contextlib.ExitStack() as stack:
        (folder / "train.py").write_text(script + _SERVE)
        jobs = {w: stack.enter_context(start([*WAYS[w], PYTHON, "train.py"], folder)) for w in ways}
        for way, job in jobs.items():
            release, loaded = hear(job).split()
            if (loaded == "True") != (WATCH[0] in WAYS[way]):
                sys.exit("the agent must be in the watched jobs, and in no other")
        print(f"torch {release}, {rounds} rounds")
        # Only the watched job takes turns meanwhile, so that it calls at its natural rate.
        warm_at = time.monotonic() + warm_up_s
        while time.monotonic() < warm_at:
            ask(jobs["watched"])
        results: dict[str, list[float]] = {way: [] for way in ways}
        for index in range(rounds):
            for way in ways if index % 2 else reversed(ways):
                results[way].append(float(ask(jobs[way])))
        return results


def take_turns(script: str, rounds: int) -> tuple[list[float], list[float]]:
    """What the script's `turn()` returns in each round: alone, and watched."""
    results = in_turns(script, rounds, ["alone", "watched"])
    return results["alone"], results["watched"]


def compare(alone: list[float], watched: list[float], unit: str) -> tuple[float, float]:
    """Prints both, and returns the medians of each round's difference and ratio."""
    print(f"{'':10}{'least':>12}{'median':>12}")
    for name, values in (("alone", alone), ("watched", watched)):
        print(f"{name:10}{min(values):9.2f} {unit}{statistics.median(values):9.2f} {unit}")
    pairs = list(zip(alone, watched, strict=True))
    return statistics.median(w - a for a, w in pairs), statistics.median(w / a for a, w in pairs)


def parser(description: str, rounds: int) -> argparse.ArgumentParser:
    """The command line that `on_one_core` expects."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--rounds", type=int, default=rounds)
    others = list(WAYS)[2:]
    made.add_argument("--ways", nargs="*", choices=others, default=others, help="to compare with")
    made.add_argument("--floor", choices=FLOORS, help=FLOOR_HELP)
    return made


def on_one_core(options: argparse.Namespace, world: str, job: str, unit: str) -> float:
    """Runs a job in each way, prints the figures, and returns the watched job's median ratio."""
    script = ONE_CORE + world + FLOORS.get(options.floor, "") + job
    ways = ["alone", "watched", *options.ways]
    results = in_turns(script, options.rounds, ways, 0 if options.floor else WARM_UP_S)
    print(f"{'':12}{'least':>12}{'median':>12}{'over alone':>12}")
    ratios = {}
    for way, values in results.items():
        pairs = zip(values, results["alone"], strict=True)
        ratios[way] = statistics.median(own / alone for own, alone in pairs)
        figures = f"{min(values):9.2f} {unit}{statistics.median(values):9.2f} {unit}"
        print(f"{way:12}{figures}{ratios[way]:11.3f}x")
    return ratios["watched"]


def judge(what: str, value: float, target: float, unit: str) -> bool:
    met = value <= target
    print(f"{what:34}{value:8.2f} {unit:3} target {target:g}{'' if met else ': MISSED'}")
    return met
