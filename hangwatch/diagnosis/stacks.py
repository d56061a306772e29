"""Merges the stacks of all ranks: those that stand alike become one."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from hangwatch.diagnosis.reading import is_blocked, own_frames, place
from hangwatch.diagnosis.suspects import child_name, fate, stuck_children
from hangwatch.model import Process, RankState, Snapshot, Stack, StackGroup
from hangwatch.runtime import words

# What the stack is of, its state, its frames, and whether it is main and notable.
_Entry = tuple[str, str, Stack, bool, bool]


def merge(
    snapshot: Snapshot, waiting: Collection[int], blamed: Collection[int] | None
) -> list[StackGroup]:
    """Without `blamed` there is no verdict: all are looked into, and the rarest come first."""
    alike: dict[object, list[int]] = {}
    for rank in sorted(snapshot.ranks):
        state = snapshot.ranks[rank]
        shared = state.abridged and not state.ending  # Thousands may have one and the same process.
        role = (rank in waiting or state.in_flight, blamed is None or rank in blamed)
        alike.setdefault((id(state.process), role) if shared else rank, []).append(rank)
    groups: dict[_Entry, list[int]] = {}
    for ranks in alike.values():
        first = ranks[0]
        for entry in _entries(
            snapshot.ranks[first], first in waiting, blamed is None or first in blamed
        ):
            groups.setdefault(entry, []).extend(ranks)

    def order(item: tuple[_Entry, list[int]]) -> tuple[int, int]:
        entry, ranks = item
        if blamed is None:
            return not entry[3], len(ranks)
        return ranks[0] not in blamed, not entry[3]

    return [
        StackGroup(_who(ranks, of), state, stack, main, notable)
        for (of, state, stack, main, notable), ranks in sorted(groups.items(), key=order)
    ]


def _entries(state: RankState, waiting: bool, blamed: bool) -> Iterator[_Entry]:
    process = state.process
    stack = process.stack
    if state.ending is not None and (state.beat.dead or place(stack) is None):
        stack = state.ending.stack or stack
    yield "", _rank_state(state, waiting or is_blocked(_in_python(state))), stack, True, True
    for thread in process.threads:
        if not thread.main:
            notable = blamed and place(thread.stack) is not None
            yield f"thread {thread.name}", "", thread.stack, False, notable
    stuck = stuck_children(state) if blamed else []
    for child in state.children:
        name = child_name(child)
        yield name, _process_state(child), own_frames(child), False, child in stuck
        for thread in child.threads:
            if not thread.main:
                yield f"{name}, thread {thread.name}", "", thread.stack, False, False


def _in_python(state: RankState) -> RankState:
    """Without its C frames, which hide the call that it is in."""
    if not state.process.native:
        return state
    threads = [
        replace(thread, stack=tuple(frame for frame in thread.stack if frame.file.endswith(".py")))
        for thread in state.process.threads
    ]
    return replace(state, process=replace(state.process, threads=threads))


def _who(ranks: list[int], of: str) -> str:
    times = f" x{len(ranks)}" if len(ranks) > len(set(ranks)) else ""
    return f"{words.ranks(ranks)} {of}{times}".rstrip()


def _rank_state(state: RankState, waiting: bool) -> str:
    ending = state.ending
    if ending is not None and (state.beat.dead or place(state.process.stack) is None):
        seen = "" if ending.stack else ", last seen here"
        return fate(ending).partition(" at ")[0] + seen
    if waiting and state.process.main is not None and state.process.state != "stopped":
        return "waiting"
    return _process_state(state.process)


def _process_state(process: Process) -> str:
    state = "holds the GIL" if process.holds_gil else process.state.replace("disk", "in the kernel")
    if process.main is None and process.python:
        return f"{state}, last seen here" if process.last_place else f"{state}, no stack"
    return state
