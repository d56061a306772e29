"""The page's diagram of who waits for whom: a cycle, the sides of a mismatch, or a tree.

Ranks that wait alike share a box. In the tree, each rank appears once, with the wait that leads
most directly to the root. That way, merging ranks cannot invent a cycle, and no arrow points away
from the suspects.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from hangwatch.diagnosis.reading import call_at
from hangwatch.diagnosis.rules import cycles
from hangwatch.diagnosis.waits import Graph, Wait, pending_call
from hangwatch.model import CallTable, Incident, Snapshot
from hangwatch.model.incident import NamedRanks, TableCell
from hangwatch.report.page.roles import ListedRanks, RankRoles, Role, listed
from hangwatch.report.wording import phrases
from hangwatch.report.wording.passage import describe
from hangwatch.runtime import words

_MAX_BOXES = 16
_MAX_BRANCHES = 3
_MAX_DEPTH = 5
_MAX_LISTED = 40
_MAX_RING = 8


@dataclass
class WaitBox:
    """A box of ranks, and the arrow from it to the ranks that they wait for."""

    who: str
    role: Role
    size: int = 0  # how many ranks it holds
    note: str = ""
    call: str = ""  # the call that they wait in, if it is known
    at: str = ""  # the place of that call
    alike: int = 0  # how many more waits, in groups of the same name, it stands for
    behind: list["WaitBox"] = field(default_factory=list)  # those that wait for it


@dataclass
class WaitDiagram:
    """Everything that the section on waits shows."""

    ring: list[WaitBox] = field(default_factory=list)  # a cycle, in order
    top: WaitBox | None = None  # the root of the tree
    mismatch: bool = False  # the root is a call, and the boxes behind it are its sides
    left_out: str = ""  # the ranks of further sides
    listed: list[tuple[str, str, str]] = field(default_factory=list)  # who, in what, for whom
    total: int = 0  # how many waits there are


def draw(
    incident: Incident | None, snapshot: Snapshot | None, graph: Graph, roles: RankRoles
) -> WaitDiagram:
    """Return the diagram for the incident, or for the snapshot's own waits if there is none."""
    drawn = WaitDiagram(total=len(graph.waits))
    if incident is not None and incident.advisory and not incident.waiting:
        return WaitDiagram()  # The job is running, so a wait at this instant means nothing.
    if snapshot is not None:
        first = dict.fromkeys((*graph.on(roles.suspects), *graph.waits))
        drawn.listed = [_table_row(snapshot, wait, roles) for wait in list(first)[:_MAX_LISTED]]
    table, ends = (incident.calls if incident else None), roles.suspects
    if incident is None and snapshot is not None:
        ends = graph.roots(snapshot.ranks)
        if cycle := graph.cycle(snapshot.ranks):
            finding = cycles.explain(snapshot, graph, cycle)
            table = describe(finding.reason, finding, snapshot).calls
    if table is not None and table.shape == "cycle":
        # Draw the verdict's own cycle. On NCCL it comes from a replay, so the graph may lack it.
        links = [
            (row, listed(ranks))
            for row, ranks in zip(table.cells[:_MAX_RING], table.row_ranks, strict=False)
            if len(row) > 1
        ]
        drawn.ring = [_box_from_table(row[0].text, label, row[1], roles) for row, label in links]
        ends = ends.union(*(label.ranks for _, label in links))
        behind = _behind(snapshot, graph, roles, ends)
        drawn.top = WaitBox("the cycle", "other", behind=behind) if behind else None
    elif table and incident and incident.kind == "collective_mismatch" and _marked_calls(table):
        drawn.top, drawn.left_out = _mismatch(table, roles)
        drawn.mismatch = True
    elif ends:
        # Ranks wait for a straggler in every step, so the call in this snapshot is incidental.
        incidental = incident is not None and incident.advisory
        behind = _behind(None if incidental else snapshot, graph, roles, ends)
        if behind:
            drawn.top = WaitBox(words.ranks(ends), roles.shared(ends), len(ends), behind=behind)
    elif roles.waiting and incident is not None:
        hosts = [suspect.host for suspect in incident.suspects if suspect.host]
        top = (
            WaitBox(words.nodes(hosts), "suspect")
            if hosts
            else WaitBox("no rank is named", "unheard")
        )
        top.behind = [_plain_box(roles.waiting, roles)]
        drawn.top = top
    return drawn


