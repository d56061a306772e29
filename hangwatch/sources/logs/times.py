"""Finds out for how long a job had been silent, where its last lines carry the time."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise, starmap

from hangwatch.model.logs import Clue, Quote, Silence

_STAMP = re.compile(
    r"(?:\b(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _]"  # ISO, and `logging`
    r"|\b(?P<us_month>\d\d)/(?P<us_day>\d\d)/(?P<us_year>20\d\d) "  # Hugging Face's examples
    r"|\b[IWEF](?P<glog_month>\d\d?)(?P<glog_day>\d\d) )"  # glog, which gives no year
    r"(\d\d):(\d\d):(\d\d)"
)
_DAY_S = 86400


def silence(output: Sequence[Quote], endings: Sequence[Clue]) -> Silence | None:
    """Return the time from the last line of `output` to the first of `endings` that has a time."""
    times = [time for quote in output if (time := _time(quote.text))]
    ending = next((clue for clue in endings if _time(clue.quote.text)), None)
    end = _time(ending.quote.text) if ending else None
    if ending is None or end is None or not output or _time(output[-1].text) is None:
        return None
    pauses = tuple(filter(lambda s: s > 0, starmap(_seconds, pairwise(times))))
    duration_s = _seconds(times[-1], end)
    if not 0 <= duration_s < 60 * _DAY_S:
        return None
    hours, rest_s = divmod(duration_s, 3600)
    like_a_zone = 1 <= hours <= 14 and rest_s <= 2 * max(pauses, default=30)
    return Silence(output[-1], duration_s, pauses, like_a_zone and ending.launcher == "slurm")


def between(before: Quote, after: Quote) -> float | None:
    """Return the seconds from one line to another, or None unless both carry a time."""
    start, end = _time(before.text), _time(after.text)
    return _seconds(start, end) if start and end else None


def _time(text: str) -> datetime | None:
    found = _STAMP.search(text)
    if found is None:
        return None
    month, day = (
        int(found[part] or found[f"us_{part}"] or found[f"glog_{part}"])
        for part in ("month", "day")
    )
    hour, minute, second = map(int, found.groups()[-3:])
    try:
        return datetime(
            int(found["year"] or found["us_year"] or 4), month, day, hour, minute, second
        )
    except ValueError:
        return None


def _seconds(before: datetime, after: datetime) -> float:
    if min(before.year, after.year) == 4:  # One has no year, so both get this leap year.
        before, after = before.replace(year=4), after.replace(year=4)
    return (after - before).total_seconds()
