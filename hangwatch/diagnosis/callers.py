"""Reads which of a rank's threads made which call, and shows a rank as one of its threads.

The rules look at a rank's main thread and at its last call. `centred_on` lets them look at any
thread in that way.
"""

import re

from msgspec.structs import replace

from hangwatch.diagnosis.reading import is_blocked
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, RankState, Snapshot, Thread


def has_other_callers(state: RankState) -> bool:
    """Return whether any of the rank's calls was made by another thread than the main one."""
    return any(call.thread is not None for call in state.calls)


def made_by(thread: Thread, call: Call) -> bool:
    """Return whether the thread made the call. One without a name may be any but the main one."""
    return call.thread is None if thread.main else call.thread in (thread.name, "")


def family(name: str | None) -> str | None:
    """Return a thread's name without the numbers, which differ from rank to rank."""
    return name and re.sub(r"\d+", "", name)


def owing_families(snapshot: Snapshot, graph: Graph, rank: int) -> set[str]:
    """Return the families of the rank's background threads for whose calls others wait.

    The thread that made the rank's last call on a channel is taken to make the next one too. Before
    its first call, the waiting ranks show which thread that is.
    """
    found = set()
    for wait in graph.on([rank]):
        calls = (c for r in (rank, wait.waiters[0]) for c in reversed(snapshot.ranks[r].calls))
        last = next((call for call in calls if call.channel == wait.channel.key), None)
        if last is not None and (name := family(last.thread)):
            found.add(name)
    return found


def with_last_call_of(state: RankState, thread: Thread) -> RankState:
    """Return the state with the thread's last call at the end, past those of other threads.

    Calls that are only enqueued keep their order, because the GPU runs them in it.
    """
    calls = state.calls
    index = next((i for i in reversed(range(len(calls))) if made_by(thread, calls[i])), None)
    if index is None or index == len(calls) - 1:
        return state
    queued = {c.channel.key for c in state.beat.counts if c.channel.traits.enqueues}
    later = calls[index + 1 :]
    passed = [call for call in later if call.channel not in queued]
    kept = [call for call in later if call.channel in queued]
    return replace(state, calls=[*calls[:index], *passed, calls[index], *kept])


def centred_on(state: RankState, thread: Thread) -> RankState:
    """Return the state as it would be if this thread were the main one."""
    state, process = with_last_call_of(state, thread), state.process
    if thread.main:
        return state
    threads = [replace(other, main=other is thread) for other in process.threads]
    # What was measured of the main thread says nothing of this one.
    activity = process.state if process.state in ("stopped", "dead") else "sleeping"
    return replace(
        state,
        beat=replace(state.beat, awaits_gpu=False),
        process=replace(process, threads=threads, state=activity, awaited=None),
    )


def without_channels(state: RankState, keys: set[str]) -> RankState:
    """Return the state as it would be if the rank had no call open on these channels."""
    counts = [replace(c, settled=True) if c.channel.key in keys else c for c in state.beat.counts]
    inside = state.blocked_in
    return replace(
        state,
        beat=replace(state.beat, counts=counts),
        outstanding={key: 0 if key in keys else n for key, n in state.outstanding.items()},
        unstarted={key: n for key, n in state.unstarted.items() if key not in keys},
        blocked_in=None if inside and inside[0] in keys else inside,
    )


def channels_of_others(state: RankState, thread: Thread) -> set[str]:
    """Return the channels on which the rank's last call is not this thread's."""
    last = {call.channel: call for call in state.calls}
    return {key for key, call in last.items() if not made_by(thread, call)}


def alone(state: RankState, thread: Thread) -> RankState:
    """Return the state as it would be if only this thread had calls open."""
    return centred_on(without_channels(state, channels_of_others(state, thread)), thread)


def is_in_a_call(state: RankState, thread: Thread) -> bool:
    """Return whether this thread is held up by a call of its own."""
    return is_blocked(alone(state, thread))
