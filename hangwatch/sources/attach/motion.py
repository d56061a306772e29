"""Whether a process has moved while it was looked at. Pure."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Literal, TypeVar

from hangwatch.diagnosis.reading import passes
from hangwatch.model import Stack
from hangwatch.sources.attach.seen import ThreadTrace, Trace, Use

T = TypeVar("T", bound=Hashable)
Motion = Literal[
    "moves",
    "still",
    "polls",  # wakes, finds nothing, and sleeps again
    "spins",  # busy in one call, without the GIL
    "gil",  # busy in one call, with it
    "stopped",
    "unknown",  # busy, and without a stack
]

# Above the level of polling: a hung `datasets.map` takes 1% of a core, a rendezvous 3 KB/s.
BUSY_SHARE = 0.1
_FLOWING_BYTES_PER_S = 32 * 1024
_GROWING_BYTES_PER_S = 2**20
# Their frames come and go while they wait.
_WAITING_ROOMS = (
    *("/multiprocessing/", "/multiprocess/", "/concurrent/futures/", "/joblib/", "/asyncio/"),
    *("/threading.py", "/queue.py", "/selectors.py", "/subprocess.py", "/socket.py"),
    *("/filelock/", "/file_baton.py", "/datasets/utils/py_utils.py", "/dill/"),
    *("/torch/utils/data/_utils/worker.py", "/torch/distributed/rendezvous.py"),
)
# And whatever these call, they call it to see whether the wait is over.
_POLLERS = ("iflatmap_unordered", "acquire", "_callmethod", "_retrieve")


def usual(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _varies(values: list[T]) -> bool:
    """One odd look is no change: a stack that is read while it changes may come out torn."""
    return bool(values) and len(values) - values.count(usual(values)) > (len(values) > 3)


def core(stack: Stack) -> Stack:
    """Less the frames of a library that waits."""
    own = (i for i, frame in enumerate(stack) if frame.user or frame.function == "_bootstrap")
    for index in range(max(own, default=-1) + 1, len(stack)):
        frame = stack[index]
        loader = frame.function == "_get_data" and frame.file.endswith("/dataloader.py")
        if loader or (frame.function in _POLLERS and passes((frame,), *_WAITING_ROOMS)):
            return stack[:index]
    while stack and not stack[-1].user and passes(stack[-1:], *_WAITING_ROOMS):
        stack = stack[:-1]
    return stack


def usual_stack(thread: ThreadTrace) -> Stack:
    return usual(glimpse.stack for glimpse in thread.glimpses)


def _changes(thread: ThreadTrace) -> bool:
    cores = [core(glimpse.stack) for glimpse in thread.glimpses]
    both = zip(thread.glimpses, cores, strict=True)
    return _varies(cores) or _varies([g.values[: len(c)] for g, c in both if g.values])


def _flows(use: Use) -> bool:
    return use.bytes_per_s >= _FLOWING_BYTES_PER_S


def is_busy(trace: Trace) -> bool:
    """On a crowded node a process that always wants the CPU may get little of it."""
    wanting = trace.states.count("R") > 0.8 * len(trace.states)
    return trace.use.cpu_share >= BUSY_SHARE or wanting


def hog(trace: Trace) -> ThreadTrace | None:
    """The thread that has held the GIL throughout, in one call."""
    for thread in trace.threads:
        held = all(glimpse.owns_gil for glimpse in thread.glimpses)
        if held and len(thread.glimpses) > 2 and not _changes(thread):
            working = thread.use.wrote or _flows(thread.use)
            return None if working or trace.growth_per_s >= _GROWING_BYTES_PER_S else thread
    return None


def of_thread(thread: ThreadTrace) -> Motion:
    stack, use = usual_stack(thread), thread.use
    in_room = core(stack) != stack
    if _flows(use):
        return "moves"
    sleeps = bool(stack) and "sleep(" in (stack[-1].code or "")
    if thread.loop == "wait" and not in_room and (sleeps or use.wakes > 1):
        # Its counter and its messages are no progress, unless it has left the loop.
        depth = max((i for i, frame in enumerate(stack) if frame.user), default=0)
        if not _varies([glimpse.stack[:depth] for glimpse in thread.glimpses]):
            return "polls"
    if _changes(thread):
        return "moves"
    if not in_room and thread.main and use.wrote and use.wakes + use.cpu_share > 0:
        return "still" if passes(stack[-1:], "/torch/distributed/") else "moves"
    if sleeps and use.wakes > 1 and not in_room:
        return "moves" if thread.loop == "for" else "polls"
    return "spins" if use.cpu_share >= BUSY_SHARE else "still"


def of_process(trace: Trace) -> Motion:
    if trace.came_or_went:
        return "moves"
    if set(trace.states) <= set("Tt"):
        return "stopped"
    main = next((thread for thread in trace.threads if thread.main), None)
    if main is not None and not usual_stack(main) and is_busy(trace):
        return "moves"  # The interpreter is starting, or tidying up.
    if hog(trace):
        return "gil"
    if trace.gloo_wakes > 1 and trace.main_use.wakes > 1:
        return "moves"
    if main is None:
        return "moves" if _flows(trace.use) else "unknown" if is_busy(trace) else "still"
    motion = of_thread(main)
    if motion == "still" and trace.states.count("R") == len(trace.states):
        motion = "spins"
    if motion == "spins" and trace.growth_per_s >= _GROWING_BYTES_PER_S:
        return "moves"
    stack = usual_stack(main)
    if motion == "polls" or core(stack) != stack:  # It may be waiting for another of its threads.
        helpers = (thread for thread in trace.threads if not thread.main)
        if any(of_thread(t) == "moves" and _is_work(t) for t in helpers):
            return "moves"
    return motion


def _is_work(thread: ThreadTrace) -> bool:
    """A thread that logs or sends heartbeats goes round too."""
    return thread.loop == "for" or thread.use.cpu_share >= BUSY_SHARE or _flows(thread.use)
