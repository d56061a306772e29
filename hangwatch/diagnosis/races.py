"""Recognises a race between two threads, which looks like other branches or a failed link."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.acting import awaited_caller
from hangwatch.diagnosis.callers import family
from hangwatch.diagnosis.reading import place
from hangwatch.diagnosis.sequences import Sequences
from hangwatch.model import Call, RankState, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.gaps import ThreadOrder
from hangwatch.model.reasons import Mismatch, Race
from hangwatch.model.suspects import Suspect

_LOOK_BACK = 64  # Calls that are alike pair silently, so the race may lie before the mismatch.


def with_race(snapshot: Snapshot, finding: Finding) -> Finding:
    """Return the finding restated as a race on one group, or with a possible race on the GPUs."""
    if finding.kind in ("communication_stall", "deadlock") and not finding.proven:
        ranks = tuple(rank for rank, state in snapshot.ranks.items() if _shares_its_gpu(state))
        return replace(finding, gaps=(ThreadOrder(ranks), *finding.gaps)) if ranks else finding
    mismatch = finding.reason
    if not isinstance(mismatch, Mismatch) or mismatch.comparison.channel.kind != "group":
        return finding
    channel, seq = mismatch.comparison.channel, mismatch.comparison.seq
    sequences = Sequences(snapshot)
    for number in range(seq, max(seq - _LOOK_BACK, 0), -1):
        row = sequences.at(channel, number)
        if all(call.thread is None for call in row.values()):
            continue
        awaited = {rank for rank in row if awaited_caller(snapshot.ranks[rank])}
        if racing := next(_racing_calls(snapshot, row, awaited), None):
            found = (_suspect(snapshot.ranks[s.rank or 0], racing, s) for s in finding.suspects)
            reason = Race(mismatch, *racing)
            return replace(finding, reason=reason, suspects=tuple(found), divergence=None)
    return finding


def _shares_its_gpu(state: RankState) -> bool:
    """Return whether several of the rank's threads have enqueued calls that have not finished.

    A call is recorded before it is enqueued, so the journal's order need not be the GPU's.
    """
    busy = {key for key, count in state.outstanding.items() if count}
    busy.update(state.blocked_in[:1] if state.blocked_in else ())
    if len(busy) < 2:
        return False
    queued = {c.channel.key for c in state.beat.counts if c.channel.traits.enqueues} & busy
    last = {call.channel: call.thread for call in state.calls if call.channel in queued}
    return len(set(last.values())) > 1


def _racing_calls(
    snapshot: Snapshot, row: dict[int, Call], awaited: Collection[int]
) -> Iterator[tuple[Call, Call]]:
    """Yield calls of two threads that met in this row, a background thread's call first."""
    met = {_identity(call): call for call in row.values()}
    if len(met) == 1:
        return
    for rank, call in row.items():
        # Another thread of this rank has since made the call that another rank made here.
        for later in snapshot.ranks[rank].calls:
            swapped = later.channel == call.channel and later.seq > call.seq
            if swapped and later.thread != call.thread and _identity(later) in met:
                yield (later, call) if call.thread is None else (call, later)
    # The call of a main thread may be still to come. But one that waits for the other takes turns
    # with it, and a group that only one thread of each rank uses has no race either.
    rival = next((call for call in met.values() if call.thread is None), None)
    if rival is None:
        return
    for rank, call in row.items():
        if call.thread is None or rank in awaited:
            continue
        calls = snapshot.ranks[rank].calls
        sites = {c.site for c in calls if c.channel == call.channel and c.thread is None}
        # One rank's thread may be meant to meet the main threads of the others, as in a server.
        if rival.site in sites or (sites and rival.op != call.op):
            yield call, rival


def _identity(call: Call) -> tuple[object, ...]:
    """Return what is the same for a call and its counterparts on the other ranks."""
    return family(call.thread), call.op, call.site, call.elements


def _suspect(state: RankState, racing: tuple[Call, Call], made: Suspect) -> Suspect:
    """Place a suspect at the call that needs a group of its own, if it has made that call."""
    kinds = ((family(call.thread), call.site) for call in racing if place(call.site))
    own = (c for kind in kinds for c in reversed(state.calls) if (family(c.thread), c.site) == kind)
    call = next(own, None)
    return made if call is None else suspects.calling(state, call)
