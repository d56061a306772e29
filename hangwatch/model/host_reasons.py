"""The reasons that blame a host's memory, cores, disks or mounts."""

from hangwatch.model.findings import HardwareFault
from hangwatch.model.host import CoreLoad, LowSpace, MountWait, OomKill, Pressure, Throttling


class OutOfMemory(HardwareFault, frozen=True, kw_only=True):
    """The out-of-memory killer has struck. `ranks` died of SIGKILL, or lost a child to it."""

    reading: OomKill
    of_children: bool  # None of the ranks was killed itself.


class OverQuota(HardwareFault, frozen=True, kw_only=True):
    """A CPU quota holds the ranks up."""

    reading: Throttling


class CrowdedCores(HardwareFault, frozen=True, kw_only=True):
    """The ranks wait for a core."""

    worst: CoreLoad


class UnderPressure(HardwareFault, frozen=True, kw_only=True):
    """Tasks on the node wait for memory or for I/O. `ranks` are seen to be among them."""

    reading: Pressure


class OutOfSpace(HardwareFault, frozen=True, kw_only=True):
    """A file system is full. `ranks` have failed in a way that fits."""

    reading: LowSpace


class MountStalled(HardwareFault, frozen=True, kw_only=True):
    """The ranks, or what they wait for, sleep on one mount."""

    first: MountWait
