"""The page of `hangwatch history`: the tables of its text, a timeline and a chart of the nodes."""

import math
import time
from collections import Counter
from typing import NamedTuple

from hangwatch.model.history import Outcome, Overview
from hangwatch.report import history as text
from hangwatch.report.page import markup
from hangwatch.runtime import words

_ROWS, _CHARTED_NODES = 200, 24
_MAX_COLUMNS, _LEAST_COLUMNS, _LABELS = 72, 12, 6
_HOUR_S, _DAY_S = 3600, 86400
_PERIODS = {"hour": _HOUR_S, "6 hours": 6 * _HOUR_S, "day": _DAY_S, "week": 7 * _DAY_S}
# The failures stand on the axis, where their heights are easiest to compare.
_STACKED: tuple[Outcome, ...] = ("hung", "crashed", "interrupted", "unknown", "finished")


class Column(NamedTuple):
    """The jobs that started in one period. Each part is an outcome, a bottom and a height."""

    label: str | None  # for the axis
    title: str
    parts: list[tuple[Outcome, int, int]]


class Timeline(NamedTuple):
    """The jobs by their start and their outcome."""

    period: str
    columns: list[Column]
    top: int  # an even number of jobs, so that the middle line is a whole number


def render(overview: Overview) -> bytes:
    """Return the page, which has a bounded size however many jobs there are."""
    blamed = text.blamed_nodes(overview)[:_CHARTED_NODES]
    return markup.fill_history(
        overview=overview,
        headline=words.sentence(text.headline(overview)),
        outcomes=text.outcomes(overview),
        uses=text.uses(overview),
        places=text.places(overview, _ROWS),
        nodes=text.nodes(overview, _ROWS),
        node_verdict=text.node_verdict(overview),
        jobs=text.latest_jobs(overview, _ROWS),
        timeline=_timeline(overview),
        stacked=[outcome for outcome in _STACKED if overview.outcomes[outcome]],
        charted=blamed,
        most_blamed=max((max(node.blamed, node.expected) for node in blamed), default=1),
    )


def _timeline(overview: Overview) -> Timeline:
    first, last = overview.jobs[0].started, overview.jobs[-1].started
    origin = first - (first + time.localtime(first).tm_gmtoff) % _DAY_S  # local midnight
    weeks = math.ceil((last - origin + 1) / _MAX_COLUMNS / _PERIODS["week"])
    periods = _PERIODS | {f"{weeks} weeks": weeks * _PERIODS["week"]}
    period, period_s = next(p for p in periods.items() if last - origin < _MAX_COLUMNS * p[1])
    counts = Counter(
        (int((job.started - origin) // period_s), job.outcome) for job in overview.jobs
    )
    length = max(int((last - origin) // period_s) + 1, _LEAST_COLUMNS)
    columns, top = [], 0
    for index in range(length):
        moment = time.localtime(origin + index * period_s)
        when = time.strftime("%Y-%m-%d %H:%M" if period_s < _DAY_S else "%Y-%m-%d", moment)
        parts, height = [], 0
        for outcome in _STACKED:
            if count := counts[index, outcome]:
                parts.append((outcome, height, count))
                height += count
        tally = ", ".join(f"{count:,} {outcome}" for outcome, _, count in parts)
        labelled = index % math.ceil(length / _LABELS) == 0 and index < 0.88 * length
        columns.append(Column(when if labelled else None, f"{when}: {tally}", parts))
        top = max(top, height)
    return Timeline(period, columns, top + top % 2)
