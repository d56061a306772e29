"""Builds the detailed state of ranks: their calls, stacks, children and how they ended.

`read` copies from the journal, in the relay's loop. `complete` does the rest, which can block, so
it runs in a thread.
"""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from signal import SIGABRT
from typing import Literal

from hangwatch.agent import debuggers, layout
from hangwatch.agent.places import AGENT_DIR
from hangwatch.model import (
    Call,
    Ending,
    Process,
    RankHeartbeat,
    RankState,
    Shortfall,
    Thread,
)
from hangwatch.model.ranks import PastError, Training
from hangwatch.node import queues
from hangwatch.node.journal import CallRecord, Site
from hangwatch.node.tracker import RankTracker
from hangwatch.probes import commands, escapes, loops, parties, procfs, records, stacks
from hangwatch.probes.awaited import WaitResolver
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.mount_waits import note_stalled

_ABORTED = "Fatal Python error: Aborted"  # faulthandler writes this on SIGABRT.
_STATES: dict[str, Literal["running", "disk", "stopped"]] = {
    "R": "running",
    "D": "disk",
    "T": "stopped",
    "t": "stopped",
}


@dataclass
class JournalReading:
    """What a rank's journal held when the request arrived."""

    tracker: RankTracker
    beat: RankHeartbeat
    calls: list[CallRecord]  # the last `max_calls`, and older ones that may not have finished
    sites: dict[int, Site]
    channel_keys: dict[int, str]
    thread_error: records.ThreadErrorRecord | None
    max_calls: int
    calls_made: int
    last_error: records.LastErrorRecord | None
    setup: dict[str, str]


def read(tracker: RankTracker, now: float, max_calls: int) -> JournalReading:
    """Copy what a state needs from the rank's journal, with at most `max_calls` calls."""
    journal = tracker.journal
    beat = tracker.heartbeat(now)
    calls = journal.recent_calls(max(max_calls, queues.calls_to_read(tracker.sample.queues)))
    thread_error = journal.slot(layout.THREAD_ERROR_SLOT, records.ThreadErrorRecord)
    return JournalReading(
        tracker,
        beat,
        calls,
        dict(journal.sites),
        journal.channel_keys(),
        thread_error,
        max_calls,
        tracker.counters.calls,
        journal.slot(layout.LAST_ERROR_SLOT, records.LastErrorRecord),
        tracker.setup(),
    )


def complete(
    run_dir: Path,
    readings: list[JournalReading],
    rank_pids: frozenset[int],
    with_stacks: bool,
    native: bool,
) -> list[RankState]:
    """Turn each reading into a state. `rank_pids` keeps other ranks from counting as children."""
    live = [reading.beat for reading in readings if with_stacks and not reading.beat.dead]
    families = {b.pid: procfs.descendants(b.pid, rank_pids)[: procfs.MAX_CHILDREN] for b in live}
    pids = [*families, *(child for family in families.values() for child in family)]
    note_stalled(pids or rank_pids, frozenset(families))
    resolver = WaitResolver({beat.pid: beat.rank for beat in live})
    processes = _LiveProcesses(run_dir, pids, resolver, native)
    return [_state(run_dir, r, processes, families.get(r.beat.pid, [])) for r in readings]


