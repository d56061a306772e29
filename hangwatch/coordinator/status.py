"""Folds a world's heartbeats into the rows of `hangwatch status`. No I/O and no clock."""

from dataclasses import dataclass
from typing import TypeVar, get_args

from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.worlds import Member, World
from hangwatch.diagnosis.reading import where
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Incident, RankHeartbeat
from hangwatch.model.status import JobWord, RankWord, Row, WorldStatus
from hangwatch.runtime import words

_Number = TypeVar("_Number", int, float)

_LEAST_QUIET_S = 3.0  # A heartbeat may be a second old, and a step may take two.
_ORDER: tuple[RankWord, ...] = get_args(RankWord)


@dataclass
class Outlook:
    """What the last look at a world has found."""

    graph: Graph | None = None
    hung_at: float | None = None
    incident: Incident | None = None


@dataclass(slots=True)
class _Seen:
    """A rank; or in a large job, all those of a node on which every rank moves."""

    ranks: list[int]
    beat: RankHeartbeat
    idle_s: float
    step: int
    fresh: bool  # its beat is not one of a large job's, since which the rank has moved on


def describe(world: World, nodes: Nodes, outlook: Outlook, now: float) -> WorldStatus:
    alike = _fold(world, nodes, outlook, now)
    rows = [_row(key[0], key[1], seen) for key, seen in alike.items()]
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
    status.state, status.summary = _judge(status, outlook.incident, _quiet_s(world, nodes))
    if status.state in ("quiet", "waiting") and outlook.hung_at is not None:
        status.hung_in_s = round(max(0.0, outlook.hung_at - now), 1)
    return status


def _quiet_s(world: World, nodes: Nodes) -> float:
    return max(
        _LEAST_QUIET_S,
        2 * world.pace.longest_step_s() + 1,
        nodes.rhythm.quiet_s + nodes.rhythm.keepalive_s,
    )


def _fold(
    world: World, nodes: Nodes, outlook: Outlook, now: float
) -> dict[tuple[RankWord, str, object], list[_Seen]]:
    quiet_s = _quiet_s(world, nodes)
    suspects = {suspect.rank for suspect in outlook.incident.suspects} if outlook.incident else ()
    alike: dict[tuple[RankWord, str, object], list[_Seen]] = {}
    others: list[Member] = []
    for node in nodes.all.values():
        pulse, beats = node.pulse, node.heartbeat.beats
        first = world.members.get(beats[0].id) if beats else None
        if pulse and first and not (pulse.quiet or first.lost) and beats[-1].id in world.members:
            ranks = [beat.rank for beat in beats]
            seen = _Seen(ranks, first.beat, _idle_s(first, now), pulse.step, fresh=False)
            alike.setdefault(("running", pulse.phase, None), []).append(seen)
        else:
            others += filter(None, (world.members.get(beat.id) for beat in beats))
    members = {m.beat.rank: m for m in others if m.lost} | world.seats(others)
    idle = {rank: _idle_s(member, now) for rank, member in members.items()}
    waiting, awaited = _waits(outlook.graph, idle, quiet_s)
    waiting.update(outlook.incident.waiting if outlook.incident else ())
    for rank, member in members.items():
        beat, idle_s = member.beat, idle[rank]
        state: RankWord = "running" if idle_s < quiet_s else "quiet"
        if rank in suspects:
            state = "suspect"
        elif member.lost:
            state = "lost"
        elif beat.dead or beat.left:
            state = "failed" if beat.failed else "exited"
        elif rank in awaited and rank not in waiting:
            state = "awaited"
        elif state == "quiet" and (rank in waiting or beat.communicating):
            state = "waiting"
        pulse = nodes.all[member.node].pulse if state == "running" else None
        step, phase = (pulse.step, pulse.phase) if pulse else (beat.step, beat.phase)
        spot = (
            None
            if state == "running"
            else (step, beat.place, beat.last_call and beat.last_call[1:])
        )
        alike.setdefault((state, phase, spot), []).append(
            _Seen([rank], beat, idle_s, step, not pulse)
        )
    return alike


def _idle_s(member: Member, now: float) -> float:
    """Collectives alone are no progress in a training step."""
    progress_age_s, call_age_s, _ = member.ages_at(now)
    if call_age_s is None or (member.beat.phase == "train" and not member.beat.shadowing):
        return progress_age_s
    return min(progress_age_s, call_age_s)


def _waits(
    graph: Graph | None, idle: dict[int, float], quiet_s: float
) -> tuple[set[int], set[int]]:
    """The ranks that have waited for a while, and those at the end of their waits."""
    if graph is None:
        return set(), set()
    waiting = {rank for rank in graph.of if idle.get(rank, 0.0) >= quiet_s}
    return waiting, graph.roots(graph.downstream(waiting))


def _span(values: list[_Number]) -> tuple[_Number, _Number] | None:
    return (min(values), max(values)) if values else None


def _row(state: RankWord, phase: str, seen: list[_Seen]) -> Row:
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
        place=f"{where(first.place)} in {first.place.function}"
        if first.place and state != "running"
        else None,
        bar=f"{first.bar.label} {first.bar.n}/{first.bar.total}".strip() if first.bar else None,
    )


def _last_call(beat: RankHeartbeat) -> tuple[str, int] | None:
    """Without the hook, only its number is known."""
    if beat.last_call is not None:
        return beat.last_call[1:]
    numbers = [count.issued for count in beat.counts if count.channel.kind == "group"]
    return ("collective", numbers[0]) if numbers else None


def _judge(status: WorldStatus, incident: Incident | None, quiet_s: float) -> tuple[JobWord, str]:
    def ranks(*states: RankWord) -> list[int]:
        return [rank for row in status.rows if row.state in states for rank in row.ranks]

    if incident is not None:
        return "hung", incident.headline
    waiting, awaited = ranks("waiting"), ranks("awaited")
    held = f"{words.ranks(waiting, 'waits', 'wait')} for {words.ranks(awaited)}"
    if waiting and awaited:
        idle = (row.since_progress_s for row in status.rows if row.state == "awaited")
        if all(idle_s is not None and idle_s[1] < quiet_s for idle_s in idle):
            return "waiting", f"{held}, still at work"
        return "quiet", held
    if status.stall_s >= quiet_s:
        return "quiet", f"no rank has made progress for {words.duration(status.stall_s)}"
    if not status.step:
        return "starting", "no step has been made yet"
    pace = f"; a step takes {words.brief_duration(status.step_s)}" if status.step_s else ""
    return "running", f"step {status.step}{pace}"
