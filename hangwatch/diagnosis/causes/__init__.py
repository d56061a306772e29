"""Looks behind the finding of a rule for its cause, which may change the suspects and their places.

A rule finds that the job hangs, and proves it if it can. Nothing here alters that, so a cause never
makes or delays a verdict. To add one, write a function from a snapshot and a finding to a new
finding or None, and put it in `_SEARCHES`.
"""

from hangwatch.diagnosis.causes import batches, errors, parting, passes, threads
from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding

# The strongest evidence comes first, and the first to find something wins.
_SEARCHES = (
    errors.raised_first,
    threads.caller_died,
    batches.fewer_batches,
    passes.modules_differ,
    passes.unreduced,
    batches.skipped_batch,
    parting.parted,
)


def with_cause(snapshot: Snapshot, finding: Finding) -> Finding:
    """Return the finding with its cause, or as it is if the evidence shows none."""
    return next(filter(None, (search(snapshot, finding) for search in _SEARCHES)), finding)
