"""Completes a snapshot with what the coordinator knows of the ranks that did not answer."""

from collections.abc import Mapping

from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World, WorldMember
from hangwatch.model import Absence, Lost, RankHeartbeat, Snapshot
from hangwatch.sources.live import SnapshotBuilder

_GRACE_S = 3.0


def complete(
    job: Job, world: World, builder: SnapshotBuilder, asked: set[int] | None, now: float, aged: bool
) -> Snapshot:
    """Return the world's snapshot, from the answers in `builder` and the coordinator's tables.

    `asked` are the ranks that were to answer, or None for all. If `aged`, the ages in the answers
    are replaced by those at `now`, which may lie in the future.
    """
    ranks, unanswered = builder.states, {}
    members = world.ranks().items()
    nodes = {member.node for member in (*(one for _, one in members), *world.lost_members())}
    for node in sorted(nodes - builder.probed):
        builder.evidence += job.nodes.all[node].known_evidence(now)
    for rank, member in members:
        state = ranks.get(rank)
        if state is not None:
            world.settle_phase(state.beat)
            job.worlds.settle_death(state.beat)
            if aged or state.abridged:
                state.beat = member.beat_at(now, state.beat)
        elif member.beat.dead or (member.beat.left and not _may_still_answer(job, member, now)):
            final, arrived_at = member.final_state or (None, now)
            builder.add_ended(member.beat_at(now), final, now - arrived_at)
        elif asked is not None and rank not in asked:
            builder.add_unasked(member.beat_at(now))
        else:
            unanswered[rank] = member
    # At the end of the job there is no second request, so whoever has not answered is lost.
    gone = world.lost_members() + (list(unanswered.values()) if job.is_finishing else [])
    homes, absence = {}, None
    if len(ranks) < world.size:
        homes, cut = _planned_hosts(job, world), job.nodes.isolation
        if cut is not None and cut.reason == "unheard":
            absence = Absence([cut.head], [job.plan.node])
    return Snapshot(
        job.worlds.number(world),
        world.size,
        ranks,
        unanswered=[] if job.is_finishing else sorted(unanswered),
        lost=lost_nodes(job, world, gone, {r: state.beat for r, state in ranks.items()}, now),
        absence=absence,
        homes=homes,
        blind=job.nodes.has_unreachable(now),
        over=job.is_finishing,
        evidence=tuple(builder.evidence),
    )


def _may_still_answer(job: Job, member: WorldMember, now: float) -> bool:
    """Return whether the rank's relay is only late. It can also end with the rank, as in srun."""
    return not job.is_finishing and job.nodes.answers(member.node, now)


def lost_nodes(
    job: Job,
    world: World,
    members: list[WorldMember],
    beats: Mapping[int, RankHeartbeat],
    now: float,
) -> list[Lost]:
    """Describe the nodes of these lost members. `beats` are of the ranks that still report."""
    if not members and not job.nodes.lost_head:
        return []
    quiet_s = min((beat.quiet_s for beat in beats.values() if not beat.dead), default=0.0)
    grace_s = _GRACE_S + job.nodes.policy.extra_timeout_s / 2 + 2 * world.pace.longest_step_s()
    by_node: dict[str, Lost] = {}
    for member in members:
        node = job.nodes.all[member.node]
        found = by_node.setdefault(member.node, Lost(node.name, now - node.heard_at))
        found.beats.append(member.beat)
    lost = [*by_node.values(), *(job.nodes.lost_head if len(beats) < world.size else ())]
    for found in lost:
        # Ranks that went on afterwards, or stopped long before, say nothing of the node's health.
        found.coincides = quiet_s > grace_s and abs(quiet_s - found.silent_s) <= grace_s
    return lost


def _planned_hosts(job: Job, world: World) -> dict[int, str]:
    """Return the host that a launcher has planned for each rank that never reported."""
    for node in job.nodes.all.values():
        planned = node.heartbeat.launcher.ranks_per_host if node.heartbeat.launcher else []
        if len(planned) > 1 and sum(count for _, count in planned) == world.size:
            heard = {member.beat.rank for member in world.members.values()}
            hosts = (host for host, count in planned for _ in range(count))
            return {rank: host for rank, host in enumerate(hosts) if rank not in heard}
    return {}
