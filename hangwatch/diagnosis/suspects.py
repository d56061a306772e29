"""Describes a process as a suspect: its place, what it is doing there, and its stuck children."""

import signal
from collections.abc import Iterable

from hangwatch.diagnosis.reading import (
    library_frames,
    own_frames,
    passes,
    place,
    signature,
    where,
)
from hangwatch.model import Call, Ending, Error, Process, RankState, Snapshot, Stack, Suspect
from hangwatch.runtime import words

_LOADER = "/torch/utils/data/dataloader.py"
_LOADER_WORKER = "/torch/utils/data/_utils/worker.py"
_POOLS = ("/multiprocessing/", "/multiprocess/", "/concurrent/futures/", "/joblib/")
_WAITS_FOR_CHILDREN = (*_POOLS, "/subprocess.py", "/datasets/utils/py_utils.py")
_IDLE = (*_POOLS, _LOADER_WORKER, "/selectors.py", "/threading.py", "/queue.py", "<string>")


def at(state: RankState, stack: Stack, verb: str, details: list[str]) -> Suspect:
    frame = place(stack)
    return Suspect(
        rank=state.beat.rank,
        host=state.beat.host or None,
        pid=state.beat.pid or None,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        function=frame.function if frame else None,
        code=frame.code if frame else None,
        verb=verb,
        details=details,
    )


def _library_call(stack: Stack) -> list[str]:
    frames = library_frames(stack)
    ends = dict.fromkeys((*frames[:1], *frames[-1:]))
    return ["in " + " > ".join(f"{f.function} ({where(f)})" for f in ends)] if frames else []


def _raised(error: Error) -> str:
    frame = place(error.stack)
    return f"{error.text} (raised at {where(frame)})" if frame else error.text


def _circumstances(state: RankState) -> list[str]:
    found = []
    main = state.process.main
    if main is not None and main.handling is not None:
        found.append(f"while handling {_raised(main.handling)}")
    if state.thread_error is not None and state.thread_error[0] != "MainThread":
        found.append(f"its thread {state.thread_error[0]} died of {_raised(state.thread_error[1])}")
    return found


def waits_for_workers(process: Process) -> bool:
    """The pipe or socket that it reads is then only the library's way to reach them."""
    return passes(library_frames(process.stack), _LOADER) and passes(process.stack[-3:], *_POOLS)


def _condition(process: Process) -> list[str]:
    found = []
    if process.state == "stopped":
        found.append("stopped by a signal or a debugger")
    elif process.state == "disk":
        found.append("in an uninterruptible wait for a disk, a mount or a driver")
    if process.holds_gil:
        found.append("holding the GIL")
    if waits_for_workers(process):
        found.append("waiting for its loader workers")
    elif process.awaits is not None:
        found.append(f"waiting for {process.awaits.text}")
    elif process.state == "running":
        found.append("busy on the CPU")
    return found


def _stuck_stack(state: RankState) -> Stack:
    """The main thread's, unless that is only waiting at exit for another thread to end."""
    stack = state.process.stack
    if place(stack) is None:
        for thread in sorted(state.process.threads, key=lambda thread: bool(thread.daemon)):
            if place(thread.stack) is not None:
                return thread.stack
    return stack


def stuck(state: RankState) -> list[Suspect]:
    """The rank, then each child that it waits for and that is stuck."""
    process, stack = state.process, _stuck_stack(state)
    if not process.python:  # A dump holds only its calls.
        last = state.calls[-1:]
        return [at(state, last[0].site if last else (), "made its last call at", [])]
    details = [*_library_call(stack), *_condition(process), *_circumstances(state)]
    if stack is not process.stack:
        details.insert(0, "in a thread that keeps the process from ending")
    else:
        details += _awaited_threads(process)
    found = [at(state, stack, "is at" if process.main else "was last seen at", details)]
    for child in stuck_children(state):
        frames = own_frames(child)
        verb = "is at" if child.main else "was last seen at"
        suspect = at(state, frames, verb, [*_library_call(frames), *_condition(child)])
        suspect.pid, suspect.process = child.pid, child_name(child)
        found.append(suspect)
    return found


def of_ranks(snapshot: Snapshot, ranks: Iterable[int]) -> list[Suspect]:
    """Stuck ranks, and those of which nothing was heard."""
    found = []
    for rank in sorted(ranks):
        state = snapshot.ranks.get(rank)
        host = snapshot.homes.get(rank)
        unheard = Suspect(rank=rank, host=host, verb="has not been heard from")
        found += stuck(state) if state else [unheard]
    return found


