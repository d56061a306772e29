"""The registry that maps each reason to the function that words it."""

from collections.abc import Sequence
from functools import singledispatch
from typing import NamedTuple

from hangwatch.model import CallTable, Snapshot
from hangwatch.model.findings import Finding, Reason


class Passage(NamedTuple):
    """What an incident says about one finding."""

    headline: str
    evidence: Sequence[str] = ()
    advice: Sequence[str] = ()
    calls: CallTable | None = None


@singledispatch
def describe(reason: Reason, finding: Finding, snapshot: Snapshot) -> Passage:
    """Word a finding. Each reason has a function that is decorated with `describe.register`.

    Such a function may look things up in the snapshot, but should not walk through its ranks:
    it runs after the deadline, and a job may have a hundred thousand of them.
    """
    raise NotImplementedError(f"no wording is registered for {type(reason).__name__}")
