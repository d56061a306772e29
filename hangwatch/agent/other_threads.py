"""Follows what a rank's other threads do, and reads only a few of their stacks each time."""

from __future__ import annotations

from itertools import islice
from time import thread_time

from . import debuggers, phases, places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .places import CodeMap, FrameRow

SLICE_S = 0.00025  # of CPU time in each sample
_UNMOVED = 8  # At most this many threads that seem not to have moved are read in a sample.


class OtherThreads:
    """Reads the threads' stacks in turns, and remembers the few facts that a sample needs."""

    def __init__(self) -> None:
        self.transferring: set[int] = set()  # the threads that read or write a checkpoint
        self.at_work: set[int] = set()
        self.at_debugger: dict[int, list[FrameRow]] = {}
        # The instruction at which each thread was last read, with the longest unread first.
        self._read_at: dict[int, int | None] = {}

    def look(self, frames: dict[int, FrameType], code: CodeMap) -> None:
        """Read as many threads as the time allows, given each one's innermost frame.

        New threads come first, and then those that have moved. The others follow, since two places
        may have the same instruction number. A debugger pauses the whole job, so its thread is read
        each time.
        """
        if frames.keys() != self._read_at.keys():
            self._follow_starts_and_ends(frames)
        for thread in list(self.at_debugger):
            self._read(thread, frames[thread], code)
        moved = [thread for thread, at in self._read_at.items() if frames[thread].f_lasti != at]
        until = thread_time() + SLICE_S
        for thread in dict.fromkeys((*moved, *islice(self._read_at, _UNMOVED))):
            self._read(thread, frames[thread], code)
            if thread_time() >= until:
                break

    def _follow_starts_and_ends(self, frames: dict[int, FrameType]) -> None:
        for thread in self._read_at.keys() - frames.keys():
            self._forget(thread)
        self._read_at = {**dict.fromkeys(frames.keys() - self._read_at.keys()), **self._read_at}

    def _forget(self, thread: int) -> None:
        self.transferring.discard(thread)
        self.at_work.discard(thread)
        self.at_debugger.pop(thread, None)
        del self._read_at[thread]

    def _read(self, thread: int, frame: FrameType, code: CodeMap) -> None:
        self._forget(thread)
        self._read_at[thread] = frame.f_lasti
        stack = places.rows(frame)
        if phases.TRANSFERRING in phases.read(stack)[1]:
            self.transferring.add(thread)
        if phases.is_at_work(stack, code.is_user):
            self.at_work.add(thread)
        if debuggers.find(stack):
            self.at_debugger[thread] = stack
