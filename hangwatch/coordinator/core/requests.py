"""Requests for snapshots: why each is made, and the wait for the relays' answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hangwatch.coordinator.core import snapshots
from hangwatch.coordinator.core.effects import Send
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.model import Snapshot, Trend
from hangwatch.sources.live import SnapshotBuilder
from hangwatch.transport import wire

Purpose = Literal[
    # These read only the journals, which the ranks cannot notice.
    "scan",  # whether the calls of quiet ranks suggest a fault that can be proven
    "audit",  # whether calls whose digests differ have produced wrong data
    "trend",  # where the time of a slowdown or a straggler goes
    # These also take stacks.
    "proof",  # to prove the fault that a scan suggested
    "deadline",  # to explain a deadline that has passed, or a lost node
    "early",  # the same for a very large world, ahead of the deadline
    "update",  # to bring an open incident up to date, also just before acting on it
    "overtime",  # to find the line of one busy rank that holds the GIL
    "final",  # to explain a crash or an early exit
    "positions",  # to save where the ranks were when the scheduler stopped the job
    "query",  # for `hangwatch dump`
]
_JOURNALS_ONLY: tuple[Purpose, ...] = ("scan", "audit", "trend")

_ANSWER_WAIT_S = 1.8
_LONG_WAIT_S, _NATIVE_WAIT_S = 6.0, 20.0


@dataclass(eq=False)
class SnapshotRequest:
    """What is wanted of a world, and why. The purpose decides what is done with the answer."""

    world: World
    purpose: Purpose
    calls: int = 1  # how many of each rank's latest calls to fetch
    trend: Trend | None = None
    focus: set[int] | None = None  # In a large world, only these ranks are reported in full.
    # Set for an early request, whose snapshot shows the ages as they will be at this time.
    as_of: float | None = None
    native: bool = False  # Include C frames.

    @property
    def stacks(self) -> bool:
        return self.purpose not in _JOURNALS_ONLY

    @property
    def asked_ranks(self) -> set[int] | None:
        """The ranks that are asked at all, or None if every rank is."""
        return None if self.stacks and self.purpose != "overtime" else self.focus


@dataclass
class _Pending:
    request: SnapshotRequest
    sent_at: float
    nodes: set[str]  # those that have yet to answer
    builder: SnapshotBuilder
    # The time of the last answer. Sending to very many nodes takes a while, so the wait for the
    # first answer starts when the sockets are next read.
    heard_at: float | None = None


class PendingRequests:
    """The requests that have been sent, each until its answers are in or have timed out."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pending: dict[int, _Pending] = {}
        self._last_id = 0

    def send(self, request: SnapshotRequest, now: float) -> None:
        """Ask each relay that still answers for the state of its ranks."""
        job, members, asked = self._job, request.world.ranks(), request.asked_ranks
        ids: dict[str, list[str]] = {}
        for rank in members if asked is None else members.keys() & asked:
            ids.setdefault(members[rank].node, []).append(members[rank].beat.id)
        focus = request.focus
        full = {members[rank].beat.id for rank in focus or () if rank in members}
        periods = request.trend.periods if request.trend else []
        self._last_id += 1
        nodes = [node for node in ids if job.nodes.answers(node, now)]
        for node in nodes:
            message = wire.StateRequest(
                self._last_id,
                ids[node],
                request.stacks,
                request.calls,
                periods,
                full_ids=None if focus is None else [one for one in ids[node] if one in full],
                native=request.native,
                # Neither may interrupt the measuring of activity.
                for_user=request.purpose in ("query", "overtime"),
            )
            job.emit(Send(job.nodes.all[node].peer, message))
        self._pending[self._last_id] = _Pending(request, now, set(nodes), SnapshotBuilder())

    def take_reply(self, reply: wire.StateReply, now: float) -> None:
        pending = self._pending.get(reply.request_id or 0)
        if pending is not None and reply.node in pending.nodes:
            pending.nodes.remove(reply.node)
            pending.heard_at = now
            fresh = pending.builder.add_reply(reply, pending.request.world.last_beat)
            self._job.worlds.refresh(fresh, max(pending.sent_at, now - _ANSWER_WAIT_S))

    def completed(
        self, backlog: bool, now: float
    ) -> Iterator[tuple[SnapshotRequest, Snapshot, float]]:
        """Yield each request that is no longer waited for, its snapshot, and the snapshot's time.

        With a `backlog`, answers may be among the messages that have not been read yet.
        """
        for request_id, pending in list(self._pending.items()):
            if self._is_awaited(pending, backlog, now):
                continue
            del self._pending[request_id]
            request = pending.request
            # In a very large job the first answers are seconds old by now.
            aged = self._job.nodes.policy.heartbeat_s > 1
            at = max(now, request.as_of or now)
            snapshot = snapshots.complete(
                self._job, request.world, pending.builder, request.asked_ranks, at, aged
            )
            yield request, snapshot, at if aged else pending.sent_at

    def _is_awaited(self, pending: _Pending, backlog: bool, now: float) -> bool:
        job, request = self._job, pending.request
        nodes = job.nodes
        wait_s = _ANSWER_WAIT_S
        last = job.is_finishing and pending.nodes == {nodes.home and nodes.home.heartbeat.node}
        if last or request.purpose == "query":
            # These are not asked a second time, and no report of a hang waits for them.
            wait_s = _NATIVE_WAIT_S if request.native else _LONG_WAIT_S
        if pending.heard_at is None:
            pending.heard_at = now
        # Very many answers take a while to read, so there the wait runs from the latest one.
        latest = pending.sent_at + 2 * nodes.policy.extra_timeout_s
        since = min(now if backlog else pending.heard_at, latest)
        return now - since < wait_s and any(not nodes.all[node].released for node in pending.nodes)
