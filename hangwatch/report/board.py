"""Lays out `hangwatch status`: 80 columns and a few rows, however many ranks the job has."""

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.text import Text

from hangwatch.model.calls import RENDEZVOUS_OPS
from hangwatch.model.status import Notice, Row, Status, WorldStatus
from hangwatch.runtime import words

WIDTH = 80
_MAX_ROWS, _MAX_WORLDS, _MAX_NOTICES = 7, 3, 3
_COLUMNS = {"RANKS": 16, "STATE": 8, "STEP": 8, "PHASE": 10, "LAST COLLECTIVE": 18, "IDLE": 7}
_MAX_ACTOR_ROWS = 12
_ACTOR_COLUMNS = {"PROCESS": 36, "STATE": 8, "TASK": 24, "IDLE": 7}
_STYLES = {
    **dict.fromkeys(("hung", "suspect", "failed", "lost"), "bold red"),
    **dict.fromkeys(("quiet", "awaited", "missing", "exited", "slow", "suspended"), "bold yellow"),
    "running": "green",
}
_STATE_LABELS = {"waiting": "NOT STUCK"}  # Every other state is shown as its own name, in capitals.


def render(statuses: list[Status]) -> Text:
    """Return the status of each job, with colours."""
    return Text("\n\n").join(Text("\n").join(_job(status)) for status in statuses)


def _wrapped(line: str, indent: str = "", limit: int = 3) -> list[str]:
    """Wrap a line to at most `limit` lines. Widths count terminal cells, not characters."""
    lines = textwrap.wrap(words.plain(line), WIDTH - len(indent) - 2, break_on_hyphens=False)
    lines = [part for one in lines for part in chop_cells(one, WIDTH - len(indent) - 2)]
    if len(lines) > limit:
        lines[limit - 1 :] = [_cut(" ".join(lines[limit - 1 :]), WIDTH - len(indent) - 2)]
    return [indent + "  " * bool(index) + one for index, one in enumerate(lines)]


def _cut(text: str, width: int) -> str:
    text = words.plain(text)
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def _job(status: Status) -> Iterator[Text]:
    ranks = sum(world.size for world in status.worlds)
    facts = [*([_cut(status.script, 28)] if status.script else [])]
    facts += [f"{ranks:,} rank{'s' * (ranks != 1)}"] if ranks else []
    facts += [] if status.running_s is None else [f"up {words.duration(status.running_s)}"]
    title = f"job {status.job} on {_cut(status.host, 20)}: {', '.join(facts) or 'state unknown'}"
    yield Text(_cut(title, WIDTH), "bold")
    slow = any(n.kind in ("slowdown", "straggler") and n.open for n in status.incidents)
    if status.actors:
        yield from _actors(status)
    elif not status.worlds and status.state != "unknown":
        yield from _state(status.state, "no rank runs at present")
    for index, world in enumerate(status.worlds[:_MAX_WORLDS]):
        yield from [Text()] if index or status.actors else []
        yield from _world(world, slow and not index)
    if status.worlds[_MAX_WORLDS:]:
        yield Text(f"and {len(status.worlds) - _MAX_WORLDS} more worlds; see --json")
    lines = [line for note in status.notes for line in _wrapped(words.sentence(note))]
    shown = {status.summary, *(world.summary for world in status.worlds)}
    for notice in status.incidents[-_MAX_NOTICES:]:
        lines += _notice(notice, notice.headline in shown)
    yield from map(Text, ["", *lines] if lines else [])


def _state(state: str, summary: str) -> Iterator[Text]:
    head = _STATE_LABELS.get(state, state.upper())
    first, *rest = _wrapped(f"{head}: {summary}")
    yield Text.assemble((head, _STYLES.get(state, "bold")), first.removeprefix(head))
    yield from map(Text, rest)


def _world(world: WorldStatus, slow: bool) -> Iterator[Text]:
    summary = world.summary
    if world.state == "quiet" and world.hung_in_s is not None:
        summary += f"; counts as hung in {words.duration(world.hung_in_s)}"
    yield from _state("slow" if slow and world.state == "running" else world.state, summary)
    yield Text()
    yield Text(" ".join([*(name.ljust(width) for name, width in _COLUMNS.items()), "GPU"]), "dim")
    # The last row has the most usual state. It is always shown, to compare the others with.
    hidden = world.rows[_MAX_ROWS - 1 : -1] if len(world.rows) > _MAX_ROWS else []
    for row in world.rows[: _MAX_ROWS - 1] if hidden else world.rows:
        yield from _row(row)
    if hidden:
        yield Text(
            f"{sum(len(row.ranks) for row in hidden):,} more ranks stand elsewhere; see --json"
        )
        yield from _row(world.rows[-1])


