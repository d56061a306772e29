"""A job that has ended with status 0, and without its planned work done."""

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import where
from hangwatch.model import Snapshot
from hangwatch.runtime import words

_CALLED = ("sys.exit", "exit", "os._exit")
_ENOUGH = 0.9


def explain(snapshot: Snapshot) -> Finding | None:
    if any(beat.failed for beat in snapshot.beats.values()):
        return None
    return _some_left(snapshot) or _ran_out(snapshot)


def _some_left(snapshot: Snapshot) -> Finding | None:
    """If all ranks leave, they have agreed to."""
    furthest = max(beat.step for beat in snapshot.beats.values())
    left = {
        rank: state.ending
        for rank, state in sorted(snapshot.ranks.items())
        if state.ending and state.ending.how in _CALLED and 0 < state.beat.step < _ENOUGH * furthest
    }
    if not left:
        return None
    rank, ending = next(iter(left.items()))
    step = snapshot.ranks[rank].beat.step
    return Finding(
        "early_exit",
        words.ranks(left, f"{suspects.fate(ending)} after step {step}")
        + f"; others made {furthest}",
        [suspects.ended(snapshot.ranks[rank], ending) for rank, ending in left.items()],
        phase="train",
        advice=["If that is a failure, exit with an error. If not, let all ranks leave together."],
    )


def _ran_out(snapshot: Snapshot) -> Finding | None:
    short = {
        r: s.ending.shortfall
        for r, s in sorted(snapshot.ranks.items())
        if s.ending and s.ending.shortfall
    }
    if not short:
        return None
    first = next(iter(short.values()))
    # Under Join, the others go on with their data.
    if max(b.step for b in snapshot.beats.values()) * _ENOUGH > min(
        snapshot.ranks[r].beat.step for r in short
    ):
        return None
    named = {"bar": "The progress bar's total", "max_steps": "The trainer's max_steps"}[
        first.source
    ]
    return Finding(
        "early_exit",
        f"the job ended with status 0 at step {first.done} of {first.total}: "
        f"its data ran out at {where(first.loop)}",
        [
            suspects.at(snapshot.ranks[r], (found.loop,), "ran out of data at", [])
            for r, found in short.items()
        ],
        phase="train",
        step=first.done,
        evidence=[f"{named} is {first.total}."],
        advice=["Loop over the data for more epochs, or plan as many steps as it holds."],
    )
