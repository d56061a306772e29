"""Puts a snapshot together from what the relays have answered, and what is left of the rest."""

import msgspec
from msgspec.structs import replace

from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import Member, World
from hangwatch.model import (
    Absence,
    Call,
    Evidence,
    Lost,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    evidence,
)
from hangwatch.transport import wire

_GRACE_S = 3.0
_UNASKED = Process(0)


class Gathering:
    def __init__(self, job: Job, world: World, asked: set[int] | None) -> None:
        """`asked` are the ranks that are to answer, unless all are."""
        self._job, self._world, self._asked = job, world, asked
        self._states: dict[int, RankState] = {}
        self._evidence: list[Evidence] = []
        # Each likeness, with its last calls so far. The ranks share these objects.
        self._alike: dict[bytes, tuple[wire.SharedState | None, dict[object, list[Call]]]] = {}

    def add(self, answer: wire.StateReply, read_at: float) -> None:
        members = self._world.members
        fresh = [state.beat for state in answer.states]
        self._states.update((state.beat.rank, state) for state in answer.states)
        self._evidence += evidence.unpack(answer.evidence)
        for alike in answer.similar:
            raw = bytes(alike.shared)
            likeness, calls = self._alike.get(raw) or self._alike.setdefault(raw, (_read(raw), {}))
            for glance in alike.ranks:
                if likeness is None or glance.id not in members:
                    continue
                if glance.beat is not None:
                    fresh.append(glance.beat)
                if glance.call not in calls:
                    calls[glance.call] = _placed(likeness.call, glance.call)
                beat = glance.beat or members[glance.id].beat
                self._states[beat.rank] = RankState(
                    beat,
                    likeness.process,
                    calls[glance.call],
                    outstanding=glance.outstanding,
                    abridged=True,
                )
        self._job.worlds.refresh(fresh, read_at)

    def assemble(self, now: float, aged: bool) -> Snapshot:
        """`aged`: `now` may lie ahead, so the ages come from the heartbeats."""
        job, world, ranks, asked = self._job, self._world, self._states, self._asked
        silent = {}
        for rank, member in world.seats().items():
            state = ranks.get(rank)
            if state is not None:
                state.beat = (
                    member.beat_at(now, state.beat) if aged or state.abridged else state.beat
                )
            elif member.beat.dead or (member.beat.left and not self._is_only_late(member, now)):
                ranks[rank] = _remains(member, now)
            elif asked is not None and rank not in asked:
                ranks[rank] = RankState(member.beat_at(now), _UNASKED, abridged=True)
            else:
                silent[rank] = member
        gone = world.lost_members() + (list(silent.values()) if job.ending else [])
        homes, absence = {}, None
        if len(ranks) < world.size:
            homes, apart = _homes(job, world), job.nodes.apart
            if apart is not None and apart.reason == "unheard":
                absence = Absence([apart.head], [job.plan.node])
        return Snapshot(
            job.worlds.number(world),
            world.size,
            ranks,
            unanswered=[] if job.ending else sorted(silent),
            blind=job.nodes.blind(now),
            over=job.ending,
            lost=lost_nodes(job, world, gone, {r: s.beat for r, s in ranks.items()}, now),
            homes=homes,
            absence=absence,
            evidence=tuple(self._evidence),
        )

    def _is_only_late(self, member: Member, now: float) -> bool:
        """Otherwise its relay has gone with it, as at the end of Slurm's step."""
        return not self._job.ending and self._job.nodes.answers(member.node, now)


def _read(raw: bytes) -> wire.SharedState | None:
    try:
        return msgspec.msgpack.decode(raw, type=wire.SharedState)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _placed(call: Call | None, at: tuple[str, int] | None) -> list[Call]:
    return [replace(call, channel=at[0], seq=at[1])] if call and at else []


def _remains(member: Member, now: float) -> RankState:
    beat = member.beat_at(now)
    if member.testament is None:
        place = (beat.place,) if beat.place else ()
        return RankState(beat, Process(beat.pid, state="dead", last_place=place))
    state, told_at = member.testament
    ending = state.ending and replace(state.ending, age_s=state.ending.age_s + now - told_at)
    process = replace(state.process, state="dead")
    state = replace(state, thread_error_age_s=state.thread_error_age_s + now - told_at)
    return replace(state, beat=replace(beat, dead=True), ending=ending, process=process)


def lost_nodes(
    job: Job, world: World, members: list[Member], beats: dict[int, RankHeartbeat], now: float
) -> list[Lost]:
    """`beats` are those of the ranks that are still heard."""
    if not members and not job.nodes.lost_head:
        return []
    quiet_s = min((beat.quiet_s for beat in beats.values() if not beat.dead), default=0.0)
    grace_s = _GRACE_S + job.nodes.rhythm.extra_timeout_s / 2 + 2 * world.pace.longest_step_s()
    by_node: dict[str, Lost] = {}
    for member in members:
        node = job.nodes.all[member.node]
        found = by_node.setdefault(member.node, Lost(node.name, now - node.heard_at))
        found.beats.append(member.beat)
    lost = [*by_node.values(), *(job.nodes.lost_head if len(beats) < world.size else ())]
    for found in lost:
        # Ranks that went on afterwards, or waited long before, say nothing of that node's health.
        found.coincides = quiet_s > grace_s and abs(quiet_s - found.silent_s) <= grace_s
    return lost


def _homes(job: Job, world: World) -> dict[int, str]:
    for node in job.nodes.all.values():
        homes = node.heartbeat.launcher.ranks_per_host if node.heartbeat.launcher else []
        if len(homes) > 1 and sum(slots for _, slots in homes) == world.size:
            heard = {member.beat.rank for member in world.members.values()}
            hosts = (host for host, slots in homes for _ in range(slots))
            return {rank: host for rank, host in enumerate(hosts) if rank not in heard}
    return {}
