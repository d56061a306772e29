"""The ranks' calls, lined up by channel and number."""

from collections.abc import Hashable, Mapping
from functools import cached_property

from hangwatch.diagnosis.reading import place, signature, where
from hangwatch.model import Call, CallTable, Channel, Snapshot
from hangwatch.runtime import words

_MAX_COLUMNS = 3


class Sequences:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @cached_property
    def _calls(self) -> dict[str, dict[int, dict[int, Call]]]:
        calls: dict[str, dict[int, dict[int, Call]]] = {}
        for rank, state in self._snapshot.ranks.items():
            for call in () if state.beat.broken else state.calls:
                calls.setdefault(call.channel, {}).setdefault(call.seq, {})[rank] = call
        return calls

    def of(self, channel: Channel) -> list[tuple[int, dict[int, Call]]]:
        """Each number in turn, with the call that each rank made as that number."""
        return sorted(self._calls.get(channel.key, {}).items())

    def at(self, channel: Channel, seq: int) -> dict[int, Call]:
        return self._calls.get(channel.key, {}).get(seq, {})


def sides(by_rank: Mapping[int, Hashable]) -> list[list[int]]:
    """The ranks, sorted by what they have, the largest side first."""
    grouped: dict[Hashable, list[int]] = {}
    for rank, value in sorted(by_rank.items()):
        grouped.setdefault(value, []).append(rank)
    return sorted(grouped.values(), key=len, reverse=True)


def minority(found: list[list[int]]) -> list[int]:
    """All sides but the largest; or every side, where none is the largest."""
    tied = len(found) == 1 or len(found[0]) == len(found[1])
    return sorted(rank for side in found[0 if tied else 1 :] for rank in side)


def table(
    title: str,
    sequences: Sequences,
    channel: Channel,
    seq: int,
    found: list[list[int]],
    steps: bool = False,
) -> CallTable:
    """The sides' calls side by side, up to `seq`."""
    shown = found[:_MAX_COLUMNS]
    rows = [
        [f"#{number}", *(_cell(calls.get(side[0]), steps) for side in shown)]
        for number in range(seq - (1 if steps else 2), seq + 1)
        if (calls := sequences.at(channel, number))
    ]
    return CallTable(title, ["call", *map(words.ranks, shown)], rows, marked=len(rows) - 1)


def _cell(call: Call | None, steps: bool) -> str:
    if call is None:
        return "?"
    frame = place(call.site)
    facts = [*([where(frame)] if frame else []), *([f"step {call.step}"] if steps else [])]
    return f"{signature(call)}\t{', '.join(facts)}" if facts else signature(call)
