"""What each rank is doing: working, waiting for others, or stuck by itself. Pure."""

import re
from typing import Literal, NamedTuple

from hangwatch.agent import frameworks
from hangwatch.diagnosis.reading import is_blocked, library_frames, passes
from hangwatch.diagnosis.suspects import stuck_children
from hangwatch.model import RankState, Stack
from hangwatch.sources.attach import motion
from hangwatch.sources.attach.seen import Seen

_COMMUNICATION = frameworks.attach_communication_paths()
_NO_COMMUNICATION = ("/torch/distributed/checkpoint/", "/torch/distributed/elastic/")
_C10D = frameworks.attach_call_paths()
# What lies between a functional collective and the C++ that waits for it.
_DISPATCH = ("/torch/_", "/torch/utils/_", "/torch/autograd/function.py")
_WAITING_LINE = re.compile(r"[sS]tore\w*\.(get|wait)\(|TCPStore\(|\.wait_tensor\b")
_GPU_CALL = re.compile(r"\.(item|cpu|cuda|to|tolist|numpy|nonzero)\(|synchronize\(")


class Stand(NamedTuple):
    # `calls`: is in a call that needs other ranks. `gpu`: waits for its GPU, which may be in one.
    kind: Literal["moves", "calls", "gpu", "left", "polls", "stuck", "busy", "idle"]
    call: str = ""


def of_rank(seen: Seen, state: RankState) -> Stand:
    process, trace = state.process, seen.traces[state.process.pid]
    own = motion.of_process(trace)
    if own == "stopped":
        return Stand("stuck")
    if own == "moves" or (own != "gil" and _children_work(seen, state)):
        return Stand("moves")
    if process.main is None:
        return _without_stack(seen, state)
    stack = process.stack
    if state.beat.left:
        return Stand("left")
    on_gpu = bool(_GPU_CALL.search(stack[-1].code or "")) or passes(stack[-1:], "/torch/cuda/")
    if own == "gil":
        by_main = getattr(motion.hog(trace), "main", False)
        launching = on_gpu or passes(stack[-1:], "/triton/", "/torch/")
        return Stand("gpu" if trace.uses_gpu and by_main and launching else "stuck")
    backward = passes(stack[-1:], "/torch/autograd/")
    if backward and _hook_is_stuck(state):
        return Stand("stuck")
    if _communicates(state):
        return Stand("calls", _call_name(stack))
    # The CPU of a rank that waits for its GPU spins, at whichever line needs a result or room.
    if trace.uses_gpu and (on_gpu or backward or own == "spins"):
        return Stand("gpu")
    if backward and own != "spins" and seen.snapshot.size > 1:
        return Stand("calls", "backward")
    return Stand("polls" if own == "polls" else "stuck")


def _children_work(seen: Seen, state: RankState) -> bool:
    """Only those that it waits for: a loader's workers go on for a while beside a stuck rank."""
    awaits = state.process.awaits
    runs = passes(state.process.stack[-2:], "/subprocess.py") or (awaits and awaits.kind == "child")
    if state.process.main is None or runs:
        awaited = state.children
    elif motion.of_process(seen.traces[state.process.pid]) == "polls":
        awaited = [child for child in state.children if motion.is_busy(seen.traces[child.pid])]
    else:
        awaited = stuck_children(state)
    for child in awaited:
        moved = motion.of_process(seen.traces[child.pid])
        if moved == "moves" or (moved == "unknown" and state.process.main is not None):
            return True
    return False


def _without_stack(seen: Seen, state: RankState) -> Stand:
    family = (state.process, *state.children)
    if any(motion.is_busy(seen.traces[process.pid]) for process in family):
        return Stand("busy")
    held = any(p.awaited is not None or p.state in ("stopped", "disk") for p in family)
    return Stand("stuck" if held else "idle")


def _hook_is_stuck(state: RankState) -> bool:
    """On a GPU, backward runs in threads of torch's, where it may come to the user's code."""
    return any(
        thread.stack[0].function in ("apply", "backward")
        and thread.stack[-1].user
        and "sleep(" in (thread.stack[-1].code or "")
        for thread in state.process.threads
        if not thread.main and thread.stack
    )


def _communicates(state: RankState) -> bool:
    stack = state.process.stack
    top = next(((f,) for f in stack[::-1] if f.user or not passes((f,), *_DISPATCH)), ())
    if is_blocked(state) or any(_WAITING_LINE.search(frame.code or "") for frame in top):
        return True
    return passes(top, *_COMMUNICATION) and not passes(top, *_NO_COMMUNICATION)


def _call_name(stack: Stack) -> str:
    frames = library_frames(stack)
    public = [frame for frame in frames if not frame.function.startswith("_")]
    named = [frame for frame in public if passes((frame,), *_C10D)] or public or frames
    return named[0].function if named else "communication"
