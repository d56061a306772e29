"""Works out how far each GPU has come in its calls, and at which GPUs the waits end.

When a GPU is stuck, its host goes on issuing calls, so the counts show nothing. But the recorder
tells which calls have finished, start events tell which ones a GPU has reached, and a GPU cannot
have reached a call that is queued behind an unfinished one. What none of these tells is left
open, so that the stuck GPU is always among the ends of the waits.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.diagnosis.reading import oldest_open
from hangwatch.diagnosis.waits import Graph, counts_by_channel, issued_by_member, wait_chain
from hangwatch.model import Channel, RankState, Snapshot
from hangwatch.model.reasons import WaitChain


class Position(NamedTuple):
    """How far one GPU has come on one channel, in the numbers of the calls."""

    finished: int  # It has finished at least this many,
    reached: int  # has reached at least this many,
    limit: int  # and has reached at most this many.


_UNUSED = Position(0, 0, 0)
_UNKNOWN = Position(0, 0, 2**64)  # beyond any count


class Streams:
    """The positions of all GPUs of a snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, beats = snapshot, snapshot.beats
        self._of = {rank: _positions(state) for rank, state in snapshot.ranks.items()}
        self._members: dict[str, dict[int, Position]] = {}
        for channel, counts in counts_by_channel(beats).items():
            if _is_queued(channel):
                key, trusted = channel.key, issued_by_member(channel, counts, beats)
                self._members[key] = {
                    rank: self._of[rank].get(key, _UNUSED) if rank in trusted else _UNKNOWN
                    for rank in channel.members
                }
        self._lowest_limit = {
            key: min((position.limit for position in members.values()), default=0)
            for key, members in self._members.items()
        }

    @property
    def are_used(self) -> bool:
        """Whether any rank has enqueued a call."""
        return bool(self._members)

    def ends(self, ranks: Iterable[int]) -> set[int]:
        """Follow every possible wait of these ranks, and return the ranks where they may end."""
        found, followed = set(ranks), set()
        pending = list(found)
        while pending:
            for key, position in self._entered(pending.pop()).items():
                if (key, position.limit) not in followed:
                    followed.add((key, position.limit))
                    members = self._members[key].items()
                    new = {rank for rank, at in members if at.reached < position.limit} - found
                    found |= new
                    pending += new
        return {rank for rank in found if not self._waits_for_a_peer(rank)}

    def is_between_calls(self, rank: int) -> bool:
        """Return whether the rank's GPU is known to be in none of its calls."""
        return bool(self._of.get(rank)) and not self._entered(rank)

    def is_inside_a_call(self, rank: int) -> bool:
        """Return whether the rank's GPU is known to have started a call, and not finished it."""
        return any(at.reached > at.finished for at in self._entered(rank).values())

    def finishers(self, key: str, seq: int) -> set[int]:
        """Return the members of a channel that are known to have finished this call."""
        return {rank for rank, at in self._members.get(key, {}).items() if at.finished >= seq}

    @cached_property
    def graph(self) -> Graph:
        """The wait-for graph by the calls that the GPUs can have reached, dead ranks included."""
        beats = self._snapshot.beats
        for rank, positions in self._of.items():
            counts = [
                replace(count, issued=at.limit)
                if (at := positions.get(count.channel.key))
                else count
                for count in beats[rank].counts
            ]
            beats[rank] = replace(beats[rank], counts=counts)
        return Graph(beats, waiting=beats.keys())

    def _entered(self, rank: int) -> dict[str, Position]:
        """Return the rank's positions on the channels on which its GPU may be inside a call."""
        possible = {key: at for key, at in self._of.get(rank, {}).items() if at.limit > at.finished}
        return {key: at for key, at in possible.items() if at.reached > at.finished} or possible

    def _waits_for_a_peer(self, rank: int) -> bool:
        """Return whether each call that the GPU may be in lacks a member for certain."""
        entered = self._entered(rank).items()
        return bool(entered) and all(self._lowest_limit[key] <= at.finished for key, at in entered)


def chain_through_queues(snapshot: Snapshot, graph: Graph, awaited: Collection[int]) -> WaitChain:
    """Return who waits for the `awaited` ranks, by the counts or only by the GPUs' queues.

    A rank is held up too if its peer has issued their call, but behind one that cannot finish.
    """
    chain = wait_chain(snapshot, graph, awaited)
    known = chain.ranks.union(awaited)
    held = {r for r, state in snapshot.ranks.items() if r not in known and state.in_flight}
    if chain.ranks and held and (held := held & Streams(snapshot).graph.upstream(known)):
        return replace(chain, ranks=chain.ranks | held, only_call=None)
    return chain


def _is_queued(channel: Channel) -> bool:
    return channel.traits.enqueues and channel.kind != "any"


def _positions(state: RankState) -> dict[str, Position]:
    """Return a rank's position on each channel, by the recorder's counts and its calls' order."""
    found = {}
    for count in state.beat.counts:
        if _is_queued(count.channel):
            key, issued = count.channel.key, count.issued
            outstanding = 0 if count.settled else state.outstanding.get(key)
            finished = 0 if outstanding is None else issued - outstanding
            if key in state.unstarted:
                reached = max(finished, issued - state.unstarted[key])
                found[key] = Position(finished, reached, reached)
            else:
                found[key] = Position(finished, finished, issued)
    if found and not state.beat.broken:
        _apply_order(state, found)
    return found


def _apply_order(state: RankState, positions: dict[str, Position]) -> None:
    """Narrow the positions, given that a GPU runs its calls in the order of their issue."""
    oldest = oldest_open(state)
    calls = [] if state.abridged else [call for call in state.calls if call.channel in positions]
    index = next((i for i, c in enumerate(calls) if (c.channel, c.seq) == oldest), len(calls))
    if index < len(calls):
        # Consecutive messages from one line may be a batch, which the GPU reaches all at once.
        head, later = calls[index], calls[index + 1 :]
        if head.op in ("send", "recv"):
            batch = takewhile(lambda c: c.op in ("send", "recv") and c.site == head.site, later)
            later = later[len(list(batch)) :]
        limits = {call.channel: call.seq - 1 for call in reversed(later)}
    else:
        behind = (key for key in positions if oldest and key != oldest[0])
        limits = {key: positions[key].finished for key in behind if state.outstanding.get(key)}
        calls = [] if oldest or state.in_flight else calls
    for key, limit in limits.items():
        at = positions[key]
        positions[key] = at._replace(limit=max(at.reached, min(at.limit, limit)))

    # A call of which the recorder tells nothing has finished once the GPU has reached a later one.
    reached = [i for i, c in enumerate(calls[: index + 1]) if c.seq <= positions[c.channel].reached]
    if reached:
        remaining = {call.channel: call.seq - 1 for call in reversed(calls[reached[-1] :])}
        for key, at in positions.items():
            if state.outstanding.get(key) is None:
                finished = max(at.finished, remaining.get(key, at.limit))
                positions[key] = Position(finished, max(at.reached, finished), at.limit)
