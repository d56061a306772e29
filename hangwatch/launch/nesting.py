"""Tells the user whose settings hold when one prefix runs inside another."""

import os
import zlib

import msgspec

from hangwatch.agent import discovery, layout
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import EVERY_PHASE, Settings
from hangwatch.runtime.stderr import say


def dropped_flags(outer: JobPlan, inner: Settings) -> list[str]:
    """Return the flags that the outer prefix has set, and that the inner one does not repeat."""
    default, given = Settings(), outer.settings
    names = [name for name in outer.withheld if getattr(inner, name) is None]
    for name in Settings.__struct_fields__:
        if name == "timeout":
            phases = layout.PHASES if EVERY_PHASE in given.timeout else given.timeout
            lost = any(given.timeout_for(phase) != inner.timeout_for(phase) for phase in phases)
        else:
            lost = getattr(given, name) not in (getattr(default, name), getattr(inner, name))
        # The outer prefix still heeds --quiet, for its own summary.
        names += [name] if lost and name != "quiet" else []
    return [f"--{name.replace('_', '-')}" for name in names]


def warn_of_dropped_flags(inner: Settings) -> None:
    """Print one line if this wrapper runs inside another, whose settings its job will not get."""
    try:
        job = discovery.JobDescription(os.environ[layout.JOB_VARIABLE])
        outer = msgspec.json.decode(job.plan, type=JobPlan)
    except (KeyError, ValueError, zlib.error, msgspec.DecodeError):
        return
    if not discovery.is_foreign(job) and (flags := dropped_flags(outer, inner)):
        say(
            "this command has two prefixes, and only the inner one's settings hold. It does not "
            f"get the outer one's {', '.join(flags)}; repeat that on the inner prefix, or remove "
            "the inner prefix"
        )
