"""Gets the readings of a Slurm task's GPUs from its reader. See `agent/task_gpus.py`."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from hangwatch.model import Gpu
from hangwatch.probes import nvml, records

NO_READER = "its Slurm task hides the GPU"
_POLL_S = 0.01
_OLD_S = 3 * nvml.INTERVAL_S


class _Readings(msgspec.Struct):
    began_at: float  # on the node's monotonic clock
    gpus: list[Gpu]
    problem: str | None


def _readings_file(pipe: Path) -> Path:
    return pipe.with_suffix(".readings")


def publish(pipe: Path, began_at: float, gpus: list[Gpu], problem: str | None) -> None:
    """Replace the task's readings. If the disk is full, the relay finds that they are old."""
    draft = pipe.with_suffix(".new")
    with contextlib.suppress(OSError):
        draft.write_bytes(msgspec.json.encode(_Readings(began_at, gpus, problem)))
        draft.rename(_readings_file(pipe))


class TaskGpus:
    """Does for the GPUs of another task what a `GpuPoller` does for those of this process."""

    def __init__(self, pipe: Path) -> None:
        self._pipe = pipe
        self._listening = False

    @property
    def latest(self) -> list[Gpu]:
        found = self._published()
        return found.gpus if found and time.monotonic() - found.began_at < _OLD_S else []

    def refresh(self) -> float:
        """Ask for a new reading without waiting, and return the time to pass to `read`."""
        asked_at, self._listening = time.monotonic(), False
        with (
            contextlib.suppress(OSError),  # Opening fails if the reader is not running.
            open(os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as requests,
        ):
            self._listening = True
            requests.write(b"?")
        return asked_at

    def read(self, asked_at: float, timeout_s: float) -> tuple[list[Gpu], str | None]:
        """Return readings begun after `asked_at`, or else the known faults and what went wrong."""
        while not ((found := self._published()) and found.began_at >= asked_at):
            if not self._listening or time.monotonic() >= asked_at + timeout_s:
                age_s = time.monotonic() - found.began_at if found else 0.0
                faults = [nvml.faults_of(gpu, age_s) for gpu in found.gpus] if found else []
                return faults, nvml.NO_ANSWER if self._listening else NO_READER
            time.sleep(_POLL_S)
        return found.gpus, found.problem

    def _published(self) -> _Readings | None:
        return records.read_file(_readings_file(self._pipe), _Readings)
