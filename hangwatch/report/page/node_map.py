"""The page's map of ranks by node.

A small job gets a box for each node. A large job gets a grid with a small mark for each node, and
one box for each group of nodes whose ranks have the same roles.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice

from hangwatch.model import Incident, Snapshot
from hangwatch.model.calls import MAX_RANKS
from hangwatch.model.incident import OddReading
from hangwatch.model.record import Record
from hangwatch.report.page.markup import clip
from hangwatch.report.page.roles import ORDER, RankRoles, Role
from hangwatch.runtime import words
from hangwatch.runtime.words import count

_MAX_BOXES = 24
_MAX_CELLS = 32  # ranks that one box shows singly
_MAX_MARKS = 2048
_MAX_READINGS = 4  # in one box
_UNPLACED = ""  # the node name for ranks whose node is unknown


@dataclass
class NodeRanks:
    """One node, with its ranks sorted by role."""

    name: str
    ranks: dict[Role, list[int]]
    blamed: bool  # the verdict blames the node itself, and not only ranks on it
    readings: list[OddReading]

    @property
    def role(self) -> Role:
        """The most notable role among the node's ranks."""
        return "suspect" if self.blamed else min(self.ranks, key=ORDER.index, default="unheard")


@dataclass
class NodeBox:
    """The box for one node, or for several that are alike. A cell is a rank or a range."""

    name: str
    note: str
    role: Role
    cells: list[tuple[Role, str]]
    readings: list[OddReading]  # a few of them


@dataclass
class NodeMark:
    """One square of a large job's grid. `title` is its tooltip."""

    column: int
    row: int
    role: Role
    title: str
    odd: bool  # one of its nodes has an odd reading


@dataclass
class NodeMap:
    """Everything that the section on ranks shows."""

    size: str  # such as "16 ranks on 2 nodes"
    counts: dict[Role, int]
    boxes: list[NodeBox]
    left_out: int  # how many nodes are in no box
    marks: list[NodeMark]  # empty if every node has a box of its own
    columns: int
    nodes_per_mark: int


def draw(
    incident: Incident | None, snapshot: Snapshot | None, record: Record | None, roles: RankRoles
) -> NodeMap | None:
    """Return the map, or None if no rank and no node is known."""
    hosts = _hosts_by_rank(incident, snapshot, record, roles)
    blamed = set(incident.bad_nodes if incident else ())
    blamed |= {s.host for s in (incident.suspects if incident else ()) if s.host and s.rank is None}
    by_name: dict[str, dict[Role, list[int]]] = {}
    for rank in sorted(hosts):
        by_name.setdefault(hosts[rank], {}).setdefault(roles.of(rank), []).append(rank)
    for name in (*sorted(blamed), *(node.name for node in (snapshot.lost if snapshot else ()))):
        by_name.setdefault(name, {})
    odd: dict[str, list[OddReading]] = {}
    for reading in (incident and incident.odd_readings) or ():
        odd.setdefault(reading.host, []).append(reading)
        by_name.setdefault(reading.host, {})
    nodes = [NodeRanks(n, ranks, n in blamed, odd.get(n, [])) for n, ranks in by_name.items()]
    if not nodes:
        return None
    placed = [node for node in nodes if node.name != _UNPLACED]
    size = count(len(hosts), "rank")
    size += f" on {count(len(placed), 'node')}" if placed == nodes else ""
    found = Counter(map(roles.of, hosts))
    counts = {role: found[role] for role in ORDER if found[role]}
    if len(nodes) <= _MAX_BOXES:
        return NodeMap(size, counts, [_box([node]) for node in nodes], 0, [], 0, 1)
    groups = _group_alike(nodes)
    boxes = [_box(group) for group in groups[:_MAX_BOXES]]
    each = math.ceil(len(placed) / _MAX_MARKS)
    columns = 64 if len(placed) <= 768 else 96
    marks = [
        _mark(placed[start : start + each], *divmod(start // each, columns))
        for start in range(0, len(placed), each)
    ]
    return NodeMap(size, counts, boxes, sum(map(len, groups[_MAX_BOXES:])), marks, columns, each)


def _hosts_by_rank(
    incident: Incident | None, snapshot: Snapshot | None, record: Record | None, roles: RankRoles
) -> dict[int, str]:
    """Return the node of each rank.

    Only the record lists every rank. It may describe another world than the incident does, so the
    snapshot and the suspects override it.
    """
    size = snapshot.size if snapshot and snapshot.ranks else record.size if record else 0
    hosts = dict.fromkeys(chain(range(min(size, MAX_RANKS)), roles.known), _UNPLACED)
    recorded = (
        (rank, name)
        for name, runs in (record.nodes.items() if record else ())
        for run in runs
        for rank in (range(*run) if run[2] else ())
    )
    hosts.update(pair for pair in islice(recorded, MAX_RANKS) if not size or pair[0] < size)
    if snapshot is not None:
        hosts.update(snapshot.homes)
        beats = chain(snapshot.beats.values(), *(node.beats for node in snapshot.lost))
        hosts.update((beat.rank, beat.host) for beat in beats if beat.host)
    suspects = incident.suspects if incident else ()
    hosts.update((s.rank, s.host) for s in suspects if s.host and s.rank is not None)
    return hosts


def _group_alike(nodes: list[NodeRanks]) -> list[list[NodeRanks]]:
    """Group the nodes whose ranks have the same roles. The first notable nodes stay apart."""
    alike: dict[tuple[object, ...], list[NodeRanks]] = {}
    apart = {node.name for node in islice((n for n in nodes if n.role == "suspect"), 8)}
    apart |= {node.name for node in islice((n for n in nodes if n.readings), 8)}
    for node in nodes:
        own = node.name if node.name in apart or node.name == _UNPLACED else None
        alike.setdefault((own, node.blamed, bool(node.readings), frozenset(node.ranks)), []).append(
            node
        )
    return sorted(alike.values(), key=lambda group: (ORDER.index(group[0].role), len(group)))


def _box(nodes: list[NodeRanks]) -> NodeBox:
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
    return NodeBox(name, "; ".join(notes), first.role, cells, first.readings[:_MAX_READINGS])


def _mark(nodes: list[NodeRanks], row: int, column: int) -> NodeMark:
    """Return one mark for some neighbouring nodes. It shows the most notable of them."""
    leading = min(nodes, key=lambda node: ORDER.index(node.role))
    ranks = [rank for ranks in leading.ranks.values() for rank in ranks]
    title = clip(leading.name, 40) + (f": {words.ranks(ranks)}" if ranks else "")
    title += f", and {len(nodes) - 1} more" if nodes[1:] else ""
    return NodeMark(column, row, leading.role, title, any(node.readings for node in nodes))
