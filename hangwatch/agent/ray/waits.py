"""Keeps track of which thread or coroutine waits for which of Ray's objects.

The job's threads only store and count here. Whatever takes time is left to the agent's thread.
"""

from __future__ import annotations

from time import monotonic

from ..safety import thread_ident
from . import work

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_LASTING_S = 0.3  # A shorter wait is not worth describing.
_LEAST_GAP_S = 1.5  # A loop that polls is expected back within this time, at first.
_WINDOW = 64  # How many of a wait's unready objects are followed.
_REMEMBERED = 4096  # How many finished objects a loop may keep polling.
_SCANNED = 2048  # How many objects are looked at in one sample.


class Waiter:
    """One thread or one asynchronous task. `moves` counts the objects that it has received."""

    __slots__ = (
        "call",
        "endless",
        "futures",
        "gap_s",
        "gave_up_at",
        "moves",
        "polled",
        "received",
        "refs",
        "scan",
        "since",
    )

    def __init__(self) -> None:
        self.call = ""
        self.refs: Sequence[Any] = ()  # For a placement group, this holds its id.
        self.futures: dict[object, Any] = {}  # The object behind each future that it has made.
        self.endless = False  # Only the arrival of all of `refs` can end the call.
        self.moves = 0
        self.since = 0.0
        self.gave_up_at = 0.0  # When its last call timed out, or 0 if that call succeeded.
        self.gap_s = 0.0  # The longest pause between its polls.
        self.polled: Sequence[Any] = ()  # While a call runs, the objects of the poll before it.
        self.received: set[int] = set()  # The hashes of objects that have arrived between polls.
        # The list that was last scanned, how far that has come, and the unready objects so far.
        self.scan: tuple[Sequence[Any], int, list[Any]] = ((), 0, [])

    def begin(self, call: str, refs: Sequence[Any], endless: bool) -> None:
        now = monotonic()
        if self.gave_up_at:
            self.gap_s, self.polled = max(self.gap_s, now - self.gave_up_at), self.refs
        else:
            self.since, self.gap_s = now, 0.0
        self.call, self.refs, self.endless, self.gave_up_at = call, refs, endless, 0.0

    def end(self, timed_out: bool) -> None:
        """Note the end of a call. One that has timed out is probably polling, and still waits."""
        polled, self.polled = self.polled, ()
        if timed_out:
            self.gave_up_at = monotonic()
        elif polled and self._is_repeated():
            self.refs, self.gave_up_at = polled, monotonic()
        else:
            self.refs, self.scan = (), ((), 0, [])
            self.moves += 1

    def _is_repeated(self) -> bool:
        """Return whether the call's one object came before, as when each is polled in turn."""
        if len(self.refs) != 1:
            return False
        if len(self.received) >= _REMEMBERED:
            self.received.clear()
        known = len(self.received)
        self.received.add(hash(self.refs[0]))
        return len(self.received) == known

    def expect(self, future: Any, ref: Any) -> None:
        """Wait for an object until its future is done."""
        self.futures[future] = ref
        future.add_done_callback(self._arrived)

    def _arrived(self, future: Any) -> None:
        self.futures.pop(future, None)
        self.moves += not future.cancelled()

    def expire(self) -> None:
        """Let go of the objects of a poll that has not been repeated."""
        if self.gave_up_at and monotonic() - self.gave_up_at > max(_LEAST_GAP_S, 2 * self.gap_s):
            self.refs, self.scan = (), ((), 0, [])

    def blocked_on(self, core: Any) -> tuple[list[Any], bool]:
        """Return the first unready objects of its present call, and whether there may be more."""
        refs = self.refs
        if not refs or monotonic() - self.since < _LASTING_S:
            return [], False
        if work.is_group(refs[0]):
            return list(refs), False
        scanned, at, before = self.scan
        found = work.unready(core, before)
        self.moves += len(found) < len(before)
        if scanned is not refs:
            found, at = [], 0
        until = min(len(refs), at + _SCANNED)
        while at < until and len(found) < _WINDOW:
            batch = refs[at : at + _WINDOW - len(found)]
            objects = [getattr(ref, "_generator_ref", ref) for ref in batch]  # ray.wait takes both.
            found, at = found + work.unready(core, objects), at + (len(batch) or until)
        if self.refs is refs:
            self.scan = (refs, at, found)
        return found, at < len(refs)

    def expected(self) -> list[Any]:
        """Return the objects of its first few futures."""
        return list(self.futures.values())[:_WINDOW]


class Waiters:
    """A `Waiter` for each thread, by its id, and for each asynchronous task, by its own."""

    def __init__(self) -> None:
        self.all: dict[object, Waiter] = {}

    def of(self, key: object) -> Waiter:
        return self.all.get(key) or self.all.setdefault(key, Waiter())

    def current(self) -> Waiter:
        return self.of(thread_ident())
