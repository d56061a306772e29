"""Formats ranks, nodes, durations and the user's own text for people to read."""

import contextlib
import difflib
import signal
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from hangwatch.agent.layout import runs

_MAX_RANGES = 8
_MAX_STRIDED = 2
_MAX_NODES = 4


def ranges(numbers: Iterable[int]) -> str:
    """Format numbers as `0-1,3` or `5,13,...,4093`. A long list ends with a count of the rest."""
    ordered = sorted(set(numbers))
    spans = _spans(ordered)
    if len(spans) > _MAX_RANGES and len(strided := runs(ordered)) <= _MAX_STRIDED:
        return ",".join(_strided(range(*run)) for run in strided)
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:_MAX_RANGES])
    rest = sum(b - a + 1 for a, b in spans[_MAX_RANGES:])
    return f"{text} and {rest} more" if rest else text


def listed(numbers: Iterable[int]) -> set[int]:
    """Return the numbers that `ranges` shows, without those that it only counts."""
    ordered = sorted(set(numbers))
    spans = _spans(ordered)
    if len(spans) <= _MAX_RANGES or len(runs(ordered)) <= _MAX_STRIDED:
        return set(ordered)
    return {number for number in ordered if number < spans[_MAX_RANGES][0]}


def _spans(ordered: list[int]) -> list[list[int]]:
    """Return the first and the last number of each stretch of consecutive numbers."""
    spans: list[list[int]] = []
    for number in ordered:
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return spans


def _strided(run: range) -> str:
    if len(run) < 4:
        return ",".join(map(str, run))
    return f"{run[0]}-{run[-1]}" if run.step == 1 else f"{run[0]},{run[1]},...,{run[-1]}"


def ranks(numbers: Iterable[int], one: str = "", many: str = "") -> str:
    """Return `rank 2 waits` or `ranks 0-1 wait`, given the singular and the plural ending."""
    distinct = set(numbers)
    noun, rest = ("rank", one) if len(distinct) == 1 else ("ranks", many or one)
    return f"{noun} {ranges(distinct)} {rest}".rstrip()


def nodes(names: Iterable[str], one: str = "", many: str = "") -> str:
    """Return `node n2 is` or `nodes n2, n3 are`, like `ranks`. A long list is cut short."""
    distinct = list(dict.fromkeys(names))
    noun, rest = ("node", one) if len(distinct) == 1 else ("nodes", many or one)
    return f"{noun} {node_names(distinct)} {rest}".rstrip()


def node_names(names: Sequence[str]) -> str:
    """Return `n2, n3`. A long list is cut short, with a count of the rest."""
    more = f" and {len(names) - _MAX_NODES} more" if len(names) > _MAX_NODES else ""
    return ", ".join(names[:_MAX_NODES]) + more


def count(number: int, noun: str) -> str:
    """Return `1 rank` or `4,096 ranks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    """Capitalise the text, and end it with a full stop unless it has its own punctuation."""
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f}".removesuffix(".0") + " h"


def brief_duration(seconds: float) -> str:
    """Format a duration that may be under a second, such as the length of a step."""
    if seconds >= 1:
        return duration(seconds)
    return (
        f"{1000 * seconds:.0f} ms" if seconds >= 0.01 or not seconds else f"{1000 * seconds:.1f} ms"
    )


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def plain(text: str) -> str:
    """Escape line breaks and control characters, which could fake a line or move the cursor."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )


def near(path: str) -> str:
    """Return the path relative to the working directory if it is inside it, or else unchanged."""
    with contextlib.suppress(OSError, ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return path


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a word that is not among the choices: the closest one, or all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"did you mean {by_lower[nearest[0]]}?"
    return f"use one of {', '.join(by_lower.values())}"
