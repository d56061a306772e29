"""Builds the answer to `hangwatch status` from the core's tables, which it only reads."""

import math
from dataclasses import dataclass
from typing import TypeVar, get_args

from hangwatch.coordinator import actor_status
from hangwatch.coordinator.core.coordinator import Coordinator
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.monitor import WorldMonitor
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.worlds import World, WorldMember
from hangwatch.coordinator.store import IncidentStore
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat
from hangwatch.model.status import JobWord, Notice, RankWord, Row, Status, WorldStatus
from hangwatch.report import progress

_Number = TypeVar("_Number", int, float)

_LEAST_QUIET_S = 3.0  # A heartbeat may be a second old, and a step may take two.
_CACHE_S_PER_RANK = 1 / 2**15  # A large job's status takes a while to build, so it is reused.
_ORDER: tuple[RankWord, ...] = get_args(RankWord)


class StatusReader:
    """Describes the job as it is now."""

    def __init__(self, core: Coordinator, store: IncidentStore) -> None:
        self._core, self._store = core, store
        self._cached: Status | None = None
        self._cached_until = 0.0

    def read(self, now: float) -> Status:
        job = self._core.job
        if self._cached is not None and now < self._cached_until and not job.paused:
            return self._cached
        monitors = sorted(self._core.monitors.values(), key=lambda monitor: -monitor.world.size)
        worlds = [self._world(monitor, now) for monitor in monitors if _has_ranks(monitor.world)]
        notices = [self._notice(incident) for incident in job.incidents.all]
        states = [world.state for world in worlds]
        states += ["hung"] if any(n.hangs and n.open for n in notices) and not worlds else []
        cut, lost = job.nodes.isolation, [node.name for node in job.nodes.present() if node.lost]
        self._cached = Status(
            job=job.plan.name,
            host=job.plan.node,
            out=job.plan.out,
            script=job.setup.get("script"),
            running_s=round(now, 1),
            state="hung" if "hung" in states else next(iter(states), "starting"),
            worlds=worlds,
            incidents=notices,
            notes=progress.notes_on_gaps(cut.head if cut else None, lost, job.unjudged),
        )
        if job.actors.in_use:
            self._add_actors(self._cached, now)
        ranks = 0 if job.paused else sum(world.size for world in worlds)
        self._cached_until = now + _CACHE_S_PER_RANK * ranks
        return self._cached

    def _add_actors(self, status: Status, now: float) -> None:
        """List a Ray job's processes, and take its state from their waits."""
        status.actors = actor_status.rows(self._core.job, now)
        if hang := next((n for n in status.incidents if n.hangs and n.open), None):
            status.state, status.summary = "hung", hang.headline
        else:
            status.state, status.summary = actor_status.state(self._core.job, self._core.actors)

    def _world(self, monitor: WorldMonitor, now: float) -> WorldStatus:
        status, hang = _describe(monitor, self._core.job.nodes, now), monitor.incident
        job = self._core.job
        status.state = "suspended" if job.paused or job.worlds.pause.active else status.state
        headline = self._store.stored[hang.id].incident.headline if hang else None
        status.summary = progress.world_summary(status, headline)
        return status

    def _notice(self, incident: OpenIncident) -> Notice:
        stored = self._store.stored[incident.id]
        saved, closed = stored.incident, stored.incident.resolved or incident.world_ended
        hangs = not (saved.crashed or saved.advisory)
        return Notice(saved.kind, saved.headline, hangs, saved.resolved, stored.path, not closed)


@dataclass(slots=True)
class _RankView:
    """One rank, or in a large job all ranks of a node on which every rank is moving."""

    ranks: list[int]
    beat: RankHeartbeat
    idle_s: float
    step: int
    fresh: bool  # False if only keepalives have come since the heartbeat, so the rank has moved on


def _has_ranks(world: World) -> bool:
    """Return whether it is more than a driver of Ray, which is listed with the actors."""
    return any(member.beat.has_rank or member.beat.step for member in world.members.values())


def _describe(monitor: WorldMonitor, nodes: Nodes, now: float) -> WorldStatus:
    world = monitor.world
    rows = [_row(key[0], key[1], seen) for key, seen in _group(monitor, nodes, now).items()]
    if sum(len(row.ranks) for row in rows) < world.size:
        known = {rank for row in rows for rank in row.ranks}
        rows.append(Row(state="missing", ranks=sorted(set(range(world.size)) - known)))
    rows.sort(key=lambda row: (_ORDER.index(row.state), len(row.ranks), row.ranks[0]))
    live = [row for row in rows if row.since_progress_s and row.state not in ("exited", "failed")]
    latest = world.trends.latest()
    status = WorldStatus(
        size=world.size,
        state="running",
        summary="",
        step=max((row.step[1] for row in rows if row.step), default=0),
        step_s=latest.length_s if latest else None,
        data_s=latest.data_s if latest else None,
        stall_s=min((row.since_progress_s[0] for row in live if row.since_progress_s), default=0.0),
        rows=rows,
    )
    status.state = "hung" if monitor.incident else _state(status, _quiet_s(world, nodes))
    if status.state in ("quiet", "waiting") and monitor.schedule.deadline_at != math.inf:
        status.hung_in_s = round(max(0.0, monitor.schedule.deadline_at - now), 1)
    return status


def _quiet_s(world: World, nodes: Nodes) -> float:
    """Return the time without progress after which a rank is shown as quiet."""
    return max(
        _LEAST_QUIET_S,
        2 * world.pace.longest_step_s() + 1,
        nodes.policy.quiet_s + nodes.policy.keepalive_s,
    )


