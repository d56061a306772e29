"""Handles the questions of `hangwatch status` and `hangwatch dump`, which change nothing."""

from dataclasses import dataclass, field

from hangwatch.coordinator.core.effects import AnswerQuery, AnswerStacks, Send
from hangwatch.coordinator.core.events import Peer
from hangwatch.coordinator.core.focus import SMALL_WORLD
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.requests import PendingRequests, SnapshotRequest
from hangwatch.model import RankState, Snapshot
from hangwatch.transport import wire

_MAX_WAITING = 16  # commands for one dump


@dataclass
class _StackQuery:
    worlds: int
    peers: list[Peer]
    snapshots: list[Snapshot] = field(default_factory=list)


class QueryHandler:
    """Answers a query at once, or when the stacks that it needs have arrived."""

    def __init__(self, job: Job, requests: PendingRequests) -> None:
        self._job, self._requests = job, requests
        self._under_way: dict[bool, _StackQuery] = {}  # by whether it includes C frames

    def take_query(self, peer: Peer, query: wire.Query, now: float) -> None:
        home = self._job.nodes.home
        if home is not None and home.heartbeat.head is not None:
            self._job.emit(Send(peer, wire.Reply(head=home.heartbeat.head)))
        elif query.topic == "status" or query.topic == "record":
            self._job.emit(AnswerQuery(peer, query.topic))
        else:
            self._request_stacks(peer, query.topic == "native stacks", now)

    def _request_stacks(self, peer: Peer, native: bool, now: float) -> None:
        """Ask every world for stacks. A command that asks in the meantime gets the same ones."""
        if query := self._under_way.get(native):
            query.peers += [peer][: _MAX_WAITING - len(query.peers)]
            return
        actors = self._job.actors
        of_ray = {beat.id for _, beat in actors.reported() if beat.ray and not beat.dead}
        worlds = [w for w in self._job.worlds.all if w.alive and not of_ray >= w.members.keys()]
        self._under_way[native] = _StackQuery(len(worlds) + bool(of_ray), [peer])
        if of_ray:
            actors.request(of_ray, lambda got, _: self._take_actors(got, native), now, True, native)
        for world in worlds:
            focus = None if world.size <= SMALL_WORLD else set[int]()
            self._requests.send(SnapshotRequest(world, "query", focus=focus, native=native), now)
        self._answer_if_complete(native)

    def _take_actors(self, states: list[RankState], native: bool) -> None:
        self._under_way[native].snapshots.append(Snapshot(0, 0, {}, actors=states))
        self._answer_if_complete(native)

    def take_snapshot(self, request: SnapshotRequest, snapshot: Snapshot) -> None:
        self._under_way[request.native].snapshots.append(snapshot)
        self._answer_if_complete(request.native)

    def _answer_if_complete(self, native: bool) -> None:
        query = self._under_way[native]
        if len(query.snapshots) == query.worlds:
            del self._under_way[native]
            largest_first = sorted(query.snapshots, key=lambda snapshot: -snapshot.size)
            self._job.emit(AnswerStacks(query.peers, largest_first, native))
