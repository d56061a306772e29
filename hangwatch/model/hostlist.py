"""Slurm's notation for lists of nodes, such as `gpu[01-03,07],login`."""

import itertools
import re

MAX_NODES = 65536
_ENTRY = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(text: str) -> list[str]:
    """Return the names in a list, or none if it is malformed or has more than MAX_NODES."""
    names: list[str] = []
    try:
        for entry in _ENTRY.findall(text):
            parts = re.split(r"\[([^\]]*)\]", entry)
            choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
            names += map("".join, itertools.islice(itertools.product(*choices), MAX_NODES + 1))
            if len(names) > MAX_NODES:
                return []
    except ValueError:
        return []
    return names


def _numbers(spans: str) -> list[str]:
    found: list[str] = []
    for span in spans.split(","):
        match = _SPAN.fullmatch(span)
        if match is None:
            raise ValueError(span)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(found) + len(numbers) > MAX_NODES:
            raise ValueError(span)
        found += (f"{number:0{len(match[1])}}" for number in numbers)
    return found
