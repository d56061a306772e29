"""Readings that probes add to a snapshot, each about a rank, a GPU or a node.

To add a kind of evidence, define a struct with a new tag and add it to `Evidence`. Readers skip
the tags that they do not know, so an older version can still read the rest.
"""

import contextlib
from collections.abc import Iterable, Set
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hangwatch.model.calls import Rank
from hangwatch.model.connections import Connections
from hangwatch.model.host import HostEvidence
from hangwatch.model.node_reading import NodeReading
from hangwatch.model.ports import PortReading
from hangwatch.model.samples import ProcessSamples, Sampling

T = TypeVar("T")

# An Xid is an error code of NVIDIA's driver. For these, NVIDIA's catalogue asks for a reset of the
# GPU, a reboot or a repair. For the others it asks at most for a restart of the program.
HARDWARE_XIDS = frozenset(
    (46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
)
# Each of NVLink 5's codes covers both harmless and fatal errors, and NVML gives only the number.
# After a fatal one the driver asks for a recovery, so `Gpu.needs` tells them apart.
NVLINK_5_XIDS = frozenset(range(144, 151))
CONTAINED_XID = 94  # a memory error that ends one process, and leaves the GPU usable

GpuCounter = Literal[
    "corrected_rows",  # rows of memory that were remapped after corrected errors
    "bad_rows",  # and after uncorrected ones
    "remap_pending",  # A remapping waits for a reset, which harms no later work.
    "remap_failed",
    "pcie_replays",
    "pcie_lanes_lost",
    "nvlinks_up",
    "nvlinks_down",
    "nvlink_errors",  # which the link has corrected
    "nvlink_failures",  # after which it had to be trained anew, or could not be
]
_GPU_FAILURES = ("remap_failed", "nvlinks_down", "nvlink_failures")
_ONGOING_S = 60.0


class GpuChange(Struct, frozen=True, gc=False):
    """A counter of a GPU that has risen since the job began, and when its last episode was."""

    counter: GpuCounter
    by: int
    age_s: float
    first_age_s: float


class Gpu(Struct, omit_defaults=True):
    """What NVML reports about one GPU. None is unknown."""

    uuid: str
    index: int  # on its node, even if the rank sees only some of the GPUs
    guessed: bool = False  # matched by the rank's environment, since it has not named its GPU
    utilisation: int | None = None
    clock_mhz: int | None = None
    power_w: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    throttled: list[str] = []  # the abnormal reasons for a lowered clock
    ecc_errors: int | None = None  # uncorrected, since the job began
    xids: list[int] = []
    lost: bool = False
    memory_utilisation: int | None = None  # the percentage of time that its memory was in use
    needs: str | None = None  # the recovery that the driver asks for: "reset" or "reboot"
    braked: bool = False  # Its hardware has cut the clock to a half or less.
    changes: list[GpuChange] = []
    fault_age_s: float | None = None  # since it last showed a new fault
    unanswered_s: float | None = None  # how long a call to the driver about it has been hanging

    def __post_init__(self) -> None:
        # Older snapshots list the power cap, which a sound GPU reaches under any heavy load.
        if "power cap" in self.throttled:
            self.throttled = [reason for reason in self.throttled if reason != "power cap"]

    @property
    def hardware_xids(self) -> list[int]:
        """Its Xids that mean a failure of the hardware or the driver."""
        return [x for x in self.xids if x in HARDWARE_XIDS or (x in NVLINK_5_XIDS and self.needs)]

    @property
    def uncontained_errors(self) -> int:
        """Its uncorrected ECC errors, unless the driver has reported that it contained them."""
        return 0 if CONTAINED_XID in self.xids else self.ecc_errors or 0

    @property
    def failures(self) -> list[GpuChange]:
        """Its changes that mean a failure. With the others it works on, though maybe slowly."""
        return [change for change in self.changes if change.counter in _GPU_FAILURES]

    @property
    def slowing(self) -> list[GpuChange]:
        """Its changes that slow its transfers now. An idle GPU may narrow its link by itself."""
        return [
            change
            for change in self.changes
            if (change.counter == "pcie_lanes_lost" and self.utilisation)
            or (change.counter in ("pcie_replays", "nvlink_errors") and change.age_s < _ONGOING_S)
        ]

    @property
    def faulty(self) -> bool:
        """Whether it has reported a hardware fault. Being idle or slow is not one."""
        errors = self.hardware_xids or self.uncontained_errors or self.failures
        return bool(self.lost or self.needs or errors)

    @property
    def is_abnormal(self) -> bool:
        """Whether it is faulty, or has shown anything else that a sound GPU does not."""
        return bool(self.faulty or self.changes or self.unanswered_s)


class GpuReading(Struct, frozen=True, tag="gpu", gc=False):
    """The state of the GPU that a rank uses."""

    rank: Rank
    gpu: Gpu


class Unavailable(Struct, frozen=True, tag="unavailable", gc=False):
    """A probe that could not take its reading on a node. This never means healthy."""

    probe: str  # the tag of the evidence that is missing
    host: str
    why: str  # shown to the user as it is, since it may quote a driver's error
    ranks: tuple[Rank, ...] = ()  # the ranks that lack the reading; none if it is about the node


Evidence = (
    Connections | GpuReading | PortReading | ProcessSamples | Sampling | Unavailable | HostEvidence
)

_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_UNPACKER = msgspec.msgpack.Decoder(list[Evidence])


def pack(evidence: list[Evidence]) -> bytes:
    """Encode evidence for a message. It travels as bytes, so an unknown tag spoils nothing else."""
    return msgspec.msgpack.encode(evidence) if evidence else b""


def unpack(data: bytes) -> list[Evidence]:
    """Decode what `pack` wrote, leaving out whatever this version cannot read."""
    if not data:
        return []
    with contextlib.suppress(*_ERRORS):
        return _UNPACKER.decode(data)
    try:
        return known(msgspec.msgpack.decode(data, type=list[object]))
    except _ERRORS:
        return []


def known(items: Iterable[object]) -> list[Evidence]:
    """Convert plain data to evidence, skipping the items with an unknown tag or shape."""
    found: list[Evidence] = []
    for item in items:
        with contextlib.suppress(*_ERRORS):
            found.append(msgspec.convert(item, Evidence))
    return found


def aged(item: T, by_s: float) -> T:
    """Return the evidence as it reads that much later."""
    if not isinstance(item, NodeReading):
        return item
    ages = {"age_s": item.age_s or 0.0, "first_age_s": item.first_age_s or item.age_s or 0.0}
    return replace(item, **{name: age_s + by_s for name, age_s in ages.items()})


def ranks_with_faults(evidence: Iterable[Evidence]) -> set[int]:
    """Return the ranks whose hardware has a fault. A relay never merges these with other ranks."""
    readings = (item for item in evidence if isinstance(item, GpuReading))
    return {one.rank for one in readings if one.gpu.is_abnormal}


def without_ranks(evidence: Iterable[Evidence], dropped: Set[int]) -> tuple[Evidence, ...]:
    """Remove what is only about the dropped ranks. Evidence about a whole node stays."""
    kept: list[Evidence] = []
    for item in evidence:
        if isinstance(item, Unavailable) and item.ranks:
            if ranks := tuple(rank for rank in item.ranks if rank not in dropped):
                kept.append(replace(item, ranks=ranks))
        elif getattr(item, "rank", None) not in dropped:
            kept.append(item)
    return tuple(kept)
