"""Tells the ranks that never joined the job from those that only run without an agent.

On gloo, the others cannot leave init_process_group without them. On NCCL they can, and then block
in their first call, or in making a gloo group. A rank that has never reported has still taken part
if a call that needs it has returned.
"""

from collections.abc import Iterator

from hangwatch.diagnosis.reading import stands_in_last_call
from hangwatch.model import Channel, RankState, Snapshot


def never_joined(snapshot: Snapshot) -> frozenset[int]:
    """Return the unheard ranks that others wait to meet, and that nobody has met."""
    if snapshot.coverage.missing_rank != "unheard" or len(snapshot.ranks) >= snapshot.size:
        return frozenset()
    awaited: set[Channel] = set()
    met: set[Channel] = set()
    for state in snapshot.ranks.values():
        for channel, has_met in _meetings(state):
            (met if has_met else awaited).add(channel)
    known = _members(met).union(snapshot.ranks, snapshot.unanswered, snapshot.lost_ranks)
    return frozenset(_members(awaited) - known)


def _members(channels: set[Channel]) -> set[int]:
    return {rank for channel in channels for rank in channel.members}


def _meetings(state: RankState) -> Iterator[tuple[Channel, bool]]:
    """Yield each channel for which it is known whether the rank has met the other members."""
    beat, waits_in = state.beat, _host_waits_in(state)
    for count in beat.counts:
        channel = count.channel
        if channel.kind == "init" and beat.epoch == 0:
            yield channel, False
        elif channel.kind == "setup" and count.issued and not count.settled:
            yield channel, False  # One that has returned shows nothing, since NCCL's are lazy.
        elif channel.kind in ("group", "pair") and count.issued:
            if count.issued > 1 or not channel.traits.connects_lazily:
                yield channel, True
            elif channel.key in waits_in:
                yield channel, False
            elif state.process.main is not None or state.outstanding.get(channel.key) == 0:
                yield channel, True


def _host_waits_in(state: RankState) -> set[str]:
    """Return the channels of the call, or the batch of messages, that has not returned."""
    found = {state.blocked_in[0]} if state.blocked_in else set()
    if state.calls and (found or stands_in_last_call(state)):
        last = state.calls[-1]
        found.add(last.channel)
        if last.op in ("send", "recv"):
            found.update(call.channel for call in state.calls if call.site == last.site)
    return found
