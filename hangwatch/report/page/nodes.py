"""The map of ranks by node. A large job has a mark for each node, and its like nodes folded."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice

from hangwatch.model import Incident, Snapshot
from hangwatch.model.calls import MAX_RANKS
from hangwatch.model.record import Record
from hangwatch.report.page.markup import clip, count
from hangwatch.report.page.roles import ORDER, Role, Roles
from hangwatch.runtime import words

_MAX_CARDS = 24
_MAX_CELLS = 32  # of a card
_MAX_MARKS = 2048
_UNPLACED = ""


@dataclass
class Node:
    name: str
    ranks: dict[Role, list[int]]
    blamed: bool  # the node itself

    @property
    def role(self) -> Role:
        return "suspect" if self.blamed else min(self.ranks, key=ORDER.index, default="unheard")


@dataclass
class Card:
    name: str
    note: str
    role: Role
    cells: list[tuple[Role, str]]


@dataclass
class Mark:
    column: int
    row: int
    role: Role
    title: str


@dataclass
class Map:
    size: str
    counts: dict[Role, int]
    cards: list[Card]
    left_out: int  # nodes without a card
    marks: list[Mark]
    columns: int
    nodes_a_mark: int


def draw(
    incident: Incident | None, snapshot: Snapshot | None, record: Record | None, roles: Roles
) -> Map | None:
    homes = _homes(incident, snapshot, record, roles)
    blamed = set(incident.bad_nodes if incident else ())
    blamed |= {s.host for s in (incident.suspects if incident else ()) if s.host and s.rank is None}
    by_name: dict[str, dict[Role, list[int]]] = {}
    for rank in sorted(homes):
        by_name.setdefault(homes[rank], {}).setdefault(roles.of(rank), []).append(rank)
    for name in (*sorted(blamed), *(node.name for node in (snapshot.lost if snapshot else ()))):
        by_name.setdefault(name, {})
    nodes = [Node(name, ranks, name in blamed) for name, ranks in by_name.items()]
    if not nodes:
        return None
    placed = [node for node in nodes if node.name != _UNPLACED]
    size = count(len(homes), "rank")
    size += f" on {count(len(placed), 'node')}" if placed == nodes else ""
    found = Counter(map(roles.of, homes))
    counts = {role: found[role] for role in ORDER if found[role]}
    if len(nodes) <= _MAX_CARDS:
        return Map(size, counts, [_card([node]) for node in nodes], 0, [], 0, 1)
    groups = _fold(nodes)
    cards = [_card(group) for group in groups[:_MAX_CARDS]]
    each = math.ceil(len(placed) / _MAX_MARKS)
    columns = 64 if len(placed) <= 768 else 96
    marks = [
        _mark(placed[start : start + each], *divmod(start // each, columns))
        for start in range(0, len(placed), each)
    ]
    return Map(size, counts, cards, sum(map(len, groups[_MAX_CARDS:])), marks, columns, each)


def _homes(
    incident: Incident | None, snapshot: Snapshot | None, record: Record | None, roles: Roles
) -> dict[int, str]:
    """The record has every rank. But the incident's world may be another than the record's."""
    size = snapshot.size if snapshot and snapshot.ranks else record.size if record else 0
    homes = dict.fromkeys(chain(range(min(size, MAX_RANKS)), roles.known), _UNPLACED)
    recorded = (
        (rank, name)
        for name, runs in (record.nodes.items() if record else ())
        for run in runs
        for rank in (range(*run) if run[2] else ())
    )
    homes.update(pair for pair in islice(recorded, MAX_RANKS) if not size or pair[0] < size)
    if snapshot is not None:
        homes.update(snapshot.homes)
        beats = chain(snapshot.beats.values(), *(node.beats for node in snapshot.lost))
        homes.update((beat.rank, beat.host) for beat in beats if beat.host)
    suspects = incident.suspects if incident else ()
    homes.update((s.rank, s.host) for s in suspects if s.host and s.rank is not None)
    return homes


def _fold(nodes: list[Node]) -> list[list[Node]]:
    """Nodes whose ranks have the same roles become one, but a few suspects keep their own."""
    alike: dict[tuple[object, ...], list[Node]] = {}
    apart = {node.name for node in islice((n for n in nodes if n.role == "suspect"), 8)}
    for node in nodes:
        own = node.name if node.name in apart or node.name == _UNPLACED else None
        alike.setdefault((own, node.blamed, frozenset(node.ranks)), []).append(node)
    return sorted(alike.values(), key=lambda group: (ORDER.index(group[0].role), len(group)))


def _card(nodes: list[Node]) -> Card:
    first = nodes[0]
    by_role = {
        role: [rank for node in nodes for rank in node.ranks[role]]
        for role in ORDER
        if role in first.ranks
    }
    total = sum(map(len, by_role.values()))
    if total <= _MAX_CELLS and not nodes[1:]:
        each = sorted((rank, role) for role, ranks in by_role.items() for rank in ranks)
        cells = [(role, str(rank)) for rank, role in each]
    else:
        cells = [(role, words.ranges(ranks)) for role, ranks in by_role.items()]
    names = list(dict.fromkeys(clip(node.name, 40) for node in nodes))
    notes = [words.node_names(names)] if nodes[1:] else []
    notes += ["blamed as a whole"] if first.blamed else []
    notes += [] if total else ["its ranks are unknown"]
    name = count(len(nodes), "node") if nodes[1:] else first.name or "node unknown"
    return Card(name, "; ".join(notes), first.role, cells)


def _mark(nodes: list[Node], row: int, column: int) -> Mark:
    odd = min(nodes, key=lambda node: ORDER.index(node.role))
    ranks = [rank for ranks in odd.ranks.values() for rank in ranks]
    title = clip(odd.name, 40) + (f": {words.ranks(ranks)}" if ranks else "")
    return Mark(
        column, row, odd.role, title + (f", and {len(nodes) - 1} more" if nodes[1:] else "")
    )
