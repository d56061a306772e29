"""Builds one snapshot from a folder that holds a dump for each rank."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hangwatch.model import (
    DUMP_COVERAGE,
    MAX_RANKS,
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
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say
from hangwatch.sources.dumps import entries, reader, status
from hangwatch.sources.dumps.entries import RecordedCall
from hangwatch.sources.dumps.groups import Groups, channel_of, listed_members

# A dump that does not list the default group is assumed to have every rank in it. This bounds the
# work that one absurd rank number can cause: such dumps, times the ranks that have no dump.
_MAX_ASSUMED_MEMBERS = 2**21
# What torch calls its dumps. They lie in its cache folder, among other files that end in a number.
_TORCH_PREFIXES = ("comm_lib_trace_rank_", "nccl_trace_rank_")
_FILE = re.compile(r"(.*?)([0-9]{1,7})(\.(?:json|pkl|pickle))?", re.IGNORECASE)


def read(folder: Path, prefix: str | None, among: Sequence[Path] = ()) -> Snapshot:
    """Return the snapshot of the dumps whose names begin with `prefix`.

    They are looked for `among` the given files, or else in all of `folder`.
    """
    return _snapshot(_load(_find(folder, prefix, among)))


def _find(folder: Path, prefix: str | None, among: Sequence[Path]) -> dict[int, Path]:
    """Return the path of each rank's dump. Only a file's name says which rank wrote it."""
    sets: dict[str, dict[int, Path]] = {}
    try:
        next(folder.iterdir(), None)  # This raises the errors that rglob would hide.
        paths = sorted(path for path in among or folder.rglob("*") if path.is_file())
    except OSError as error:
        remedy = "give the folder that holds the dumps"
        raise HangwatchError(f"cannot read {folder}: {error.strerror}; {remedy}") from None
    if prefix is None:
        paths = [path for path in paths if path.name.startswith(_TORCH_PREFIXES)] or paths
    for path in paths:
        match = _FILE.fullmatch(path.name)
        if match and path.name.startswith(prefix or "") and not path.name.startswith("."):
            ranks = sets.setdefault(prefix or match[1], {})
            other = ranks.setdefault(int(match[2]), path)
            # Two files for one rank are fine only if they are the same dump in both formats.
            if not str(other).startswith(str(path.with_name(match[1] + match[2]))):
                raise HangwatchError(f"{other} and {path} are of the same rank; keep one of them")
    if len(sets) > 1:
        names = ", ".join(map(repr, sorted(sets)[:5]))
        raise HangwatchError(f"{folder} has names that begin with {names}; choose with --prefix")
    if not sets or max(next(iter(sets.values()))) >= MAX_RANKS:
        remedy = "a dump's name must end with its rank, as in comm_lib_trace_rank_0"
        raise HangwatchError(f"no logs and no dumps in {folder}; {remedy}")
    return next(iter(sets.values()))


def _load(paths: dict[int, Path]) -> Iterator[tuple[int, reader.RecorderDump]]:
    """Yield each dump that can be read, and warn about the others.

    A rank that died while it wrote its dump must not hide what the other dumps show.
    """
    errors, empty = [], True
    for rank, path in paths.items():
        try:
            dump = reader.load(path)
        except HangwatchError as error:
            errors.append(str(error))
            continue
        empty = empty and not (dump.entries or dump.pg_status)
        yield rank, dump
    if len(errors) == len(paths):
        raise HangwatchError(f"{errors[0]}; no dump could be read, so check the folder")
    for message in errors[:5]:
        say(f"{message}, and is left out")
    if len(errors) > 5:
        say(f"{len(errors) - 5} more files are left out")
    if empty:
        raise HangwatchError("the dumps are empty; run the job with TORCH_FR_BUFFER_SIZE=2000")


def _snapshot(dumps: Iterable[tuple[int, reader.RecorderDump]]) -> Snapshot:
    """Build the snapshot. Most dumps are converted as they come, and need not stay in memory."""
    ranks: dict[int, RankState] = {}
    shared_calls: dict[tuple[str, int], Call] = {}
    users: dict[str, list[int]] = {}
    unlisted = []
    statuses: dict[int, status.DumpStatus] = {}
    groups = Groups()
    size = count = without_default = 0
    for rank, dump in dumps:
        listed = listed_members(dump)
        size = max(size, rank + 1, *(max(members) + 1 for members in listed.values()))
        count, without_default = count + 1, without_default + ("0" not in listed)
        recorded = entries.calls(dump, {group: len(who) for group, who in listed.items()})
        statuses[rank] = status.read(dump, listed)
        groups.add(dump, listed, recorded)
        used = set(map(entries.group_of, dump.entries))
        for group in used:
            users.setdefault(group, []).append(rank)
        if used <= listed.keys():
            ranks[rank] = _rank_state(rank, recorded, listed, shared_calls, groups)
        else:
            unlisted.append((rank, recorded, used, listed))
    if (size - count) * without_default > _MAX_ASSUMED_MEMBERS:
        few = f"there are only {count} dumps"
        raise HangwatchError(f"rank {size - 1} is named, but {few}; is one damaged or misnamed?")
    for rank, recorded, used, listed in unlisted:
        # Assume that the default group has every rank, and any other the ranks that used it.
        known = {group: sorted(range(size) if group == "0" else users[group]) for group in used}
        ranks[rank] = _rank_state(rank, recorded, known | listed, shared_calls, groups)
    for rank, state in ranks.items():
        state.beat.size = size
        timed = groups.timed_keys(statuses[rank])
        state.unstarted = {key: count for key, count in state.unstarted.items() if key in timed}
    status.complete_counts(ranks, statuses, groups.channels, groups.unused_channel)
    return Snapshot(0, size, ranks, Stall(tuple(sorted(ranks)), 0.0, 0.0), coverage=DUMP_COVERAGE)


def _rank_state(
    rank: int,
    recorded: list[RecordedCall],
    members: dict[str, list[int]],
    shared_calls: dict[tuple[str, int], Call],
    groups: Groups,
) -> RankState:
    """Return the state of a rank of which nothing is known but its calls."""
    channels: dict[tuple[object, ...], Channel] = {}
    issued: dict[str, int] = {}
    open_calls: dict[str, int | None] = {}
    unstarted: dict[str, int] = {}
    calls: list[Call] = []
    sites: dict[int, Stack] = {}  # by the id of an entry's list of frames
    for one in recorded:
        ranks, peer = members[one.group], None
        if one.ends is not None:
            # Messages have no sequence numbers, so only the unfinished ones can be paired.
            if one.finished or not all(0 <= end < len(ranks) for end in one.ends):
                continue
            ranks = [ranks[end] for end in one.ends]
            peer = ranks[-1] if one.op == "send" else ranks[0]
        identity = (one.group, one.backend, one.ends)
        channel = channels.get(identity)
        if channel is None:
            channel = channel_of(one, "pair" if one.ends else "group", ranks, members)
            channels[identity] = channel
            if one.ends is None:
                groups.channels.setdefault(one.group, channel)
        key = channel.key
        if one.ends is not None:
            one.seq = issued.get(key, 0) + 1
        issued[key] = one.seq
        open_calls[key] = 0 if one.finished else (open_calls.get(key) or 0) + 1
        if one.ends is None:
            begun = one.finished or one.entry.state == "started"
            unstarted[key] = 0 if begun else unstarted.get(key, 0) + 1
        stack = id(one.entry.frames)
        if stack not in sites:
            sites[stack] = entries.call_site(one.entry.frames)
        call = one.call(key, sites[stack], 0, peer)
        # Equal calls become one object, which the diagnosis then examines only once.
        first = shared_calls.setdefault((key, one.seq), call)
        calls.append(first if first == call else call)
    # Gloo also retires a call that has timed out, so its counts are never settled.
    counts = [
        Count(channel, issued[key], channel.traits.enqueues and not open_calls[key])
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
    return RankState(
        beat, Process(0, python=False), calls, outstanding=open_calls, unstarted=unstarted
    )
