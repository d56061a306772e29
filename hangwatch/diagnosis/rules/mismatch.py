"""Finds calls that have the same number on one channel, and cannot match."""

import re
import signal
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.blame import Blame, blame
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.divergence import with_divergence
from hangwatch.diagnosis.leftovers import may_have_timed_out, waits_elsewhere
from hangwatch.diagnosis.reading import (
    in_last_call,
    is_blocked,
    is_finished,
    is_unasked,
    is_unread,
)
from hangwatch.diagnosis.sequences import Sequences, sides
from hangwatch.diagnosis.waits import Graph, issued_by_member
from hangwatch.model import Call, Channel, RankState, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import Mismatch, Side

_MAX_SIDES = 3
_STEPS_PAST = 20  # A rank that is this many steps past a call is not held up by it.


@dataclass
class DifferingCalls:
    """The members' calls with one number on one channel, which are not all alike."""

    channel: Channel
    seq: int
    calls: dict[int, Call]  # by rank
    absent: list[int]  # members whose call has not been seen yet

    @cached_property
    def sides(self) -> list[list[int]]:
        return sides({rank: _shape(call, self.channel) for rank, call in self.calls.items()})

    @cached_property
    def never_ends(self) -> bool:
        """On gloo, a different op or root blocks for ever. A different size may crash, or pass."""
        calls = self.calls.values()
        differ = len({_route(call, self.channel) for call in calls}) > 1
        blocks = differ and self.channel.traits.blocks_on_other_op
        return blocks and all(call.elements != 0 for call in calls)

    @cached_property
    def only_wrong_data(self) -> bool:
        """Whether the same number of bytes go the same way, so that the calls still finish."""
        traffic = {(_route(c, self.channel), _bits(c), c.flaw) for c in self.calls.values()}
        return len(traffic) == 1 and not any(call.flaw for call in self.calls.values())

    @property
    def paired_by_tag(self) -> bool:
        """Gloo pairs messages by their tags, so the order of two ranks' calls says nothing."""
        return self.channel.kind == "pair" and not self.channel.traits.pairs_in_order

    @property
    def may_hang(self) -> bool:
        return not (self.paired_by_tag or self.only_wrong_data)


def _route(call: Call, channel: Channel) -> tuple[str, int | None]:
    """Return the op and the root, as the backend runs them."""
    if channel.kind == "pair":
        return "message", None
    as_all_reduce = channel.traits.runs_as_all_reduce
    return ("all_reduce" if call.op == as_all_reduce else call.op), call.root


def _bits(call: Call) -> int | None:
    if call.op == "barrier":
        return 32
    width = re.search(r"\d+", call.dtype or "")
    return (int(width[0]) if width else 8) * (1 if call.op == "all_to_all" else call.elements or 1)


def _shape(call: Call, channel: Channel) -> Hashable:
    """Return everything about a call that the members must agree on."""
    route = _route(call, channel)
    if call.op == "barrier" == channel.traits.runs_as_all_reduce:
        return route, "float32", 1, "sum", None
    elements = None if call.op == "all_to_all" else call.elements  # Its sizes may differ.
    return route, call.dtype, elements, call.reduce_op or "sum", call.flaw


def find_all(snapshot: Snapshot, graph: Graph) -> Iterator[DifferingCalls]:
    """Yield each channel's mismatches, the earliest first. Not all of them hang the job."""
    sequences, beats = Sequences(snapshot), graph.beats
    for channel, counts in graph.counts.items():
        rows = sequences.of(channel) if channel.kind in ("group", "pair") else []
        if not rows or any(count.distrusted for count in counts.values()):
            continue
        for seq, calls in rows:
            # Thousands of abridged ranks can share one Call object.
            distinct = {id(call): call for call in calls.values()}.values()
            shapes = {_shape(call, channel) for call in distinct}
            if len(shapes) > 1 or any(call.flaw for call in distinct):
                issued = issued_by_member(channel, counts, beats)
                unseen = (
                    r
                    for r, count in issued.items()
                    if r not in calls
                    if count < seq or beats[r].unread or is_unread(snapshot.ranks[r])
                )
                absent = [r for r in unseen if not (beats[r].dead or is_unasked(snapshot.ranks[r]))]
                yield DifferingCalls(channel, seq, calls, absent)


def _holds_up(snapshot: Snapshot, mismatch: DifferingCalls, state: RankState, call: Call) -> bool:
    """Return whether the rank is held up by its call, as far as its backend lets that be known."""
    if waits_elsewhere(state, mismatch.channel):
        return False
    if mismatch.never_ends:
        return is_blocked(state) or not snapshot.coverage.stacks
    finished = is_finished(state, call)
    if finished is not None:
        return not finished
    if not mismatch.channel.traits.enqueues:
        # It may have passed, unless the rank has got no further.
        return (
            in_last_call(state) and state.calls[-1].site == call.site and _is_current(state, call)
        )
    recent = call.step >= state.beat.step - 1
    return recent and (is_blocked(state) or (snapshot.stall is not None and not state.beat.dead))


