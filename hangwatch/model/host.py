"""What the probes of a host report: its memory, its cores, its disks and its mounts."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.node_reading import NodeReading

SHARED_MEMORY = "/dev/shm"


class OomKill(NodeReading, frozen=True, kw_only=True, tag="oom"):
    """The out-of-memory killer has ended processes since the job began. Sizes are in bytes."""

    kills: int
    in_job: bool  # False if only a count for more than the job could be read
    limit: int | None = None  # the tightest of the cgroups' limits
    used: int | None = None  # under that limit, before the last kill
    resident: tuple[tuple[int, int], ...] = ()  # each rank and its own memory, before the last kill


class NearLimit(NodeReading, frozen=True, kw_only=True, tag="memory limit"):
    """The job has nearly used up its memory, so a kill may soon end the relay along with it."""

    limit: int
    used: int  # without cached files, which the kernel can drop


class Throttling(NodeReading, frozen=True, kw_only=True, tag="throttling"):
    """A cgroup's CPU quota holds up these ranks."""

    ranks: tuple[int, ...]
    quota_cores: float | None
    share: float  # of the recent time
    earlier_share: float | None = None  # None if the job has not run for long enough


class CoreLoad(Struct, frozen=True, gc=False):
    """The shares of its recent time in which a rank's main thread ran, and waited for a core."""

    rank: int
    running: float
    waiting: float
    cores: int  # how many it may run on


class CoreWaits(NodeReading, frozen=True, kw_only=True, tag="cores"):
    """The loads of all ranks of a node on which some rank often waits for a core."""

    loads: tuple[CoreLoad, ...]


class Pressure(NodeReading, frozen=True, kw_only=True, tag="pressure"):
    """Tasks spend much more time waiting for memory or for I/O than when the job began."""

    resource: Literal["memory", "io"]
    share: float  # of the last ten seconds


class LowSpace(NodeReading, frozen=True, kw_only=True, tag="space"):
    """A local file system has been full. The age is that of the last time, unless it still is."""

    mount: str
    size: int
    # False for a /dev/shm with so little room that one request can fail, and leave it as it was.
    seen_full: bool = True
    free: int = 0  # at the last reading
    filled: bool = True  # It had room when the job began.


class MountWait(NodeReading, frozen=True, kw_only=True, tag="mount"):
    """A thread of a rank, or of a child of it, sleeps in a network or FUSE file system."""

    rank: int
    pid: int
    main: bool  # It is the main thread of the rank's own process.
    file_system: str  # its type, such as "nfs4" or "fuse.s3fs"
    mount: str | None = None
    path: str | None = None
    guessed: bool = False  # The system call was not seen, so the mount is only the likely one.
    function: str = ""  # where it sleeps in the kernel


HostEvidence = OomKill | NearLimit | Throttling | CoreWaits | Pressure | LowSpace | MountWait
