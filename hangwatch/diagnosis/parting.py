"""Looks back for the call at which the ranks parted.

A skipped all_reduce pairs silently with the next step's, and the job hangs much later. Steps and
call sites may also differ by right, so this only ever explains a verdict, and never makes one.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hangwatch.diagnosis import phrases
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import place, where
from hangwatch.diagnosis.sequences import Sequences, minority, sides, table
from hangwatch.model import Call, Channel, Snapshot
from hangwatch.runtime import words

Row = tuple[int, dict[int, Call]]

_MAX_CHANNELS = 16


def explain(
    snapshot: Snapshot,
    finding: Finding,
    channels: Iterable[Channel],
    before: Mapping[Channel, int] | None = None,
) -> dict[int, Call]:
    """Adds the earliest parting on these channels, and returns the calls there.

    `before` has the calls that are shown already.
    """
    # Of an abridged rank only the last call is known, which tells nothing of the past.
    heard = {rank: state for rank, state in snapshot.ranks.items() if not state.abridged}
    sequences = Sequences(replace(snapshot, ranks=heard))
    found = []
    for channel in [c for c in channels if c.kind == "group"][:_MAX_CHANNELS]:
        limit = (before or {}).get(channel)
        rows = [
            row for row in sequences.of(channel) if len(row[1]) > 1 and row[0] <= (limit or row[0])
        ]
        # A rank that counts no steps is not out of step.
        steps = {snapshot.ranks[rank].beat.step for rank in rows[-1][1]} if rows else set()
        index = None if 0 in steps and max(steps) > 1 else _first_apart(rows)
        if index is not None and rows[index][0] != limit:
            found.append((_step(rows[index]), channel.key, channel, rows, index))
    if not found:
        return {}
    _, _, channel, rows, index = min(found, key=lambda entry: entry[:2])
    seq, calls = rows[index]
    if seq > 1 and rows[0][0] > 1 and _step(rows[index]) <= _step(rows[0]) + 1:
        finding.unknown.append(
            f"where the ranks parted: their steps already differ at call #{seq} of "
            f"{phrases.group_name(channel)}, and earlier calls have left the journal"
        )
        return {}
    parted = sides({rank: (call.step, call.site) for rank, call in calls.items()})
    title = f"The ranks parted earlier, in {phrases.group_name(channel)}:"
    finding.parting = table(title, sequences, channel, seq, parted, steps=True)
    if line := _what_happened(parted, calls, rows[index:]):
        finding.evidence.insert(0, line)
        finding.advice = ["Make every rank take the same branch there: decide it on all together."]
    return calls


def _step(row: Row) -> int:
    return min(call.step for call in row[1].values())


def _steps_differ(row: Row) -> bool:
    return len({call.step for call in row[1].values()}) > 1


def _sites(row: Row) -> frozenset[object]:
    return frozenset(call.site for call in row[1].values())


def _first_apart(rows: list[Row]) -> int | None:
    """A shift shows in each later step, if only at its last call. It may begin before that."""
    if not rows:
        return None
    shifted = {_step(row) for row in rows if _steps_differ(row)}
    steps = sorted({_step(row) for row in rows})
    since = steps.pop()  # The last step may not have got as far as its last call.
    while steps and steps[-1] in shifted:
        since = steps.pop()
    usual = {_sites(row) for row in rows if _step(row) < since}
    for index, row in enumerate(rows):
        # Where a group's first step is in sight, lines that differ there may always do so.
        novel = len(_sites(row)) > 1 and usual and _sites(row) not in usual
        if _step(row) >= since and (_steps_differ(row) or novel):
            return index
    return None


def _what_happened(parted: list[list[int]], calls: dict[int, Call], rows: list[Row]) -> str | None:
    """A side that is a step ahead at the same call has made one call fewer."""
    shifted = next(
        (row for _, row in rows if calls.keys() <= row.keys() and _steps_differ((0, row))), None
    )
    if len(parted) != 2 or shifted is None:
        return None
    behind, ahead = sorted(parted, key=lambda side: shifted[side[0]].step)
    call = calls[behind[0]]
    frame = place(call.site)
    what = f"{call.op} at {where(frame)}" if frame else call.op
    if minority(parted) == behind:
        return words.sentence(words.ranks(behind, f"made an extra {what}, in step {call.step}"))
    skipped = words.ranks(ahead, f"skipped the {what} that {words.ranks(behind)} made")
    return words.sentence(f"{skipped} in step {call.step}")
