"""Describes where every rank was when the job was told to stop.

This is not an incident, because a job can reach its time limit with nothing wrong. If it did hang,
these lines are the only trace.
"""

from hangwatch.diagnosis.reading import phase_of, place
from hangwatch.model import Frame, RankHeartbeat, RankState, Snapshot
from hangwatch.report.text import columns
from hangwatch.report.wording.phrases import signature, where
from hangwatch.runtime import words

_MAX_ROWS = 8


def render(
    snapshot: Snapshot, path: str | None = None, full: bool = False, by_slurm: bool = True
) -> str:
    """Return a line for each group of ranks at one place. `full` lifts the limit on lines."""
    known: list[tuple[RankHeartbeat, RankState | None]] = [
        (s.beat, s) for s in snapshot.ranks.values()
    ]
    known += [(beat, None) for node in snapshot.lost for beat in node.beats]
    alike: dict[tuple[str, ...], list[RankHeartbeat]] = {}
    for beat, state in sorted(known, key=lambda pair: pair[0].rank):
        frame = _place(beat, state)
        call = state.calls[-1] if state and state.calls else None
        raised = ", raised an error" if state and state.ending and state.ending.error else ""
        row = (
            f"{phase_of(state) if state else beat.phase}, step {beat.step}{raised}",
            f"{where(frame)} {frame.function}" if frame else "no known line",
            f"last call {signature(call)} #{call.seq}" if call else "",
        )
        alike.setdefault(row, []).append(beat)
    groups = sorted(alike.items(), key=lambda item: len(item[1]))  # the rarest first
    rows = [
        [f"{words.ranks(b.rank for b in beats)} ({words.nodes(b.host for b in beats)})", *row]
        for row, beats in groups[: None if full else _MAX_ROWS]
    ]
    cause = " (time limit or scancel)" if by_slurm else ""
    lines = [f"hangwatch: the job was told to stop{cause}. Where its ranks stood:"]
    lines += (f"  {line}" for line in columns([[words.plain(c) for c in row] for row in rows]))
    lines += [f"  and {len(groups) - len(rows)} more places"] if len(groups) > len(rows) else []
    lines += [f"  Saved as {path}"] if path else []
    return "".join(words.plain(line).rstrip() + "\n" for line in lines)


def _place(beat: RankHeartbeat, state: RankState | None) -> Frame | None:
    """Return the rank's line of user code: from its stack, or else the last one recorded."""
    if state is None:
        return beat.place
    return place(state.process.stack) or place(state.process.last_place) or beat.place
