"""Corrects the counts of ranks whose agent could not count their last calls.

Without the hook, the agent's thread counts the calls a few times a second. A rank that has died,
been stopped or kept the GIL since has made more than its heartbeat says. It would seem to be
furthest behind, and even the rank that really holds up the job would seem to wait for it.
"""

from msgspec.structs import replace

from hangwatch.model import Count, RankState, Snapshot


def caught_up(snapshot: Snapshot) -> Snapshot | None:
    """Credit such ranks with the calls that all their peers have finished, if any lacks some."""
    stale = {rank: state for rank, state in snapshot.ranks.items() if _is_stale(state)}
    if not stale:
        return None
    finished: dict[str, int] = {}
    for state in (state for rank, state in snapshot.ranks.items() if rank not in stale):
        for count in state.beat.counts:
            key, left = count.channel.key, state.outstanding.get(count.channel.key)
            if count.channel.kind == "group" and left is not None and not count.distrusted:
                finished[key] = min(count.issued - left, finished.get(key, count.issued))

    def is_behind(count: Count) -> bool:
        return count.issued < finished.get(count.channel.key, 0)

    changed = {}
    for rank, state in stale.items():
        if any(map(is_behind, state.beat.counts)):
            counts = [
                replace(count, issued=finished[count.channel.key]) if is_behind(count) else count
                for count in state.beat.counts
            ]
            changed[rank] = replace(state, beat=replace(state.beat, counts=counts, last_call=None))
    return replace(snapshot, ranks=snapshot.ranks | changed) if changed else None


def _is_stale(state: RankState) -> bool:
    halted = state.process.holds_gil or state.process.state == "stopped" or state.beat.dead
    # A rank that leaves its script counts its calls as it does.
    return bool(state.beat.unhooked) and halted and not state.beat.left
