"""Makes one snapshot of a folder of dumps."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from hangwatch.agent.encode import runs
from hangwatch.model import (
    Call,
    Channel,
    Count,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    Stack,
    Stall,
)
from hangwatch.runtime import words
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.dumps import entries, reader
from hangwatch.sources.dumps.entries import Made
from hangwatch.sources.dumps.sites import site

MAX_RANKS = 2**20
_MAX_GUESSES = 2**21  # of a member that has no dump, by the dumps that list no default group
_FILE = re.compile(r"(.*?)([0-9]{1,7})(\.(?:json|pkl|pickle))?", re.IGNORECASE)


def find(folder: Path, prefix: str | None) -> dict[int, Path]:
    """By rank, which a dump tells by its name alone."""
    sets: dict[str, dict[int, Path]] = {}
    try:
        next(folder.iterdir(), None)  # rglob would hide why it finds nothing
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
    except OSError as error:
        remedy = "give the folder that holds the dumps"
        raise HangwatchError(f"cannot read {folder}: {error.strerror}; {remedy}") from None
    for path in paths:
        match = _FILE.fullmatch(path.name)
        if match and path.name.startswith(prefix or "") and not path.name.startswith("."):
            ranks = sets.setdefault(prefix or match[1], {})
            other = ranks.setdefault(int(match[2]), path)
            # Unless they are one dump in both formats.
            if not str(other).startswith(str(path.with_name(match[1] + match[2]))):
                raise HangwatchError(f"{other} and {path} are of the same rank; keep one of them")
    if len(sets) > 1:
        names = ", ".join(map(repr, sorted(sets)[:5]))
        raise HangwatchError(f"{folder} has names that begin with {names}; choose with --prefix")
    if not sets or max(next(iter(sets.values()))) >= MAX_RANKS:
        remedy = "a dump's name must end with its rank, as in nccl_trace_rank_0"
        raise HangwatchError(f"no dumps in {folder}; {remedy}")
    return next(iter(sets.values()))


def snapshot(dumps: Mapping[int, reader.Dump] | Iterable[tuple[int, reader.Dump]]) -> Snapshot:
    """Given one by one, most dumps need not stay in memory."""
    ranks: dict[int, RankState] = {}
    firsts: dict[tuple[str, int], Call] = {}
    users: dict[str, list[int]] = {}
    unlisted = []
    size = count = guessing = 0
    for rank, dump in dumps.items() if isinstance(dumps, Mapping) else dumps:
        listed = _listed_members(dump)
        size = max(size, rank + 1, *(max(members) + 1 for members in listed.values()))
        count, guessing = count + 1, guessing + ("0" not in listed)
        made = entries.calls(dump, {group: len(who) for group, who in listed.items()})
        used = set(map(entries.group_of, dump.entries))
        for group in used:
            users.setdefault(group, []).append(rank)
        if used <= listed.keys():
            ranks[rank] = _state(rank, made, listed, firsts)
        else:
            unlisted.append((rank, made, used, listed))
    if (size - count) * guessing > _MAX_GUESSES:
        few = f"there are only {count} dumps"
        raise HangwatchError(f"rank {size - 1} is named, but {few}; is one damaged or misnamed?")
    for rank, made, used, listed in unlisted:
        # Where a dump lists no members: all for the default group, and else those that used it.
        known = {group: sorted(range(size) if group == "0" else users[group]) for group in used}
        ranks[rank] = _state(rank, made, known | listed, firsts)
    for state in ranks.values():
        state.beat.size = size
    return Snapshot(0, size, ranks, Stall(tuple(sorted(ranks)), 0.0, 0.0), offline=True)


def _listed_members(dump: reader.Dump) -> dict[str, list[int]]:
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


def _channel(made: Made, kind: str, members: list[int], groups: dict[str, list[int]]) -> Channel:
    description = made.entry.process_group[1] if made.entry.process_group else ""
    label = made.group if description in ("", "undefined") else description
    label = "default" if made.group == "0" else label
    spans = tuple(runs(members))
    name = made.group
    if made.entry.process_group is None:  # Its number is the process's own, so members must tell.
        alike = sorted((g for g in groups if groups[g] == groups[name]), key=lambda g: (len(g), g))
        name = str(alike.index(name))
    name += f":{members[0]}>{members[-1]}" if kind == "pair" else ""
    key = f"1/{kind}/{name}/{made.backend}/{hash(spans):x}"
    return Channel(key, "pair" if kind == "pair" else "group", label, made.backend, spans, 1, None)


def _state(
    rank: int,
    made: list[Made],
    members: dict[str, list[int]],
    firsts: dict[tuple[str, int], Call],
) -> RankState:
    channels: dict[tuple[object, ...], Channel] = {}
    issued: dict[str, int] = {}
    open_calls: dict[str, int | None] = {}
    calls: list[Call] = []
    sites: dict[int, Stack] = {}  # by the identity of a stack
    for one in made:
        who, peer = members[one.group], None
        if one.ends is not None:
            # Their numbers are not recorded. Those that are still open can be paired, though.
            if one.finished or not all(0 <= end < len(who) for end in one.ends):
                continue
            who = [who[end] for end in one.ends]
            peer = who[-1] if one.op == "send" else who[0]
        identity = (one.group, one.backend, one.ends)
        channel = channels.get(identity)
        if channel is None:
            channel = _channel(one, "pair" if one.ends else "group", who, members)
            channels[identity] = channel
        key = channel.key
        if one.ends is not None:
            one.seq = issued.get(key, 0) + 1
        issued[key] = one.seq
        open_calls[key] = 0 if one.finished else (open_calls.get(key) or 0) + 1
        stack = id(one.entry.frames)
        if stack not in sites:
            sites[stack] = site(one.entry.frames)
        call = one.call(key, sites[stack], 0, peer)
        # The diagnosis looks only once at a call that like ranks share.
        first = firsts.setdefault((key, one.seq), call)
        calls.append(first if first == call else call)
    # Gloo also retires a call that has timed out, so there it is no sign of success.
    counts = [
        Count(channel, issued[key], channel.backend != "gloo" and not open_calls[key])
        for key, channel in {channel.key: channel for channel in channels.values()}.items()
    ]
    beat = RankHeartbeat(
        id=str(rank),
        host="",
        pid=0,
        key="",
        rank=rank,
        epoch=1,
        counts=counts,
        phase="train",
    )
    return RankState(beat, Process(0, python=False), calls, outstanding=open_calls)
