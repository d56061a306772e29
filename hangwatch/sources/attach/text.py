"""The answer where there is no verdict: where each rank is, and what it does."""

from hangwatch.diagnosis import gpus
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import place, where
from hangwatch.report.text import columns, wrapped
from hangwatch.runtime import words
from hangwatch.sources.attach import caveats
from hangwatch.sources.attach.judge import Picture

_MAX_ROWS = 16
_DOING = {
    "moves": "moves",
    "gpu": "waits for its GPU",
    "left": "has left its script",
    "polls": "polls",
    "stuck": "stands still",
}


def headline(picture: Picture) -> str:
    time = words.duration(picture.seen.duration_s)
    moving = picture.that("moves")
    if not picture.states:
        return "no hang: the job's ranks have ended while they were looked at"
    if not moving and picture.seen.ended:
        return f"no hang yet: a rank has exited during these {time}, so look again"
    if not moving:
        busy = words.ranks(picture.that("busy"), "is busy", "are busy")
        return f"cannot tell without stacks: {busy}, which may be work or a spin (seen for {time})"
    text = words.ranks(moving, "moves", "move")
    if waiting := picture.that("calls", "gpu", "polls"):
        text = words.ranks(moving, "works", "work")
        text += f" while {words.ranks(waiting, 'waits', 'wait')}"
    if still := picture.that("stuck"):
        text += f", though {words.ranks(still, 'stands still', 'stand still')}"
    return f"no hang: {text} (seen for {time})"


def render(picture: Picture) -> str:
    seen = picture.seen
    sections = [[f"hangwatch: {headline(picture)}"]]
    if picture.states:
        notes = Finding("all_stalled", "", [])
        gpus.explain(seen.snapshot, notes)
        unknown = caveats.unknown(seen)
        if moving := picture.that("moves"):
            unknown.insert(
                0, f"whether {words.ranks(moving)} will finish: an endless loop moves too"
            )
        sections += [
            _table(picture),
            [
                *wrapped(notes.evidence),
                *wrapped([f"Unknown: {item}." for item in unknown]),
                *wrapped([f"Try: {item}" for item in caveats.advice(seen)]),
            ],
        ]
    return "\n\n".join("\n".join(words.plain(t).rstrip() for t in s) for s in sections) + "\n"


def _table(picture: Picture) -> list[str]:
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, state in picture.states.items():
        stand, frame = picture.stands[rank], place(state.process.stack)
        doing = f"waits in {stand.call}" if stand.call else _DOING.get(stand.kind, "")
        if state.process.main is None:
            row = (f"pid {state.process.pid}", caveats.condition(picture.seen, rank))
        else:
            use = caveats.use_of(picture.seen.traces[state.process.pid])
            doing += f", {use}" if use and picture.that("moves") == {rank} else ""
            doing += ", holding the GIL" if state.process.holds_gil else ""
            row = (f"{where(frame)} {frame.function}" if frame else "no line of the user's", doing)
        alike.setdefault(row, []).append(rank)
    if picture.seen.gone:
        alike["-", "exited"] = sorted(picture.seen.gone)
    groups = sorted(alike.items(), key=lambda item: len(item[1]))  # the odd ones first
    rows = [[words.ranks(ranks), *map(words.plain, row)] for row, ranks in groups[:_MAX_ROWS]]
    more = [f"  and {len(groups) - _MAX_ROWS} more places"] if groups[_MAX_ROWS:] else []
    return [*(f"  {line}" for line in columns(rows)), *more]