def _actors(status: Status) -> Iterator[Text]:
    """Yield the state of a Ray job, and the table of its processes."""
    yield from _state(status.state, status.summary)
    yield Text()
    yield Text(
        " ".join(name.ljust(width) for name, width in _ACTOR_COLUMNS.items()).rstrip(), "dim"
    )
    for row in status.actors[:_MAX_ACTOR_ROWS]:
        count, (host, pid) = len(row.processes), row.processes[0]
        name = row.name + (f" x{count}" if count > 1 else "")
        cells = (name, row.state, row.task or "-", words.duration(row.since_progress_s))
        widths = _ACTOR_COLUMNS.values()
        line = Text(
            " ".join(set_cell_size(_cut(c, w), w) for c, w in zip(cells, widths, strict=True))
        )
        start = _ACTOR_COLUMNS["PROCESS"] + 1
        line.stylize(_STYLES.get(row.state, ""), start, start + len(row.state))
        line.rstrip()
        yield line
        facts = [row.place and f"at {row.place}", row.waits_for and f"for {row.waits_for}", row.bar]
        facts += [words.ranks(row.ranks)] if row.ranks else []
        facts += [f"pid {pid} on {host}"] if count == 1 and row.state != "idle" else []
        if any(facts):
            yield Text(_cut(f"    {', '.join(filter(None, facts))}", WIDTH))
    if hidden := sum(len(row.processes) for row in status.actors[_MAX_ACTOR_ROWS:]):
        yield Text(f"and {hidden:,} more processes; see --json")


def _span(span: tuple[int, int] | None, width: int) -> str:
    """Format a lowest and a highest value as `3-5`, or only the lowest if both do not fit."""
    if span is None:
        return "-"
    both = "-".join(map(str, dict.fromkeys(span)))
    return both if len(both) <= width else str(span[0])


def _call(row: Row) -> str:
    if row.call is None:
        return "-"
    width = _COLUMNS["LAST COLLECTIVE"]
    if row.call in RENDEZVOUS_OPS:
        return row.call
    numbered = f"{row.call} #{_span(row.call_number, width - len(row.call) - 2)}"
    return numbered if len(numbered) <= width else row.call


def _gpu(row: Row) -> str:
    percent = f"{_span(row.gpu_percent, 6)}%" if row.gpu_percent else "?"
    return percent if row.gpus else "-"


def _row(row: Row) -> Iterator[Text]:
    """Yield the table's line for a group of ranks, and a second line if there are details."""
    listed = words.ranges(row.ranks)
    fits = len(listed) <= _COLUMNS["RANKS"]
    idle = words.duration(row.since_progress_s[1]) if row.since_progress_s else "-"
    cells = (
        listed if fits else f"{len(row.ranks):,} ranks",
        row.state,
        _span(row.step, _COLUMNS["STEP"]),
        row.phase or "-",
        _call(row),
        idle,
    )
    padded = [set_cell_size(_cut(c, w), w) for c, w in zip(cells, _COLUMNS.values(), strict=True)]
    line = Text(" ".join([*padded, _gpu(row)]))
    start = _COLUMNS["RANKS"] + 1
    line.stylize(_STYLES.get(row.state, ""), start, start + len(row.state))
    yield line
    facts = [f"at {row.place}"] if row.place else []
    facts += ["waiting for the GPU"] if row.awaits_gpu else []
    facts += [row.bar] if row.bar else []
    if row.state != "running" and row.hosts:
        on = f"on {row.hosts[0]}" if len(row.hosts) == 1 else f"on {len(row.hosts):,} nodes"
        facts.append(on + (f", GPU {row.gpus[0]}" if len(row.ranks) == len(row.gpus) == 1 else ""))
    facts += [] if fits else [f"ranks {listed}"]
    if facts:
        yield Text(_cut(f"    {', '.join(facts)}", WIDTH))


def _notice(notice: Notice, shown: bool) -> list[str]:
    """Return the lines about an incident. `shown` says that its headline is already on screen."""
    resolved = "" if notice.open else " (resolved)" if notice.resolved else " (of earlier ranks)"
    lines = [] if shown else _wrapped(f"{notice.kind}{resolved}: {notice.headline}")
    if notice.path is not None and not notice.resolved:
        # The path is wrapped and never shortened, because the user will copy it.
        lines += chop_cells(words.plain(f"Report: {words.near(notice.path)}"), WIDTH)
    return lines
