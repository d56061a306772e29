"""The wait-for graph, from the counts of calls alone.

A rank that has issued more calls on a channel than another member waits for that member. Edges
go through the channel, so the graph grows with the ranks and not with their square.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from hangwatch.diagnosis.reading import call_at
from hangwatch.model import Channel, Count, RankHeartbeat, Snapshot
from hangwatch.model.reasons import PendingCall, WaitChain

_MAX_LISTED = 4


@dataclass(frozen=True, eq=False)
class Wait:
    """The members of a channel that are ahead, waiting for those that are furthest behind."""

    channel: Channel
    seq: int  # the first call that the laggards have not made
    waiters: tuple[int, ...]
    laggards: tuple[int, ...]


def counts_by_channel(beats: Mapping[int, RankHeartbeat]) -> dict[Channel, dict[int, Count]]:
    """Return each channel with its members' counts, by rank."""
    channels: dict[str, Channel] = {}
    counts: dict[str, dict[int, Count]] = {}
    for rank in sorted(beats):
        for count in beats[rank].counts:
            key = count.channel.key
            if key in counts:
                counts[key][rank] = count
            else:
                channels[key], counts[key] = count.channel, {rank: count}
    return {channels[key]: by_rank for key, by_rank in counts.items()}


def issued_by_member(
    channel: Channel,
    counts: Mapping[int, Count],
    beats: Mapping[int, RankHeartbeat],
    absent: Collection[int] = (),
) -> dict[int, int]:
    """Return how many calls each member has issued, leaving out those whose count is unsure.

    `absent` are ranks without a heartbeat that are known never to have joined.
    """
    issued, distrusted = {}, any(count.distrusted for count in counts.values())
    # Past the rendezvous, any other member without a heartbeat may only be unwatched.
    joining = channel.kind == "init" and not any(beat.epoch for beat in beats.values())
    for rank in channel.members:
        beat = beats.get(rank)
        if beat is None:
            known = joining or rank in absent
        elif channel.kind == "init":
            known = beat.epoch < channel.epoch
        else:
            known = not (beat.broken or distrusted) and beat.epoch <= channel.epoch + 1
            if channel.kind == "pair":  # A receive from any source may have taken the message.
                known = known and not any(count.channel.kind == "any" for count in beat.counts)
        if known:
            issued[rank] = counts[rank].issued if rank in counts else 0
    return issued


def _is_level(channel: Channel, counts: Mapping[int, Count]) -> bool:
    """Return whether all members have issued equally many calls, as they usually have."""
    return len({count.issued for count in counts.values()}) == 1 and len(counts) >= channel.size


class Graph:
    """Who waits for whom. `of` has each waiting rank's waits, and `waits` has them all."""

    def __init__(
        self,
        beats: Mapping[int, RankHeartbeat],
        waiting: Collection[int] | None = None,
        absent: Collection[int] = (),
    ) -> None:
        """Only the ranks in `waiting` can be waiters. By default these are the live ones.

        `absent` are ranks that have never joined, and so have issued no call.
        """
        if waiting is None:
            waiting = {rank for rank, beat in beats.items() if not beat.dead}
        self.beats, self.absent = beats, absent
        self.counts = counts_by_channel(beats)
        self.waits: list[Wait] = []
        self.of: dict[int, list[Wait]] = {}
        self._on: dict[int, list[Wait]] = {}
        for channel, counts in self.counts.items():
            if _is_level(channel, counts):
                continue
            issued = issued_by_member(channel, counts, beats, absent)
            least = min(issued.values(), default=0)
            ahead = (rank for rank, count in issued.items() if count > least)
            waiters = tuple(r for r in ahead if r in waiting and not counts[r].settled)
            if waiters:
                laggards = tuple(rank for rank, count in issued.items() if count == least)
                self._add(Wait(channel, least + 1, waiters, laggards))

    def _add(self, wait: Wait) -> None:
        self.waits.append(wait)
        for rank in wait.waiters:
            self.of.setdefault(rank, []).append(wait)
        for rank in wait.laggards:
            self._on.setdefault(rank, []).append(wait)

    def downstream(self, ranks: Iterable[int]) -> set[int]:
        """Return the ranks, and all that they wait for, however indirectly."""
        return self._spread(ranks, forward=True)

    def upstream(self, ranks: Iterable[int]) -> set[int]:
        """Return the ranks, and all that wait for them, however indirectly."""
        return self._spread(ranks, forward=False)

    def _spread(self, ranks: Iterable[int], forward: bool) -> set[int]:
        found, crossed = set(ranks), set()
        pending = list(found)
        while pending:
            for wait in (self.of if forward else self._on).get(pending.pop(), ()):
                if wait not in crossed:
                    crossed.add(wait)
                    new = set(wait.laggards if forward else wait.waiters) - found
                    found |= new
                    pending += new
        return found

    def on(self, ranks: Iterable[int]) -> list[Wait]:
        """Return the waits for any of these ranks."""
        return list(
            dict.fromkeys(wait for rank in sorted(ranks) for wait in self._on.get(rank, ()))
        )

    def roots(self, ranks: Iterable[int]) -> set[int]:
        """Return those of the ranks that are waited for, and do not wait."""
        return {rank for rank in ranks if rank in self._on and rank not in self.of}

    def cycle(self, ranks: Iterable[int]) -> set[int]:
        """Return those of the ranks that wait for each other, and for nobody who can move."""
        core = set(self.of) & set(ranks) - self.upstream(self.roots(self._on))
        while True:
            waits = {wait for rank in core for wait in self.of[rank]}
            awaited = core & {rank for wait in waits for rank in wait.laggards}
            if awaited == core:
                return core
            core = awaited


def pending_call(snapshot: Snapshot, wait: Wait) -> PendingCall:
    """Look up the call of a wait in its waiters' journals."""
    calls = (call_at(snapshot.ranks[rank], wait.channel.key, wait.seq) for rank in wait.waiters)
    first = next(calls)
    known = first or next(filter(None, calls), None)
    op = known.op if known else None
    numbered = wait.channel.kind != "pair" or snapshot.coverage.message_numbers
    return PendingCall(wait.channel, wait.seq, op, first, wait.waiters, wait.laggards, numbered)


def wait_chain(snapshot: Snapshot, graph: Graph, awaited: Collection[int]) -> WaitChain:
    """Return who waits for the `awaited` ranks, however indirectly, and in which calls."""
    direct, upstream = graph.on(awaited), graph.upstream(awaited)
    waiting = frozenset(upstream.difference(awaited))
    widest_first = sorted(direct, key=lambda wait: -len(wait.waiters))
    waits = list(dict.fromkeys((*widest_first, *graph.on(upstream))))
    calls = tuple(pending_call(snapshot, wait) for wait in waits[:_MAX_LISTED])
    in_one_call = len(direct) == 1 and waiting == set(direct[0].waiters)
    return WaitChain(
        len(awaited),
        waiting,
        ended=all(snapshot.ranks[rank].beat.dead for rank in waiting),
        only_call=calls[0] if in_one_call else None,
        calls=calls,
        more=len(waits) - len(calls),
    )
