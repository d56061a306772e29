"""Follows the calls that end by a timeout, or by another error of the backend.

After such an error the members' counts on that group no longer line up. They explain the crash if
the rank dies of the error, so they are given up only once it has gone on.
"""

from __future__ import annotations

import sys

from . import layout
from .places import AGENT_DIR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType

    from .journal import Journal
    from .progress import ProgressTracker

_C10D = "/torch/distributed/distributed_c10d.py"
_CLEANUP_CALLS = 8  # A rank that is about to fail may still make a few calls, such as a barrier.


class FailedCalls:
    """The channels on which a call has failed, until the rank goes on without it."""

    def __init__(self, journal: Journal, tracker: ProgressTracker) -> None:
        self._journal, self._tracker = journal, tracker
        self._failed: dict[int, tuple[int, int]] = {}  # The advances and calls then, by channel.

    def note(self, channels: Iterable[int]) -> None:
        """Remember that a call on one of these channels has just raised an error."""
        for channel in channels:
            now = (self._tracker.advances, self._journal.counters[layout.CALLS])
            self._failed.setdefault(channel, now)

    def check(self, ended_well: bool = False) -> None:
        """Distrust each failed channel if the rank has gone on, or has ended without an error."""
        for channel, (advances, calls) in list(self._failed.items()):
            called = self._journal.counters[layout.CALLS] - calls
            if ended_well or self._tracker.advances != advances or called > _CLEANUP_CALLS:
                self._journal.distrust(channel)
                self._failed.pop(channel, None)


def given_timeout(frame: FrameType | None) -> float | None:
    """Return the timeout that was given to the function of torch in which a thread stands.

    `monitored_barrier` and `new_group` take one that is not their channel's.
    """
    timedelta = getattr(sys.modules.get("datetime"), "timedelta", None)
    while frame is not None and frame.f_code.co_filename.startswith(AGENT_DIR):
        frame = frame.f_back  # monitored_barrier blocks inside the hook.
    while frame is not None and frame.f_code.co_filename.endswith(_C10D):
        timeout = frame.f_locals.get("timeout") if "timeout" in frame.f_code.co_varnames else None
        if timeout is not None and type(timeout) is timedelta:
            return min(max(float(timeout.total_seconds()), 0.0), 1e12)
        frame = frame.f_back
    return None