def _table_row(snapshot: Snapshot, wait: Wait, roles: RankRoles) -> tuple[str, str, str]:
    """Return who waits, in which call, and for whom.

    At the rendezvous, a waiting rank that a trimmed snapshot lacks would look absent, so it is not
    named as late.
    """
    late = [rank for rank in wait.laggards if rank in snapshot.ranks or rank not in roles.waiting]
    whom = words.ranks(late) if late else "unknown"
    return words.ranks(wait.waiters), phrases.call_name(pending_call(snapshot, wait)), whom


def _box_from_table(who: str, label: ListedRanks, cell: TableCell, roles: RankRoles) -> WaitBox:
    """Return the box for a row or a column of the incident's table."""
    call = cell.text if label.ranks else ""
    return WaitBox(
        who, roles.of_label(label), len(label.ranks) + label.more, call=call, at=cell.place
    )


def _marked_calls(table: CallTable) -> list[tuple[str, NamedRanks, TableCell]]:
    """Return each side's label, ranks and call in the table's marked row."""
    if table.marked is None or not 0 <= table.marked < len(table.cells):
        return []
    sides = zip(table.columns, table.column_ranks, table.cells[table.marked], strict=False)
    return list(sides)[1 : _MAX_BRANCHES + 2]


def _mismatch(table: CallTable, roles: RankRoles) -> tuple[WaitBox, str]:
    """Return a box for the mismatched call with each side behind it, and the ranks left out."""
    sides = [(who, listed(ranks), cell) for who, ranks, cell in _marked_calls(table)]
    behind = [_box_from_table(*side, roles) for side in sides]
    top = WaitBox(f"call #{table.seq}", "other", note=table.title.rstrip(":"), behind=behind)
    labels = [label for _, label, _ in sides]
    rest = (roles.suspects | roles.waiting).difference(*(label.ranks for label in labels))
    return top, words.ranks(rest) if rest and not any(label.more for label in labels) else ""


def _plain_box(ranks: Collection[int], roles: RankRoles) -> WaitBox:
    return WaitBox(words.ranks(ranks), roles.shared(ranks), len(ranks))


def _behind(
    snapshot: Snapshot | None, graph: Graph, roles: RankRoles, ends: set[int]
) -> list[WaitBox]:
    """Return the tree of ranks that wait for `ends`. Those that do not fit share a last box."""
    top = WaitBox("", "other")
    seen, visited = set(ends), set[Wait]()
    pending = [(top, ends, 0)]
    for parent, awaited, depth in pending:
        if snapshot is None or depth == _MAX_DEPTH:
            break
        alike: dict[tuple[str, str], list[Wait]] = {}
        for wait in graph.on(awaited):
            if wait not in visited:
                visited.add(wait)
                alike.setdefault((wait.channel.kind, wait.channel.label), []).append(wait)
        # The smallest group comes first: its members are blocked there before any larger one.
        for waits in sorted(alike.values(), key=lambda waits: len(waits[0].waiters)):
            waits = [wait for wait in waits if not seen.issuperset(wait.waiters)]
            if waits and len(parent.behind) < _MAX_BRANCHES and len(pending) < _MAX_BOXES:
                ranks = {rank for wait in waits for rank in wait.waiters} - seen
                seen |= ranks
                parent.behind.append(_waiting_box(snapshot, waits, ranks, roles))
                pending.append((parent.behind[-1], ranks, depth + 1))
    rest = (roles.waiting or graph.upstream(ends)) - seen
    return top.behind + ([_plain_box(rest, roles)] if rest else [])


def _waiting_box(
    snapshot: Snapshot, waits: list[Wait], ranks: set[int], roles: RankRoles
) -> WaitBox:
    box, first = _plain_box(ranks, roles), waits[0]
    calls = (call_at(snapshot.ranks[rank], first.channel.key, first.seq) for rank in first.waiters)
    call = next(filter(None, calls), None)
    box.call = phrases.call_name(pending_call(snapshot, first))
    box.at = ", ".join(phrases.call_origin(call)) if call else ""
    box.alike = len(waits) - 1
    return box
