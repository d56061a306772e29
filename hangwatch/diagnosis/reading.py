"""What one rank's stack and journal say of it."""

import re

from hangwatch.agent import frameworks
from hangwatch.model import Call, Frame, Process, RankState, Stack

_C10D = frameworks.waiting_paths()
_PLUMBING = frameworks.plumbing_paths()
# Their waits are for threads and processes, not for other ranks.
_LOCAL_WAITS = (
    "/threading.py",
    "/subprocess.py",
    "/multiprocessing/",
    "/multiprocess/",
    "/asyncio/",
)
_WAIT_CALL = re.compile(r"(?<!\bos)\.wait\(")
_WRAPPERS = frozenset(
    (
        *("wrapper", "wrapped", "wrapped_fn", "inner", "decorate_context", "observed"),
        *("_wrapped_call_impl", "_call_impl", "__call__", "__enter__", "__exit__"),
    )
)
_RENDEZVOUS = ("init_process_group", "new_group")
_DTYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def place(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code."""
    return next((frame for frame in reversed(stack) if frame.user), None)


def library_frames(stack: Stack) -> Stack:
    """The frames beneath the user's innermost, less decorators and other go-betweens."""
    start = max((i + 1 for i, frame in enumerate(stack) if frame.user), default=0)
    return tuple(frame for frame in stack[start:] if frame.function not in _WRAPPERS)


def short_file(frame: Frame) -> str:
    if not frame.user:
        for mark in ("/site-packages/", "/dist-packages/"):
            if mark in frame.file:
                return frame.file.rpartition(mark)[2]
    folder, _, name = frame.file.rpartition("/")
    if name in ("__init__.py", "__main__.py") or "-packages/" in folder:
        return f"{folder.rpartition('/')[2]}/{name}"
    return name


def where(frame: Frame) -> str:
    return short_file(frame) if frame.line is None else f"{short_file(frame)}:{frame.line}"


def passes(stack: Stack, *parts: str) -> bool:
    return any(part in frame.file for frame in stack for part in parts)


def own_frames(child: Process) -> Stack:
    """A worker's stack, less the frames that it inherited by fork."""
    stack = child.stack
    starts = (i + 1 for i, f in enumerate(stack) if f.function == "_bootstrap" and not f.user)
    return stack[max(starts, default=0) :]


def call_at(state: RankState, channel: str, seq: int) -> Call | None:
    return next((c for c in reversed(state.calls) if (c.channel, c.seq) == (channel, seq)), None)


def signature(call: Call) -> str:
    """`all_reduce f32[64] max`, `broadcast i64[1] root 0`."""
    parts = [call.op]
    if call.dtype is not None:
        dtype = re.sub(r"^[a-z]+(?=\d)", lambda kind: _DTYPES.get(kind[0], kind[0]), call.dtype)
        parts.append(dtype if call.elements is None else f"{dtype}[{call.elements}]")
    if call.flaw is not None:
        parts.append(f"({call.flaw})")
    if call.reduce_op not in (None, "sum"):
        parts.append(str(call.reduce_op))
    if call.root is not None:
        parts.append(f"{ {'send': 'to', 'recv': 'from'}.get(call.op, 'root') } {call.root}")
    return " ".join(parts)


def is_finished(state: RankState, call: Call) -> bool | None:
    """By Flight Recorder's status. None is unknown."""
    outstanding = state.outstanding.get(call.channel)
    if outstanding is None:
        return True if state.in_flight is False and call.op in ("send", "recv") else None
    issued = next((c.issued for c in state.beat.counts if c.channel.key == call.channel), 0)
    return call.seq <= issued - outstanding


def is_unasked(state: RankState) -> bool:
    """In a large world, some questions go only to the ranks that matter."""
    return state.abridged and state.process.source is None and not state.calls


def is_unread(state: RankState) -> bool:
    """Without the hook, the collectives of a rank whose agent has not answered are not known."""
    groups = {count.channel.key for count in state.beat.counts if count.channel.kind == "group"}
    return bool(groups) and not any(call.op not in _RENDEZVOUS for call in state.calls)


def is_blocked(state: RankState) -> bool:
    """Whether the rank is known to be held up by communication. False is also 'unknown'."""
    if state.process.state in ("stopped", "dead"):
        return False
    if state.in_flight:
        return True
    main = state.process.main
    if main is None or not main.stack:
        return False
    top = main.stack[-1]
    if passes((top,), *_C10D) or (top.function == "_create_c10d_store" and not top.user):
        return not top.function.startswith(("_object_to", "_tensor_to"))
    if state.process.state == "running":
        return False
    if _WAIT_CALL.search(top.code or "") and not passes((top,), *_LOCAL_WAITS):
        return True
    return in_last_call(state)


def in_last_call(state: RankState) -> bool:
    """Whether the main thread still stands where it made its last call, as in DDP's backward."""
    main = state.process.main
    if main is None or not state.calls or not state.calls[-1].site:
        return False
    stack = list(main.stack)
    while stack and passes((stack[-1],), *_C10D, *_PLUMBING, "/torch/distributed/rendezvous.py"):
        stack.pop()
    site = state.calls[-1].site
    return bool(stack) and stack[-1] == site[-1] and place(tuple(stack)) == place(site)
