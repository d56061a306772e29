"""The page's tables of collectives, with the ranks side by side around the call that matters."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hangwatch.diagnosis.callers import family
from hangwatch.diagnosis.sequences import Sequences, sides
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, CallTable, Channel, Incident, Snapshot
from hangwatch.report.page.roles import RankRoles, Role, listed
from hangwatch.report.wording import phrases
from hangwatch.report.wording.phrases import call_origin, signature
from hangwatch.runtime import words

_BEFORE, _AFTER = 6, 3  # how many calls are shown around a marked one
_MAX_TABLES = 3
_MAX_COLUMNS = 4
_MAX_TRIED = 64  # ranks whose groups are searched for the one that the verdict names
_MAX_ROWS = 16  # of a table that is copied from the incident

CallNotes = dict[int, str]  # a note such as "differ here", by the call's number


@dataclass
class AlignedCell:
    """The call that the ranks of one column made under one number."""

    call: str
    at: str = ""
    absent: bool = False  # there is no call to show, and `call` says why
    unlike: int = 0  # how many ranks of the column made another call


@dataclass
class AlignedRow:
    """The calls that have one sequence number."""

    number: str
    cells: list[AlignedCell]
    mark: str = ""
    differs: bool = False
    after_gap: bool = False  # calls are left out above this row


@dataclass
class AlignedCalls:
    """A table of one channel's calls. Ranks that made the same calls share a column."""

    title: str
    columns: list[tuple[str, Role]]
    rows: list[AlignedRow]
    left_out: list[str] = field(default_factory=list)


def align(
    incident: Incident | None, snapshot: Snapshot | None, graph: Graph, roles: RankRoles
) -> list[AlignedCalls]:
    """Return the tables for the calls that the incident marks, and for those that ranks wait in.

    They are built from the snapshot, which has more calls than the incident. Where that is not
    possible, the incident's own table is copied.
    """
    reported = [
        (table, mark)
        for table, mark in (
            (incident and incident.calls, "differ here"),
            (incident and incident.parting, "parted here"),
        )
        if table and table.shape == "sides"
    ]
    if snapshot is None:
        return [_copied(table, mark, roles) for table, mark in reported]
    sequences, copied = Sequences(snapshot), []
    found: dict[Channel, CallNotes] = {}
    for table, mark in reported:
        if spot := _locate(table, snapshot, sequences, roles):
            found.setdefault(spot[0], {}).setdefault(spot[1], mark)
        else:
            copied.append(_copied(table, mark, roles))
    if incident is None or not (incident.advisory or incident.kind == "collective_mismatch"):
        for channel, seq, mark in _calls_waited_in(snapshot, graph, roles):
            found.setdefault(channel, {}).setdefault(seq, mark)
    shown = list(found)[:_MAX_TABLES]
    made = (_table(snapshot, sequences, channel, found[channel], roles) for channel in shown)
    tables = [table for table in made if table.rows] + copied
    if tables and len(found) > len(shown):
        tables[-1].left_out.append("further groups with a wait, which the table of waits lists")
    return tables


def _copied(table: CallTable, mark: str, roles: RankRoles) -> AlignedCalls:
    """Convert one of the incident's tables as it is."""
    rows = [
        AlignedRow(
            row[0].text,
            [AlignedCell(cell.text, cell.place) for cell in row[1 : _MAX_COLUMNS + 1]],
            mark if index == table.marked else "",
        )
        for index, row in enumerate(table.cells[:_MAX_ROWS])
        if row
    ]
    labels = list(zip(table.columns, table.column_ranks, strict=False))[1 : _MAX_COLUMNS + 1]
    columns = [(who, roles.of_label(listed(ranks))) for who, ranks in labels]
    return AlignedCalls(table.title.rstrip(":"), columns, rows)


def _locate(
    table: CallTable, snapshot: Snapshot, sequences: Sequences, roles: RankRoles
) -> tuple[Channel, int] | None:
    """Find the channel and the number of the table's marked call among the suspects' channels."""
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
    # The channels between pairs of ranks all have their group's name, so it can be ambiguous.
    return (fitting[0], seq) if len(fitting) == 1 else None


def _calls_waited_in(
    snapshot: Snapshot, graph: Graph, roles: RankRoles
) -> Iterator[tuple[Channel, int, str]]:
    """Yield the calls in which suspects wait or are waited for. Without any, yield a last call."""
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


def _comparable(call: Call | None) -> tuple[object, ...] | None:
    """Return what must be equal for two calls to be shown as one."""
    if call is None:
        return None
    shape = (call.op, call.dtype, call.elements, call.root, call.reduce_op, call.flaw)
    return shape, call.site, call.step, family(call.thread)


def _table(
    snapshot: Snapshot, sequences: Sequences, channel: Channel, marks: CallNotes, roles: RankRoles
) -> AlignedCalls:
    """Build the table for one channel, around its marked calls."""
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
            rank: (
                rank in roles.suspects,
                *((n < seq, _comparable(at.get(rank))) for seq, at in marked),
            )
            for rank, n in issued.items()
        }
    )
    # The largest side comes first, as the reference, and then the suspects.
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
        rows.append(AlignedRow(f"#{number}", cells, marks.get(number, ""), differs, gap))
    hidden = [rank for side in found[_MAX_COLUMNS:] for rank in side]
    unseen = [rank for rank in members if rank not in issued]
    notes = [f"{words.ranks(hidden)}, with yet other calls"] if hidden else []
    notes += (
        [f"{words.ranks(unseen)}, whose calls are not in the snapshot, or uncertain"]
        if unseen
        else []
    )
    columns = [(words.ranks(side), roles.shared(side)) for side in shown]
    return AlignedCalls(_title(channel), columns, rows, notes)


def _title(channel: Channel) -> str:
    if channel.kind in ("init", "setup"):
        return "Calls that make groups"
    if channel.kind == "group":
        return f"Calls in {phrases.group_name(channel)}"
    return f"Messages of {words.ranks(channel.members)} in {phrases.group_name(channel)}"


def _cell(
    side: list[int], number: int, calls: dict[int, Call], issued: dict[int, int]
) -> AlignedCell:
    """Return the side's most common call. An abridged rank has only its last call to count."""
    made = [calls[rank] for rank in side if rank in calls]
    if not made:
        behind = all(issued[rank] < number for rank in side)
        return AlignedCell("not called" if behind else "not in the snapshot", absent=True)
    keys = list(map(_comparable, made))
    [(commonest, times)] = Counter(keys).most_common(1)
    call = made[keys.index(commonest)]
    facts = [*call_origin(call), *([f"step {call.step}"] if call.step else [])]
    return AlignedCell(signature(call), ", ".join(facts), unlike=len(made) - times)
