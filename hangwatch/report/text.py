"""Lays out an incident as text: one screen for the job's log, or all of it for the file."""

import os
import textwrap
from collections.abc import Iterator
from itertools import dropwhile

from hangwatch.model import CallTable, Frame, Incident, ReportedSuspect, Stack, StackGroup
from hangwatch.model.stacks import library_frames, passes_through
from hangwatch.model.status import Dump
from hangwatch.report.wording.phrases import where
from hangwatch.report.wording.suspects import verb_for
from hangwatch.runtime import words

WIDTH = 100
_STARTERS = ("/threading.py", "/concurrent/futures/thread.py")
_MAX_PLACES = 4
_MAX_STACKS = 8
_MAX_SUMMARY_FRAMES = 3
_MAX_DUMP_STACKS = 1000
_NOTICES = {"slowdown": "SLOWDOWN", "straggler": "STRAGGLER", "early_exit": "EARLY EXIT"}


def label(incident: Incident) -> str:
    """Return the start of the headline, such as `HANG in train, step 412`."""
    word = "WRONG DATA" if incident.advisory else "CRASH" if incident.crashed else "HANG"
    word = _NOTICES.get(incident.kind, word)
    step = "" if incident.step is None else f", step {incident.step}"
    return words.plain(f"{word} in {incident.phase}{step}")


def headline(incident: Incident) -> str:
    """Return the first line of the report, which users search their logs for."""
    return f"hangwatch: {label(incident)}: {words.plain(incident.headline)}"


def render(incident: Incident, path: str | None = None, full: bool = False) -> str:
    """Return the report. `path` names the full report, and `full` adds every stack and suspect."""
    sections = [
        [headline(incident)],
        list(_suspects(incident.suspects, None if full else _MAX_PLACES)),
        [*_table(incident.calls), *_table(incident.parting), *wrapped(incident.evidence)],
        list(_stack_tree([group for group in incident.stacks if group.notable])),
        [
            *wrapped([f"Unknown: {item}." for item in incident.unknown]),
            *wrapped([f"Try: {item}" for item in incident.advice]),
            *wrapped(incident.notes),
            *([f"  Full report: {path} (and .html)"] if path else []),
        ],
        list(_whole_stacks(incident.stacks)) if full else [],
    ]
    return _joined(sections)


def render_dump(job: str, dump: Dump) -> str:
    """Return what `hangwatch dump` prints for one world."""
    ranks = f"{dump.size} rank{'s' * (dump.size != 1)}"
    if count := dump.ray_processes:
        ranks = f"{count} process{'es' * (count != 1)} of Ray"
    shown = dump.stacks[:_MAX_DUMP_STACKS]
    rest = len(dump.stacks) - len(shown)
    return _joined(
        [
            [f"hangwatch: the stacks of job {job} ({ranks}), which goes on"],
            list(_stack_tree([group for group in shown if group.notable], "below")),
            list(wrapped([f"Unknown: {item}." for item in dump.unknown])),
            list(_whole_stacks(shown)),
            [f"  and {rest} more stacks"] if rest else [],
        ]
    )


def _joined(sections: list[list[str]]) -> str:
    blocks = (
        "\n".join(words.plain(line).rstrip() for line in lines) for lines in sections if lines
    )
    return "\n\n".join(blocks) + "\n"


def coloured(text: str, terminal: bool) -> str:
    """Make the first line bold and red, if the output is a terminal that wants colour."""
    if not terminal or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    first, _, rest = text.partition("\n")
    return f"\x1b[1;31m{first}\x1b[0m\n{rest}"


