"""Works out the process groups that the dumps mention: their members, names and channels."""

import re
from typing import Literal

from hangwatch.agent.layout import runs
from hangwatch.model import MAX_RANKS, Channel
from hangwatch.runtime import words
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.dumps import entries, reader, status
from hangwatch.sources.dumps.entries import RecordedCall


class Groups:
    """What the dumps say about each process group between them, by the group's name."""

    def __init__(self) -> None:
        self.channels: dict[str, Channel] = {}  # of the groups that have collectives in some dump
        self._listed: dict[str, tuple[str, list[int]]] = {}  # the description and the members
        self._timed: set[str] = set()
        self._backend = entries.DEFAULT_BACKEND

    def add(
        self, dump: reader.RecorderDump, listed: dict[str, list[int]], recorded: list[RecordedCall]
    ) -> None:
        for name, members in listed.items():
            config = dump.pg_config.get(name) if isinstance(dump.pg_config, dict) else None
            description = config.desc if isinstance(config, reader.GroupConfig) else ""
            self._listed.setdefault(name, (description, members))
        started = (e for e in dump.entries if e.state == "started" or e.time_discovered_started_ns)
        self._timed.update(map(entries.group_of, started))
        self._backend = recorded[-1].backend if recorded else self._backend

    def timed_keys(self, own: status.DumpStatus) -> set[str]:
        """Return the channels on which this rank's entries show which calls have started."""
        timed = set()
        for name in own.groups & self.channels.keys():
            row = own.rows.get(own.numbers.get(name, ""))
            # A row decides once it has a finished call. Until then the other members' entries do.
            if row is not None and row.last_completed_collective > 0:
                is_timed = row.last_started_collective > 0
            else:
                is_timed = name in self._timed
            if is_timed and self.channels[name].traits.has_start_events:
                timed.add(self.channels[name].key)
        return timed

    def unused_channel(self, name: str) -> Channel | None:
        """Return the channel of a group that has no entry in any dump, if some dump lists it."""
        if name not in self._listed:
            return None
        description, members = self._listed[name]
        return _new_channel("group", name, _label(name, description), self._backend, members)


def listed_members(dump: reader.RecorderDump) -> dict[str, list[int]]:
    """Return the members of each group that the dump lists, by the group's name."""
    found = {}
    for name, config in dump.pg_config.items() if isinstance(dump.pg_config, dict) else ():
        text = "" if isinstance(config, list) else config.ranks  # a list in torch 2.3
        members = config if isinstance(config, list) else [*map(int, re.findall(r"\d{1,9}", text))]
        if name != "" and members:
            if not 0 <= min(members) <= max(members) < MAX_RANKS:
                which = words.ranks([max(members, key=abs)])
                raise HangwatchError(f"a dump lists {which}, which no job has; is it damaged?")
            found[str(name)] = members
    return found


def channel_of(
    call: RecordedCall,
    kind: Literal["group", "pair"],
    members: list[int],
    groups: dict[str, list[int]],
) -> Channel:
    """Return the call's channel, with a key that is the same in every member's dump."""
    description = call.entry.process_group[1] if call.entry.process_group else ""
    label, name = _label(call.group, description), call.group
    if call.entry.process_group is None:
        # In torch 2.3 each process numbers its groups itself, so they are matched by members.
        alike = sorted((g for g in groups if groups[g] == groups[name]), key=lambda g: (len(g), g))
        name = str(alike.index(name))
    name += f":{members[0]}>{members[-1]}" if kind == "pair" else ""
    return _new_channel(kind, name, label, call.backend, members)


def _label(group: str, description: str) -> str:
    if group == "0":
        return "default"
    return group if description in ("", "undefined") else description


def _new_channel(
    kind: Literal["group", "pair"], name: str, label: str, backend: str, members: list[int]
) -> Channel:
    spans = tuple(runs(members))
    return Channel(
        f"1/{kind}/{name}/{backend}/{hash(spans):x}", kind, label, backend, spans, 1, None
    )
