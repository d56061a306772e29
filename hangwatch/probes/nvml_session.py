"""Reads the GPUs through NVML. Any call here may block, so only a `GpuPoller` makes them."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hangwatch.agent.core_share import CoreShare
from hangwatch.model import Gpu
from hangwatch.probes.nvml_counters import GpuCounters, field_values

T = TypeVar("T")

# One GPU's counters are read after each interval, within this share of a core. On request all are,
# as far as this time allows.
_COUNTERS_SHARE, _LONGEST_PAUSE_S, _COUNTERS_S = 0.0005, 20.0, 0.2
# NVML's reasons for a lowered clock, by bit. The others are normal: idleness (0x1), a clock that
# somebody has set (0x2, 0x10, 0x100), and the power cap (0x4), which any heavy load reaches.
_THROTTLES = {0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_BRAKES = 0x40 | 0x80  # Either at least halves the clock.
# This comes with 0x40 and 0x80, or from a surge of power, but briefly with any change of clock too.
_HARDWARE_SLOWDOWN = 0x8
_RECOVERY_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, from driver 570
# Its other values are no failure of this GPU: 4 lets work go on, as after a contained memory error,
# and 5 is about the domain that joins several nodes.
_RECOVERIES = {1: "reset", 2: "reboot", 3: "reset", 6: "reset", 7: "reboot"}
_NODE_GPUS = "/proc/driver/nvidia/gpus"  # has a folder for each GPU, named by its PCI address


class _Device:
    """One GPU's handle, and the errors that it has reported since polling began."""

    def __init__(self, index: int, query: Callable[..., Any]) -> None:
        self.index = index
        self.handle: Any = None
        self.uuid = ""
        self.first_ecc: int | None = None
        self.lost = False
        self.forbidden = False  # This process may not use it.
        self.needs: str | None = None
        self.reasons = 0  # for a lowered clock, at the previous reading
        self.counters = GpuCounters(partial(query, self))
        self.xid_counts = Counter[int]()
        self.faults: object = None  # what was wrong at the previous reading
        self.faulted_at: float | None = None  # when that last changed

    def dated(self, gpu: Gpu) -> Gpu:
        """Add to a reading when the GPU last showed a new fault."""
        xids = [(xid, self.xid_counts[xid]) for xid in gpu.hardware_xids]
        failures = [(change.counter, change.by) for change in gpu.failures]
        faults, now = (xids, gpu.uncontained_errors, gpu.lost, gpu.needs), time.monotonic()
        if gpu.faulty and (faults, failures) != self.faults:
            self.faulted_at = now
        self.faults = (faults, failures)
        if gpu.faulty and self.faulted_at is not None:
            gpu.fault_age_s = now - self.faulted_at
        return gpu


class NvmlSession:
    """An open NVML session. `pynvml` is imported here, so that the relay starts without it."""

    def __init__(self) -> None:
        import pynvml

        self._api: Any = pynvml
        self.open_call: tuple[_Device, float] | None = None  # the one under way, and since when
        self._share = CoreShare(_COUNTERS_SHARE, _LONGEST_PAUSE_S)
        self._counters_due_at = 0.0
        pynvml.nvmlInit()
        self.devices = [_Device(i, self._query) for i in range(pynvml.nvmlDeviceGetCount())]
        self._events = self._call(None, pynvml.nvmlEventSetCreate)
        for device in self.devices:
            device.handle = self._call(device, pynvml.nvmlDeviceGetHandleByIndex, device.index)
            device.uuid = self._query(device, "GetUUID") or ""
            if self._events is not None:
                self._query(
                    device, "RegisterEvents", pynvml.nvmlEventTypeXidCriticalError, self._events
                )
        self.devices = [device for device in self.devices if not device.forbidden]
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
        minors = [self._query(device, "GetMinorNumber") for device in self.devices]
        some_hidden = any(minor is not None and minor >= len(minors) for minor in minors)
        for device, minor in zip(self.devices, minors, strict=True):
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
        self.open_call = (device, time.monotonic())
        result = self._call(device, function, device.handle, *args)
        self.open_call = None
        return result

    def read(self, thorough: bool) -> list[Gpu]:
        """Note the Xid errors that have arrived, and return a reading of each GPU."""
        for _ in range(64 if self._events is not None else 0):
            event = self._call(None, self._api.nvmlEventSetWait, self._events, 0)
            if event is None:
                break
            for device in self.devices:
                if _address(device.handle) == _address(event.device):
                    device.xid_counts[event.eventData] += 1
        self._read_counters(thorough)
        return [device.dated(self._read_one(device)) for device in self.devices]

    def _read_counters(self, thorough: bool) -> None:
        """Read the counters of the GPU whose turn it is, or of as many as there is time for."""
        began_at, began_s = time.monotonic(), time.thread_time()
        queue = sorted((device.counters for device in self.devices), key=lambda one: one.read_at)
        if not self._counters_due_at:  # The first reading takes every GPU's baseline.
            until = math.inf
        elif thorough or began_at >= self._counters_due_at:
            until = began_at + _COUNTERS_S * thorough
        else:
            return
        for counters in queue:
            counters.update()
            if counters.read_at >= until:
                break
        self._share.spend(time.thread_time() - began_s)
        self._counters_due_at = began_at + self._share.pause_s

    def _read_one(self, device: _Device) -> Gpu:
        api = self._api
        use = self._query(device, "GetUtilizationRates")
        memory = self._query(device, "GetMemoryInfo")
        milliwatts = self._query(device, "GetPowerUsage")
        for action in field_values(partial(self._query, device), [(_RECOVERY_FIELD, 0)]).values():
            device.needs = _RECOVERIES.get(action)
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
            xids=list(device.xid_counts),
            lost=device.lost,
            needs=device.needs,
            braked=bool(device.reasons & _BRAKES),
            changes=device.counters.changes(),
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
