"""The ranks' collectives side by side, around the call at which they part."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hangwatch.diagnosis.reading import place
from hangwatch.diagnosis.sequences import Sequences, sides
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, CallTable, Channel, Incident, Snapshot
from hangwatch.report.page.roles import Role, Roles, listed
from hangwatch.report.wording import phrases
from hangwatch.report.wording.phrases import signature, where
from hangwatch.runtime import words

_BEFORE, _AFTER = 6, 3
_MAX_TABLES = 3
_MAX_COLUMNS = 4
_MAX_TRIED = 64  # ranks whose groups are searched for the one that the verdict names
_MAX_ROWS = 16  # of a table in the incident

Marks = dict[int, str]  # by the call's number, what happened there


@dataclass
class Cell:
    call: str
    at: str = ""
    absent: bool = False
    unlike: int = 0  # ranks of the column that made another call


@dataclass
class Row:
    number: str
    cells: list[Cell]
    mark: str = ""
    differs: bool = False
    after_gap: bool = False


@dataclass
class Table:
    title: str
    columns: list[tuple[str, Role]]
    rows: list[Row]
    left_out: list[str] = field(default_factory=list)


def align(
    incident: Incident | None, snapshot: Snapshot | None, graph: Graph, roles: Roles
) -> list[Table]:
    told = [
        (table, mark)
        for table, mark in (
            (incident and incident.calls, "differ here"),
            (incident and incident.parting, "parted here"),
        )
        if table and table.shape == "sides"
    ]
    if snapshot is None:
        return [_as_told(table, mark, roles) for table, mark in told]
    sequences, copied = Sequences(snapshot), []
    found: dict[Channel, Marks] = {}
    for table, mark in told:
        if spot := _locate(table, snapshot, sequences, roles):
            found.setdefault(spot[0], {}).setdefault(spot[1], mark)
        else:
            copied.append(_as_told(table, mark, roles))
    if incident is None or not (incident.advisory or incident.kind == "collective_mismatch"):
        for channel, seq, mark in _standstills(snapshot, graph, roles):
            found.setdefault(channel, {}).setdefault(seq, mark)
    shown = list(found)[:_MAX_TABLES]
    made = (_table(snapshot, sequences, channel, found[channel], roles) for channel in shown)
    tables = [table for table in made if table.rows] + copied
    if tables and len(found) > len(shown):
        tables[-1].left_out.append("further groups with a wait, which the table of waits lists")
    return tables


def _as_told(table: CallTable, mark: str, roles: Roles) -> Table:
    rows = [
        Row(
            row[0].text,
            [Cell(cell.text, cell.place) for cell in row[1 : _MAX_COLUMNS + 1]],
            mark if index == table.marked else "",
        )
        for index, row in enumerate(table.cells[:_MAX_ROWS])
        if row
    ]
    labels = list(zip(table.columns, table.column_ranks, strict=False))[1 : _MAX_COLUMNS + 1]
    columns = [(who, roles.of_label(listed(ranks))) for who, ranks in labels]
    return Table(table.title.rstrip(":"), columns, rows)


def _locate(
    table: CallTable, snapshot: Snapshot, sequences: Sequences, roles: Roles
) -> tuple[Channel, int] | None:
    """The channel and the number of the call that the verdict has marked."""
    seq = table.seq
    if seq is None:
        return None
    ranks = sorted(roles.suspects & snapshot.ranks.keys())[:_MAX_TRIED]
    channels = {c.channel.key: c.channel for r in ranks for c in snapshot.ranks[r].beat.counts}
    fitting = [
        channel
        for channel in channels.values()
        if sequences.at(channel, seq) and phrases.group_name(channel) == table.group
    ]
    return (fitting[0], seq) if len(fitting) == 1 else None  # Pairs of ranks share a name.


def _standstills(
    snapshot: Snapshot, graph: Graph, roles: Roles
) -> Iterator[tuple[Channel, int, str]]:
    """The waits for the suspects, and theirs. Where nobody is behind, the last call."""
    ranks = sorted(roles.suspects or roles.waiting or snapshot.ranks)[:_MAX_TRIED]
    own = (wait for rank in ranks for wait in graph.of.get(rank, ()))
    waits = [*graph.on(ranks), *own] if roles.suspects else graph.waits
    for wait in waits[:_MAX_TRIED]:
        yield wait.channel, wait.seq, "waiting here"
    states = (snapshot.ranks[rank] for rank in ranks if rank in snapshot.ranks)
    if not waits and (state := next((state for state in states if state.calls), None)):
        for count in state.beat.counts:
            if count.channel.key == state.calls[-1].channel:
                yield count.channel, state.calls[-1].seq, "last call"


def _looks(call: Call | None) -> tuple[object, ...] | None:
    if call is None:
        return None
    shape = (call.op, call.dtype, call.elements, call.root, call.reduce_op, call.flaw)
    return shape, call.site, call.step


def _table(
    snapshot: Snapshot, sequences: Sequences, channel: Channel, marks: Marks, roles: Roles
) -> Table:
    members = channel.members
    issued = {
        rank: next((c.issued for c in state.beat.counts if c.channel.key == channel.key), 0)
        for rank in members
        if (state := snapshot.ranks.get(rank)) and not state.beat.broken
        if not any(c.distrusted and c.channel.key == channel.key for c in state.beat.counts)
    }
    marked = [(seq, sequences.at(channel, seq)) for seq in marks]
    found = sides(
        {
            rank: (rank in roles.suspects, *((n < seq, _looks(at.get(rank))) for seq, at in marked))
            for rank, n in issued.items()
        }
    )
    # The largest side is the measure, and the suspects come next.
    found[1:] = sorted(found[1:], key=lambda side: side[0] not in roles.suspects)
    shown = found[:_MAX_COLUMNS]
    near = sorted({n for seq in marks for n in range(seq - _BEFORE, seq + _AFTER + 1)})
    numbers = [number for number in near if sequences.at(channel, number)]
    rows = []
    for index, number in enumerate(numbers):
        cells = [_cell(side, number, sequences.at(channel, number), issued) for side in shown]
        made = {(cell.call, cell.at) for cell in cells if not cell.absent}
        differs = len(made) > 1 and channel.kind != "pair"
        gap = index > 0 and numbers[index - 1] < number - 1
        rows.append(Row(f"#{number}", cells, marks.get(number, ""), differs, gap))
    hidden = [rank for side in found[_MAX_COLUMNS:] for rank in side]
    unseen = [rank for rank in members if rank not in issued]
    notes = [f"{words.ranks(hidden)}, with yet other calls"] if hidden else []
    notes += (
        [f"{words.ranks(unseen)}, whose calls are not in the snapshot, or uncertain"]
        if unseen
        else []
    )
    columns = [(words.ranks(side), roles.shared(side)) for side in shown]
    return Table(_title(channel), columns, rows, notes)


def _title(channel: Channel) -> str:
    if channel.kind in ("init", "setup"):
        return "Calls that make groups"
    if channel.kind == "group":
        return f"Calls in {phrases.group_name(channel)}"
    return f"Messages of {words.ranks(channel.members)} in {phrases.group_name(channel)}"


def _cell(side: list[int], number: int, calls: dict[int, Call], issued: dict[int, int]) -> Cell:
    """The side's commonest call. Of an abridged rank only the last is known."""
    made = [calls[rank] for rank in side if rank in calls]
    if not made:
        behind = all(issued[rank] < number for rank in side)
        return Cell("not called" if behind else "not in the snapshot", absent=True)
    looks = list(map(_looks, made))
    [(commonest, times)] = Counter(looks).most_common(1)
    call = made[looks.index(commonest)]
    frame = place(call.site)
    facts = [*([where(frame)] if frame else []), *([f"step {call.step}"] if call.step else [])]
    return Cell(signature(call), ", ".join(facts), unlike=len(made) - times)
