"""Rules for whole nodes: one has stopped answering, or has never arrived."""

from collections.abc import Hashable, Iterable
from math import inf

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, Lost, Snapshot, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.gaps import Gap
from hangwatch.model.host import NearLimit, OomKill
from hangwatch.model.reasons import NodeLost, NodesAbsent, Side
from hangwatch.model.suspects import Suspect

_MAX_LAST_CALLS = 4
# A host runs ahead of its GPU, and a heartbeat is a little old, so less than this shows nothing.
_STEPS_AHEAD, _OUTLIVED_S = 3, 10.0
_AFTER_KILL_S = 30.0  # A node that falls silent this soon after a kill was probably ended for it.


def node_lost(context: RuleContext) -> Finding | None:
    """Blame the nodes that have stopped answering, if the other ranks are held up.

    That takes a deadline, unless the others stalled just as a node with ranks fell silent.
    """
    snapshot = context.snapshot
    if not (snapshot.lost and context.has_unheard_ranks and context.held_up):
        return None
    if not (context.out_of_time or any(node.coincides and node.beats for node in snapshot.lost)):
        return None
    beats = (snapshot.ranks[rank].beat for rank in context.held_up)
    failed = all(beat.dead or beat.failed for beat in beats)
    outlived = tuple(node.name for node in snapshot.lost if _went_on_without(snapshot, node))
    starved = _out_of_memory(snapshot)
    calls = _last_calls(snapshot, context.held_up)
    names = dict.fromkeys(node.name for node in snapshot.lost)
    return Finding(
        "node_lost",
        NodeLost(tuple(snapshot.lost), failed, calls, outlived, tuple(starved.values())),
        tuple(suspect for node in snapshot.lost for suspect in _suspects(node)),
        waiting=frozenset(context.held_up),
        gaps=(gaps.WhyNodeLost(),),
        bad_nodes=tuple(name for name in names if name not in outlived and name not in starved),
    )


def nodes_absent(context: RuleContext) -> Finding | None:
    """Blame the nodes that a launcher waits for, and that have never reported."""
    absence = context.snapshot.absence
    if absence is None:
        return None
    unknown: list[Gap] = [gaps.WhyNodeAbsent()]
    if absence.expected is None:
        unknown.append(gaps.OtherArrivals())
    elif not absence.names:
        unknown.append(gaps.AbsentNames())
    return Finding(
        "missing_rank",
        NodesAbsent(absence),
        tuple(Suspect(None, "unheard", host) for host in absence.names),
        waiting=frozenset(context.held_up),
        gaps=tuple(unknown),
        bad_nodes=tuple(absence.names),
        phase="startup",
    )


def _went_on_without(snapshot: Snapshot, node: Lost) -> bool:
    """Return whether all other ranks made steps for a good while after the node fell silent."""
    last_step = max((beat.step for beat in node.beats), default=None)
    return last_step is not None and all(
        state.beat.step > last_step + _STEPS_AHEAD
        and state.beat.progress_age_s < node.silent_s - _OUTLIVED_S
        for state in snapshot.ranks.values()
    )


def _out_of_memory(snapshot: Snapshot) -> dict[str, NearLimit | OomKill]:
    """Find the lost nodes on which the job ran out of memory, which can end a whole container."""
    silent_s = {node.name: node.silent_s for node in snapshot.lost}
    found: dict[str, NearLimit | OomKill] = {
        near.host: near for near in snapshot.evidence_of(NearLimit) if near.host in silent_s
    }
    for kill in snapshot.evidence_of(OomKill):
        if kill.in_job and (kill.age_s or 0.0) <= silent_s.get(kill.host, -inf) + _AFTER_KILL_S:
            found[kill.host] = kill
    return found


def _suspects(node: Lost) -> list[Suspect]:
    """Return the node's ranks at their last known lines, or else the node itself."""
    found = [
        Suspect(b.rank, "last seen", b.host, b.pid, b.place and replace(b.place, code=None))
        for b in sorted(node.beats, key=lambda beat: beat.rank)
    ]
    return found or [Suspect(None, "lost", node.name)]


def _last_calls(snapshot: Snapshot, ranks: Iterable[int]) -> tuple[Side, ...]:
    """Group the ranks by their last call, whichever group they made it in."""
    alike: dict[Hashable, tuple[list[int], Call]] = {}
    for rank in ranks:
        for call in snapshot.ranks[rank].calls[-1:]:
            frame = place(call.site)
            size = call.dtype and (call.dtype, call.elements)
            arguments = (size, call.flaw, call.reduce_op or "sum", call.root)
            key = (call.op, arguments, call.seq, frame and frame.location)
            alike.setdefault(key, ([], call))[0].append(rank)
    return tuple(Side(tuple(who), call) for who, call in list(alike.values())[:_MAX_LAST_CALLS])
