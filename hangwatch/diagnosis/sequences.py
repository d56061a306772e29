"""The ranks' calls, lined up by channel and number."""

from collections.abc import Hashable, Mapping
from functools import cached_property

from msgspec.structs import replace

from hangwatch.model import Call, Channel, Snapshot
from hangwatch.model.findings import CallComparison

# Flight Recorder's name for any other call, such as a batch, need not be the hook's.
_PLAIN_OPS = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter", "barrier"),
)

_MAX_SIDES = 3


class Sequences:
    """An index of a snapshot's calls. It leaves out the ranks whose recording failed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @cached_property
    def _calls(self) -> dict[str, dict[int, dict[int, Call]]]:
        calls: dict[str, dict[int, dict[int, Call]]] = {}
        for rank, state in self._snapshot.ranks.items():
            for call in () if state.beat.broken else state.calls:
                calls.setdefault(call.channel, {}).setdefault(call.seq, {})[rank] = call
        for rows in calls.values():
            for seq, row in rows.items():
                if any(call.recorded for call in row.values()):
                    rows[seq] = comparable(row)
        return calls

    def of(self, channel: Channel) -> list[tuple[int, dict[int, Call]]]:
        """Return each number in order, with the call that each rank made under that number."""
        return sorted(self._calls.get(channel.key, {}).items())

    def at(self, channel: Channel, seq: int) -> dict[int, Call]:
        """Return the call that each rank made under one number."""
        return self._calls.get(channel.key, {}).get(seq, {})

    def compare(
        self, channel: Channel, seq: int, found: list[list[int]], earlier: int
    ) -> CallComparison:
        """Set the largest sides' calls side by side: number `seq`, and `earlier` ones before it."""
        shown = found[:_MAX_SIDES]
        rows = tuple(
            (number, tuple(calls.get(side[0]) for side in shown))
            for number in range(seq - earlier, seq + 1)
            if (calls := self.at(channel, number))
        )
        return CallComparison(channel, seq, tuple(map(tuple, shown)), rows)


def comparable(calls: dict[int, Call]) -> dict[int, Call]:
    """Reduce calls with one number to what is known of all, if Flight Recorder gave some of them.

    It keeps no root or reduce op, and only for plain calls has it the size that the hook sees.
    """
    distinct = {id(call): call for call in calls.values()}
    mixed = len({call.recorded for call in distinct.values()}) > 1
    ops = {call.op for call in distinct.values()}
    if mixed and any(call.recorded and call.op not in _PLAIN_OPS for call in distinct.values()):
        return {rank: call for rank, call in calls.items() if not call.recorded}
    unsized = (call.elements is None and not call.op.endswith("barrier") for call in calls.values())
    vague = mixed and ("reduce_scatter" in ops or any(unsized))
    known = {
        key: replace(call, root=None, reduce_op=None, elements=None if vague else call.elements)
        for key, call in distinct.items()
    }
    return {rank: known[id(call)] for rank, call in calls.items()}


def sides(by_rank: Mapping[int, Hashable]) -> list[list[int]]:
    """Group the ranks by equal values, the largest group first."""
    grouped: dict[Hashable, list[int]] = {}
    for rank, value in sorted(by_rank.items()):
        grouped.setdefault(value, []).append(rank)
    return sorted(grouped.values(), key=len, reverse=True)


def minority(found: list[list[int]]) -> list[int]:
    """Return the ranks of all sides but the largest, or of all sides if none is the largest."""
    tied = len(found) == 1 or len(found[0]) == len(found[1])
    return sorted(rank for side in found[0 if tied else 1 :] for rank in side)
