"""`hangwatch doctor`: checks what will work on this machine, and says how to fix the rest.

`checks` has the checks of hangwatch itself, and `node` those of the hardware.
"""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from hangwatch.agent.discovery import node_name
from hangwatch.runtime import words

# absent: something optional is not there. unknown: it could not be read. limited: it works, but not
# fully. broken: hangwatch cannot watch at all, or the node should not be used.
Level = Literal["ok", "absent", "unknown", "limited", "broken"]


class CheckResult(NamedTuple):
    """What a check found, with the remedy if there is a problem."""

    level: Level
    text: str


def format_check(name: str, check: CheckResult) -> str:
    return words.plain(f"{check.level:8} {name:10} {check.text}")


def as_json_line(results: Sequence[tuple[str, CheckResult]]) -> str:
    """Return the results on one line, so that those of many nodes can share a file."""
    usable = all(check.level != "broken" for _, check in results)
    checks = [{"name": name, **check._asdict()} for name, check in results]
    return json.dumps({"format": 1, "host": node_name(), "usable": usable, "checks": checks})
