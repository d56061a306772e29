"""A job's record, saved as `job.json`: its nodes and its step times, which the page shows."""

from msgspec import Struct

RECORD_FORMAT = 1
MAX_POINTS = 512


class Point(Struct, array_like=True):
    """The average of the steps since the previous point."""

    step: int
    length_s: float
    data_s: float
    waiting_s: float | None = None  # for other ranks; None is unknown
    gpu: float | None = None  # the mean utilisation, in percent


class Record(Struct, kw_only=True):
    """What is known of a whole job, with or without an incident. It only gains fields."""

    format: int = RECORD_FORMAT
    name: str  # Slurm's id, or the wrapper's pid
    host: str  # the head node
    slurm: bool = False
    started: str = ""
    ended: str | None = None  # None while the job runs, or if hangwatch died with it
    failed: bool = False
    size: int = 0
    steps: int = 0
    # Each node's ranks, as arguments for `range`.
    nodes: dict[str, list[tuple[int, int, int]]] = {}
    points: list[Point] = []  # at most MAX_POINTS
    incidents: list[int] = []  # the numbers of its files
    phases_s: dict[str, float] = {}
    setup: dict[str, str] = {}  # versions, and NCCL's settings
