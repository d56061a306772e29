"""Decides from its samples whether a process makes progress.

Changing stacks are not enough to go by: a polling loop changes its stack without getting anywhere,
and one long write keeps the same stack while it works.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Literal, TypeVar

from hangwatch.model import Stack
from hangwatch.model.samples import ProcessSamples, ResourceUse, StackSample, ThreadSamples
from hangwatch.model.stacks import passes_through

T = TypeVar("T", bound=Hashable)
Motion = Literal[
    "moves",
    "still",
    "polls",  # wakes, finds nothing, and sleeps again
    "spins",  # busy in one call, without the GIL
    "gil",  # busy in one call, holding the GIL
    "stopped",
    "unknown",  # busy, and without a stack
]

# These lie above what polling uses: a hung `datasets.map` takes 1% of a core, and a rendezvous
# exchanges 3 KB/s.
_BUSY_SHARE = 0.1
_MIN_IO_BYTES_PER_S = 32 * 1024
_MIN_GROWTH_BYTES_PER_S = 2**20
# Libraries whose frames change while they only wait.
_WAITING_LIBRARIES = (
    *("/multiprocessing/", "/multiprocess/", "/concurrent/futures/", "/joblib/", "/asyncio/"),
    *("/threading.py", "/queue.py", "/selectors.py", "/subprocess.py", "/socket.py"),
    *("/filelock/", "/file_baton.py", "/datasets/utils/py_utils.py", "/dill/"),
    *("/torch/utils/data/_utils/worker.py", "/torch/distributed/rendezvous.py"),
)
# Functions of those libraries that call other code only to check whether the wait is over.
_POLLING_FUNCTIONS = ("iflatmap_unordered", "acquire", "_callmethod", "_retrieve")


def of_process(samples: ProcessSamples) -> Motion:
    """Classify a process, mainly by its main thread."""
    if samples.children_changed:
        return "moves"
    if set(samples.states) <= set("Tt"):
        return "stopped"
    main = next((thread for thread in samples.threads if thread.main), None)
    if main is not None and not usual_stack(main) and is_busy(samples):
        return "moves"  # The interpreter is starting or shutting down.
    if gil_holder(samples):
        return "gil"
    if samples.gloo_wakes > 1 and samples.main_use.wakes > 1:
        return "moves"  # Collectives finish, and wake the main thread.
    if main is None:
        return "moves" if _does_io(samples.use) else "unknown" if is_busy(samples) else "still"
    motion = _of_thread(main)
    if motion == "still" and samples.states.count("R") == len(samples.states):
        motion = "spins"
    if motion == "spins" and samples.growth_bytes_per_s >= _MIN_GROWTH_BYTES_PER_S:
        return "moves"
    if motion == "polls" or _is_in_library_wait(usual_stack(main)):
        # The main thread may be waiting for another thread, which does the work.
        others = (thread for thread in samples.threads if not thread.main)
        if any(_of_thread(thread) == "moves" and _does_work(thread) for thread in others):
            return "moves"
    return motion


def is_busy(samples: ProcessSamples) -> bool:
    """Return whether a process uses the CPU, or keeps asking for it on a crowded node."""
    runnable = samples.states.count("R") > 0.8 * len(samples.states)
    return samples.use.cpu_share >= _BUSY_SHARE or runnable


def gil_holder(samples: ProcessSamples) -> ThreadSamples | None:
    """Return the thread that held the GIL throughout, in one call that shows no sign of work."""
    for thread in samples.threads:
        held = all(sample.owns_gil for sample, _ in thread.counts)
        if held and sum(count for _, count in thread.counts) > 2 and not _changes(thread):
            grows = samples.growth_bytes_per_s >= _MIN_GROWTH_BYTES_PER_S
            return None if thread.use.wrote or _does_io(thread.use) or grows else thread
    return None


def usual_stack(thread: ThreadSamples) -> Stack:
    """Return the stack in which a thread was seen most often."""
    return _tally(thread, lambda sample: sample.stack).most_common(1)[0][0]


def _of_thread(thread: ThreadSamples) -> Motion:
    stack, use = usual_stack(thread), thread.use
    in_wait = _is_in_library_wait(stack)
    if _does_io(use):
        return "moves"
    sleeps = bool(stack) and "sleep(" in (stack[-1].code or "")
    if thread.loop == "wait" and not in_wait and (sleeps or use.wakes > 1):
        # A polling loop may count and log its attempts. Only leaving the loop is progress.
        depth = max((i for i, frame in enumerate(stack) if frame.user), default=0)
        if not _varies(_tally(thread, lambda sample: sample.stack[:depth])):
            return "polls"
    if _changes(thread):
        return "moves"
    if not in_wait and thread.main and use.wrote and use.wakes + use.cpu_share > 0:
        return "still" if passes_through(stack[-1:], "/torch/distributed/") else "moves"
    if sleeps and use.wakes > 1 and not in_wait:
        return "moves" if thread.loop == "for" else "polls"
    return "spins" if use.cpu_share >= _BUSY_SHARE else "still"


def _changes(thread: ThreadSamples) -> bool:
    """Return whether its stack or its variables change, outside any library that only waits."""
    variables: Counter[tuple[int, ...]] = Counter()
    for sample, count in thread.counts:
        if sample.digests:
            variables[sample.digests[: len(_before_wait(sample.stack))]] += count
    return _varies(_tally(thread, lambda sample: _before_wait(sample.stack))) or _varies(variables)


def _tally(thread: ThreadSamples, key: Callable[[StackSample], T]) -> Counter[T]:
    tally: Counter[T] = Counter()
    for sample, count in thread.counts:
        tally[key(sample)] += count
    return tally


def _varies(tally: Counter[T]) -> bool:
    """Return whether the values differ.

    Among four or more, one odd value is ignored: py-spy does not pause the process, so it now and
    then reads a stack that never existed.
    """
    odd = tally.total() - max(tally.values(), default=0)
    return odd > (1 if tally.total() > 3 else 0)


def _before_wait(stack: Stack) -> Stack:
    """Return the stack without the innermost frames that belong to a library's wait."""
    own = (i for i, frame in enumerate(stack) if frame.user or frame.function == "_bootstrap")
    for index in range(max(own, default=-1) + 1, len(stack)):
        frame = stack[index]
        loader = frame.function == "_get_data" and frame.file.endswith("/dataloader.py")
        polling = frame.function in _POLLING_FUNCTIONS and passes_through(
            (frame,), *_WAITING_LIBRARIES
        )
        if loader or polling:
            return stack[:index]
    while stack and not stack[-1].user and passes_through(stack[-1:], *_WAITING_LIBRARIES):
        stack = stack[:-1]
    return stack


def _is_in_library_wait(stack: Stack) -> bool:
    return _before_wait(stack) != stack


def _does_io(use: ResourceUse) -> bool:
    return use.bytes_per_s >= _MIN_IO_BYTES_PER_S


def _does_work(thread: ThreadSamples) -> bool:
    """Tell a working thread from one that only logs or sends heartbeats, which also moves."""
    return thread.loop == "for" or thread.use.cpu_share >= _BUSY_SHARE or _does_io(thread.use)
