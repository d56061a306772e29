"""Prepares the states that the coordinator gets, off the relay's loop."""

import contextlib
import threading
from collections.abc import Mapping
from pathlib import Path
from queue import Empty, SimpleQueue

from hangwatch.model import Evidence, RankHeartbeat, RankState, evidence
from hangwatch.node import states
from hangwatch.node.abridging import abridge
from hangwatch.node.registry import RankRegistry
from hangwatch.node.tracker import RankTracker
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.gpus import Gpus
from hangwatch.transport import wire

_LAST_CALLS, _ALL_LAST_CALLS = 64, 2**16
_UNASKED = wire.StateRequest(0, [], stacks=False)


class Answers:
    def __init__(self, run_dir: Path, node: str, roster: RankRegistry) -> None:
        self._run_dir = run_dir
        self._node = node
        self._roster = roster
        self._ready: SimpleQueue[wire.StateReply] = SimpleQueue()
        self._taking_stacks = threading.Lock()
        self._told: set[tuple[str, bool]] = set()
        self.pending = 0
        self.gpus = Gpus()

    def answer(self, ask: wire.StateRequest, told: Mapping[str, RankHeartbeat], now: float) -> None:
        """`told` is how the ranks stood in the last heartbeat."""
        self._roster.poll(now)
        readings = [
            states.read(w, now, ask.calls if ask.full_ids is None or w.id in ask.full_ids else 1)
            for w in self._roster.ranks()
            if w.id in ask.ids
        ]
        self._begin(ask, readings, told)

    def tell_of_endings(self, now: float) -> None:
        """Unasked, since Slurm ends a relay with its node's last task, before any question."""
        ended: dict[tuple[str, bool], RankTracker] = {
            (w.id, w.dead): w for w in self._roster.ranks() if w.dead or w.ending
        }
        fresh = [watched for key, watched in ended.items() if key not in self._told]
        self._told = set(ended)
        if fresh:
            calls = max(1, min(_LAST_CALLS, _ALL_LAST_CALLS // fresh[0].identity.size))
            self._begin(None, [states.read(w, now, calls) for w in fresh], {})

    def _begin(
        self,
        ask: wire.StateRequest | None,
        readings: list[states.Reading],
        told: Mapping[str, RankHeartbeat],
    ) -> None:
        pids = self._roster.live_rank_pids()

        # In a thread, since a source file or a lock may lie on the mount that hangs the job.
        def work() -> None:
            answer = wire.StateReply(self._node, ask.request_id if ask else None, [])
            try:
                answer.states, found = self._complete(ask or _UNASKED, readings, pids)
                answer.evidence = evidence.pack(found)
                if ask is not None and ask.full_ids is not None:
                    answer.states, answer.similar = abridge(
                        answer.states, ask.full_ids, told, found
                    )
            finally:
                # The work of taking stacks is no activity. But dumps in a row must not hide any.
                for reading in readings if ask and ask.stacks and not ask.for_user else ():
                    reading.watched.meter.reset()
                self._ready.put(answer)

        self.pending += 1
        threading.Thread(target=work, daemon=True).start()

    def _complete(
        self, ask: wire.StateRequest, readings: list[states.Reading], pids: frozenset[int]
    ) -> tuple[list[RankState], list[Evidence]]:
        with self._taking_stacks if ask.stacks else contextlib.nullcontext():
            fresh = self.gpus.refresh() if ask.stacks or ask.periods else None
            found = states.complete(self._run_dir, readings, pids, ask.stacks, ask.native)
        for state, reading in zip(found, readings, strict=True):
            framer, history = FrameBuilder(reading.watched.identity), reading.watched.history
            state.periods = [history.period(*steps, framer) for steps in ask.periods]
            state.sightings = history.by_step.sightings(framer) if ask.periods else []
        targets = [(r.beat, r.watched.identity.gpu, r.watched.environment) for r in readings]
        return found, [] if fresh is None else self.gpus.collect(targets, fresh)

    def take(self, wait_s: float) -> list[wire.StateReply]:
        found = []
        with contextlib.suppress(Empty):
            while self.pending:
                found.append(self._ready.get(timeout=wait_s))
                self.pending -= 1
        return found
