"""Evidence from sampling a job's processes from outside, as `hangwatch attach` does."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.calls import Rank, Stack

# The innermost loop around a line. for: over items. wait: it only polls or retries. while: other.
LoopKind = Literal["for", "wait", "while"]


class StackSample(Struct, frozen=True):
    """One state in which a thread was found."""

    stack: Stack
    digests: tuple[int, ...]  # a hash of each frame's local variables; empty if they were not read
    owns_gil: bool


class ResourceUse(Struct, frozen=True):
    """What a thread or a process used during the whole sampling."""

    cpu_share: float = 0.0  # of one core
    bytes_per_s: float = 0.0  # read and written
    wrote: bool = False
    wakes: int = 0  # how often it woke from a sleep


class ThreadSamples(Struct, frozen=True):
    """All the samples of one thread."""

    name: str
    main: bool
    # Each distinct sample with its count, in the order in which they were first seen. A stuck
    # thread has just one, which keeps a saved snapshot small.
    counts: tuple[tuple[StackSample, int], ...]
    use: ResourceUse
    loop: LoopKind | None = None  # around the line where it was seen most


class ProcessSamples(Struct, frozen=True, tag="process_samples"):
    """All the samples of a rank's process, or of one of its children."""

    pid: int
    states: str  # the kernel's state letter, such as R or S, at each sample
    use: ResourceUse
    main_use: ResourceUse  # of the main thread, which is known even without stacks
    threads: tuple[ThreadSamples, ...] = ()
    growth_bytes_per_s: float = 0.0  # of its resident memory
    gloo_wakes: int = 0  # of the threads that run gloo's collectives
    uses_gpu: bool = False
    children_changed: bool = False  # a Python child started or ended during the sampling
    sleeps_in: str = ""  # the kernel function in which the main thread sleeps
    problem: str | None = None  # why py-spy read no stack; it may quote py-spy's error


class Sampling(Struct, frozen=True, tag="sampling"):
    """What holds for one node's samples as a whole."""

    duration_s: float
    exited: tuple[Rank, ...] = ()  # ranks that were started on this node, and no longer run
    exited_meanwhile: bool = False  # some of them still ran when the sampling began
    numbered: bool = True  # False if no launcher set the ranks' numbers, so they are inferred
    remedy: str | None = None  # how to let py-spy read stacks on that node, as `doctor` says it
