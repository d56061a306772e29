"""Reads one rank's stack and journal: where it is, and whether it is blocked."""

import re

from hangwatch.agent import frameworks
from hangwatch.model import Call, Frame, RankState, Snapshot, Stack
from hangwatch.model.calls import RENDEZVOUS_OPS
from hangwatch.model.stacks import passes_through
from hangwatch.model.suspects import NumberedCall

_C10D = frameworks.waiting_paths()
_PLUMBING = frameworks.plumbing_paths()
_OPERATORS = "/torch/_ops.py"
# Their waits are for threads and processes, not for other ranks.
_LOCAL_WAITS = (
    "/threading.py",
    "/subprocess.py",
    "/multiprocessing/",
    "/multiprocess/",
    "/asyncio/",
)
_WAIT_CALL = re.compile(r"(?<!\bos)\.wait\(")
_GPU_CALL = re.compile(r"\.(item|cpu|cuda|to|tolist|numpy|nonzero)\(|synchronize\(")


def place(stack: Stack) -> Frame | None:
    """Return the innermost frame of the user's code."""
    return next((frame for frame in reversed(stack) if frame.user), None)


def phase_of(state: RankState) -> str:
    """Return the phase of a rank's fault. A failed rank has since moved on to shutting down."""
    return state.ending.phase if state.ending and state.beat.failed else state.beat.phase


def call_at(state: RankState, channel: str, seq: int) -> Call | None:
    """Return a rank's call with this number, if its journal still holds it."""
    return next((c for c in reversed(state.calls) if (c.channel, c.seq) == (channel, seq)), None)


def is_finished(state: RankState, call: Call) -> bool | None:
    """Return whether a call has finished, by Flight Recorder's status. None is unknown."""
    if state.blocked_in == (call.channel, call.seq):
        return False
    outstanding = state.outstanding.get(call.channel)
    # The recorder does not know yet of a call that blocks while NCCL connects.
    if outstanding == 0 and call.seq == 1 and state.calls[-1] == call and _is_in_c10d(state):
        return not in_last_call(state)
    if outstanding is None:
        return True if state.in_flight is False and call.op in ("send", "recv") else None
    issued = next((c.issued for c in state.beat.counts if c.channel.key == call.channel), 0)
    return call.seq <= issued - outstanding


def oldest_open(state: RankState) -> tuple[str, int] | None:
    """Return the channel and the number of the rank's oldest call that is known to be unfinished.

    The result is None if there is no such call, or if the order of several is unknown.
    """
    firsts = {
        count.channel.key: max(count.issued - outstanding, 0) + 1
        for count in state.beat.counts
        if (outstanding := state.outstanding.get(count.channel.key))
    }
    if state.blocked_in and any(c.channel.key == state.blocked_in[0] for c in state.beat.counts):
        firsts.setdefault(*state.blocked_in)
    if len(firsts) < 2:
        return next(iter(firsts.items()), None)
    if state.oldest_open in firsts:
        return state.oldest_open, firsts[state.oldest_open]
    held = [(c.channel, c.seq) for c in state.calls if firsts.get(c.channel) == c.seq]
    return held[0] if len(held) == len(firsts) else None


class CallFinder:
    """Looks up a call in a rank's journal, or in another member's if the rank was abridged."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._states = snapshot.ranks
        self._borrowed: dict[tuple[str, int], Call | None] = {}

    def find(self, state: RankState, key: str, seq: int) -> NumberedCall:
        """Return call number `seq` on one of the rank's channels."""
        channel = next(count.channel for count in state.beat.counts if count.channel.key == key)
        call = call_at(state, key, seq)
        if call is None and channel.kind == "group":
            if (key, seq) not in self._borrowed:
                members = (self._states[r] for r in channel.members if r in self._states)
                others = (call_at(member, key, seq) for member in members)
                self._borrowed[key, seq] = next(filter(None, others), None)
            call = self._borrowed[key, seq]
        return NumberedCall(channel, seq, call)


def enqueues(state: RankState) -> bool:
    """Return whether the rank uses a backend whose calls return before they have run."""
    return any(count.channel.traits.enqueues for count in state.beat.counts)


def is_unasked(state: RankState) -> bool:
    """Return whether the rank was left out of the request, as most are in a large world."""
    return state.abridged and state.process.source is None and not state.calls


