"""What a few seconds of looking have shown, as plain data."""

from typing import Literal

from msgspec import Struct

from hangwatch.model import Snapshot, Stack

# The innermost loop around a line: over items; a `while` that only polls or retries; another.
Loop = Literal["for", "wait", "while"]


class Glimpse(Struct, frozen=True):
    """A thread at one moment."""

    stack: Stack
    values: tuple[int, ...]  # for each frame, a digest of its variables
    owns_gil: bool


class Use(Struct, frozen=True):
    """Over the whole time."""

    cpu_share: float = 0.0
    bytes_per_s: float = 0.0  # read and written
    wrote: bool = False
    wakes: int = 0


class ThreadTrace(Struct):
    name: str
    main: bool
    glimpses: list[Glimpse]
    use: Use
    loop: Loop | None = None  # around the place where it was seen most


class Trace(Struct):
    """A process."""

    states: str  # the kernel's letter for it, at each look
    use: Use
    main_use: Use
    threads: list[ThreadTrace] = []
    growth_per_s: float = 0.0  # of its memory, in bytes
    gloo_wakes: int = 0  # of the threads that run gloo's collectives
    uses_gpu: bool = False
    came_or_went: bool = False
    sleeps_in: str = ""  # the kernel's function
    problem: str | None = None  # why it has no stack


class Seen(Struct):
    snapshot: Snapshot
    traces: dict[int, Trace]  # by pid
    duration_s: float
    gone: set[int]  # ranks of this node that have exited
    ended: bool  # and one of them did so just now
    numbered: bool
    remedy: str | None = None  # how to get the stacks that are missing
