"""Completes the ranks' counts from the dumps' `pg_status`, where the entries do not tell them.

A dump may list only its unfinished calls, or its ring may have lost a group's entries. The status
still has the numbers of each group's last enqueued and last completed call. Sends and receives
write their own numbers into the same row, so a group that has any gains nothing from it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hangwatch.model import Channel, Count, RankState
from hangwatch.sources.dumps.entries import group_of, groups_with_messages
from hangwatch.sources.dumps.reader import GroupStatus, RecorderDump


class DumpStatus(NamedTuple):
    """What one rank's dump says about its groups, besides their calls."""

    rows: dict[str, GroupStatus]  # by the rank's own number for the group
    numbers: dict[str, str]  # those numbers, by the group's name, as far as they are known
    groups: set[str]  # the groups of which it has entries
    with_messages: set[str]  # the groups that have carried sends or receives
    complete: bool  # its entries are all the calls that the rank has ever made
    lists_open_calls: bool  # every unfinished call has an entry


def read(dump: RecorderDump, listed: Mapping[str, object]) -> DumpStatus:
    """Return the status in a dump. `listed` has the names of the groups in its `pg_config`."""
    rows = dump.pg_status
    numbers = {group_of(e): str(e.pg_id) for e in dump.entries if str(e.pg_id) in rows}
    # Both the names and the numbers usually count up as groups are made.
    if len(rows) == len(listed) and all(map(str.isdecimal, (*rows, *listed))):
        in_order = dict(zip(sorted(listed, key=_value), sorted(rows, key=_value), strict=True))
        numbers = in_order if numbers.items() <= in_order.items() else numbers
    complete = dump.entries[-1].record_id == len(dump.entries) - 1 if dump.entries else not rows
    # A ring can have lost an unfinished call only if its oldest entry is unfinished too.
    lists_open = dump.lists_entries and all(e.state == "completed" for e in dump.entries[:1])
    groups = set(map(group_of, dump.entries))
    return DumpStatus(rows, numbers, groups, groups_with_messages(dump), complete, lists_open)


def _value(digits: str) -> tuple[int, str]:
    return len(digits), digits


def complete_counts(
    states: Mapping[int, RankState],
    statuses: Mapping[int, DumpStatus],
    channels: Mapping[str, Channel],
    unused_channel: Callable[[str], Channel | None],
) -> None:
    """Correct each rank's counts in place.

    `channels` has the channel of each group that has entries in some dump, by the group's name.
    `unused_channel` makes the channel of a group that has none.
    """
    with_messages = set().union(*(status.with_messages for status in statuses.values()))
    usual_numbers = {name: n for status in statuses.values() for name, n in status.numbers.items()}
    for name in sorted({*channels, *usual_numbers}):
        channel = channels.get(name) or unused_channel(name)
        if channel is None:
            continue
        members = [rank for rank in channel.members if rank in states]
        rows = {}
        if channel.traits.enqueues and name not in with_messages:
            possible = _possible_counts([states[rank] for rank in members], channel)
            for rank in members:
                row = _row(statuses[rank], name, usual_numbers, channel)
                is_guess = name not in statuses[rank].numbers
                if row and not (is_guess and row.last_enqueued_collective not in possible):
                    rows[rank] = row
        if name not in channels and not (len(rows) == len(members) and _agree(rows)):
            continue
        for rank, row in rows.items():
            _apply(states[rank], channel, row)
        complete = {rank for rank in members if statuses[rank].complete}
        if channel.traits.enqueues:  # An empty dump may only have left out the finished calls.
            complete = {rank for rank in complete if statuses[rank].groups}
        _fill_in([states[rank] for rank in members], channel, complete)


def _possible_counts(members: list[RankState], channel: Channel) -> range:
    """Return how many calls a member without entries can have made, by those of its peers.

    It has made each call that a peer has finished, and has finished none that a peer has not made.
    """
    issued = [count.issued for state in members if (count := _count(state, channel))]
    finished = max(_finished(members, channel), default=0)
    return range(finished, max(finished, min(issued, default=0)) + 1)


def _finished(members: list[RankState], channel: Channel) -> list[int]:
    """Return how many calls each member has finished, leaving out those that have no count."""
    return [
        count.issued - (state.outstanding.get(channel.key) or 0)
        for state in members
        if (count := _count(state, channel))
    ]


def _row(
    status: DumpStatus, name: str, usual_numbers: Mapping[str, str], channel: Channel
) -> GroupStatus | None:
    """Return a group's row, in the numbers of its entries.

    Failing all else, a member is taken to number the group as another one does.
    """
    number = status.numbers.get(name)
    if (
        number is None
        and not status.complete
        and usual_numbers.get(name) not in status.numbers.values()
    ):
        number = usual_numbers.get(name)
    row = status.rows.get(number or "")
    if row is None or row.last_completed_collective > row.last_enqueued_collective:
        return None
    shift = channel.traits.status_by_op_id
    enqueued = row.last_enqueued_collective + shift
    # The status lags behind the GPU, whereas the entries are brought up to date for the dump.
    completed = enqueued if status.lists_open_calls else row.last_completed_collective + shift
    return GroupStatus(enqueued, completed, row.last_started_collective)


def _agree(rows: Mapping[int, GroupStatus]) -> bool:
    """Return whether the rows can be of collectives, which end only once all have begun."""
    finished = max((row.last_completed_collective for row in rows.values()), default=0)
    return all(finished <= row.last_enqueued_collective for row in rows.values())


def _count(state: RankState, channel: Channel) -> Count | None:
    return next((count for count in state.beat.counts if count.channel.key == channel.key), None)


def _apply(state: RankState, channel: Channel, row: GroupStatus) -> None:
    """Take a rank's count from its row, if it has no entry in the group."""
    enqueued, key = row.last_enqueued_collective, channel.key
    if _count(state, channel) is None and enqueued > 0:
        outstanding = max(enqueued - max(row.last_completed_collective, 0), 0)
        state.beat.counts.append(Count(channel, enqueued, settled=not outstanding))
        state.outstanding[key] = outstanding
        if row.last_started_collective >= 0:
            state.unstarted[key] = min(outstanding, max(enqueued - row.last_started_collective, 0))


def _fill_in(members: list[RankState], channel: Channel, complete: set[int]) -> None:
    """Take a member of which nothing tells to stand just before its peers' oldest open call.

    Otherwise it would seem to have made no call at all, and call 45,265 would be reported as 1.
    """
    finished = min(_finished(members, channel), default=0)
    for state in members if finished > 0 else ():
        if _count(state, channel) is None and state.beat.rank not in complete:
            state.beat.counts.append(Count(channel, finished, settled=True))
            state.outstanding[channel.key] = 0
