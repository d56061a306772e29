"""Do healthy jobs on an overloaded machine raise an incident, or does anything grow?

Short jobs run one after another under default settings, beside one that lasts the whole time.
The status is 1 after any incident, failed job or growth.

Usage: python benchmarks/soak.py [--duration 1h] [--busy N] [PATH:RANKS...]
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from hangwatch.agent import layout
from hangwatch.runtime.settings import parse_duration

HEALTHY = str(Path(__file__).with_name("healthy.py").absolute())
KINDS = ("plain", "checkpoints", "join", "preprocessing", "asynchronous", "threads")
# What is still no growth: an allocator's slack, and what loader workers hold for an epoch.
ALLOWED = {"MB resident": 3.0, "descriptors": 4.0, "MB of files": 0.25, "files": 8.0}
SAMPLE_S = 2.0
LEAST_SAMPLES = 12
JOB_LIMIT_S = 900.0
# It ends with its parent, however that ends.
BUSY = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**5))"

Series = dict[tuple[str, str], list[float]]  # by what is measured, and its unit


class Case(NamedTuple):
    name: str
    ranks: int
    args: list[str]


class Job:
    def __init__(self, case: Case, parent: Path) -> None:
        self.case = case
        self.folder = Path(tempfile.mkdtemp(prefix=f"{case.name}-", dir=parent))
        self.began = time.monotonic()
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        wrapper = [sys.executable, "-m", "hangwatch", "run", "--out=out", "--"]
        given = {k: v for k, v in os.environ.items() if not k.startswith("HANGWATCH_")}
        with open(self.folder / "stdout", "w") as out, open(self.folder / "stderr", "w") as err:
            self.process = subprocess.Popen(
                [*wrapper, *torchrun, f"--nproc-per-node={case.ranks}", *case.args],
                cwd=self.folder,
                env=given | {"OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def end(self, timeout_s: float = 0.0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        self.process.terminate()
        self.process.wait()

    def judge(self, tally: Counter[str]) -> None:
        """Prints what it should not have done. Only then is its folder kept."""
        incidents = [json.loads(p.read_text()) for p in self.folder.glob("out/incident-*.json")]
        log = (self.folder / "stderr").read_text(errors="replace").splitlines()
        said = [line for line in log if line.startswith("hangwatch:")]
        lines = [line for line in said if not line.startswith("hangwatch: summary:")]
        # A job that was never watched would raise nothing either.
        failed = self.process.returncode != 0 or lines == said
        tally.update(jobs=1, incidents=len(incidents), lines=len(lines), failed=int(failed))
        took_s = time.monotonic() - self.began
        print(f"{self.case.name}: status {self.process.returncode} after {took_s:.0f} s")
        for line in (*(f"{i['kind']}: {i['headline']}" for i in incidents), *lines):
            print(f"    {line}")
        if incidents or lines or failed:
            print(f"    see {self.folder}")
        else:
            shutil.rmtree(self.folder)


def measure(job: Job) -> Iterator[tuple[str, str, float]]:
    """By pid, so that a helper that was replaced cannot pass for one that has not grown."""
    for process in psutil.Process(job.process.pid).children():
        words = process.cmdline()
        if "torch.distributed.run" in words:
            for rank in process.children():
                yield from _use_of(f"rank {rank.environ().get('RANK')}", rank)
        elif layout.HELPER_VARIABLE in process.environ():
            name = next((n for n in ("relay", "coordinator") if f".{n}" in " ".join(words)), None)
            yield from _use_of(name, process) if name else ()
            if name == "relay":
                sizes = [path.lstat().st_blocks * 512 for path in Path(words[-1]).iterdir()]
                yield f"its folder in {Path(words[-1]).parent}", "MB of files", sum(sizes) / 1e6
                yield f"its folder in {Path(words[-1]).parent}", "files", len(sizes)


def _use_of(name: str, process: psutil.Process) -> Iterator[tuple[str, str, float]]:
    yield f"{name} (pid {process.pid})", "MB resident", process.memory_info().rss / 1e6
    yield f"{name} (pid {process.pid})", "descriptors", process.num_fds()


def report_growth(series: Series) -> int:
    """The second quarter against the last: rings and histories fill in the first."""
    grown = 0
    print(f"\n{'the long job':32}{'':14}{'early':>9}{'late':>9}{'allowed':>9}")
    for (name, unit), values in sorted(series.items()):
        quarter = max(1, len(values) // 4)
        early, late = median(values[quarter : 2 * quarter] or values), median(values[-quarter:])
        grew = late - early > ALLOWED[unit]
        grown += grew
        print(f"{name:32}{unit:14}{early:9.1f}{late:9.1f}{ALLOWED[unit]:+9.2f}{'  GREW' * grew}")
    return grown


def soak(cases: list[Case], duration_s: float, folder: Path, tally: Counter[str]) -> Series:
    series: Series = defaultdict(list)
    turns, end_at = itertools.cycle(cases), time.monotonic() + duration_s
    long, short = Job(Case("long", 2, [HEALTHY, "long"]), folder), Job(next(turns), folder)
    try:
        while time.monotonic() < end_at and long.process.poll() is None:
            time.sleep(SAMPLE_S)
            if short.process.poll() is not None or time.monotonic() - short.began > JOB_LIMIT_S:
                short.end()
                short.judge(tally)
                short = Job(next(turns), folder)
            with contextlib.suppress(psutil.Error, OSError):  # A worker or a file has just gone.
                for name, unit, value in measure(long) if _has_warmed_up(long) else ():
                    series[name, unit].append(value)
        (long.folder / "stop").touch()
        for job in (short, long):
            job.end(JOB_LIMIT_S)
            job.judge(tally)
    finally:
        short.end()
        long.end()
    return series


def _has_warmed_up(job: Job) -> bool:
    return "epoch" in (job.folder / "stdout").read_text()


def _case(word: str) -> Case:
    path, _, ranks = word.rpartition(":")
    if not (os.path.isfile(path) and ranks.isdecimal() and int(ranks)):
        raise argparse.ArgumentTypeError(f"{word!r} is no script and its ranks; write train.py:2")
    return Case(Path(path).stem, int(ranks), [os.path.abspath(path)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("more", nargs="*", type=_case, metavar="PATH:RANKS", help="further jobs")
    parser.add_argument("--duration", default="1h", help="such as 2m; an hour by default")
    busy_help = "processes that spin; by default two for each core"
    parser.add_argument(
        "--busy", type=int, default=2 * len(os.sched_getaffinity(0)), help=busy_help
    )
    options = parser.parse_args()
    try:
        duration_s = float(parse_duration(options.duration))
    except ValueError:
        parser.error(f"{options.duration!r} is no duration; write 90s, 10m or 1h30m")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    cases = [*(Case(kind, 2, [HEALTHY, kind]) for kind in KINDS), *options.more]
    folder, tally = Path(tempfile.mkdtemp(prefix="soak-")), Counter[str]()
    with contextlib.ExitStack() as stack:
        for _ in range(options.busy):
            busy = subprocess.Popen([sys.executable, "-c", BUSY, str(os.getpid())])
            stack.enter_context(busy)
            stack.callback(busy.kill)
        series = soak(cases, duration_s, folder, tally)
    with contextlib.suppress(OSError):
        folder.rmdir()
    grown = report_growth(series)
    print(
        f"\n{tally['jobs']} jobs beside {options.busy} busy processes: {tally['failed']} failed, "
        f"{tally['incidents']} incidents, {tally['lines']} other lines, {grown} figures grew"
    )
    if min(map(len, series.values()), default=0) < LEAST_SAMPLES:
        sys.exit("too few samples to tell growth; give a longer --duration")
    sys.exit(bool(tally["failed"] or tally["incidents"] or grown))


if __name__ == "__main__":
    main()