def wrapped(lines: list[str], indent: str = "  ") -> Iterator[str]:
    """Wrap each line to the report's width. Words stay whole, so that paths can be copied."""
    for line in lines:
        yield from textwrap.wrap(
            words.plain(line),
            WIDTH,
            initial_indent=indent,
            subsequent_indent=indent + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _suspects(suspects: list[ReportedSuspect], limit: int | None) -> Iterator[str]:
    """Yield the lines about the suspects. Those at one place with equal details are merged."""
    alike: dict[tuple[object, ...], list[ReportedSuspect]] = {}
    for s in suspects:
        alike.setdefault(
            (s.rank is None, s.process, s.verb, s.file, s.line, *s.details), []
        ).append(s)
    for group in list(alike.values())[:limit]:
        first, verb = group[0], verb_for(group)
        if first.file is not None:
            frame = Frame(first.file, first.line, first.function or "?", user=True)
            yield f"  {_names(group)} {verb} {where(frame)} in {frame.function}"
        else:
            yield f"  {_names(group)} {verb}"
        if first.code is not None:
            yield f"  {first.line:>6} | {first.code.strip()}"
        yield from wrapped(first.details, " " * 6)
    if limit is not None and len(alike) > limit:
        yield f"  and suspects at {len(alike) - limit} more places"


def _names(group: list[ReportedSuspect]) -> str:
    """Name a group of suspects, with their hosts and pids if these are few."""
    first = group[0]
    if first.stands_for_node:
        return words.nodes(suspect.host or "?" for suspect in group)
    name = words.ranks(suspect.rank for suspect in group if suspect.rank is not None)
    if first.rank is None:
        name = first.process + (f" x{len(group)}" if group[1:] else "")
    elif first.role != "rank":
        # A child that calls itself a worker has a name that reads well in the plural.
        workers = first.role != "child" or "worker" in first.name
        many = f"{len(group)} {first.process + 's' if workers else 'children'}"
        name = f"{first.process if len(group) == 1 else many} of {name}"
    hosts = list(dict.fromkeys(suspect.host for suspect in group if suspect.host))
    pids = [str(suspect.pid) for suspect in group if suspect.pid]
    facts = hosts if len(hosts) <= 2 else [f"{len(hosts)} hosts"]
    facts += [f"pid {', '.join(pids)}"] if 0 < len(pids) <= 3 else []
    return f"{name} ({', '.join(facts)})" if facts else name


def columns(rows: list[list[str]], gap: str = "  ") -> list[str]:
    """Return the rows as lines, with each column padded to one width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [gap.join(map(str.ljust, row, widths)) for row in rows]


def _table(table: CallTable | None) -> Iterator[str]:
    if table is None:
        return
    # Within a column, the calls line up, and so do their places.
    cells = [
        columns([[words.plain(cell.text), words.plain(cell.place)] for cell in column])
        for column in zip(*table.cells, strict=False)
    ]
    rows = [table.columns, *map(list, zip(*cells, strict=True))]
    yield f"  {table.title}"
    for index, line in enumerate(columns(rows, "   "), -1):
        yield f"    {'>' if index == table.marked else ' '} {line}"


def _user_frames(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if frame.user]


def _stack_summary(stack: Stack, shared: int) -> str:
    """Summarise a stack in one line, leaving out its first `shared` frames of user code.

    The line has the innermost frames of user code, the library function that they called, and the
    innermost library function.
    """
    frames = _user_frames(stack)[shared:]
    parts = [f"{where(frame)} {frame.function}" for frame in frames[-_MAX_SUMMARY_FRAMES:]]
    parts = ["...", *parts] if len(frames) > _MAX_SUMMARY_FRAMES else parts
    # A thread that runs none of the user's code begins with frames that only start it.
    beneath = library_frames(stack)
    if beneath and beneath[0].function == "_bootstrap":
        beneath = tuple(dropwhile(lambda f: passes_through((f,), *_STARTERS), beneath)) or beneath
    names = [frame.function for frame in beneath]
    # This frame only hands over to torch's C++ engine; `backward`, just above it, says more.
    names = names[:-1] if names[-1:] == ["_engine_run_backward"] else names
    return " > ".join([*parts, *dict.fromkeys(names[:1] + names[-1:])]) or "-"


def _stack_tree(groups: list[StackGroup], rest: str = "in the full report") -> Iterator[str]:
    """Yield the frames that all main threads share, and then one line for each stack.

    `rest` says where the stacks that do not fit can be found.
    """
    if not groups:
        return
    shown = groups[:_MAX_STACKS]
    mains = [_user_frames(group.stack) for group in shown if group.main]
    shared: list[Frame] = []
    for frames in zip(*(stack[:-1] for stack in mains), strict=False):
        if len(set(frames)) > 1:
            break
        shared.append(frames[0])
    yield "  Stacks"
    if shared:
        yield f"      {_stack_summary(tuple(shared), 0)}"
    rows = [
        [
            words.plain(g.who),
            words.plain(_stack_summary(g.stack, len(shared) if g.main else 0)),
            g.state,
        ]
        for g in shown
    ]
    for index, line in enumerate(columns(rows), 1):
        yield f"      {'`' if index == len(groups) else '|'}- {line}"
    if len(groups) > len(shown):
        yield f"      `- and {len(groups) - len(shown)} more, {rest}"


def _whole_stacks(groups: list[StackGroup]) -> Iterator[str]:
    if groups:
        yield "  Every stack, innermost call last"
    for group in groups:
        yield ""
        yield f"  {group.who}{': ' if group.state else ''}{group.state}"
        for frame in group.stack:
            line = "" if frame.line is None else f":{frame.line}"
            yield f"    {'*' if frame.user else ' '} {frame.file}{line} in {frame.function}"
            if frame.user and frame.code:
                yield f"          {frame.code.strip()}"