def is_unread(state: RankState) -> bool:
    """Return whether the snapshot lacks a rank's last collective.

    Without the hook on collectives, only the agent can list them, and it may not have done so.
    """
    if state.beat.unread:
        return state.beat.last_call is None
    groups = {count.channel.key for count in state.beat.counts if count.channel.kind == "group"}
    return bool(groups) and not any(call.op not in RENDEZVOUS_OPS for call in state.calls)


def is_blocked(state: RankState) -> bool:
    """Return whether the rank is known to be held up by communication. False may be unknown."""
    if state.process.state in ("stopped", "dead"):
        return False
    if state.in_flight:
        return True
    main = state.process.main
    if main is None or not main.stack:
        return False
    if is_destroying(state) and enqueues(state) and state.in_flight is False:
        return False  # Its calls have finished, and it only waits for its peers to leave too.
    top = main.stack[-1]
    if _is_in_c10d(state) or (top.function == "_create_c10d_store" and not top.user):
        return not top.function.startswith(("_object_to", "_tensor_to"))
    if state.process.state == "running":
        return False
    if _calls_wait(top, main.calling) and not passes_through((top,), *_LOCAL_WAITS):
        return True
    return in_last_call(state)


def may_be_blocked(state: RankState) -> bool:
    """Return whether the rank is blocked, or may wait for a call through its GPU, or died so.

    This keeps a rank from being taken for one that is stuck by itself. It proves nothing.
    """
    if state.process.state == "stopped":
        return False
    may_be_in_call = state.beat.awaits_gpu and state.in_flight is None and enqueues(state)
    return bool(state.in_flight) or may_be_in_call or is_blocked(state)


def reads_from_gpu(state: RankState) -> bool:
    """Return whether the main thread's innermost frame visibly asks its GPU for a result."""
    top = state.process.stack[-1:]
    visible = any(_GPU_CALL.search(frame.code or "") for frame in top)
    return visible or passes_through(top, "/torch/cuda/", "/torch/_tensor_str.py")


def sleeps_in_host_code(state: RankState) -> bool:
    """Return whether the main thread sleeps, and nothing shows a wait for a call or for the GPU."""
    if state.process.state != "sleeping" or state.process.main is None or state.blocked_in:
        return False
    in_torch = passes_through(state.process.stack[-1:], "/torch/") or _is_in_c10d(state)
    return not (state.beat.awaits_gpu or in_torch or reads_from_gpu(state) or in_last_call(state))


def is_destroying(state: RankState) -> bool:
    """Return whether the main thread is inside destroy_process_group."""
    main = state.process.main
    return main is not None and any(f.function == "destroy_process_group" for f in main.stack[-3:])


def _is_in_c10d(state: RankState) -> bool:
    main = state.process.main
    # Functional collectives, which DTensor makes, wait inside an operator.
    callers = [f for f in main.stack[-3:] if not passes_through((f,), _OPERATORS)] if main else []
    return passes_through(tuple(callers[-1:]), *_C10D)


def in_last_call(state: RankState) -> bool:
    """Return whether the main thread is still where it made its last call, as in DDP's backward."""
    main = state.process.main
    if main is None or not _is_at_last_call(state, main.stack):
        return False
    # The line may go on to do something else, such as sleep. A call in progress has frames beneath
    # the user's, unless the user waits for it or calls the backend directly.
    top, op = main.stack[-1], state.calls[-1].op
    direct = op.replace("_", "") in (main.calling or "").replace("_", "")
    return not top.user or direct or _calls_wait(top, main.calling)


def stands_in_last_call(state: RankState) -> bool:
    """Return whether the rank has not returned from its last call, or has ended inside it."""
    ended_there = state.ending is not None and _is_at_last_call(state, state.ending.stack)
    return ended_there or in_last_call(state)


def _calls_wait(frame: Frame, calling: str | None) -> bool:
    """Return whether an innermost frame waits for an asynchronous call, as in `work.wait()`."""
    return calling in (None, "wait") and bool(_WAIT_CALL.search(frame.code or ""))


def _is_at_last_call(state: RankState, frames: Stack) -> bool:
    if not state.calls or not state.calls[-1].site or (state.beat.unread and is_unread(state)):
        return False
    stack = list(frames)
    while stack and passes_through(
        (stack[-1],), *_C10D, *_PLUMBING, "/torch/distributed/rendezvous.py"
    ):
        stack.pop()
    site = state.calls[-1].site
    # A thread without the user's code has the line that started it in its site, and not its stack.
    places = (place(site),) if state.calls[-1].thread is None else (place(site), None)
    return bool(stack) and stack[-1] == site[-1] and place(tuple(stack)) in places
