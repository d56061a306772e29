"""Polls the node's GPUs through NVML in a thread, because on a faulty GPU any call may block."""

import logging
import threading
import time

from msgspec.structs import replace

from hangwatch.model import Gpu
from hangwatch.model.evidence import GpuCounter
from hangwatch.probes.nvml_session import NvmlSession

log = logging.getLogger(__name__)

NO_ANSWER = "NVML does not answer"
NO_DRIVER = "no NVIDIA driver"
INTERVAL_S = 2.0
_HUNG_S = 1.0  # No call to a sound driver takes this long.


class GpuPoller:
    """Reads all GPUs every few seconds and on request, and keeps the latest readings."""

    def __init__(self) -> None:
        self._started = False
        self._wanted = threading.Event()
        self._updated = threading.Condition()
        self._read_at = 0.0  # when the last complete reading began
        self.latest: list[Gpu] = []
        self._problem: str | None = None
        self._thorough = False
        self._nvml: NvmlSession | None = None

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, name="NVML", daemon=True).start()

    def refresh(self, thorough: bool = True) -> float:
        """Ask for a new reading without waiting, and return the time to pass to `read`.

        Only a thorough reading includes the latest counters of every GPU.
        """
        self._thorough |= thorough
        asked_at = time.monotonic()
        self.start()
        self._wanted.set()
        return asked_at

    def read(self, asked_at: float, timeout_s: float) -> tuple[list[Gpu], str | None]:
        """Wait for readings begun after `asked_at`, until `timeout_s` past that time.

        Return the readings and None, or whatever is still known and the reason why it is not fresh.
        """
        with self._updated:
            fresh = self._updated.wait_for(
                lambda: self._read_at >= asked_at or self._problem,
                max(0.0, asked_at + timeout_s - time.monotonic()),
            )
        if fresh:
            return self.latest, self._problem
        # Utilisation and the like are stale by now, but a fault that was reported still holds.
        known = {gpu.uuid: faults_of(gpu, time.monotonic() - self._read_at) for gpu in self.latest}
        if self._nvml is not None and (call := self._nvml.open_call):
            device, waited_s = call[0], time.monotonic() - call[1]
            if waited_s >= _HUNG_S:
                gpu = known.get(device.uuid, Gpu(device.uuid, device.index))
                known[device.uuid] = replace(gpu, unanswered_s=waited_s)
        return list(known.values()), NO_ANSWER

    def await_call(self) -> None:
        """Wait until the call that is under way has returned, or counts as hanging."""
        if (session := self._nvml) is not None and (call := session.open_call):
            while session.open_call is call and time.monotonic() - call[1] < _HUNG_S:
                time.sleep(0.01)

    def standing(self) -> dict[int, dict[GpuCounter, int]]:
        """Return each GPU's counters as they first stood, with the errors from before the job."""
        devices = self._nvml.devices if self._nvml else []
        return {device.index: device.counters.first for device in devices}

    def _run(self) -> None:
        try:
            self._nvml = nvml = NvmlSession()
            while True:
                self._wanted.clear()
                began = time.monotonic()
                thorough, self._thorough = self._thorough, False
                readings = nvml.read(thorough)
                with self._updated:
                    self.latest, self._read_at = readings, began
                    self._updated.notify_all()
                self._wanted.wait(INTERVAL_S)
        except Exception as error:
            absent = type(error).__name__.endswith(("LibraryNotFound", "DriverNotLoaded"))
            log.info("NVML cannot be read: %r", error, exc_info=not absent)
            with self._updated:
                self._problem = NO_DRIVER if absent else f"NVML fails with {error}"
                self._updated.notify_all()


def faults_of(gpu: Gpu, age_s: float) -> Gpu:
    """Return the part of a reading that stays true when it is `age_s` old."""
    return Gpu(
        gpu.uuid,
        gpu.index,
        ecc_errors=gpu.ecc_errors,
        xids=gpu.xids,
        lost=gpu.lost,
        needs=gpu.needs,
        changes=[
            replace(c, age_s=c.age_s + age_s, first_age_s=c.first_age_s + age_s)
            for c in gpu.changes
        ],
        fault_age_s=None if gpu.fault_age_s is None else gpu.fault_age_s + age_s,
        unanswered_s=None if gpu.unanswered_s is None else gpu.unanswered_s + age_s,
    )
