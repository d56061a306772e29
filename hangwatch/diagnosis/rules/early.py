"""Finds a job that has ended with status 0, but without doing its planned work."""

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.endings import fate
from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import DataRanOut, LeftEarly

_EXIT_CALLS = ("sys.exit", "exit", "os._exit")
_ENOUGH = 0.9  # A rank that made this share of the furthest rank's steps counts as finished.


def explain(snapshot: Snapshot) -> Finding | None:
    """Return why the job ended early, or None if it did not, or if a rank failed."""
    if any(beat.failed for beat in snapshot.beats.values()):
        return None
    furthest = max(beat.step for beat in snapshot.beats.values())
    return _some_left(snapshot, furthest) or _data_ran_out(snapshot, furthest)


def _some_left(snapshot: Snapshot, furthest: int) -> Finding | None:
    """Find ranks that exited long before the others. If all exit together, they meant to."""
    left = {
        rank: state.ending
        for rank, state in sorted(snapshot.ranks.items())
        if state.ending and state.ending.how in _EXIT_CALLS
        if 0 < state.beat.step < _ENOUGH * furthest
    }
    if not left:
        return None
    first, ending = next(iter(left.items()))
    return Finding(
        "early_exit",
        LeftEarly(tuple(left), fate(ending), snapshot.ranks[first].beat.step, furthest),
        tuple(suspects.ended(snapshot.ranks[rank], ending) for rank, ending in left.items()),
        phase="train",
    )


def _data_ran_out(snapshot: Snapshot, furthest: int) -> Finding | None:
    states = snapshot.ranks
    short = {
        r: s.ending.shortfall for r, s in sorted(states.items()) if s.ending and s.ending.shortfall
    }
    # Under Join some ranks run out of data by design, while the others go on with theirs.
    if not short or min(states[rank].beat.step for rank in short) < _ENOUGH * furthest:
        return None
    first = next(iter(short.values()))
    return Finding(
        "early_exit",
        DataRanOut(first),
        tuple(suspects.at(states[r], (found.loop,), "out of data") for r, found in short.items()),
        phase="train",
        step=first.done,
    )
