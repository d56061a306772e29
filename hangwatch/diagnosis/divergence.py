"""Looks back for the call at which the ranks' sequences stopped agreeing.

A skipped all_reduce pairs silently with the next step's, and the job hangs much later. But steps
and call sites may also differ in a correct job, so this explains findings and never makes one.
"""

from collections.abc import Iterable
from itertools import permutations

from msgspec.structs import replace

from hangwatch.diagnosis.sequences import Sequences, minority, sides
from hangwatch.diagnosis.shifts import SiteHistories
from hangwatch.model import Call, Channel, RankState, Snapshot
from hangwatch.model.findings import Divergence, Finding, OddCall
from hangwatch.model.gaps import DivergenceNotRecorded

_Row = tuple[int, dict[int, Call]]  # a call's number, and each rank's call with that number

_MAX_CHANNELS = 16
_MAX_SIDES = 3


def with_divergence(
    snapshot: Snapshot, finding: Finding, channels: Iterable[Channel], before: int | None = None
) -> Finding:
    """Return the finding with the earliest divergence on these channels, if there is one.

    `before` is the number of a call that the finding shows already. Only earlier calls count.
    """
    # Of an abridged rank only the last call is known, which tells nothing of the past.
    heard = {rank: state for rank, state in snapshot.ranks.items() if not state.abridged}
    heard = {rank: state for rank, state in heard.items() if not state.beat.unread}
    sequences = Sequences(replace(snapshot, ranks=heard))
    found = []
    for channel in [c for c in channels if c.kind == "group"][:_MAX_CHANNELS]:
        rows = [r for r in sequences.of(channel) if len(r[1]) > 1 and r[0] <= (before or r[0])]
        rows = [_level(row) for row in rows] if _runs_beside_training(heard, rows) else rows
        # A rank that counts no steps is not out of step.
        steps = {snapshot.ranks[rank].beat.step for rank in rows[-1][1]} if rows else set()
        histories = SiteHistories(heard, channel.key)
        first = None if 0 in steps and max(steps) > 1 else _first_apart(rows, histories)
        if first is not None and rows[first[0]][0] != before:
            found.append((_step(rows[first[0]]), channel.key, channel, rows, first, histories))
    if not found:
        return finding
    _, _, channel, rows, (index, crossed), histories = min(found, key=lambda entry: entry[:2])
    seq, calls = rows[index]
    if seq > 1 and rows[0][0] > 1 and _step(rows[index]) <= _step(rows[0]) + 1:
        gap = DivergenceNotRecorded(channel=channel, seq=seq)
        return replace(finding, gaps=(*finding.gaps, gap))
    apart = sides({rank: (call.step, call.site) for rank, call in calls.items()})
    comparison = sequences.compare(channel, seq, apart, earlier=1)
    odd_call = _odd_call(apart, calls, rows[index:], histories)
    return replace(finding, divergence=Divergence(comparison, calls, odd_call, crossed))


def _runs_beside_training(states: dict[int, RankState], rows: list[_Row]) -> bool:
    """Return whether a background thread makes these calls, while the main one makes its own."""
    calls = rows[-1][1] if rows else {}
    return any(
        call.thread is not None and any(c.thread is None and c.step for c in states[rank].calls)
        for rank, call in calls.items()
    )


def _level(row: _Row) -> _Row:
    """Remove a difference of one step, which mere timing gives to the calls of such a thread."""
    first = _step(row)
    return row[0], {
        r: replace(c, step=first) if c.step == first + 1 else c for r, c in row[1].items()
    }


def _step(row: _Row) -> int:
    return min(call.step for call in row[1].values())


def _steps_differ(row: _Row) -> bool:
    return len({call.step for call in row[1].values()}) > 1


def _sites(row: _Row) -> frozenset[object]:
    return frozenset(call.site for call in row[1].values())


def _first_apart(rows: list[_Row], histories: SiteHistories) -> tuple[int, bool] | None:
    """Return the index of the first row in which the ranks are apart, and if their sites cross.

    A shift shows in every later step, if only at the step's last call, but may begin earlier.
    """
    if not rows:
        return None
    shifted = {_step(row) for row in rows if _steps_differ(row)}
    steps = sorted({_step(row) for row in rows})
    since = steps.pop()  # The last step may not have got as far as its last call.
    while steps and steps[-1] in shifted:
        since = steps.pop()
    usual = {_sites(row) for row in rows if _step(row) < since}
    out_of_step = any(step >= since for step in shifted)
    for index, row in enumerate(rows):
        if _step(row) >= since:
            # Lines that already differed before the shift may differ in every step.
            novel = len(_sites(row)) > 1 and _sites(row) not in usual
            crossed = novel and _is_slip(row, histories, out_of_step)
            if crossed or _steps_differ(row):
                return index, crossed
    return None


def _is_slip(row: _Row, histories: SiteHistories, out_of_step: bool) -> bool:
    """Return whether calls from different sites were paired by a slip that has lasted."""
    seq, calls = row
    ranks = [side[0] for side in sides({r: call.site for r, call in calls.items()})[:_MAX_SIDES]]
    shows = histories.share_a_site if out_of_step or _steps_differ(row) else histories.is_late
    return any(shows(one, other, seq) for one, other in permutations(ranks, 2))


def _odd_call(
    apart: list[list[int]], calls: dict[int, Call], rows: list[_Row], histories: SiteHistories
) -> OddCall | None:
    """Find the call that only one of two sides made. The other is then ahead."""
    if len(apart) != 2:
        return None
    shifted = next((r[1] for r in rows if calls.keys() <= r[1].keys() and _steps_differ(r)), None)
    if shifted is not None:
        behind, ahead = sorted(apart, key=lambda side: shifted[side[0]].step)
    else:
        orders = (apart, apart[::-1])
        late = [(a, b) for a, b in orders if histories.is_late(a[0], b[0], rows[0][0])]
        if len(late) != 1:
            return None
        [(behind, ahead)] = late
    return OddCall(calls[behind[0]], tuple(behind), tuple(ahead), extra=minority(apart) == behind)
