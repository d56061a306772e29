"""Looks back for the call at which the ranks' sequences stopped agreeing.

A skipped all_reduce pairs silently with the next step's, and the job hangs much later. But steps
and call sites may also differ in a correct job, so this explains findings and never makes one.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.diagnosis.sequences import Sequences, minority, sides
from hangwatch.model import Call, Channel, Snapshot
from hangwatch.model.findings import Divergence, Finding, OddCall
from hangwatch.model.gaps import DivergenceNotRecorded

_Row = tuple[int, dict[int, Call]]  # a call's number, and each rank's call with that number

_MAX_CHANNELS = 16


def with_divergence(
    snapshot: Snapshot, finding: Finding, channels: Iterable[Channel], before: int | None = None
) -> Finding:
    """Return the finding with the earliest divergence on these channels, if there is one.

    `before` is the number of a call that the finding shows already. Only earlier calls count.
    """
    # Of an abridged rank only the last call is known, which tells nothing of the past.
    heard = {rank: state for rank, state in snapshot.ranks.items() if not state.abridged}
    sequences = Sequences(replace(snapshot, ranks=heard))
    found = []
    for channel in [c for c in channels if c.kind == "group"][:_MAX_CHANNELS]:
        rows = [r for r in sequences.of(channel) if len(r[1]) > 1 and r[0] <= (before or r[0])]
        # A rank that counts no steps is not out of step.
        steps = {snapshot.ranks[rank].beat.step for rank in rows[-1][1]} if rows else set()
        index = None if 0 in steps and max(steps) > 1 else _first_apart(rows)
        if index is not None and rows[index][0] != before:
            found.append((_step(rows[index]), channel.key, channel, rows, index))
    if not found:
        return finding
    _, _, channel, rows, index = min(found, key=lambda entry: entry[:2])
    seq, calls = rows[index]
    if seq > 1 and rows[0][0] > 1 and _step(rows[index]) <= _step(rows[0]) + 1:
        gap = DivergenceNotRecorded(channel=channel, seq=seq)
        return replace(finding, gaps=(*finding.gaps, gap))
    apart = sides({rank: (call.step, call.site) for rank, call in calls.items()})
    comparison = sequences.compare(channel, seq, apart, earlier=1)
    odd_call = _odd_call(apart, calls, rows[index:])
    return replace(finding, divergence=Divergence(comparison, calls, odd_call))


def _step(row: _Row) -> int:
    return min(call.step for call in row[1].values())


def _steps_differ(row: _Row) -> bool:
    return len({call.step for call in row[1].values()}) > 1


def _sites(row: _Row) -> frozenset[object]:
    return frozenset(call.site for call in row[1].values())


def _first_apart(rows: list[_Row]) -> int | None:
    """Return the index of the first row in which the ranks are apart.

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
    for index, row in enumerate(rows):
        # Lines that already differed before the shift may differ in every step.
        novel = len(_sites(row)) > 1 and usual and _sites(row) not in usual
        if _step(row) >= since and (_steps_differ(row) or novel):
            return index
    return None


def _odd_call(apart: list[list[int]], calls: dict[int, Call], rows: list[_Row]) -> OddCall | None:
    """Find the call that only one of two sides made. The other is then a step ahead."""
    shifted = next((r[1] for r in rows if calls.keys() <= r[1].keys() and _steps_differ(r)), None)
    if len(apart) != 2 or shifted is None:
        return None
    behind, ahead = sorted(apart, key=lambda side: shifted[side[0]].step)
    return OddCall(calls[behind[0]], tuple(behind), tuple(ahead), extra=minority(apart) == behind)
