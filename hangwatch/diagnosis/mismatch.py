"""Finds calls that stand at one place in a channel's sequence and cannot match."""

import re
import signal
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hangwatch.diagnosis import advice, parting, phrases, suspects, twins
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import (
    in_last_call,
    is_blocked,
    is_finished,
    is_unasked,
    is_unread,
    signature,
)
from hangwatch.diagnosis.sequences import Sequences, sides, table
from hangwatch.diagnosis.waits import Graph, issued_by_member
from hangwatch.model import Call, CallTable, Channel, RankState, Snapshot
from hangwatch.runtime import words

_MAX_SIDES = 3


@dataclass
class Mismatch:
    channel: Channel
    seq: int
    calls: dict[int, Call]  # by rank
    absent: list[int]  # members whose call is yet to be seen

    @cached_property
    def sides(self) -> list[list[int]]:
        return sides({rank: _shape(call, self.channel) for rank, call in self.calls.items()})

    @cached_property
    def never_ends(self) -> bool:
        """On gloo, another op or root blocks for ever. Another size may crash, or pass."""
        calls = self.calls.values()
        differ = len({_route(call, self.channel) for call in calls}) > 1
        return self.channel.backend == "gloo" and differ and all(c.elements != 0 for c in calls)

    @cached_property
    def passes(self) -> bool:
        """Whether the same bytes go the same way, so that it only yields wrong data."""
        traffic = {(_route(c, self.channel), _bits(c), c.flaw) for c in self.calls.values()}
        return len(traffic) == 1 and not any(call.flaw for call in self.calls.values())


def _route(call: Call, channel: Channel) -> tuple[str, int | None]:
    """The op and root, as the backend runs them."""
    if channel.kind == "pair":
        return "message", None
    as_all_reduce = {"nccl": "barrier", "gloo": "reduce_scatter"}.get(channel.backend)
    return ("all_reduce" if call.op == as_all_reduce else call.op), call.root


def _bits(call: Call) -> int | None:
    if call.op == "barrier":
        return 32
    width = re.search(r"\d+", call.dtype or "")
    return (int(width[0]) if width else 8) * (1 if call.op == "all_to_all" else call.elements or 1)


def _shape(call: Call, channel: Channel) -> Hashable:
    """All that the members must agree on."""
    route = _route(call, channel)
    if call.op == "barrier" and channel.backend == "nccl":
        return route, "float32", 1, "sum", None
    elements = None if call.op == "all_to_all" else call.elements  # uneven by right
    return route, call.dtype, elements, call.reduce_op or "sum", call.flaw


def find_all(snapshot: Snapshot, graph: Graph) -> Iterator[Mismatch]:
    """Each channel's mismatches, the earliest first. Not every one of them hangs the job."""
    sequences, beats = Sequences(snapshot), graph.beats
    for channel, counts in graph.counts.items():
        rows = sequences.of(channel) if channel.kind in ("group", "pair") else []
        if not rows or any(count.distrusted for count in counts.values()):
            continue
        for seq, calls in rows:
            distinct = {id(call): call for call in calls.values()}.values()  # Like ranks share one.
            shapes = {_shape(call, channel) for call in distinct}
            if len(shapes) > 1 or any(call.flaw for call in distinct):
                issued = issued_by_member(channel, counts, beats)
                unseen = (
                    r for r, count in issued.items() if count < seq or is_unread(snapshot.ranks[r])
                )
                absent = [r for r in unseen if not (beats[r].dead or is_unasked(snapshot.ranks[r]))]
                yield Mismatch(channel, seq, calls, absent)


def may_hang(mismatch: Mismatch) -> bool:
    """Gloo pairs messages by their tags, so there the order of two ranks' calls says nothing."""
    tagged = mismatch.channel.kind == "pair" and mismatch.channel.backend != "nccl"
    return not (tagged or mismatch.passes)


def _holds_up(snapshot: Snapshot, mismatch: Mismatch, state: RankState, call: Call) -> bool:
    if mismatch.never_ends:
        return is_blocked(state) or not snapshot.coverage.stacks
    finished = is_finished(state, call)
    if finished is not None:
        return not finished
    if mismatch.channel.backend == "gloo":
        # It may have passed, unless the rank has got no further.
        return in_last_call(state) and state.calls[-1].site == call.site and _current(state, call)
    recent = call.step >= state.beat.step - 1
    return recent and (is_blocked(state) or (snapshot.stall is not None and not state.beat.dead))


def _current(state: RankState, call: Call) -> bool:
    """Whether every call since came from the same place, as DDP's buckets do."""
    later = state.calls[state.calls.index(call) :]
    return call.step == state.beat.step and all(other.site == call.site for other in later)


