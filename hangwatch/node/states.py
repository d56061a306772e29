"""Answers the coordinator's question: all that this node can learn about some of its ranks."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hangwatch.agent import layout
from hangwatch.agent.places import AGENT_DIR
from hangwatch.model import Call, Ending, Process, RankHeartbeat, RankState, Shortfall, Thread
from hangwatch.node import traces
from hangwatch.node.journal import CallRecord
from hangwatch.node.tracker import RankTracker
from hangwatch.probes import loops, procfs, records, stacks
from hangwatch.probes.awaited import WaitResolver
from hangwatch.probes.frames import FrameBuilder

_STATES: dict[str, Literal["running", "disk", "stopped"]] = {
    "R": "running",
    "D": "disk",
    "T": "stopped",
    "t": "stopped",
}


@dataclass
class Reading:
    """What the journal holds. It is read in the relay's loop; all that can block comes later."""

    watched: RankTracker
    beat: RankHeartbeat
    calls: list[CallRecord]
    sites: dict[int, list[records.FrameRow]]
    channel_keys: dict[int, str]
    thread_error: records.ThreadErrorRecord | None


def read(watched: RankTracker, now: float, max_calls: int) -> Reading:
    journal = watched.journal
    beat, calls = watched.beat(now), journal.recent_calls(max_calls)
    died = journal.slot(layout.THREAD_ERROR_SLOT, records.ThreadErrorRecord)
    return Reading(watched, beat, calls, dict(journal.sites), journal.channel_keys(), died)


def complete(
    run_dir: Path,
    readings: list[Reading],
    rank_pids: frozenset[int],
    with_stacks: bool,
    native: bool,
) -> list[RankState]:
    live = [reading.beat for reading in readings if with_stacks and not reading.beat.dead]
    families = {b.pid: procfs.descendants(b.pid, rank_pids)[: procfs.MAX_CHILDREN] for b in live}
    pids = [*families, *(child for family in families.values() for child in family)]
    probe = _Probe(run_dir, pids, WaitResolver({beat.pid: beat.rank for beat in live}), native)
    return [_state(run_dir, r, probe, families.get(r.beat.pid, [])) for r in readings]


class _Probe:
    """The live processes of a snapshot."""

    def __init__(
        self, run_dir: Path, pids: list[int], resolver: WaitResolver, native: bool
    ) -> None:
        self._resolver = resolver
        self._stats = {pid: s for pid in pids if (s := procfs.stat(pid)) and not s.dead}
        self._cards = {
            pid: card for pid in self._stats if (card := records.read_endpoint(run_dir, pid))
        }
        stopped = {pid for pid, found in self._stats.items() if found.stopped}
        self.taken = stacks.take(run_dir, self._cards, stopped, native)

    def process(self, pid: int, framer: FrameBuilder) -> Process | None:
        found, card, taken = self._stats.get(pid), self._cards.get(pid), self.taken.get(pid)
        if found is None:
            return None
        threads = [
            Thread(
                thread.name,
                framer.stack(thread.stack),
                thread.main,
                thread.daemon,
                self._resolver.of_thread(pid, thread) if thread.main or thread.lock else None,
                framer.error(thread.handling) if thread.handling else None,
            )
            for thread in (taken.answer.threads if taken else ())
        ]
        return Process(
            pid,
            found.name,
            found.parent,
            _STATES.get(found.state, "sleeping"),
            python=card is not None,
            source=taken.source if taken else None,
            threads=threads,
            native=taken is not None and taken.native,
            last_place=framer.stack(card.place if card else ()),
            awaited=self._resolver.of_process(pid),
        )


def _state(run_dir: Path, reading: Reading, probe: _Probe, family: list[int]) -> RankState:
    watched, beat = reading.watched, reading.beat
    framer = FrameBuilder(watched.identity)
    process = None if beat.dead else probe.process(beat.pid, framer)
    process = process or Process(beat.pid, state="dead" if beat.dead else "sleeping")
    process.last_place = framer.stack(watched.sample.place)
    taken = None if beat.dead else probe.taken.get(beat.pid)
    if taken is not None:
        main = next((thread.stack for thread in taken.answer.threads if thread.main), None)
        beat.phase = watched.phase(main)
        unanswered = taken.source != "agent" and process.state != "stopped"
        process.holds_gil = unanswered and watched.gil_held()
    sites = {
        site: framer.stack(reading.sites.get(site, ())) for site in {c.site for c in reading.calls}
    }
    died = reading.thread_error
    state = RankState(
        beat,
        process,
        calls=[
            Call(
                c.channel,
                c.seq,
                c.op,
                c.step,
                sites[c.site],
                c.elements,
                c.dtype,
                c.root,
                c.reduce_op,
            )
            for c in reading.calls
        ],
        children=[child for pid in family if (child := probe.process(pid, framer))],
        ending=_ending(run_dir, watched, framer),
        outstanding={
            reading.channel_keys[number]: count
            for number, count in (taken.answer.outstanding if taken else ())
            if number in reading.channel_keys
        },
        thread_error=(died.thread, framer.error(died.error)) if died else None,
        thread_error_age_s=time.monotonic() - died.at if died else 0.0,
    )
    if taken is not None:
        state.calls += traces.calls(run_dir, beat)
    return state


def _ending(run_dir: Path, watched: RankTracker, framer: FrameBuilder) -> Ending | None:
    now, recorded, life = time.monotonic(), watched.ending, watched.life
    signal = -life.status if life.status is not None and life.status < 0 else None
    status = None if signal else life.status
    if recorded is not None:
        error = framer.error(recorded.error) if recorded.error else None
        status = recorded.status if status is None else status
        stack = framer.stack(recorded.stack)
        ending = Ending(
            recorded.how, now - recorded.at, recorded.phase, status, signal, stack, error
        )
        ending.shortfall = _shortfall(recorded.plan, framer) if recorded.plan else None
        return ending
    if life.died_at is None:
        return None
    rows = _fatal_stack(run_dir, life.pid)
    how: Literal["signal", "unknown"] = "signal" if signal else "unknown"
    return Ending(how, now - life.died_at, watched.phase(rows), status, signal, framer.stack(rows))


def _shortfall(plan: records.ShortfallRecord, framer: FrameBuilder) -> Shortfall | None:
    stack = framer.stack(plan.stack)
    if plan.source == "bar":
        loop = loops.ran_out(stack, plan.dry)
        stack = framer.stack([loop] if loop else [])
    frames = [frame for frame in stack if frame.user]
    return Shortfall(plan.done, plan.total, plan.source, frames[-1]) if frames else None


def _fatal_stack(run_dir: Path, pid: int) -> list[records.FrameRow]:
    """Where faulthandler saw the process die: the faulting thread, or else the main one."""
    threads = stacks.parse_dump(stacks.read_dump(run_dir, pid).partition("Fatal Python error")[2])
    rows = next(
        (rows for _, current, rows in threads if current), threads[-1][2] if threads else []
    )
    return [row for row in rows[::-1] if not row[0].startswith(AGENT_DIR)]
