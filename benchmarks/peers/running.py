"""Runs the job once under one tool, and keeps each line of its output with the time it came."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from tools import RANKS, TOOLS, command

JOB = Path(__file__).with_name("job.py").resolve()
FORESEEN = 10  # as in clients.py, which only the ranks can import
LIMIT_FACTOR = 6  # times the timeout
_LIMIT_S = 600
_AFTERMATH_S = 45  # for a launcher's summary

# Start-up is the only heavy part of a run, so runs take turns at it.
_starting = threading.Semaphore(2)

Line = tuple[float, str]


@dataclass
class Run:
    lines: list[Line]
    fault_at: float | None
    finished: bool
    load: float


def run(tool: str, case: str, folder: Path, programs: Path, timeout_s: float) -> Run:
    """A run that the folder holds already is not repeated."""
    saved = folder / "run.json"
    if not saved.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        done = _run(tool, case, folder, programs, timeout_s)
        (folder / "output.txt").write_text("".join(text for _, text in done.lines))
        saved.write_text(json.dumps(asdict(done)))
    return Run(**json.loads(saved.read_text()))


def _run(tool: str, case: str, folder: Path, programs: Path, timeout_s: float) -> Run:
    launcher = command(
        tool, programs, timeout_s, timeout_s * (FORESEEN if case == "foreseen" else 1)
    )
    lines: list[Line] = []
    with _starting:
        job, reader = _start([*launcher, str(JOB), tool, case, str(timeout_s)], folder, lines)
        limit = time.time() + _LIMIT_S
        while job.poll() is None and not (folder / "started").exists() and time.time() < limit:
            time.sleep(0.2)
    fault, limit = folder / "fault", time.time() + _LIMIT_S + LIMIT_FACTOR * timeout_s
    try:
        while job.poll() is None:
            alarms = [at for at, text in lines if re.search(TOOLS[tool].alarm, text)]
            if alarms:
                limit = alarms[0] + _AFTERMATH_S
            elif fault.exists():
                limit = fault.stat().st_mtime + LIMIT_FACTOR * timeout_s
            if time.time() > limit:
                break
            time.sleep(0.2)
        reader.join(0 if job.poll() is None else 5)
        heard = list(lines)  # What ending the job makes a tool say does not count.
    finally:
        _end(job)
    if not (folder / "started").exists():
        raise SystemExit(f"{tool} did not start the job:\n" + "".join(text for _, text in heard))
    if (folder / "dumps").exists():
        heard += _analyze(folder, programs)
    finished = len(list(folder.glob("finished-*"))) == RANKS
    fault_at = float(fault.read_text()) if fault.exists() else None
    return Run(heard, fault_at, finished, os.getloadavg()[0])


def _start(
    argv: list[str], folder: Path, lines: list[Line]
) -> tuple[subprocess.Popen[str], threading.Thread]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HANGWATCH_", "TORCH_"))}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(
        argv,
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )

    def read() -> None:
        for text in process.stdout or ():
            lines.append((time.time(), text))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    return process, reader


def _end(job: subprocess.Popen[str]) -> None:
    if job.poll() is not None:
        return
    family = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(40)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.kill()
    job.wait()


def _analyze(folder: Path, programs: Path) -> list[Line]:
    """Timed as if torchfrtrace had begun as the last dump was written, on a core of its own."""
    dumped = max(path.stat().st_mtime for path in (folder / "dumps").iterdir())
    argv = [str(programs / "torchfrtrace"), "dumps", "--prefix=trace_", "--allow-incomplete-ranks"]
    lines: list[Line] = []
    process, reader = _start(argv, folder, lines)
    reader.join()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    said = ["$ torchfrtrace\n", *(text for _, text in lines), f"$ status {process.returncode}\n"]
    return [(dumped + usage.ru_utime + usage.ru_stime, text) for text in said]
