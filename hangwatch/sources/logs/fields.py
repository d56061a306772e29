"""Turns the text that a pattern has found into a typed clue."""

import re
import signal
from typing import Any

import msgspec

from hangwatch.model import Error, hostlist
from hangwatch.model.logs import DEFAULT_GROUP, Clue, ClueKind, Quote
from hangwatch.sources.logs.labels import Writer

Fields = dict[str, Any]

_SIGNALS = {signal.strsignal(number): number for number in signal.Signals}
_NUMBERS = {field.name for field in msgspec.structs.fields(Clue) if field.default is None}


def numbers(text: str) -> tuple[int, ...]:
    """Return the ranks in a list such as `1, 3`."""
    return tuple(map(int, re.findall(r"\d{1,6}", text)))


def converted(fields: Fields) -> list[Fields]:
    """Turn a pattern's groups into a clue's fields. A line about several tasks gives several."""
    if "ranks" in fields:
        fields["ranks"] = numbers(fields["ranks"])
    if peers := fields.pop("peers", None):
        fields["size"] = int(peers) + 1
    if text := fields.pop("error", None):
        fields["errors"] = (Error(text),)
    if name := fields.pop("signal", None):
        number = int(name) if name.isdecimal() else _SIGNALS.get(name.strip())
        fields["status"] = -number if number else None
    # A process's first NCCL group is the default one, unless that uses another backend.
    is_first = fields.pop("number", None) == "0"
    if is_first and fields.get("rank") in (
        None,
        int(fields["group_rank"]),
    ):
        fields.setdefault("group", DEFAULT_GROUP)
    hosts = hostlist.expand(fields["host"]) if "host" in fields else []
    if "task" in fields:
        host = {"host": hosts[0] if len(hosts) == 1 else ""} if hosts else {}
        return [fields | host | {"task": task} for task in hostlist.expand(f"[{fields['task']}]")]
    return [fields | {"host": host} for host in hosts] or [fields]


def clue_of(kind: ClueKind, quote: Quote, writer: Writer, fields: Fields) -> tuple[Clue, Writer]:
    """Return a clue, and who it is about: its writer, unless the line names another process."""
    named: Fields = {name: int(fields[name]) for name in ("local", "task") if name in fields}
    values: Fields = {
        name: int(value) if value and name in _NUMBERS else value
        for name, value in fields.items()
        if name not in named
    }
    who = writer.node if "launcher" in fields else writer
    return Clue(kind, quote, **values), who._replace(**named)