class _LiveProcesses:
    """The living ranks and children of one request, with their stacks captured all at once."""

    def __init__(
        self, run_dir: Path, pids: list[int], resolver: WaitResolver, native: bool
    ) -> None:
        self._run_dir, self._resolver = run_dir, resolver
        self._stats = {pid: s for pid in pids if (s := procfs.stat(pid)) and not s.dead}
        self._endpoints = {
            pid: endpoint
            for pid in self._stats
            if (endpoint := records.read_endpoint(run_dir, pid))
        }
        stopped = {pid for pid, found in self._stats.items() if found.stopped}
        self.captured = stacks.capture(run_dir, self._endpoints, stopped, native)

    def process(
        self, pid: int, frames: FrameBuilder, setup: dict[str, str] | None = None
    ) -> Process | None:
        """Describe one of the processes, or return None if it was not alive."""
        if (found := self._stats.get(pid)) is None:
            return None
        endpoint, captured = self._endpoints.get(pid), self.captured.get(pid)
        recorded = captured.record.threads if captured else ()
        threads = [self._thread(pid, thread, frames, setup or {}) for thread in recorded]
        waits = captured.record.parties if captured else ()
        return Process(
            pid,
            found.name,
            found.parent,
            _STATES.get(found.state, "sleeping"),
            python=endpoint is not None,
            source=captured.source if captured else None,
            threads=threads,
            native=captured is not None and captured.native,
            last_place=frames.stack(endpoint.place if endpoint else ()),
            awaited=self._resolver.of_process(pid),
            parties=parties.build(self._run_dir, pid, waits, frames, self._resolver),
            command="" if endpoint else commands.of_process(pid),
        )

    def _thread(
        self, pid: int, thread: records.ThreadRecord, frames: FrameBuilder, setup: dict[str, str]
    ) -> Thread:
        stack = frames.stack(thread.stack)
        return Thread(
            thread.name,
            stack,
            thread.main,
            thread.daemon,
            self._resolver.of_thread(pid, thread) if thread.main or thread.lock else None,
            frames.error(thread.handling) if thread.handling else None,
            escapes=escapes.find(stack, thread.timeout_s, setup),
            calling=thread.calling,
        )


def _state(
    run_dir: Path, reading: JournalReading, processes: _LiveProcesses, family: list[int]
) -> RankState:
    tracker, beat = reading.tracker, reading.beat
    frames = FrameBuilder(tracker.identity)
    process = None if beat.dead else processes.process(beat.pid, frames, reading.setup)
    process = process or Process(beat.pid, state="dead" if beat.dead else "sleeping")
    process.last_place = frames.stack(tracker.sample.place)
    captured = None if beat.dead else processes.captured.get(beat.pid)
    if captured is not None:
        main = next((thread.stack for thread in captured.record.threads if thread.main), None)
        beat.phase = tracker.phase(main)
        unanswered = captured.source != "agent" and process.state != "stopped"
        process.holds_gil = unanswered and tracker.gil_held()
    state = RankState(
        beat,
        process,
        calls=_calls(reading, frames),
        children=[child for pid in family if (child := processes.process(pid, frames))],
        ending=_ending(run_dir, tracker, frames),
        replays=tracker.counters.replays,
        direct_calls=tracker.counters.direct_calls,
    )
    beat.debugger = beat.debugger or _debugger([process, *state.children])
    _add_open_calls(run_dir, state, reading, captured.record.queues if captured else None)
    if (failed := reading.thread_error) is not None:
        state.thread_error = (failed.thread, frames.error(failed.error))
        state.thread_error_age_s = time.monotonic() - failed.at
    if captured is not None:
        state.task_stacks = {id: frames.stack(rows) for id, rows in captured.record.tasks.items()}
    if tracker.ray.record and tracker.ray.record.raised:
        state.task_error = frames.error(tracker.ray.record.raised)
    counters = tracker.counters
    ran_out = 0 < counters.ran_out_at == counters.batches
    state.training = Training(counters.passes, counters.pass_step, counters.batches, ran_out)
    if (seen := reading.last_error) is not None:
        calls_since = max(counters.calls - seen.calls, 0)
        error, in_handler = frames.error(seen.error), bool(seen.error.handler)
        state.last_error = PastError(error, seen.step, calls_since, in_handler)
    state.oldest_open = queues.oldest_open(state, state.calls)
    del state.calls[: max(len(state.calls) - reading.max_calls, 0)]
    return state


def _calls(reading: JournalReading, frames: FrameBuilder) -> list[Call]:
    """Return the journal's calls, along with Flight Recorder's if the agent has read that."""
    sites = {c.site: reading.sites.get(c.site, Site([])) for c in reading.calls}
    site_stacks = {number: frames.stack(site.stack) for number, site in sites.items()}
    hooked = [
        Call(
            c.channel,
            c.seq,
            c.op,
            c.step,
            site_stacks[c.site],
            c.elements,
            c.dtype,
            c.root,
            c.reduce_op,
            thread=sites[c.site].thread,
        )
        for c in reading.calls
    ]
    if reading.tracker.sample.recorder is None:
        return hooked
    ordered = [(c.order, call) for c, call in zip(reading.calls, hooked, strict=True)]
    merged = reading.tracker.recorded.merged(
        ordered, reading.calls_made, reading.channel_keys, reading.sites, frames
    )
    reading.beat.unread = merged is None
    return merged or hooked


