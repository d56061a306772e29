"""Replays the enqueued calls as NCCL would run them, to find the call that each GPU is stuck in.

On NCCL every rank may have issued every call, and the job still hangs, since a stream runs them in
order. Ranks may use several streams, so the result is never a proof.
"""

from collections import deque
from itertools import groupby

from msgspec.structs import replace

from hangwatch.diagnosis.reading import enqueues, is_finished
from hangwatch.model import Call, Channel, RankState, Snapshot


def has_streams(snapshot: Snapshot) -> bool:
    """Return whether any rank only enqueues its calls."""
    return any(map(enqueues, snapshot.ranks.values()))


def run_streams(snapshot: Snapshot) -> tuple[Snapshot, set[int]]:
    """Return the snapshot with each rank's calls cut off after the one that it is stuck in.

    Also return the ranks that are stuck in a call.
    """
    channels = {
        count.channel.key: count.channel
        for state in snapshot.ranks.values()
        for count in state.beat.counts
        if count.channel.traits.enqueues and not count.distrusted and count.channel.kind != "any"
    }
    queues = {rank: _queue(state, channels) for rank, state in snapshot.ranks.items()}
    _Streams(snapshot, channels, queues).run()
    ranks = {
        rank: _cut(state, [call for batch in list(queues[rank])[1:] for call in batch])
        for rank, state in snapshot.ranks.items()
    }
    return replace(snapshot, ranks=ranks), {rank for rank, queue in queues.items() if queue}


def _queue(state: RankState, channels: dict[str, Channel]) -> deque[list[Call]]:
    """Return the calls that may not have run. Consecutive messages from one line are a batch."""
    calls = [call for call in state.calls if call.channel in channels]
    if state.in_flight is False or state.beat.broken:
        return deque()
    finished = [is_finished(state, call) for call in calls]
    unfinished = finished.index(False) if False in finished else len(calls)
    start = max((i + 1 for i in range(unfinished) if finished[i]), default=0)
    # The oldest step in a journal is incomplete, and a step long past has run.
    recent = state.beat.step - 1 if unfinished == len(calls) else calls[unfinished].step - 1
    open_calls = [c for c, done in zip(calls[start:], finished[start:], strict=True) if not done]
    batches = groupby(
        (call for call in open_calls if call.step >= recent),
        key=lambda c: c.site if channels[c.channel].kind == "pair" else (c.channel, c.seq),
    )
    return deque(list(batch) for _, batch in batches)


class _Streams:
    """One stream for each rank. `run` removes from the queues every call that can finish."""

    def __init__(
        self, snapshot: Snapshot, channels: dict[str, Channel], queues: dict[int, deque[list[Call]]]
    ) -> None:
        self._queues = queues
        self._members = {
            key: [r for r in channel.members if r in queues and not snapshot.ranks[r].beat.broken]
            for key, channel in channels.items()
        }
        # By channel and rank, the number of the last call that its stream has come to.
        self._reached: dict[str, dict[int, int]] = {key: {} for key in channels}
        for rank, state in snapshot.ranks.items():
            for count in state.beat.counts:
                self._reached.get(count.channel.key, {})[rank] = count.issued
            for batch in reversed(queues[rank]):
                for call in reversed(batch):
                    self._reached[call.channel][rank] = call.seq - 1

    def run(self) -> None:
        # By channel and number, how many members are known to have reached the call.
        arrived: dict[tuple[str, int], int] = {}
        blocked: dict[tuple[str, int], set[int]] = {}  # by the channel and the member awaited
        pending = deque(self._queues)
        while pending:
            rank = pending.popleft()
            queue = self._queues[rank]
            while queue:
                for call in queue[0]:
                    if self._reached[call.channel].get(rank, 0) < call.seq:
                        self._reached[call.channel][rank] = call.seq
                        pending += blocked.pop((call.channel, rank), ())
                awaited = next(filter(None, (self._awaited(c, arrived) for c in queue[0])), None)
                if awaited is not None:
                    blocked.setdefault(awaited, set()).add(rank)
                    break
                queue.popleft()

    def _awaited(self, call: Call, arrived: dict[tuple[str, int], int]) -> tuple[str, int] | None:
        members, reached = self._members[call.channel], self._reached[call.channel]
        index = arrived.get((call.channel, call.seq), 0)
        while index < len(members) and reached.get(members[index], 0) >= call.seq:
            index += 1
        arrived[call.channel, call.seq] = index
        return (call.channel, members[index]) if index < len(members) else None


def _cut(state: RankState, queued: list[Call]) -> RankState:
    first = {call.channel: call.seq for call in reversed(queued)}
    counts = [
        replace(count, issued=first.get(count.channel.key, count.issued + 1) - 1)
        for count in state.beat.counts
    ]
    calls = [call for call in state.calls if call.seq < first.get(call.channel, call.seq + 1)]
    return replace(state, beat=replace(state.beat, counts=counts), calls=calls, outstanding={})
