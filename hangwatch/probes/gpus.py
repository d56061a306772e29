"""Reads the node's GPUs through NVML, in a thread of its own: on a sick GPU any call may block."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from hangwatch.agent import frameworks
from hangwatch.model import Evidence, Gpu, GpuReading, RankHeartbeat, Unavailable

T = TypeVar("T")

PATIENCE_S = 0.5
SILENT = "NVML does not answer"
NO_DRIVER = "no NVIDIA driver"
_INTERVAL_S = 2.0
_MAX_XIDS = 8
# The bits of NVML's reasons for a lower clock, less those that only mean an idle GPU.
_THROTTLES = {0x4: "power cap", 0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_LOCAL_RANKS = (*frameworks.local_rank_variables(), "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


class Gpus:
    def __init__(self) -> None:
        self._started = False
        self._wanted = threading.Event()
        self._read = threading.Condition()
        self._read_at = 0.0  # when the last whole reading began
        self._readings: list[Gpu] = []
        self._problem: str | None = None

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, daemon=True).start()

    def latest(self, uuid: str | None, environment: dict[str, str]) -> Gpu | None:
        return find(self._readings, uuid, environment)

    def refresh(self) -> float:
        """Asks for a reading, and returns the time that it must be younger than."""
        asked_at = time.monotonic()
        self.start()
        self._wanted.set()
        return asked_at

    def collect(
        self, targets: Iterable[tuple[RankHeartbeat, str | None, dict[str, str]]], asked_at: float
    ) -> list[Evidence]:
        """Return each rank's reading, or why it has none.

        A target is a rank, the UUID of its GPU if it has told it, and its environment.
        """
        found: list[Evidence] = []
        unread: dict[tuple[str, str], list[int]] = {}
        for beat, uuid, environment in targets:
            if environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
                continue
            readings, problem = self.read(asked_at)
            if gpu := find(readings, uuid, environment):
                found.append(GpuReading(beat.rank, gpu))
            if gpu is None or problem is not None:
                why = problem or "the rank's GPU was not found"
                unread.setdefault((beat.host, why), []).append(beat.rank)
        return found + [Unavailable("gpu", *key, tuple(ranks)) for key, ranks in unread.items()]

    def read(self, asked_at: float, patience_s: float = PATIENCE_S) -> tuple[list[Gpu], str | None]:
        """The readings, and why there are no fresh ones."""
        with self._read:
            fresh = self._read.wait_for(
                lambda: self._read_at >= asked_at or self._problem,
                max(0.0, asked_at + patience_s - time.monotonic()),
            )
        if fresh:
            return self._readings, self._problem
        # What had gone wrong before NVML fell silent is still so.
        return [_faults_of(gpu) for gpu in self._readings], SILENT

    def _run(self) -> None:
        try:
            nvml = _Nvml()
            while True:
                self._wanted.clear()
                began = time.monotonic()
                readings = nvml.read()
                with self._read:
                    self._readings, self._read_at = readings, began
                    self._read.notify_all()
                self._wanted.wait(_INTERVAL_S)
        except Exception as error:
            absent = type(error).__name__.endswith(("LibraryNotFound", "DriverNotLoaded"))
            with self._read:
                self._problem = NO_DRIVER if absent else f"NVML fails with {error}"
                self._read.notify_all()


def _faults_of(gpu: Gpu) -> Gpu:
    return Gpu(gpu.uuid, gpu.index, ecc_errors=gpu.ecc_errors, xids=gpu.xids, lost=gpu.lost)


def find(gpus: list[Gpu], uuid: str | None, environment: dict[str, str]) -> Gpu | None:
    """Never by pid, which differs in a container, and by index only as a guess."""
    if uuid is not None:
        wanted = "GPU-" + uuid.removeprefix("GPU-")
        return next((gpu for gpu in gpus if gpu.uuid == wanted), None)
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = listed.split(",") if listed else [str(gpu.index) for gpu in gpus]
    local = next((environment[name] for name in _LOCAL_RANKS if name in environment), "0")
    index = int(local) if local.isdecimal() and len(visible) > 1 else 0
    name = visible[index].strip() if index < len(visible) else ""
    for gpu in gpus:
        by_uuid = name.startswith("GPU-") and gpu.uuid.startswith(name)
        if by_uuid or name == str(gpu.index):
            return replace(gpu, guessed=not (len(visible) == 1 and (by_uuid or len(gpus) == 1)))
    return None


class _Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle: Any = None
        self.uuid = ""
        self.first_ecc: int | None = None
        self.xids: list[int] = []
        self.lost = False


class _Nvml:
    def __init__(self) -> None:
        import pynvml

        self._api: Any = pynvml
        pynvml.nvmlInit()
        self._devices = [_Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self._events = self._ask(None, pynvml.nvmlEventSetCreate)
        for device in self._devices:
            device.handle = self._ask(device, pynvml.nvmlDeviceGetHandleByIndex, device.index)
            device.uuid = self._of(device, "GetUUID") or ""
            if self._events is not None:
                self._of(
                    device, "RegisterEvents", pynvml.nvmlEventTypeXidCriticalError, self._events
                )

    def _ask(self, device: _Device | None, function: Callable[..., T], *args: object) -> T | None:
        """A reading that fails is unknown, and never 0."""
        try:
            return function(*args)
        except self._api.NVMLError as error:
            if device is not None and error.value == self._api.NVML_ERROR_GPU_IS_LOST:
                device.lost = True
            return None

    def _of(self, device: _Device, name: str, *args: object) -> Any:
        function = getattr(self._api, f"nvmlDevice{name}", None)
        if function is None or device.handle is None:
            return None
        return self._ask(device, function, device.handle, *args)

    def read(self) -> list[Gpu]:
        for _ in range(64 if self._events is not None else 0):
            event = self._ask(None, self._api.nvmlEventSetWait, self._events, 0)
            if event is None:
                break
            for device in self._devices:
                if _address(device.handle) == _address(event.device):
                    device.xids = list(dict.fromkeys((*device.xids, event.eventData)))[:_MAX_XIDS]
        return [self._read_one(device) for device in self._devices]

    def _read_one(self, device: _Device) -> Gpu:
        api = self._api
        use, memory = self._of(device, "GetUtilizationRates"), self._of(device, "GetMemoryInfo")
        milliwatts = self._of(device, "GetPowerUsage")
        reasons = self._of(device, "GetCurrentClocksEventReasons")
        reasons = (
            self._of(device, "GetCurrentClocksThrottleReasons") if reasons is None else reasons
        )
        counter = (api.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, api.NVML_VOLATILE_ECC)
        ecc = self._of(device, "GetTotalEccErrors", *counter)
        device.first_ecc = ecc if device.first_ecc is None else device.first_ecc
        return Gpu(
            device.uuid,
            device.index,
            utilisation=None if use is None else use.gpu,
            clock_mhz=self._of(device, "GetClockInfo", api.NVML_CLOCK_SM),
            power_w=None if milliwatts is None else milliwatts / 1000,
            memory_used=None if memory is None else memory.used,
            memory_total=None if memory is None else memory.total,
            throttled=sorted({name for bit, name in _THROTTLES.items() if (reasons or 0) & bit}),
            ecc_errors=None if ecc is None else max(0, ecc - (device.first_ecc or 0)),
            xids=list(device.xids),
            lost=device.lost,
        )


def _address(handle: Any) -> int | None:
    import ctypes

    return None if handle is None else ctypes.cast(handle, ctypes.c_void_p).value
