"""Explains the GPUs that, by the start events, have not reached a call which their hosts issued."""

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.reading import CallFinder, oldest_open, place
from hangwatch.diagnosis.streams import Streams
from hangwatch.diagnosis.waits import wait_chain
from hangwatch.model import RankState, Snapshot, Stack, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import GpuStuck
from hangwatch.model.suspects import GpuBetween, NumberedCall, Suspect


def explain(snapshot: Snapshot, streams: Streams, ranks: set[int]) -> Finding:
    """Return the finding for ranks whose GPUs stand between two calls."""
    states, finder = [snapshot.ranks[rank] for rank in sorted(ranks)], CallFinder(snapshot)
    places = [_between(state, finder) for state in states]
    waits = wait_chain(snapshot, streams.graph, ranks)
    after = places[0].after if len({one.after for one in places}) == 1 else None
    uncounted = any(state.replays or state.direct_calls for state in states)
    return Finding(
        "lagging_rank" if waits.ranks else "all_stalled",
        GpuStuck(tuple(sorted(ranks)), after, waits, all(state.beat.dead for state in states)),
        tuple(map(_suspect, states, places)),
        waiting=waits.ranks,
        gaps=(gaps.WhichKernel(), *([gaps.UncountedCall()] if uncounted else [])),
    )


def _between(state: RankState, finder: CallFinder) -> GpuBetween:
    """Return the last call that the rank's GPU has finished, and the one that it has not begun."""
    oldest = oldest_open(state)
    if oldest is None:
        return GpuBetween(None, None)
    queued = {count.channel.key for count in state.beat.counts if count.channel.traits.enqueues}
    numbers = [(call.channel, call.seq) for call in state.calls if call.channel in queued]
    index = numbers.index(oldest) if oldest in numbers else 0
    key, seq = numbers[index - 1] if index else (oldest[0], oldest[1] - 1)
    return GpuBetween(finder.find(state, key, seq) if seq else None, finder.find(state, *oldest))


def _suspect(state: RankState, between: GpuBetween) -> Suspect:
    """Place the suspect where its GPU stands, since its host has gone on to a later line."""
    sites = (_site(one) for one in (between.after, between.before))
    site = next((site for site in sites if place(site)), None)
    if site is None:
        found = suspects.stuck(state)[0]
        return replace(found, facts=(between, *found.facts))
    return suspects.at(state, site, "earlier", [between])


def _site(numbered: NumberedCall | None) -> Stack:
    return numbered.call.site if numbered and numbered.call else ()
