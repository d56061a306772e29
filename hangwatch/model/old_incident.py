"""Fills in the typed fields of an incident of revision 0, which holds those facts only as words.

This is the only code that parses an incident's sentences. Its patterns describe what the first
release wrote, so they must not follow later changes of the wording.
"""

import re

from msgspec.structs import replace

from hangwatch.model.calls import MAX_RANKS
from hangwatch.model.incident import (
    INCIDENT_REVISION,
    CallTable,
    Incident,
    NamedRanks,
    ReportedSuspect,
    TableCell,
)
from hangwatch.model.suspects import PlaceMeaning, ProcessRole

# Every repetition is bounded, so that a damaged file cannot cause endless work.
_RANKS = re.compile(r"ranks? ([-\d,.]{1,320})(?: and (\d{1,9}) more)?")
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9})|,(\d{1,9}),\.\.\.,(\d{1,9}))?")
_MAX_SPANS = 16
_CALL_NUMBER = re.compile(r"#(\d{1,18})")
_TITLE = re.compile(r"(?:The calls differ|The ranks parted earlier,) in (.*):", re.DOTALL)
_CYCLE_COLUMNS = ["who", "waits in", "for"]
_ROLES: dict[str, ProcessRole] = {
    "rank": "rank",
    "loader worker": "loader worker",
    "worker": "worker",
}
_MEANINGS: dict[str, PlaceMeaning] = {
    "is at": "current",
    "was at": "earlier",
    "was last seen at": "last seen",
    "made its last call at": "last call",
    "raised at": "raised",
    "died at": "died",
    "left at": "left",
    "ran out of data at": "out of data",
    "was slow at": "slow",
    "has not been heard from": "unheard",
    "has stopped answering": "lost",
    "left no dump": "no dump",
    "has exited": "exited",
}


def upgrade(old: Incident) -> Incident:
    """Return the incident with the typed fields that its words imply."""
    return replace(
        old,
        revision=INCIDENT_REVISION,
        suspects=list(map(_suspect, old.suspects)),
        calls=old.calls and _table(old.calls),
        parting=old.parting and _table(old.parting),
        stacks=[replace(group, ranks=parse_ranks(group.who)) for group in old.stacks],
    )


def parse_ranks(label: str) -> NamedRanks:
    """Return the ranks at the start of a label, such as `ranks 0-1,5,13,...,509 and 7 more`."""
    match = _RANKS.match(label)
    if match is None:
        return NamedRanks()
    runs = []
    for first, last, second, end in _SPAN.findall(match[1])[:_MAX_SPANS]:
        start, stop = int(first), min(int(last or end or first) + 1, MAX_RANKS)
        if start < stop:
            runs.append((start, stop, min(max(1, int(second or 0) - start), MAX_RANKS)))
    return NamedRanks(tuple(runs), unknown=int(match[2] or 0))


def _suspect(old: ReportedSuspect) -> ReportedSuspect:
    role = _ROLES.get(old.process, "child")
    name = old.process.removeprefix("child ") if role == "child" else ""
    return replace(old, role=role, name=name, meaning=_MEANINGS.get(old.verb))


def _table(old: CallTable) -> CallTable:
    cells = [[TableCell(*text.partition("\t")[::2]) for text in row] for row in old.rows]
    labels = [row[0] if row else "" for row in old.rows]
    if old.columns == _CYCLE_COLUMNS:
        return replace(old, shape="cycle", cells=cells, row_ranks=list(map(parse_ranks, labels)))
    marked = old.marked is not None and 0 <= old.marked < len(labels)
    number = _CALL_NUMBER.fullmatch(labels[old.marked or 0]) if marked else None
    title = _TITLE.fullmatch(old.title)
    return replace(
        old,
        shape="sides",
        cells=cells,
        group=title[1] if title else None,
        seq=int(number[1]) if number else None,
        column_ranks=list(map(parse_ranks, old.columns)),
    )
