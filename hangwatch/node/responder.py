"""Answers the coordinator's requests for the states of ranks, without blocking the relay's loop.

The journals are read at once. Everything else happens in a thread, because a source file or a lock
may lie on the very mount that hangs the job.
"""

import contextlib
import logging
import threading
from collections.abc import Mapping
from pathlib import Path
from queue import Empty, SimpleQueue

from hangwatch.model import Evidence, RankHeartbeat, RankState, evidence
from hangwatch.node import states
from hangwatch.node.abridging import abridge
from hangwatch.node.registry import RankRegistry
from hangwatch.node.tracker import RankTracker
from hangwatch.probes.base import ProbeTarget
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.runner import ProbeRunner
from hangwatch.transport import wire

log = logging.getLogger(__name__)

# How many calls a final state holds: per rank, and in all if every rank of the world ends at once.
_FINAL_CALLS, _FINAL_CALLS_PER_WORLD = 64, 2**16
_JOURNALS_ONLY = wire.StateRequest(0, [], stacks=False)


class StateResponder:
    """Builds each `StateReply` in a thread. The relay picks them up with `take`."""

    def __init__(
        self, run_dir: Path, node: str, registry: RankRegistry, probes: ProbeRunner
    ) -> None:
        self._run_dir = run_dir
        self._node = node
        self._registry = registry
        self._probes = probes
        self._ready: SimpleQueue[wire.StateReply] = SimpleQueue()
        self._taking_stacks = threading.Lock()
        # A rank is reported when its script ends, and again when its process dies.
        self._reported_endings: set[tuple[str, bool]] = set()
        self._sent_ahead: object = None  # when the evidence last sent had changed, and the route
        self._final_evidence_holds = False
        self.pending = 0  # replies that have been begun and not taken yet

    def answer(
        self, request: wire.StateRequest, last_sent: Mapping[str, RankHeartbeat], now: float
    ) -> None:
        """Begin the reply. `last_sent` is what the coordinator knows from the last heartbeat."""
        log.info(
            "request %d asks about %d ranks; stacks: %s, native: %s, periods: %s",
            request.request_id,
            len(request.ids),
            request.stacks,
            request.native,
            request.periods,
        )
        self._registry.poll(now)
        full_ids = set(request.ids if request.full_ids is None else request.full_ids)
        # A rank without digests is abridged to its open calls, so these must be read too.
        full_ids.update(one for one, beat in last_sent.items() if beat.unhooked)
        readings = [
            states.read(tracker, now, request.calls if tracker.id in full_ids else 1)
            for tracker in self._registry.ranks()
            if tracker.id in request.ids
        ]
        self._begin(request, readings, last_sent)

    def send_final_states(self, now: float) -> None:
        """Begin a reply about the ranks that have just ended, although nobody has asked.

        Slurm ends a relay together with its node's last task, before any request could arrive.
        """
        ended = {(t.id, t.dead): t for t in self._registry.ranks() if t.dead or t.ending}
        new = [tracker for key, tracker in ended.items() if key not in self._reported_endings]
        self._reported_endings = set(ended)
        self._final_evidence_holds &= bool(ended)
        if new:
            log.info("sending the final states of %d ranks", len(new))
            calls = max(1, min(_FINAL_CALLS, _FINAL_CALLS_PER_WORLD // new[0].identity.size))
            readings = [states.read(tracker, now, calls) for tracker in new]
            self._begin(None, readings, {})
            if any(reading.beat.failed or reading.beat.short for reading in readings):
                self._begin_final_evidence(now)

    def send_ahead(self, route: object) -> None:
        """Send the probes' news, for the verdicts that cannot wait for this node's answer.

        The coordinator keeps only the last evidence that came unasked. A new `route` leads to one
        that has none.
        """
        changed_at = self._probes.ahead_changed_at
        is_new = changed_at and (changed_at, route) != self._sent_ahead
        if is_new and not self._final_evidence_holds:
            self._sent_ahead = (changed_at, route)
            self.pending += 1
            found = evidence.pack(self._probes.ahead())
            self._ready.put(wire.StateReply(self._node, None, [], evidence=found))

    def _begin_final_evidence(self, now: float) -> None:
        """Follow a bad end up with evidence. It travels apart, so that the states need not wait."""
        targets = [target(one, one.quiet_s(now)) for one in self._registry.ranks()]
        self._final_evidence_holds, self._sent_ahead = True, None

        def build_reply() -> None:
            self._probes.prepare()
            found = evidence.pack(self._probes.collect(targets))
            self._ready.put(wire.StateReply(self._node, None, [], evidence=found))

        self.pending += 1
        threading.Thread(target=build_reply, daemon=True).start()

    def take(self, wait_s: float) -> list[wire.StateReply]:
        """Return the finished replies, waiting up to `wait_s` for each that is still pending."""
        replies = []
        with contextlib.suppress(Empty):
            while self.pending:
                replies.append(self._ready.get(timeout=wait_s))
                self.pending -= 1
        return replies

    def _begin(
        self,
        request: wire.StateRequest | None,
        readings: list[states.JournalReading],
        last_sent: Mapping[str, RankHeartbeat],
    ) -> None:
        pids = self._registry.apart_pids()

        def build_reply() -> None:
            reply = wire.StateReply(self._node, request.request_id if request else None, [])
            try:
                reply.states, found = self._gather(request or _JOURNALS_ONLY, readings, pids)
                reply.evidence = evidence.pack(found)
                if request is not None and request.full_ids is not None:
                    reply.states, reply.similar = abridge(
                        reply.states, request.full_ids, last_sent, found
                    )
            finally:
                # The work of taking stacks must not count as the rank's activity. But a user may
                # ask many times in a row, and a reset each time would hide real activity.
                if request and request.stacks and not request.for_user:
                    for reading in readings:
                        reading.tracker.meter.reset()
                self._ready.put(reply)

        self.pending += 1
        threading.Thread(target=build_reply, daemon=True).start()

    def _gather(
        self,
        request: wire.StateRequest,
        readings: list[states.JournalReading],
        pids: frozenset[int],
    ) -> tuple[list[RankState], list[Evidence]]:
        """Complete the readings with stacks, profiles and evidence, as far as the request asks."""
        wants_evidence = request.stacks or bool(request.periods)
        with self._taking_stacks if request.stacks else contextlib.nullcontext():
            if wants_evidence:
                self._probes.prepare()
            found = states.complete(self._run_dir, readings, pids, request.stacks, request.native)
        for state, reading in zip(found, readings, strict=True):
            tracker = reading.tracker
            frames, history = FrameBuilder(tracker.identity), tracker.history
            state.periods = [history.period(*steps, frames) for steps in request.periods]
            state.line_samples = history.by_step.line_samples(frames) if request.periods else []
        return found, self._collect(readings) if wants_evidence else []

    def _collect(self, readings: list[states.JournalReading]) -> list[Evidence]:
        return self._probes.collect([target(one.tracker, one.beat.quiet_s) for one in readings])


def target(tracker: RankTracker, quiet_s: float) -> ProbeTarget:
    """Describe a rank to the probes."""
    identity = tracker.identity
    return ProbeTarget(identity.rank, tracker.pid, tracker.environment, identity.gpu, quiet_s)
