"""The process that reads the GPUs of one Slurm task for the relay. See `agent/task_gpus.py`."""

import os
import select
import signal
import sys
import time
from pathlib import Path

from hangwatch.launch import signals
from hangwatch.probes import nvml, procfs, task_gpus
from hangwatch.runtime.rundir import journal_owners

_LINGER_S = 5.0  # The state of a GPU matters most just after its rank has died.


def main() -> None:
    """Serve the task. The arguments are the pipe of requests, and the pid of the calling rank."""
    pipe, starter = Path(sys.argv[1]), int(sys.argv[2])
    # Slurm signals every process of a step, and the reader must live on to report.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.FORWARDED)
    try:
        _serve(pipe, starter)
    finally:
        os._exit(0)  # A normal exit could wait for NVML.


def _serve(pipe: Path, starter: int) -> None:
    """Publish a reading at each interval and each request, while the node has a live rank."""
    requests = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)  # As a writer too, it never reads an end.
    poller, seen_at, asked = nvml.GpuPoller(), time.monotonic(), False
    while pipe.exists() and time.monotonic() - seen_at < _LINGER_S:
        asked_at = poller.refresh(thorough=asked)
        task_gpus.publish(pipe, asked_at, *poller.read(asked_at, nvml.INTERVAL_S))
        # Asking just before the poller's own interval is over keeps it to one reading in each.
        if asked := bool(select.select([requests], [], [], 0.9 * nvml.INTERVAL_S)[0]):
            os.read(requests, 4096)
        if any(map(procfs.alive, {starter, *journal_owners(pipe.parent)})):
            seen_at = time.monotonic()
    pipe.unlink()  # A later program of the task starts a reader again.
