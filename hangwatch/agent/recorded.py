"""Decides when to read the calls that only Flight Recorder has seen, and saves them for the relay.

A dump holds the GIL, for about 25 microseconds an entry. So it is taken only of a rank that stands
still, once for each standstill, and ever more seldom if the rank keeps going on afterwards.
"""

from __future__ import annotations

import os
import sys
import time
from _collections import deque  # type: ignore[import-not-found,unused-ignore]
from _thread import get_ident

from . import backward, callers, flight, layout, phases
from .core_share import CoreShare
from .instructions import current_call
from .safety import module_attribute
from .watchdogs import Watchdogs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from .rank import RankAgent

STILL_S, STILL_STEPS = 1.0, 2
MAX_ENTRIES = 20_000  # A larger buffer is never read, since that would take over half a second.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 64.0
_FORGIVEN_S = 600.0  # After this long without a dump, the pauses start again from the first.
_PAUSE_PER_COST = 20
_STATUS_SHARE = 0.0025  # of a core; the status lists the members of every group
_PACE_STEPS = 5
_WATCH_AFTER_S = 0.3  # This leaves time for two looks at the watchdogs before a dump is due.
_KEPT_PASSES = 2048
_CPP_STACKS = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")


class RecorderReader:
    """Follows a rank whose calls are not all hooked. It runs in the agent's thread."""

    def __init__(self, rank: RankAgent, clock: Callable[[], float] = time.monotonic) -> None:
        self._rank, self._clock = rank, clock
        rank.endpoint.save_calls = self.answer
        self._counters_seen: tuple[int, int] | None = None
        self._moved_at = self._allowed_at = self._dumped_at = self._status_due_at = clock()
        self._pause_s = _FIRST_PAUSE_S
        self._status_share = CoreShare(_STATUS_SHARE, float("inf"))
        self._statuses: dict[tuple[str, str], tuple[int, int, int]] = {}
        self._queued = False  # Whether the status shows an unfinished NCCL call.
        self._watchdogs = Watchdogs()
        self._read_at_call = -1  # The rank's count of calls at the last reading.
        self._passes: deque[tuple[int, int]] = deque(maxlen=_KEPT_PASSES)
        self._counts: dict[int, int] = {}  # By channel, at the last sample.
        # By channel: its group, its recorder, and how far its numbers are ahead of torch's.
        self._groups: dict[int, tuple[str, str, int]] = {}

    def backward_begins(self, caller: FrameType) -> None:
        """Note the site of a pass. On a GPU, its calls are recorded without the user's frames."""
        if not self._groups:
            self._rank.count_calls()  # This finds the groups, before the first sample has.
        if flight.nccl_groups:
            self._passes.append((time.time_ns(), self._rank.site(caller)))

    @staticmethod
    def is_in_wait(innermost: FrameType | None, flags: set[str]) -> bool:
        """Return whether a thread with this frame and these flags may be waiting for a call."""
        if innermost is None:
            return False
        if phases.COMMUNICATING in flags or backward.waits_for_pass(innermost):
            return True
        return current_call(innermost) == "wait"

    def sample(self, in_wait: bool) -> dict[str, object]:
        """Read the calls if that is due, and return a `RecorderSample`.

        `in_wait` says whether the main thread's stack looks like a wait for a call.
        """
        rank, now = self._rank, self._clock()
        self._find_groups()
        before = self._counters_seen, self._statuses
        fresh = self._read_statuses(now)
        self._counters_seen = self._counters()
        if before != (self._counters_seen, self._statuses):
            self._moved_at = now
        unread = self._counters_seen[0] != self._read_at_call
        if self._queued and unread and now - self._moved_at >= _WATCH_AFTER_S:
            self._watchdogs.look(now)
        else:
            self._watchdogs.forget()
        # Gloo finishes calls out of order, so its status can hide one that a thread waits for.
        pending = any(row[0] != row[2] for row in self._statuses.values())
        # An old status would hide that the GPU is working through a queue.
        still = fresh and now - self._moved_at >= max(STILL_S, STILL_STEPS * self._step_s())
        if still and (pending or in_wait) and now >= self._allowed_at:
            self._read()
        counts = {channel: rank.journal.issued(channel) for channel in self._groups}
        used = [c for c in counts if c in rank.journal.timed and counts[c] != self._counts.get(c)]
        self._counts = counts
        waiting = self._queued or (pending and in_wait)
        return {"read_at": self._read_at_call, "waiting": waiting if fresh else None, "used": used}

    def answer(self) -> None:
        """Read the calls for the relay's request, unless the rank has moved in the last second."""
        if self._clock() - self._moved_at >= STILL_S:
            self._read()

    def _counters(self) -> tuple[int, int]:
        counters = self._rank.journal.counters
        return counters[layout.CALLS], counters[layout.PROGRESS]

    def _find_groups(self) -> None:
        """Refresh the groups. They are kept once all are destroyed, since that can hang too."""
        rank, groups = self._rank, {}
        for channel, name, recorder, number in rank.poller.anchors() if rank.poller else ():
            nccl = flight.by_channel.get(channel)
            # A hooked call that still blocks is counted, but has not accounted for its number.
            number += bool(nccl and nccl.queue.inside and nccl.queue.inside[0] == channel)
            groups[channel] = (name, recorder, rank.journal.issued(channel) - number)
        self._groups = groups or self._groups

    def _recorders(self) -> list[str]:
        return sorted({recorder for _, recorder, _ in self._groups.values()})

    def _read_statuses(self, now: float) -> bool:
        """Refresh the status rows within their share of a core, and return whether that was due."""
        if now < self._status_due_at:
            return False
        began = time.thread_time()
        self._statuses = {
            (name, row): status
            for name in self._recorders()
            for row, status in flight.statuses(name).items()
        }
        # The rows of destroyed groups stay, and those of gloo can show a finished call as open.
        rows = (
            self._statuses.get((g.recorder, str(g.row))) for g in [*flight.nccl_groups.values()]
        )
        self._queued = any(row[0] != row[2] for row in rows if row)
        self._status_share.spend(time.thread_time() - began)
        self._status_due_at = now + self._status_share.pause_s
        return True

    def _step_s(self) -> float:
        """Return the median length of the last few steps."""
        ends = self._rank.tracker.clock.ends
        times = [ends[i][0] for i in range(-min(len(ends), _PACE_STEPS + 1), 0)]
        lengths = sorted(later - earlier for earlier, later in zip(times, times[1:]))
        return lengths[(len(lengths) - 1) // 2] / 1e9 if lengths else 0.0

    def _read(self) -> None:
        """Save the recorded calls, unless that has been done since the last call, or is unsafe."""
        rank, calls = self._rank, self._counters()[0]
        too_large = min(flight.buffer_size(), calls) > MAX_ENTRIES
        if not self._groups or calls == self._read_at_call or too_large:
            return
        if (self._queued and not self._watchdogs.running) or not self._may_dump():
            return
        began = time.thread_time()
        # The job's threads get the GIL between two dumps, and may go on.
        found = (dump_with_stacks(name) for name in self._recorders() if self._may_dump())
        dumps = list(filter(None, found))
        self._back_off(time.thread_time() - began)
        groups = [
            (c, name, rank.journal.issued(c), by) for c, (name, _, by) in self._groups.items()
        ]
        if not self._may_dump():
            return  # The rank has just gone on, so the dumps and the counts may not fit.
        for index, dump in enumerate(dumps):
            rank.endpoint.write(f".{index}.trace", dump)
        record = {
            "calls": calls,
            "dumps": len(dumps),
            "groups": groups,
            "steps": list(rank.tracker.clock.ends),
            "passes": list(self._passes),
            "threads": self._threads(),
        }
        rank.endpoint.write(layout.READING_SUFFIX, layout.encode(record))
        self._read_at_call = calls

    def _may_dump(self) -> bool:
        """Return whether the rank is still as at the last sample, and its events can be queried."""
        self._rank.count_calls()
        if self._counters() != self._counters_seen:
            return False
        if flight.LEGACY in self._recorders() and not keeps_events():
            return False
        # A query would break the capture of a graph.
        return not module_attribute(f"{__package__}.hooks.graphs", "capturing")

    def _back_off(self, cost_s: float) -> None:
        now = self._clock()
        if now - self._dumped_at >= _FORGIVEN_S:
            self._pause_s = _FIRST_PAUSE_S
        self._dumped_at = now
        self._allowed_at = now + max(self._pause_s, _PAUSE_PER_COST * cost_s)
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def _threads(self) -> list[tuple[int, str | None, object]]:
        """Return each thread's id, name and the line that started it. The main one has no name."""
        main = self._rank.endpoint.main_thread
        others = [t for t in list(module_attribute("threading", "_active") or ()) if t != main]
        names = {
            ident: callers.name_of(ident, main) for ident in others[-callers.MAX_NAMED_SITES :]
        }
        return [
            (main, None, None),
            *((t, n, callers.origins.get(n)) for t, n in names.items() if n),
        ]


def keeps_events() -> bool:
    """Return whether NCCL's CUDA events outlive their calls, as they do by default.

    A dump queries events outside the recorder's lock, and also those of calls that were never
    retired. Without torch's cache of events, it could crash on one that has been freed.
    """
    return "TORCH_NCCL_CUDA_EVENT_CACHE" not in os.environ or flight.is_on("CUDA_EVENT_CACHE")


def dump_with_stacks(recorder: str) -> bytes | None:
    """Return a recorder's entries with their stacks, or None if this torch has no such recorder.

    To name the frames, torch looks for its module `_inductor`, which the package would import on
    demand. This thread must not import, so the module is hidden from it for the moment.
    """
    names = vars(sys.modules["torch"])
    on_demand, dumper = names.get("__getattr__"), get_ident()

    def guarded(name: str) -> object:
        if on_demand is None or get_ident() == dumper:
            raise AttributeError(name)
        return on_demand(name)

    # Naming C++ frames can take minutes.
    stacks = all(os.environ.get(name, "0") == "0" for name in _CPP_STACKS)
    if on_demand is not None:
        names["__getattr__"] = guarded
    try:
        return flight.dump(recorder, entries=True, stacks=stacks)
    except (AttributeError, RuntimeError, TypeError):
        return None
    finally:
        if names.get("__getattr__") is guarded:
            names["__getattr__"] = on_demand
