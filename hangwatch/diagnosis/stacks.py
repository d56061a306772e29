"""Merges the stacks of all ranks, so that each distinct stack is shown once."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from hangwatch.diagnosis.callers import has_other_callers, is_in_a_call
from hangwatch.diagnosis.endings import fate
from hangwatch.diagnosis.processes import child_role
from hangwatch.diagnosis.reading import is_blocked, place
from hangwatch.model import Process, RankState, Snapshot, Stack, as_runs
from hangwatch.model.findings import MergedStack, StackOwner
from hangwatch.model.stacks import own_frames, stuck_children
from hangwatch.model.suspects import RayName

_Entry = tuple[StackOwner, Stack, bool]  # The last item says whether the stack is notable.


def merge(
    snapshot: Snapshot, waiting: Collection[int], blamed: Collection[int] | None
) -> tuple[MergedStack, ...]:
    """Return the distinct stacks, those of the `blamed` ranks first.

    Without `blamed` there is no verdict. Then the threads and children of all ranks are examined,
    and the rarest stacks come first.
    """
    alike: dict[object, list[int]] = {}
    for rank in sorted(snapshot.ranks):
        state = snapshot.ranks[rank]
        # Thousands of abridged ranks can share one Process object, which is then read only once.
        shared = state.abridged and not state.ending
        role = (rank in waiting or state.in_flight, blamed is None or rank in blamed)
        alike.setdefault((id(state.process), role) if shared else rank, []).append(rank)
    groups: dict[_Entry, list[int]] = {}
    for ranks in alike.values():
        first = ranks[0]
        is_blamed = blamed is None or first in blamed
        for entry in _entries(snapshot.ranks[first], first in waiting, is_blamed):
            groups.setdefault(entry, []).extend(ranks)

    def order(item: tuple[_Entry, list[int]]) -> tuple[int, int]:
        (owner, _, _), ranks = item
        is_main = owner.role == "rank" and owner.thread is None
        if blamed is None:
            return not is_main, len(ranks)
        return ranks[0] not in blamed, not is_main

    return tuple(
        MergedStack(as_runs(ranks), len(ranks) if len(ranks) > len(set(ranks)) else None, *entry)
        for entry, ranks in sorted(groups.items(), key=order)
    )


def merge_by_name(
    blamed: Collection[RankState], others: Collection[RankState]
) -> tuple[MergedStack, ...]:
    """Return the distinct stacks of a Ray job's processes, those of the `blamed` first.

    Without any `blamed` there is no verdict, and the threads and children of all are examined.
    """
    groups: dict[_Entry, list[RankState]] = {}
    for states, in_full in ((blamed, True), (others, not blamed)):
        for state in states:
            ray = state.beat.ray
            name = replace(RayName.of(state.beat), rank=None)
            waiting = ray is not None and bool(ray.tasks and ray.tasks[0].awaits)
            entries = list(_entries(state, waiting, in_full))
            if ray and ray.is_worker and not (ray.busy or ray.tasks or ray.raised or state.ending):
                entries[0] = (StackOwner(state="idle"), entries[0][1], True)
            entries += [
                (StackOwner(thread=f"for {task.name}"), stack, True)
                for task in (ray.tasks if ray else ())
                if (stack := state.task_stacks.get(task.id))
            ]
            for owner, stack, notable in entries:
                groups.setdefault((replace(owner, ray=name), stack, notable), []).append(state)
    return tuple(
        MergedStack(
            as_runs(state.beat.rank for state in alike if state.beat.has_rank),
            len(alike) if alike[1:] else None,
            *entry,
        )
        for entry, alike in groups.items()
    )


def _entries(state: RankState, waiting: bool, blamed: bool) -> Iterator[_Entry]:
    process = state.process
    yield _main_entry(state, waiting)
    several = has_other_callers(state)
    for thread in process.threads:
        if not thread.main:
            notable = (blamed and place(thread.stack) is not None) or (
                several and is_in_a_call(state, thread)
            )
            yield StackOwner(thread=thread.name), thread.stack, notable
    stuck = stuck_children(state) if blamed else []
    for child in state.children:
        role, name = child_role(child)
        yield replace(_owner(child), role=role, name=name), own_frames(child), child in stuck
        for thread in child.threads:
            if not thread.main:
                yield StackOwner(role, name, thread.name), thread.stack, False


def _main_entry(state: RankState, waiting: bool) -> _Entry:
    process, ending = state.process, state.ending
    if ending is not None and (state.beat.dead or place(process.stack) is None):
        # The stack shows the place, so the state leaves it out, along with what came after it.
        how = fate(ending)
        how = replace(how, at=None, signal=None if how.at and how.how == "called" else how.signal)
        owner = StackOwner(state=how, stack="current" if ending.stack else "last seen")
        return owner, ending.stack or process.stack, True
    waiting = waiting or is_blocked(_without_c_frames(state))
    if waiting and process.main is not None and process.state != "stopped":
        return StackOwner(state="waiting"), process.stack, True
    return _owner(process), process.stack, True


def _owner(process: Process) -> StackOwner:
    owner = StackOwner(state="gil" if process.holds_gil else process.state)
    if process.main is None and process.python:
        return replace(owner, stack="last seen" if process.last_place else "missing")
    return owner


def _without_c_frames(state: RankState) -> RankState:
    """Remove the C frames, which would hide the Python call that a rank is blocked in."""
    if not state.process.native:
        return state
    threads = [
        replace(thread, stack=tuple(frame for frame in thread.stack if frame.file.endswith(".py")))
        for thread in state.process.threads
    ]
    return replace(state, process=replace(state.process, threads=threads))
