"""Words the merged stacks: whose each one is, and what its owner is doing."""

from collections.abc import Iterable

from hangwatch.model import StackGroup, from_runs
from hangwatch.model.findings import MergedStack, StackOwner
from hangwatch.model.gaps import Gap
from hangwatch.model.incident import NamedRanks
from hangwatch.model.status import Dump
from hangwatch.model.suspects import Fate
from hangwatch.report.wording.gaps import describe_gaps
from hangwatch.report.wording.phrases import ended, process_name, ray_title
from hangwatch.runtime import words

_STATES = {"gil": "holds the GIL", "disk": "in the kernel"}  # The others are shown as they are.
_STACKS = {"current": "", "last seen": ", last seen here", "missing": ", no stack"}


def describe_dump(
    size: int, stacks: Iterable[MergedStack], gaps: Iterable[Gap], ray_processes: int = 0
) -> Dump:
    """Return the answer to `hangwatch dump` for one world, from `diagnosis.merged_stacks`."""
    return Dump(size, describe_stacks(stacks), describe_gaps(gaps), ray_processes)


def describe_stacks(stacks: Iterable[MergedStack]) -> list[StackGroup]:
    """Return the merged stacks as an incident or a dump shows them."""
    return [
        StackGroup(
            _who(merged),
            _state(merged.owner),
            merged.stack,
            main=merged.owner.role == "rank" and merged.owner.thread is None,
            notable=merged.notable,
            ranks=NamedRanks(merged.ranks),
        )
        for merged in stacks
    ]


def _who(merged: MergedStack) -> str:
    owner = merged.owner
    parts = [] if owner.role == "rank" else [process_name(owner.role, owner.name)]
    parts += [] if owner.thread is None else [f"thread {owner.thread}"]
    times = f" x{merged.repeats}" if merged.repeats else ""
    if owner.ray is not None:
        ranks = [f"({words.ranks(from_runs(merged.ranks))})"] if merged.ranks else []
        return ", ".join((" ".join((ray_title(owner.ray), *ranks)), *parts)) + times
    return f"{words.ranks(from_runs(merged.ranks))} {', '.join(parts)}{times}".rstrip()


def _state(owner: StackOwner) -> str:
    state = owner.state
    if state is None:
        return ""
    text = ended(state) if isinstance(state, Fate) else _STATES.get(state, state)
    return text + _STACKS[owner.stack]
