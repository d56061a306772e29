"""Reads the RDMA ports of this node from sysfs: InfiniBand, RoCE and EFA."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

CLASSES = Path("/sys/class")

# Each counter, by its path from the port's folder. A port has only some of them.
_COUNTERS = (
    "counters/link_downed",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/roce_slow_restart",
    "hw_counters/retrans_timeout_events",
    "hw_counters/unresponsive_remote_events",
    "hw_counters/impaired_remote_conn_events",
    "hw_counters/rdma_read_wr_err",
    "hw_counters/rdma_write_wr_err",
    "hw_counters/rx_drops",
    "../../hw_counters/no_completion_cmds",
)
_FLAPS = {"link_downed", "carrier_changes"}
# The counters of traffic, each with its unit in bytes. EFA has the last two.
_TRAFFIC = {
    "counters/port_xmit_data": 4,
    "counters/port_rcv_data": 4,
    "hw_counters/tx_bytes": 1,
    "hw_counters/rx_bytes": 1,
}
_STATE = re.compile(r"\d+: (\w[\w ]*)")
_RATE = re.compile(r"(\d+(?:\.\d+)?) Gb/sec")


class PortSample(NamedTuple):
    """One reading of a port. What could not be read is None, or is left out of `counters`."""

    state: str | None  # ACTIVE, or else DOWN, INIT, ARMED, NO CARRIER or GONE
    rate_gbps: float | None = None
    counters: Mapping[str, int] = {}
    moved_bytes: int | None = None
    has_signal: bool = False  # Something answers at the other end of its cable.

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


class Port:
    """The files of one port. They are listed once, so that no reading tries the absent ones."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._device = folder.parents[1]
        self.device, self.number = self._device.name, folder.name
        self.name = f"{self.device}:{self.number}"
        self.link_layer = _text(folder / "link_layer")
        # The files in /dev/infiniband that a process opens to use the port's adapter.
        self.device_files = {one.name for one in self._device.glob("device/infiniband_verbs/*")}
        paths = [folder / name for name in _COUNTERS]
        self._carrier = None
        # On InfiniBand the interface is only IP on top of the port, and is often left down.
        interfaces = list(self._device.glob("device/net/*"))
        if len(interfaces) == 1 and self.link_layer != "InfiniBand":
            paths.append(interfaces[0] / "carrier_changes")
            if self.link_layer != "Ethernet":  # EFA always calls its port active.
                self._carrier = interfaces[0] / "carrier"
        self._counters = {path.name: str(path) for path in paths if os.path.exists(path)}
        self._traffic = {
            str(folder / name): unit
            for name, unit in _TRAFFIC.items()
            if os.path.exists(folder / name)
        }

    def read(self, thorough: bool = True) -> PortSample:
        """Read the port. Most counters need `thorough`, since each is a call to the firmware."""
        state = self._state("state")
        if state is None and not os.path.exists(self._device):
            return PortSample("GONE")
        if state == "ACTIVE" and self._carrier and _number(self._carrier) == 0:
            state = "NO CARRIER"
        rate = _RATE.match(_text(f"{self._folder}/rate"))
        names = self._counters if thorough else self._counters.keys() & _FLAPS
        counts = {name: _number(self._counters[name]) for name in names}
        traffic = [(_number(path), unit) for path, unit in self._traffic.items()]
        moved = [count * unit for count, unit in traffic if count is not None]
        return PortSample(
            state,
            float(rate[1]) if rate else None,
            {name: count for name, count in counts.items() if count is not None},
            sum(moved) if moved and len(moved) == len(traffic) else None,
            state == "ACTIVE" or self._state("phys_state") in ("LinkUp", "LinkErrorRecovery"),
        )

    def _state(self, name: str) -> str | None:
        found = _STATE.fullmatch(_text(f"{self._folder}/{name}"))
        return found[1] if found else None


def find_ports() -> list[Port]:
    """Return the ports of this node. Raise OSError if it has some that cannot be listed."""
    try:
        devices = sorted((CLASSES / "infiniband").iterdir())
    except FileNotFoundError:
        return []
    return [Port(folder) for device in devices for folder in sorted(device.glob("ports/*"))]


def chosen_by_nccl(port: Port, environment: Mapping[str, str]) -> bool | None:
    """Return whether NCCL's variables name this port or rule it out, or None if they do neither.

    `NCCL_IB_HCA` lists prefixes of adapters, each with an optional `:PORT`. A leading `^` makes it
    a list of those to avoid, and a `=` after that makes the names exact.
    """
    if port.link_layer not in ("InfiniBand", "Ethernet"):
        return None  # EFA is driven by a plugin, which has other variables.
    if environment.get("NCCL_IB_DISABLE") == "1":
        return False
    listed = environment.get("NCCL_IB_HCA", "")
    if not listed:
        return None
    avoided, exact = listed.startswith("^"), listed.removeprefix("^").startswith("=")
    entries = [entry.split(":") for entry in listed.lstrip("^=").split(",") if entry]
    names = [name for name, *number in entries if number[:1] in ([], [port.number])]
    if port.device in names:
        return not avoided
    by_prefix = not exact and port.device.startswith(tuple(names))
    return False if by_prefix == avoided else None


def _text(path: Path | str) -> str:
    """Return a file's line, or nothing. A `Path` would read it at three times the cost."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 64).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    return ""


def _number(path: Path | str) -> int | None:
    """Return a counter, or None for text such as `N/A (no PMA)`."""
    text = _text(path)
    return int(text) if text.isdecimal() and len(text) <= 20 else None
