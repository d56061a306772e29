"""Words the overview of past jobs. The terminal and the page show the same sentences and tables."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hangwatch.model.history import JobSummary, NodeSummary, Outcome, Overview
from hangwatch.runtime import words

_ROWS = 8  # of a table in the terminal
_MAX_CHARS = 100  # of a cell
USE_NAMES = {"startup": "start-up"}
_UNKNOWN_MEANS = "still running, or killed together with hangwatch"


class Table(NamedTuple):
    """A table in words. `sides` has a character for each column: `<` for text, `>` for figures."""

    columns: tuple[str, ...]
    sides: str
    rows: list[tuple[str, ...]]
    left_out: int = 0


def day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def hours(amount: float) -> str:
    if amount < 0.001:
        return "<0.001" if amount else "0"
    return f"{amount:,.{0 if amount >= 100 else 1 if amount >= 1 else 3}f}"


def _percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0.0
    return "<1%" if 0 < share < 1 else f"{share:.0f}%"


def headline(overview: Overview) -> str:
    jobs, spent = overview.jobs, overview.gpu_hours
    first, last = day(jobs[0].started), day(max(job.updated for job in jobs))
    when = f"on {first}" if first == last else f"from {first} to {last}"
    total, lost = sum(spent.values()), spent["stalls"] + spent["slowness"]
    cost = f"; stalls and slowness took {_percent(lost, total)} of them" if lost else ""
    return f"{words.count(len(jobs), 'job')} {when} used {hours(total)} GPU hours{cost}"


def outcomes(overview: Overview) -> Table:
    def note(outcome: Outcome) -> str:
        if outcome == "unknown":
            return _UNKNOWN_MEANS
        after = sum(job.outcome == outcome and job.hangs > 0 for job in overview.jobs)
        return f"{after:,} after a hang" if after and outcome != "hung" else ""

    rows: list[tuple[str, ...]] = [
        (outcome, f"{count:,}", _percent(count, len(overview.jobs)), note(outcome))
        for outcome, count in overview.outcomes.items()
        if count
    ]
    return Table(("outcome", "jobs", "share", ""), "<>><", rows)


def uses(overview: Overview) -> Table:
    total = sum(overview.gpu_hours.values())
    rows: list[tuple[str, ...]] = [
        (USE_NAMES.get(use, use), hours(amount), _percent(amount, total))
        for use, amount in overview.gpu_hours.items()
    ]
    return Table(("use", "GPU hours", "share"), "<>>", rows)


def places(overview: Overview, limit: int) -> Table:
    rows: list[tuple[str, ...]] = [
        (f"{p.count:,}", f"{p.jobs:,}", day(p.last), f"{p.file}:{p.line}", p.function or "")
        for p in overview.places[:limit]
    ]
    columns = ("hangs", "jobs", "last", "line", "function")
    return Table(columns, ">><<<", rows, len(overview.places) - len(rows))


def blamed_nodes(overview: Overview) -> list[NodeSummary]:
    return [node for node in overview.nodes if node.blamed]


def nodes(overview: Overview, limit: int) -> Table:
    blamed = blamed_nodes(overview)
    rows: list[tuple[str, ...]] = [
        (n.host, f"{n.jobs:,}", f"{n.blamed:,}", f"{n.expected:.1f}", "suspect" * n.suspect)
        for n in blamed[:limit]
    ]
    return Table(
        ("node", "jobs", "blamed", "by chance", ""), "<>>><", rows, len(blamed) - len(rows)
    )


def node_verdict(overview: Overview) -> str:
    """Return the sentence that says which nodes to avoid, or why none is named."""
    if suspects := [node.host for node in overview.nodes if node.suspect]:
        whose = "its" if len(suspects) == 1 else "their"
        who = words.nodes(suspects, "is", "are")
        return words.sentence(f"{who} blamed more often than {whose} share of the jobs explains")
    blaming = sum(bool(job.bad_nodes) for job in overview.jobs)
    tally = f"{blaming:,} of {words.count(len(overview.jobs), 'job')} blamed a node"
    if overview.too_few_to_tell:
        return f"{tally}: too few to tell whether any node is bad."
    if not blaming:
        return f"{tally}."
    return f"{tally}, and no node is blamed more often than its share of the jobs explains."


def latest_jobs(overview: Overview, limit: int) -> Table:
    def row(job: JobSummary) -> tuple[str, ...]:
        notes = [words.count(job.runs, "run")] if job.runs > 1 else []
        notes += [words.count(job.hangs, "hang")] if job.hangs > (job.outcome == "hung") else []
        notes += [f"blames {words.node_names(job.bad_nodes)}"] if job.bad_nodes else []
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started))
        figures = f"{job.ranks:,}", hours(job.gpu_hours)
        return job.job, started, job.outcome, *figures, job.script or "", ", ".join(notes)

    rows = [row(job) for job in overview.jobs[: -limit - 1 : -1]]
    columns = ("job", "started", "outcome", "ranks", "GPU hours", "script", "")
    return Table(columns, "<<<>><<", rows, len(overview.jobs) - len(rows))


def render(overview: Overview) -> str:
    """Return the text for the terminal, which ends with what the user can act on."""
    lines = [words.sentence(headline(overview))]
    lines += ["", "Jobs by outcome", *_lines(outcomes(overview))]
    lines += ["", "Where the GPU hours went", *_lines(uses(overview))]
    lines += ["", "Latest jobs", *_lines(latest_jobs(overview, _ROWS))]
    if overview.places:
        lines += ["", "Lines that hang", *_lines(places(overview, _ROWS))]
    lines += ["", "Nodes", *_lines(nodes(overview, _ROWS))]
    lines.append(f"  {words.plain(node_verdict(overview))}")
    if overview.exclude:
        lines += ["  To avoid that, give sbatch or srun this option:", f"      {overview.exclude}"]
    return "\n".join(lines)


def _lines(table: Table) -> list[str]:
    if not table.rows:
        return []
    cells = [[_cut(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(table.sides, widths, strict=True)]
    lines = [f"  {'  '.join(map(format, row, formats))}".rstrip() for row in cells]
    return lines + [f"  and {table.left_out:,} more"] * bool(table.left_out)


def _cut(text: str) -> str:
    """Make a text printable, and keep only its end, which says the most about a path."""
    return words.plain(text if len(text) <= _MAX_CHARS else f"...{text[3 - _MAX_CHARS :]}")


def nothing_found(folders: Sequence[Path], older: int) -> str:
    """Say that there is no job to show. `older` runs were left out for their age."""
    where = words.plain(", ".join(map(str, folders)))
    if older:
        return f"No job in {where} is that recent. Leave out --since to see the older ones."
    return (
        f"No job is recorded in {where}. A watched job leaves its record on its head node, if it "
        "can write there. For the reports of earlier jobs, try: hangwatch history hangwatch-logs"
    )
