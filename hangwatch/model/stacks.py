"""What the stacks of a rank and its children show: the libraries they are in, and who is stuck.

Both the diagnosis and the relay need this. In a large job the relay sends a rank's children only
if they are stuck, so the two must agree on what that means.
"""

from hangwatch.model.calls import Stack
from hangwatch.model.ranks import Process, RankState

_WRAPPERS = frozenset(
    (
        *("wrapper", "wrapped", "wrapped_fn", "inner", "decorate_context", "observed"),
        *("_wrapped_call_impl", "_call_impl", "__call__", "__enter__", "__exit__"),
        "auto_init_wrapper",
    )
)
LOADER_FILE = "/torch/utils/data/dataloader.py"
LOADER_WORKER_FILE = "/torch/utils/data/_utils/worker.py"
POOL_PATHS = ("/multiprocessing/", "/multiprocess/", "/concurrent/futures/", "/joblib/")
_WAITS_FOR_CHILDREN = (*POOL_PATHS, "/subprocess.py", "/datasets/utils/py_utils.py")
_WORKER_LOOPS = ("worker", "_process_worker", "_worker_loop")  # of a pool and of a loader
_IDLE = (*POOL_PATHS, LOADER_WORKER_FILE, "/selectors.py", "/threading.py", "/queue.py", "<string>")


def library_frames(stack: Stack) -> Stack:
    """Return the frames beneath the user's innermost one, without decorators and wrappers."""
    start = max((i + 1 for i, frame in enumerate(stack) if frame.user), default=0)
    return tuple(frame for frame in stack[start:] if frame.function not in _WRAPPERS)


def passes_through(stack: Stack, *parts: str) -> bool:
    """Return whether the stack passes through a file whose path contains one of `parts`."""
    return any(part in frame.file for frame in stack for part in parts)


def own_frames(child: Process) -> Stack:
    """Return a worker's stack without the frames that it inherited by fork."""
    stack = child.stack
    starts = (i + 1 for i, f in enumerate(stack) if f.function == "_bootstrap" and not f.user)
    return stack[max(starts, default=0) :]


def stuck_children(state: RankState) -> list[Process]:
    """Return the children that the rank waits for and that are not idle themselves."""
    if joined := _joined_children(state):
        return joined
    beneath = library_frames(state.process.stack)
    awaits = state.process.awaits
    if passes_through(beneath, LOADER_FILE):
        children = [
            c for c in state.children if passes_through(c.stack, LOADER_WORKER_FILE) or not c.stack
        ]
        children = [child for child in children if child.python]
    elif passes_through(beneath, *_WAITS_FOR_CHILDREN) or (
        awaits and awaits.kind in ("child", "pipe")
    ):
        children = [
            child for child in state.children if not passes_through(child.stack, LOADER_WORKER_FILE)
        ]
    else:
        linked = {party.pid for party in state.process.parties if not party.ended}
        children = [child for child in state.children if child.pid in linked]
    return [child for child in children if _is_stuck(child, beneath)]


def _joined_children(state: RankState) -> list[Process]:
    """Return the children for whose end the rank is known to wait, and their stuck descendants."""
    parties = state.process.parties
    joins = (party.wait for party in parties if party.wait and party.wait.on == "end")
    joined = {parties[i].pid for wait in joins for i in wait.parties if i < len(parties)}
    family, found = set(joined), []
    for child in state.children if joined - {None} else ():  # Parents come before their children.
        if child.pid in joined or child.parent in family:
            family.add(child.pid)
            found += [child] if child.pid in joined or _is_stuck(child, ()) else []
    return found


def _is_stuck(child: Process, parent: Stack) -> bool:
    if child.state == "stopped":
        return True
    if not child.python:
        return not passes_through(parent, *_WAITS_FOR_CHILDREN) or passes_through(
            parent, "/subprocess.py"
        )
    frames = own_frames(child)
    if _awaits_orders(frames):
        return False
    return any(frame.user or not passes_through((frame,), *_IDLE) for frame in frames)


def _awaits_orders(frames: Stack) -> bool:
    """Return whether a child that runs the user's own loop of work waits for its next message."""
    call = library_frames(frames)[:1]
    outer = frames[: next((i for i, frame in enumerate(frames) if frame.user), 0)]
    in_job = any(frame.function in _WORKER_LOOPS for frame in outer)
    receives = any(frame.function in ("get", "recv", "recv_bytes") for frame in call)
    return receives and passes_through(call, *POOL_PATHS) and not in_job