def _is_current(state: RankState, call: Call) -> bool:
    """Return whether all later calls came from the same place and step, as DDP's buckets do."""
    later = list(dropwhile(lambda c: (c.channel, c.seq) != (call.channel, call.seq), state.calls))
    return call.step == state.beat.step and all(other.site == call.site for other in later)


def _crashed(mismatch: DifferingCalls, state: RankState, call: Call) -> bool:
    """Return whether this call ended the rank, by gloo's abort or by the group's timeout."""
    ending = state.ending
    if ending is None or not state.beat.failed or mismatch.only_wrong_data:
        return False
    if ending.signal == signal.SIGABRT:
        return call.step >= state.beat.step - 1 and (mismatch.may_hang or _is_current(state, call))
    return mismatch.never_ends and ending.error is not None


def calls_differ(context: RuleContext) -> Finding | None:
    """Find the mismatch that hangs the job, or has crashed it."""
    snapshot = context.snapshot
    # The earliest comes first, since one mismatch puts later calls in other groups out of line.
    for mismatch in sorted(find_all(snapshot, context.graph), key=_step):
        parties = [(snapshot.ranks[rank], call) for rank, call in mismatch.calls.items()]
        crashed = any(_crashed(mismatch, *party) for party in parties)
        held = [mismatch.may_hang and _holds_up(snapshot, mismatch, *party) for party in parties]
        if not (crashed or any(held)):
            continue
        found = mismatch.sides
        lead = len(found[0]) - len(found[1]) if found[1:] else 0
        undecided = bool(mismatch.absent) and lead <= len(mismatch.absent)
        if undecided and not crashed and snapshot.stall is None:
            return None  # The members that are still to come may turn the majority.
        # A call that is merely slow looks the same, unless all that made it are held up.
        stuck = all(held) and not mismatch.absent and all(is_blocked(state) for state, _ in parties)
        finding = _finding(snapshot, mismatch, undecided=undecided)
        return replace(finding, proven=crashed or mismatch.never_ends or stuck)
    return None


def passed(snapshot: Snapshot) -> Iterator[Finding]:
    """Yield the mismatches that the job has got past, only the first at each place in the code."""
    seen, graph = set(), Graph(snapshot.beats)
    for mismatch in find_all(snapshot, graph):
        issued = (count.issued for count in graph.counts[mismatch.channel].values())
        if may_have_timed_out(mismatch.channel, mismatch.calls.values(), issued):
            continue
        sites = frozenset(call.site for call in mismatch.calls.values())
        if mismatch.paired_by_tag or mismatch.never_ends or mismatch.absent or sites in seen:
            continue
        parties = ((snapshot.ranks[rank], call) for rank, call in mismatch.calls.items())
        if mismatch.only_wrong_data or all(_went_on(*party) for party in parties):
            seen.add(sites)
            finding = _finding(snapshot, mismatch, went_on=True)
            yield replace(finding, waiting=frozenset(), step=_step(mismatch))


def _step(mismatch: DifferingCalls) -> int:
    return min(call.step for call in mismatch.calls.values())


def _went_on(state: RankState, call: Call) -> bool:
    left = state.beat.left and not state.beat.failed
    return bool(is_finished(state, call)) or left or state.beat.step >= call.step + _STEPS_PAST


def _finding(
    snapshot: Snapshot, mismatch: DifferingCalls, undecided: bool = False, went_on: bool = False
) -> Finding:
    found, calls, channel = mismatch.sides, mismatch.calls, mismatch.channel
    flawed = [rank for rank, call in calls.items() if call.flaw]
    fault = Blame(flawed) if flawed else blame(snapshot, found, majority=not undecided)
    blamed = set(fault.ranks)
    ordered = sorted(found, key=lambda side: (side[0] not in blamed, -len(side)))
    shown = ordered[: _MAX_SIDES - 1] + ordered[_MAX_SIDES - 1 :][-1:]
    others = (call for rank, call in calls.items() if rank not in blamed)
    reason = Mismatch(
        tuple(Side(tuple(side), calls[side[0]]) for side in shown),
        same_op=len({_route(call, channel)[0] for call in calls.values()}) == 1,
        odd=calls[fault.ranks[0]],
        usual=next(others, calls[fault.ranks[-1]]),
        comparison=Sequences(snapshot).compare(channel, mismatch.seq, found, earlier=2),
        tie_break=fault.tie_break,
        passed=went_on,
    )
    to_come = [gaps.CallsToCome(tuple(mismatch.absent))] if mismatch.absent else []
    finding = Finding(
        "collective_mismatch",
        reason,
        tuple(suspects.calling(snapshot.ranks[rank], calls[rank]) for rank in fault.ranks),
        waiting=frozenset(calls.keys() - blamed),
        gaps=(*fault.gaps, *to_come),
    )
    return with_divergence(snapshot, finding, [channel], before=mismatch.seq)