def _debugger(processes: list[Process]) -> str | None:
    """Return a debugger that a person is at, which the samples miss if it has stopped the agent."""
    for process in processes:
        if process.awaits and process.awaits.kind == "debugger":
            found = debuggers.find([(f.file, f.line, f.function) for f in process.stack])
            return found[0] if found else None
    return None


def _add_open_calls(
    run_dir: Path, state: RankState, reading: JournalReading, answer: records.QueuesRecord | None
) -> None:
    """Say which NCCL calls are open, from the agent's answer or else from its last sample."""
    tracker = reading.tracker
    last = answer or tracker.sample.queues or records.QueuesRecord()
    died_at = tracker.lifetime.died_at
    if died_at is None or state.ending is None:
        fresh = time.monotonic() - last.at <= queues.FRESH_S
        holds = answer is not None or (fresh and queues.is_stuck(last))
    else:
        aborted = state.ending.signal == SIGABRT or _ABORTED in stacks.read_dump(
            run_dir, tracker.pid
        )
        # A rank that has left its script has come out of its wait, unless the abort freed it.
        sudden = tracker.ending is None and died_at - last.at <= queues.FRESH_S
        holds = queues.is_stuck(last) and (aborted or sudden)
    queues.fill(state, last, reading.channel_keys, holds)


def _ending(run_dir: Path, tracker: RankTracker, frames: FrameBuilder) -> Ending | None:
    """Return how the rank ended, from its agent's record or else from its death, if it has."""
    now, recorded, lifetime = time.monotonic(), tracker.ending, tracker.lifetime
    signal = -lifetime.status if lifetime.status is not None and lifetime.status < 0 else None
    status = None if signal else lifetime.status
    if recorded is not None:
        error = frames.error(recorded.error) if recorded.error else None
        status = recorded.status if status is None else status
        stack = frames.stack(recorded.stack)
        phase = tracker.refined(recorded.phase)
        ending = Ending(recorded.how, now - recorded.at, phase, status, signal, stack, error)
        ending.shortfall = _shortfall(recorded.plan, frames) if recorded.plan else None
        return ending
    if lifetime.died_at is None:
        return None
    rows, thread = _fatal_stack(run_dir, lifetime.pid)
    how: Literal["signal", "unknown"] = "signal" if signal else "unknown"
    age_s = now - lifetime.died_at
    if thread is not None:  # Writing a core delays the death by seconds.
        with contextlib.suppress(OSError):
            age_s = max(age_s, time.time() - (run_dir / f"{lifetime.pid}.dump").stat().st_mtime)
    return Ending(
        how, age_s, tracker.phase(rows), status, signal, frames.stack(rows), thread=thread
    )


def _shortfall(record: records.ShortfallRecord, frames: FrameBuilder) -> Shortfall | None:
    """Return the planned steps that the rank left undone, unless it may have stopped on purpose."""
    stack = frames.stack(record.stack)
    if record.source == "bar":
        loop = loops.ran_out(stack, record.dry)
        stack = frames.stack([loop] if loop else [])
    innermost = next((frame for frame in reversed(stack) if frame.user), None)
    return Shortfall(record.done, record.total, record.source, innermost) if innermost else None


def _fatal_stack(
    run_dir: Path, pid: int
) -> tuple[list[records.FrameRow], Literal["python", "native"] | None]:
    """Return where faulthandler saw the process die, and which kind of thread took the signal.

    The stack is that of the faulting thread, or of the main one if that is a native thread.
    """
    threads = stacks.parse_dump(stacks.read_dump(run_dir, pid).partition("Fatal Python error")[2])
    if not threads:
        return [], None
    _, current, rows = next((thread for thread in threads if thread[1]), threads[-1])
    stack = [row for row in rows[::-1] if not row[0].startswith(AGENT_DIR)]
    return stack, "python" if current else "native"
