"""Follows what a rank's other threads do, in the same short time however many they are."""

from __future__ import annotations

from time import thread_time

from . import debuggers, phases, places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .places import CodeMap, FrameRow

SLICE_S = 0.00025  # of CPU time in each sample


class OtherThreads:
    """Reads the threads' stacks in turns, and remembers the few facts that a sample needs."""

    def __init__(self) -> None:
        self.transferring: set[int] = set()  # the threads that read or write a checkpoint
        self.at_work: set[int] = set()
        self.at_debugger: dict[int, list[FrameRow]] = {}
        self._known: set[int] = set()
        self._turns: list[int] = []  # the threads still to be read in this round, the next one last

    def look(self, frames: dict[int, FrameType], code: CodeMap) -> None:
        """Read as many threads as the time allows, given each one's innermost frame.

        New threads come first. A debugger pauses the whole job, so its thread is read each time.
        """
        if frames.keys() != self._known:
            self._follow_starts_and_ends(frames)
        for thread in list(self.at_debugger):
            self._read(thread, frames[thread], code)
        until = thread_time() + SLICE_S
        for _ in frames:
            self._turns = self._turns or list(frames)
            thread = self._turns.pop()
            self._read(thread, frames[thread], code)
            if thread_time() >= until:
                break

    def _follow_starts_and_ends(self, frames: dict[int, FrameType]) -> None:
        ended = self._known.difference(frames)
        if ended:
            self.transferring -= ended
            self.at_work -= ended
            self.at_debugger = {t: stack for t, stack in self.at_debugger.items() if t in frames}
            self._turns = [thread for thread in self._turns if thread in frames]
        self._turns += frames.keys() - self._known
        self._known = set(frames)

    def _read(self, thread: int, frame: FrameType, code: CodeMap) -> None:
        stack = places.rows(frame)
        self.transferring.discard(thread)
        self.at_work.discard(thread)
        self.at_debugger.pop(thread, None)
        if phases.TRANSFERRING in phases.read(stack)[1]:
            self.transferring.add(thread)
        if phases.is_at_work(stack, code.is_user):
            self.at_work.add(thread)
        if debuggers.find(stack):
            self.at_debugger[thread] = stack