def _crashed(mismatch: Mismatch, state: RankState, call: Call) -> bool:
    """Whether the rank ended of this call: by gloo's abort, or by the group's timeout."""
    ending = state.ending
    if ending is None or not state.beat.failed or mismatch.passes:
        return False
    if ending.signal == signal.SIGABRT:
        return call.step >= state.beat.step - 1 and (may_hang(mismatch) or _current(state, call))
    return mismatch.never_ends and ending.error is not None


def examine(snapshot: Snapshot, graph: Graph) -> Finding | None:
    """The mismatch that hangs the job, or has crashed it."""
    # By the step, since one mismatch puts later calls in other groups out of line.
    for mismatch in sorted(
        find_all(snapshot, graph), key=lambda m: min(c.step for c in m.calls.values())
    ):
        parties = [(snapshot.ranks[rank], call) for rank, call in mismatch.calls.items()]
        crashed = any(_crashed(mismatch, *party) for party in parties)
        held = [may_hang(mismatch) and _holds_up(snapshot, mismatch, *party) for party in parties]
        if not (crashed or any(held)):
            continue
        found = mismatch.sides
        lead = len(found[0]) - len(found[1]) if found[1:] else 0
        undecided = bool(mismatch.absent) and lead <= len(mismatch.absent)
        if undecided and not crashed and snapshot.stall is None:
            return None  # Those yet to come may turn the majority.
        # A call that is merely slow looks the same, unless all that made it are held.
        stuck = all(held) and not mismatch.absent and all(is_blocked(state) for state, _ in parties)
        finding = _finding(snapshot, mismatch, undecided)
        finding.proven = crashed or mismatch.never_ends or stuck
        finding.evidence += ["Proven: these calls can never match."] if finding.proven else []
        return finding
    return None


def passed(snapshot: Snapshot) -> Iterator[Finding]:
    """The mismatches after which the job has gone on: the first at each place in the code."""
    seen = set()
    for mismatch in find_all(snapshot, Graph(snapshot.beats)):
        sites = frozenset(call.site for call in mismatch.calls.values())
        tagged = mismatch.channel.kind == "pair" and mismatch.channel.backend != "nccl"
        if tagged or mismatch.never_ends or mismatch.absent or sites in seen:
            continue
        parties = ((snapshot.ranks[rank], call) for rank, call in mismatch.calls.items())
        if mismatch.passes or all(_went_on(*party) for party in parties):
            seen.add(sites)
            finding = _finding(snapshot, mismatch, undecided=False)
            finding.evidence.append("The call did not hang, but its result is wrong.")
            finding.waiting, finding.step = set(), min(c.step for c in mismatch.calls.values())
            yield finding


def _went_on(state: RankState, call: Call) -> bool:
    left = state.beat.left and not state.beat.failed
    return bool(is_finished(state, call)) or left or state.beat.step >= call.step + 20


def _finding(snapshot: Snapshot, mismatch: Mismatch, undecided: bool) -> Finding:
    found, calls = mismatch.sides, mismatch.calls
    blame = twins.blame(snapshot, found, majority=not undecided)
    if flawed := [rank for rank, call in calls.items() if call.flaw]:
        blame = twins.Blame(flawed)
    tied = len(blame.ranks) == len(calls)
    ordered = sorted(found, key=lambda side: (side[0] not in blame.ranks, -len(side)))
    same_op = len({_route(call, mismatch.channel)[0] for call in calls.values()}) == 1
    said = [
        words.ranks(side, f"called {signature(calls[side[0]]) if same_op else calls[side[0]].op}")
        for side in (ordered[: _MAX_SIDES - 1] + ordered[_MAX_SIDES - 1 :][-1:])
    ]
    differ = f"{', '.join(said[:-1])} where {said[-1]}" if said[1:] else said[0]
    finding = Finding(
        "collective_mismatch",
        f"{differ} (call #{mismatch.seq}{phrases.of_group(mismatch.channel)})",
        [suspects.calling(snapshot.ranks[rank], calls[rank]) for rank in blame.ranks],
        waiting=set() if tied else set(calls) - set(blame.ranks),
        calls=_table(snapshot, mismatch, found),
        evidence=blame.evidence,
        unknown=blame.unknown,
        advice=advice.for_mismatch(snapshot, calls, blame.ranks),
    )
    if mismatch.absent:
        finding.unknown.append(f"the call of {words.ranks(mismatch.absent)}, still to come")
    parting.explain(snapshot, finding, [mismatch.channel], before={mismatch.channel: mismatch.seq})
    return finding


def _table(snapshot: Snapshot, mismatch: Mismatch, found: list[list[int]]) -> CallTable:
    title = f"The calls differ in {phrases.group_name(mismatch.channel)}:"
    return table(title, Sequences(snapshot), mismatch.channel, mismatch.seq, found)