def _awaited_threads(process: Process) -> list[str]:
    """Where the main thread waits on a queue, a future or a join, the cause is in another."""
    if not passes(process.stack[-1:], "/threading.py"):
        return []
    others = [(t.name, place(t.stack)) for t in process.threads if not t.main]
    return [f"its thread {name} is at {where(frame)}" for name, frame in others if frame][:3]


def child_name(child: Process) -> str:
    if passes(own_frames(child), _LOADER_WORKER):
        return "loader worker"
    return "worker" if passes(child.stack, *_POOLS) else f"child {child.name}"


def stuck_children(state: RankState) -> list[Process]:
    beneath = library_frames(state.process.stack)
    awaits = state.process.awaits
    if passes(beneath, _LOADER):
        children = [c for c in state.children if passes(c.stack, _LOADER_WORKER) or not c.stack]
        children = [child for child in children if child.python]
    elif passes(beneath, *_WAITS_FOR_CHILDREN) or (awaits and awaits.kind in ("child", "pipe")):
        children = [child for child in state.children if not passes(child.stack, _LOADER_WORKER)]
    else:
        children = []
    return [child for child in children if _is_stuck(child, beneath)]


def _is_stuck(child: Process, parent: Stack) -> bool:
    if child.state == "stopped":
        return True
    if not child.python:
        return not passes(parent, *_WAITS_FOR_CHILDREN) or passes(parent, "/subprocess.py")
    return any(frame.user or not passes((frame,), *_IDLE) for frame in own_frames(child))


def activity(state: RankState) -> str:
    """What follows `is stuck` in a headline."""
    process = state.process
    frame = place(_stuck_stack(state))
    parts = [f"at {where(frame)}"] if frame else []
    awaits = [p.awaits for p in (*stuck_children(state), process) if p.awaits]
    named = [a for a in awaits if a.kind in ("lock", "build", "stdin")]
    if process.state == "stopped":
        parts.append("stopped")
    elif process.holds_gil:
        parts.append("holding the GIL")
    elif named:
        parts.append(f"waiting for {named[0].text.partition(' (')[0].partition(', held')[0]}")
    elif passes(process.stack, _LOADER):
        parts.append("reading a batch")
    return ", ".join(parts)


def calling(state: RankState, call: Call) -> Suspect:
    """A rank, at the place where it made a call."""
    via = f", from {call.site[-1].function} ({where(call.site[-1])})" if call.site[1:] else ""
    site = call.site if place(call.site) else state.process.stack
    plain = not via and call.dtype is None and bool(call.site)  # Its source line says it all.
    details = [*([] if plain else [f"called {signature(call)}{via}"]), *_circumstances(state)]
    return at(
        state, site, "is at" if place(site) == place(state.process.stack) else "was at", details
    )


def ended(state: RankState, ending: Ending) -> Suspect:
    """A rank, at the place where it crashed or left."""
    details = [_raised(ending.error)] if ending.error and ending.how != "exception" else []
    if ending.how == "exception" and ending.error is not None:
        suspect = at(state, ending.stack, "raised at", [ending.error.text])
    elif ending.how in ("signal", "unknown"):
        verb = "died at" if ending.stack else "was last seen at"
        stack = ending.stack or state.process.last_place
        suspect = at(state, stack, verb, _library_call(stack))
    else:
        suspect = at(state, ending.stack, "left at", [f"after {text}" for text in details])
    if not state.beat.dead:
        keepers = [t for t in state.process.threads if not t.main and t.daemon is False]
        by = f", kept by its thread {keepers[0].name}, which is no daemon" if keepers else ""
        suspect.details.append(f"its process still lives{by}")
    return suspect


def fate(ending: Ending) -> str:
    """What follows `rank 2` in a headline."""
    frame = place(ending.stack)
    there = f" at {where(frame)}" if frame else ""
    if ending.how == "exception" and ending.error is not None:
        return f"raised {ending.error.text.partition(':')[0]}{there}"
    if ending.how == "signal" and ending.signal is not None:
        return f"died of {words.signal_name(ending.signal)}{there}"
    if ending.how == "unknown":
        return "died" if ending.status is None else f"exited with status {ending.status}"
    ordinary = ending.signal in (None, signal.SIGTERM)  # from the launcher, for a peer's sake
    after = "" if ordinary else f", then died of {words.signal_name(ending.signal or 0)}"
    if ending.how == "return":
        status = f" with status {ending.status}" if ending.status else ""
        return f"left its script{status}{after}"
    return f"called {ending.how}({ending.status or 0}){there}{after}"