def _group(
    monitor: WorldMonitor, nodes: Nodes, now: float
) -> dict[tuple[RankWord, str, object], list[_RankView]]:
    """Group the ranks by state, phase and, unless they are running, by where they are."""
    world, hang = monitor.world, monitor.incident
    quiet_s = _quiet_s(world, nodes)
    suspects = {suspect.rank for suspect in hang.verdict.suspects} if hang else ()
    alike: dict[tuple[RankWord, str, object], list[_RankView]] = {}
    others: list[WorldMember] = []
    for node in nodes.all.values():
        keepalive, beats = node.keepalive, node.heartbeat.beats
        first = world.members.get(beats[0].id) if beats else None
        if (
            keepalive
            and first
            and not (keepalive.quiet or first.lost)
            and beats[-1].id in world.members
        ):
            ranks = [beat.rank for beat in beats]
            seen = _RankView(ranks, first.beat, _idle_s(first, now), keepalive.step, fresh=False)
            alike.setdefault(("running", keepalive.phase, None), []).append(seen)
        else:
            others += filter(None, (world.members.get(beat.id) for beat in beats))
    members = {m.beat.rank: m for m in others if m.lost} | world.ranks(others)
    idle = {rank: _idle_s(member, now) for rank, member in members.items()}
    waiting, awaited = _waits(monitor.schedule.graph, idle, quiet_s)
    waiting.update(hang.verdict.waiting if hang else ())
    for rank, member in members.items():
        beat, idle_s = member.beat, idle[rank]
        state: RankWord = "running" if idle_s < quiet_s else "quiet"
        if rank in suspects:
            state = "suspect"
        elif member.lost:
            state = "lost"
        elif beat.dead or beat.left:
            state = "failed" if beat.failed else "exited"
        elif state == "quiet" and beat.ray and beat.ray.is_worker and not beat.ray.busy:
            state = "idle"
        elif rank in awaited and rank not in waiting:
            state = "awaited"
        elif state == "quiet" and (rank in waiting or beat.communicating):
            state = "waiting"
        keepalive = nodes.all[member.node].keepalive if state == "running" else None
        step, phase = (keepalive.step, keepalive.phase) if keepalive else (beat.step, beat.phase)
        spot = (
            None
            if state == "running"
            else (step, beat.place, beat.last_call and beat.last_call[1:], beat.awaits_gpu)
        )
        alike.setdefault((state, phase, spot), []).append(
            _RankView([rank], beat, idle_s, step, not keepalive)
        )
    return alike


def _idle_s(member: WorldMember, now: float) -> float:
    """Return the time since progress. In a training step, collectives alone do not count."""
    progress_age_s, call_age_s, _ = member.ages_at(now)
    if call_age_s is None or member.beat.owes_steps:
        return progress_age_s
    return min(progress_age_s, call_age_s)


def _waits(
    graph: Graph | None, idle: dict[int, float], quiet_s: float
) -> tuple[set[int], set[int]]:
    """Return the ranks that have waited for a while, and those at the end of their waits."""
    if graph is None:
        return set(), set()
    waiting = {rank for rank in graph.of if idle.get(rank, 0.0) >= quiet_s}
    return waiting, graph.roots(graph.downstream(waiting))


def _span(values: list[_Number]) -> tuple[_Number, _Number] | None:
    return (min(values), max(values)) if values else None


def _row(state: RankWord, phase: str, seen: list[_RankView]) -> Row:
    fresh = [one.beat for one in seen if one.fresh]
    calls = [call for beat in fresh if (call := _last_call(beat))]
    gpus = [one.beat.gpu for one in seen if one.beat.gpu]
    first = (fresh or [seen[0].beat])[0]
    idle_s = _span([one.idle_s for one in seen]) or (0.0, 0.0)
    return Row(
        state=state,
        ranks=sorted(rank for one in seen for rank in one.ranks),
        hosts=list(dict.fromkeys(one.beat.host for one in seen)),
        step=_span([one.step for one in seen]),
        phase=phase,
        call=calls[0][0] if calls else None,
        call_number=_span([number for op, number in calls if op == calls[0][0]]),
        since_progress_s=(round(idle_s[0], 1), round(idle_s[1], 1)),
        gpus=sorted({index for index, _ in gpus}),
        gpu_percent=_span([percent for _, percent in gpus if percent is not None]),
        place=progress.place_text(first.place) if first.place and state != "running" else None,
        bar=progress.bar_text(first.bar) if first.bar else None,
        awaits_gpu=first.awaits_gpu and state not in ("running", "lost"),
    )


def _last_call(beat: RankHeartbeat) -> tuple[str, int] | None:
    """Return the op and the number of the last collective. Without the hook the op is unknown."""
    if beat.last_call is not None:
        return beat.last_call[1:]
    numbers = [count.issued for count in beat.counts if count.channel.kind == "group"]
    return ("collective", numbers[0]) if numbers else None


def _state(status: WorldStatus, quiet_s: float) -> JobWord:
    """Return the state of a world that has no open hang."""
    if status.ranks_in("waiting") and status.ranks_in("awaited"):
        idle = (row.since_progress_s for row in status.rows if row.state == "awaited")
        working = all(idle_s is not None and idle_s[1] < quiet_s for idle_s in idle)
        return "waiting" if working else "quiet"
    if all(row.state == "idle" for row in status.rows):
        return "waiting"
    if status.stall_s >= quiet_s:
        return "quiet"
    return "running" if status.step else "starting"
