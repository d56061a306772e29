"""Polls the node's GPUs through NVML in a thread, because on a faulty GPU any call may block."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from hangwatch.model import Gpu

log = logging.getLogger(__name__)

T = TypeVar("T")

NO_ANSWER = "NVML does not answer"
NO_DRIVER = "no NVIDIA driver"
INTERVAL_S = 2.0
# NVML's reasons for a lowered clock, by bit. The others are normal: idleness (0x1), a clock that
# somebody has set (0x2, 0x10, 0x100), and the power cap (0x4), which any heavy load reaches.
_THROTTLES = {0x20: "heat", 0x40: "heat", 0x80: "power brake"}
# This comes with 0x40 and 0x80, or from a surge of power, but briefly with any change of clock too.
_HARDWARE_SLOWDOWN = 0x8
_RECOVERY_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, from driver 570
# Its other values are no failure of this GPU: 4 lets work go on, as after a contained memory error,
# and 5 is about the domain that joins several nodes.
_RECOVERIES = {1: "reset", 2: "reboot", 3: "reset"}
_NODE_GPUS = "/proc/driver/nvidia/gpus"  # has a folder for each GPU, named by its PCI address


class GpuPoller:
    """Reads all GPUs every few seconds and on request, and keeps the latest readings."""

    def __init__(self) -> None:
        self._started = False
        self._wanted = threading.Event()
        self._updated = threading.Condition()
        self._read_at = 0.0  # when the last complete reading began
        self.latest: list[Gpu] = []
        self._problem: str | None = None

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, daemon=True).start()

    def refresh(self) -> float:
        """Ask for a new reading without waiting, and return the time to pass to `read`."""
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
        return [faults_of(gpu) for gpu in self.latest], NO_ANSWER

    def _run(self) -> None:
        try:
            nvml = _Nvml()
            while True:
                self._wanted.clear()
                began = time.monotonic()
                readings = nvml.read()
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


def faults_of(gpu: Gpu) -> Gpu:
    """Return the part of a reading that stays true when it is old."""
    ecc, xids = gpu.ecc_errors, gpu.xids
    return Gpu(gpu.uuid, gpu.index, ecc_errors=ecc, xids=xids, lost=gpu.lost, needs=gpu.needs)


class _Device:
    """One GPU's handle, and the errors that it has reported since polling began."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.handle: Any = None
        self.uuid = ""
        self.first_ecc: int | None = None
        self.xids: list[int] = []
        self.lost = False
        self.forbidden = False  # This process may not use it.
        self.needs: str | None = None
        self.reasons = 0  # for a lowered clock, at the previous reading


class _Nvml:
    """An open NVML session. `pynvml` is imported here, so that the relay starts without it."""

    def __init__(self) -> None:
        import pynvml

        self._api: Any = pynvml
        pynvml.nvmlInit()
        self._devices = [_Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self._events = self._call(None, pynvml.nvmlEventSetCreate)
        for device in self._devices:
            device.handle = self._call(device, pynvml.nvmlDeviceGetHandleByIndex, device.index)
            device.uuid = self._query(device, "GetUUID") or ""
            if self._events is not None:
                self._query(
                    device, "RegisterEvents", pynvml.nvmlEventTypeXidCriticalError, self._events
                )
        self._devices = [device for device in self._devices if not device.forbidden]
        self._number_as_on_the_node()

    def _number_as_on_the_node(self) -> None:
        """Undo the renumbering of a cgroup or a container, in which the first GPU is always 0.

        The node numbers its GPUs by PCI address. A container hides the other addresses, and there
        the number of the device file is the best that is known.
        """
        try:
            addresses = sorted(os.listdir(_NODE_GPUS))
        except OSError:
            addresses = []
        minors = [self._query(device, "GetMinorNumber") for device in self._devices]
        some_hidden = any(minor is not None and minor >= len(minors) for minor in minors)
        for device, minor in zip(self._devices, minors, strict=True):
            pci = self._query(device, "GetPciInfo")
            address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
            if len(addresses) > len(minors) and address in addresses:
                device.index = addresses.index(address)
            elif some_hidden and minor is not None:
                device.index = minor

    def _call(self, device: _Device | None, function: Callable[..., T], *args: object) -> T | None:
        """Return the function's result, or None if it fails: a failure must never read as 0."""
        try:
            return function(*args)
        except self._api.NVMLError as error:
            if device is not None and error.value == self._api.NVML_ERROR_GPU_IS_LOST:
                device.lost = True
            elif device is not None and error.value == self._api.NVML_ERROR_RESET_REQUIRED:
                device.needs = "reset"
            elif device is not None and device.handle is None:
                device.forbidden = error.value == self._api.NVML_ERROR_NO_PERMISSION
            return None

    def _query(self, device: _Device, name: str, *args: object) -> Any:
        """Call `nvmlDevice<name>` on the device. Older versions of `pynvml` lack some of these."""
        function = getattr(self._api, f"nvmlDevice{name}", None)
        if function is None or device.handle is None:
            return None
        return self._call(device, function, device.handle, *args)

    def read(self) -> list[Gpu]:
        """Note the Xid errors that have arrived, and return a reading of each GPU."""
        for _ in range(64 if self._events is not None else 0):
            event = self._call(None, self._api.nvmlEventSetWait, self._events, 0)
            if event is None:
                break
            for device in self._devices:
                if _address(device.handle) == _address(event.device):
                    device.xids = list(dict.fromkeys((*device.xids, event.eventData)))
        return [self._read_one(device) for device in self._devices]

    def _read_one(self, device: _Device) -> Gpu:
        api = self._api
        use = self._query(device, "GetUtilizationRates")
        memory = self._query(device, "GetMemoryInfo")
        milliwatts = self._query(device, "GetPowerUsage")
        for field in self._query(device, "GetFieldValues", [_RECOVERY_FIELD]) or ():
            if field.nvmlReturn == api.NVML_SUCCESS:  # The call succeeds even if the field fails.
                device.needs = _RECOVERIES.get(field.value.uiVal)
        counter = (api.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, api.NVML_VOLATILE_ECC)
        ecc = self._query(device, "GetTotalEccErrors", *counter)
        device.first_ecc = ecc if device.first_ecc is None else device.first_ecc
        return Gpu(
            device.uuid,
            device.index,
            utilisation=None if use is None else use.gpu,
            memory_utilisation=None if use is None else use.memory,
            clock_mhz=self._query(device, "GetClockInfo", api.NVML_CLOCK_SM),
            power_w=None if milliwatts is None else milliwatts / 1000,
            memory_used=None if memory is None else memory.used,
            memory_total=None if memory is None else memory.total,
            throttled=self._throttles(device),
            ecc_errors=None if ecc is None else max(0, ecc - (device.first_ecc or 0)),
            xids=list(device.xids),
            lost=device.lost,
            needs=device.needs,
        )

    def _throttles(self, device: _Device) -> list[str]:
        """Return the abnormal reasons for which the GPU's clock is lowered."""
        reasons = self._query(device, "GetCurrentClocksEventReasons")
        if reasons is None:  # Older drivers have another name for it.
            reasons = self._query(device, "GetCurrentClocksThrottleReasons") or 0
        lasting, device.reasons = reasons & device.reasons, reasons
        names = sorted({name for bit, name in _THROTTLES.items() if reasons & bit})
        return names or (["hardware"] if lasting & _HARDWARE_SLOWDOWN else [])


def _address(handle: Any) -> int | None:
    """Return the address in a device handle. Two handles of one GPU do not compare equal."""
    import ctypes

    return None if handle is None else ctypes.cast(handle, ctypes.c_void_p).value
