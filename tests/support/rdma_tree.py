"""A stand-in for the RDMA part of /sys/class, in the kernel's layout."""

from pathlib import Path

_COUNTERS = [
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "symbol_error",
    "VL15_dropped",
    "excessive_buffer_overrun_errors",
    "port_rcv_errors",
    "port_xmit_discards",
    "port_xmit_wait",
    "port_xmit_data",
    "port_rcv_data",
]
_MLX5 = ["local_ack_timeout_err", "rnr_nak_retry_err", "roce_slow_restart", "packet_seq_err"]
_EFA = [
    "tx_bytes",
    "rx_bytes",
    "rx_drops",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
    "retrans_timeout_events",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
]
DOWN = {"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}
UP = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}
# Real nodes have counters that stand at their ceiling for months.
OLD_ERRORS = {"link_downed": 255, "excessive_buffer_overrun_errors": 15, "port_rcv_errors": 14}


class RdmaTree:
    """The folder that stands for /sys/class. Each adapter has one port."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: dict[str, dict[str, Path]] = {}
        (root / "infiniband").mkdir(parents=True)

    def add(self, name, link_layer="InfiniBand", **values):
        """Add an active adapter. `link_layer` is "Ethernet" for RoCE, and "Unknown" for EFA."""
        device = self.root / "infiniband" / name
        port, net = device / "ports/1", device / "device/net/eth0"
        (device / f"device/infiniband_verbs/uverbs{len(self._files)}").mkdir(parents=True)
        counters = [net / "carrier", net / "carrier_changes"]
        if link_layer == "Unknown":
            counters += [port / "hw_counters" / one for one in _EFA]
            counters.append(device / "hw_counters/no_completion_cmds")
        else:
            counters += [port / "counters" / one for one in _COUNTERS]
            counters += [port / "hw_counters" / one for one in _MLX5]
        files = [*counters, *(port / one for one in (*UP, "link_layer"))]
        self._files[name] = {path.name: path for path in files}
        for path in files:
            path.parent.mkdir(parents=True, exist_ok=True)
        zeros = {path.name: 0 for path in counters}
        self.set(name, **zeros | UP | {"carrier": 1, "link_layer": link_layer} | values)

    def set(self, name, **values):
        """Replace each of the adapter's files at once, as a reader of sysfs sees them."""
        for key, value in values.items():
            (draft := self.root / "draft").write_text(f"{value}\n")
            draft.replace(self._files[name][key])

    def add_to(self, name, **rises):
        files = self._files[name]
        self.set(name, **{key: int(files[key].read_text()) + by for key, by in rises.items()})

    def add_usual(self):
        """Add eight active ports with old errors, a RoCE port, and two that have no cable."""
        for number in range(8):
            self.add(f"mlx5_{number}", **OLD_ERRORS)
        self.add("mlx5_bond_0", "Ethernet", rate="200 Gb/sec (2X NDR)", carrier_changes=6)
        self.add("mlx5_8", **DOWN)
        self.add("mlx5_9", **DOWN | {"phys_state": "3: Disabled"})

    @property
    def enter(self):
        """The start of a command that runs with this tree as /sys/class."""
        script = 'mount --bind "$0" /sys/class && exec "$@"'
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(self.root)]
