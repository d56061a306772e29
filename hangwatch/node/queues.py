"""Tells from an agent's reading of its NCCL queues which of a rank's calls are still open."""

from collections.abc import Iterable, Mapping

from hangwatch.model import Call, RankState
from hangwatch.node.journal import CallRecord
from hangwatch.probes.records import QueuesRecord

# A reading describes a rank for this long, since its agent would have made a newer one.
FRESH_S = 2.0
# A call that was unfinished for this long was being waited for, and not just passing through.
_STUCK_S = 1.0


def is_stuck(reading: QueuesRecord) -> bool:
    """Return whether the reading's open calls had stood still for a while."""
    return reading.at - reading.since >= _STUCK_S


def has_advanced(earlier: QueuesRecord | None, later: QueuesRecord | None) -> bool:
    """Return whether the GPU has finished calls between two readings, while the host made none."""
    if earlier is None or later is None:
        return False
    before, after = ({(r.channel, r.issued): r.finished for r in q.rows} for q in (earlier, later))
    return before.keys() == after.keys() and any(
        finished is not None and (after[call] or 0) > finished for call, finished in before.items()
    )


def fill(state: RankState, reading: QueuesRecord, keys: Mapping[int, str], holds: bool) -> None:
    """Set the state's `outstanding`, `unstarted` and `blocked_in`. `keys` names the channels.

    What had finished or started stays so. What had not is believed only if the reading `holds`.
    Calls made since the reading are then open too, if they are behind an open one.
    """
    beat = state.beat
    rows = {keys.get(row.channel): row for row in reading.rows}
    for count in beat.counts:
        channel, issued = count.channel, count.issued
        if not channel.backend.startswith("nccl") or channel.epoch != beat.epoch or count.settled:
            continue
        state.outstanding[channel.key] = None
        if (row := rows.get(channel.key)) is None:
            continue
        state.outstanding[channel.key] = _left(row.finished, row.issued, issued, holds)
        if (unstarted := _left(row.started, row.issued, issued, holds)) is not None:
            state.unstarted[channel.key] = unstarted
        if holds and reading.blocked_in == (row.channel, issued):
            state.blocked_in = (channel.key, issued)


def calls_to_read(reading: QueuesRecord | None) -> int:
    """Return how many of a rank's last calls probably reach back to its oldest open one."""
    if reading is None:
        return 0
    return 16 + 2 * sum(r.issued - r.finished for r in reading.rows if r.finished is not None)


def oldest_open(state: RankState, calls: Iterable[CallRecord | Call]) -> str | None:
    """Return the channel of the oldest unfinished call, if `calls` reach back to it."""
    first = {
        (count.channel.key, count.issued - left + 1)
        for count in state.beat.counts
        if (left := state.outstanding.get(count.channel.key))
    }
    found = [key for call in calls if (key := (call.channel, call.seq)) in first]
    return found[0][0] if found and set(found) == first else None


def _left(done: int | None, issued_then: int, issued: int, holds: bool) -> int | None:
    """Return how many of `issued` calls are not done, if `done` of `issued_then` were."""
    if done is not None and done >= issued:
        return 0
    return issued - done if done is not None and holds and done < issued_then else None
