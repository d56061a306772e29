"""The wait-for graph, with like ranks folded: a cycle, the sides of a mismatch, or a tree.

In the tree each rank has the one wait that leads most directly to the top. So folding cannot
make up a cycle, and nothing points away from the suspects.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from hangwatch.diagnosis.reading import call_at, place
from hangwatch.diagnosis.rules import cycles
from hangwatch.diagnosis.waits import Graph, Wait, pending_call
from hangwatch.model import CallTable, Incident, Snapshot
from hangwatch.report.page.roles import Role, Roles, named
from hangwatch.report.wording import phrases
from hangwatch.report.wording.passage import describe
from hangwatch.report.wording.phrases import where
from hangwatch.runtime import words

_MAX_BOXES = 16
_MAX_BRANCHES = 3
_MAX_DEPTH = 5
_MAX_LISTED = 40
_MAX_RING = 8


@dataclass
class Box:
    """Some ranks, with the arrow that leaves them."""

    who: str
    role: Role
    size: int = 0
    note: str = ""
    call: str = ""  # empty where it is not known
    at: str = ""
    alike: int = 0  # further waits that are folded into it
    behind: list["Box"] = field(default_factory=list)


@dataclass
class Waits:
    ring: list[Box] = field(default_factory=list)
    top: Box | None = None
    mismatch: bool = False
    left_out: str = ""
    listed: list[tuple[str, str, str]] = field(default_factory=list)
    total: int = 0


def is_ring(table: CallTable | None) -> bool:
    return table is not None and table.columns == ["who", "waits in", "for"]


def draw(incident: Incident | None, snapshot: Snapshot | None, graph: Graph, roles: Roles) -> Waits:
    drawn = Waits(total=len(graph.waits))
    if incident is not None and incident.advisory and not incident.waiting:
        return Waits()  # The job runs, so a wait of this instant means nothing.
    if snapshot is not None:
        first = dict.fromkeys((*graph.on(roles.suspects), *graph.waits))
        drawn.listed = [_listed(snapshot, wait, roles) for wait in list(first)[:_MAX_LISTED]]
    table, ends = (incident.calls if incident else None), roles.suspects
    if incident is None and snapshot is not None:
        ends = graph.roots(snapshot.ranks)
        if cycle := graph.cycle(snapshot.ranks):
            finding = cycles.explain(snapshot, graph, cycle)
            table = describe(finding.reason, finding, snapshot).calls
    if table is not None and is_ring(table):
        # The verdict's own cycle: on NCCL it comes from a replay, and not from the counts.
        rows = [row for row in table.rows[:_MAX_RING] if len(row) > 1]
        drawn.ring = [_box_of(row[0], row[1], roles) for row in rows]
        ends = ends.union(*(named(box.who)[0] for box in drawn.ring))
        behind = _behind(snapshot, graph, roles, ends)
        drawn.top = Box("the cycle", "other", behind=behind) if behind else None
    elif incident and incident.kind == "collective_mismatch" and (top := _sides(table, roles)):
        drawn.top, drawn.mismatch = top, True
        sides = [named(box.who) for box in top.behind]
        rest = (ends | roles.waiting).difference(*(ranks for ranks, _ in sides))
        drawn.left_out = words.ranks(rest) if rest and not any(more for _, more in sides) else ""
    elif ends:
        # Those that wait for a straggler do so in every step, and not in one call.
        chance = incident is not None and incident.advisory
        behind = _behind(None if chance else snapshot, graph, roles, ends)
        if behind:
            drawn.top = Box(words.ranks(ends), roles.shared(ends), len(ends), behind=behind)
    elif roles.waiting and incident is not None:
        hosts = [suspect.host for suspect in incident.suspects if suspect.host]
        top = Box(words.nodes(hosts), "suspect") if hosts else Box("no rank is named", "unheard")
        top.behind = [_rest(roles.waiting, roles)]
        drawn.top = top
    return drawn


def _listed(snapshot: Snapshot, wait: Wait, roles: Roles) -> tuple[str, str, str]:
    """At the rendezvous, a waiting rank that the snapshot leaves out would pass for absent."""
    late = [rank for rank in wait.laggards if rank in snapshot.ranks or rank not in roles.waiting]
    whom = words.ranks(late) if late else "unknown"
    return words.ranks(wait.waiters), phrases.call_name(pending_call(snapshot, wait)), whom


def _box_of(who: str, cell: str, roles: Roles) -> Box:
    call, _, at = cell.partition("\t")
    ranks, more = named(who)
    return Box(who, roles.of_named(who), len(ranks) + more, call=call if ranks else "", at=at)


def _sides(table: CallTable | None, roles: Roles) -> Box | None:
    if table is None or table.marked is None or not 0 <= table.marked < len(table.rows):
        return None
    row = table.rows[table.marked]
    sides = list(zip(table.columns[1:], row[1:], strict=False))[: _MAX_BRANCHES + 1]
    behind = [_box_of(who, cell, roles) for who, cell in sides]
    note = table.title.rstrip(":")
    return Box(f"call {row[0]}", "other", note=note, behind=behind) if sides else None


def _rest(ranks: Collection[int], roles: Roles) -> Box:
    return Box(words.ranks(ranks), roles.shared(ranks), len(ranks))


def _behind(snapshot: Snapshot | None, graph: Graph, roles: Roles, ends: set[int]) -> list[Box]:
    """Those that wait for `ends`, level by level. What does not fit joins the last box."""
    top = Box("", "other")
    seen, crossed = set(ends), set[Wait]()
    pending = [(top, ends, 0)]
    for parent, awaited, depth in pending:
        if snapshot is None or depth == _MAX_DEPTH:
            break
        alike: dict[tuple[str, str], list[Wait]] = {}
        for wait in graph.on(awaited):
            if wait not in crossed:
                crossed.add(wait)
                alike.setdefault((wait.channel.kind, wait.channel.label), []).append(wait)
        # The narrowest group first, since its members stand there, and only later in a wider one.
        for waits in sorted(alike.values(), key=lambda waits: len(waits[0].waiters)):
            waits = [wait for wait in waits if not seen.issuperset(wait.waiters)]
            if waits and len(parent.behind) < _MAX_BRANCHES and len(pending) < _MAX_BOXES:
                ranks = {rank for wait in waits for rank in wait.waiters} - seen
                seen |= ranks
                parent.behind.append(_waiters(snapshot, waits, ranks, roles))
                pending.append((parent.behind[-1], ranks, depth + 1))
    rest = (roles.waiting or graph.upstream(ends)) - seen
    return top.behind + ([_rest(rest, roles)] if rest else [])


def _waiters(snapshot: Snapshot, waits: list[Wait], ranks: set[int], roles: Roles) -> Box:
    box, first = _rest(ranks, roles), waits[0]
    calls = (call_at(snapshot.ranks[rank], first.channel.key, first.seq) for rank in first.waiters)
    call = next(filter(None, calls), None)
    frame = place(call.site) if call else None
    box.call = phrases.call_name(pending_call(snapshot, first))
    box.at = where(frame) if frame else ""
    box.alike = len(waits) - 1
    return box
