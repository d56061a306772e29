"""Decides which of the rules' findings make the verdict, and in what order."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.model import gaps
from hangwatch.model.findings import Effect, Finding, HardwareFault
from hangwatch.model.reasons import NodeLost, NodesAbsent, Slowdown, Straggler
from hangwatch.model.suspects import TimeShare

# What hardware must do to the suspects to explain a finding. Calls that do not match are the
# code's fault, whatever hardware runs it.
_EXPLAINED_BY: dict[str, Effect] = {
    "lagging_rank": "stops",
    "missing_rank": "stops",
    "all_stalled": "stops",
    "communication_stall": "stops",
    "rank_exited": "kills",
    "straggler": "slows",
    "slowdown": "slows",
}
# What it must do instead to any rank, if the suspects only wait for their peers.
_CUT_BY: dict[str, set[Effect]] = {
    "communication_stall": {"cuts"},
    "missing_rank": {"cuts"},
    "node_lost": {"cuts"},
    "straggler": {"cuts", "slows"},
    "slowdown": {"cuts", "slows"},
}
# A fault may come a little before the last progress, since a host runs ahead of its GPU. It may
# also be seen well after the last call, since drivers and links first try again for a while.
_BEFORE_S, _AFTER_S = 30.0, 60.0


def weigh_hardware(
    context: RuleContext, symptom: Finding, faults: Sequence[Finding]
) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
    """Return the faults that explain the symptom, and the rest, which are only evidence.

    A fault explains it if the job uses the part, the fault came at about the same time, and no
    suspect is left whose own code may be at fault. The victims of a fault show troubles too, so
    once one leads, a fault of another kind is a cause only if it explains a further suspect.
    """
    if not faults:
        return (), ()
    blamed = {suspect.rank for suspect in symptom.suspects if suspect.rank is not None}
    if not blamed and symptom.kind in ("straggler", "slowdown", "all_stalled"):
        trend = context.snapshot.trend  # No line stands out, or there are no stacks.
        blamed = set((trend and trend.ranks) or context.stalled)
    involved = blamed | symptom.waiting | context.stalled | context.snapshot.lost_ranks
    by_themselves = _stuck_by_themselves(context, symptom)
    unexplained = set(by_themselves)
    causes: list[Finding] = []
    asides: list[Finding] = []
    for finding in faults:
        fault = finding.reason
        assert isinstance(fault, HardwareFault)
        hit = (
            blamed & set(fault.ranks) if _EXPLAINED_BY.get(symptom.kind) in fault.effects else set()
        )
        needed = _CUT_BY.get(symptom.kind)
        cuts = needed and needed <= set(fault.effects) and not (by_themselves or symptom.cause)
        users = hit or (involved.intersection(fault.ranks) if cuts else set())
        if causes and type(fault) is not type(causes[0].reason) and not hit & unexplained:
            asides.append(finding)
        elif "delays" in fault.effects and _is_delayed_by(symptom, fault):
            causes.append(_leading(symptom, finding))
            unexplained.clear()
        elif users and _is_close_in_time(context, symptom, fault, users):
            causes.append(_leading(symptom, finding))
            unexplained -= hit
        else:
            asides.append(finding)
    return ((), tuple(faults)) if unexplained else (tuple(causes), tuple(asides))


def _is_delayed_by(symptom: Finding, fault: HardwareFault) -> bool:
    """Return whether the job loses time in transfers, since about when this link grew slow."""
    reason = symptom.reason
    if isinstance(reason, Straggler):
        in_transfers = reason.shown_by == "gpu waits" and set(reason.ranks) <= set(fault.ranks)
    elif isinstance(reason, Slowdown):
        in_transfers = reason.part in ("communication", "gpu")
    else:
        return False
    now, since = reason.trend.now, reason.trend.since
    slow_for_s = math.inf if since is None else (now.last_step - since + 1) * now.length_s
    # The step at which a slowdown began is only an estimate.
    return in_transfers and (fault.first_age_s or 0.0) <= 2 * slow_for_s + _AFTER_S


def _stuck_by_themselves(context: RuleContext, symptom: Finding) -> set[int]:
    """Return the suspects that a failure of communication would not excuse."""
    if symptom.kind == "communication_stall":
        return set()
    suspects = (
        one.rank
        for one in symptom.suspects
        if not any(isinstance(fact, TimeShare) and fact.communicating for fact in one.facts)
    )
    heard = context.snapshot.ranks.keys() & suspects
    return heard - context.held_up if symptom.kind == "missing_rank" else heard


def _is_close_in_time(
    context: RuleContext, symptom: Finding, fault: HardwareFault, ranks: set[int]
) -> bool:
    """Return whether the fault changed at about the time at which these ranks stopped."""
    snapshot = context.snapshot
    if fault.age_s is None or not snapshot.coverage.timing or snapshot.trend is not None:
        return True
    states = [snapshot.ranks[rank] for rank in ranks & snapshot.ranks.keys()]
    if symptom.kind == "rank_exited":
        ages = [(s.ending.age_s, s.ending.age_s) for s in states if s.ending]
    else:
        beats = [state.beat for state in states or snapshot.ranks.values()]
        ages = [(beat.quiet_s, beat.progress_age_s) for beat in beats]
    if not ages:
        return True
    # An automatic timeout is ten steps, and a fault may strike a whole step after the last call.
    step_s = snapshot.stall.timeout_s / 10 if snapshot.stall else 0.0
    last_call_s, progress_s = min(age[0] for age in ages), min(age[1] for age in ages)
    began_s = fault.first_age_s or fault.age_s
    return fault.age_s <= progress_s + _BEFORE_S and began_s >= last_call_s - _AFTER_S - step_s


def _leading(symptom: Finding, finding: Finding) -> Finding:
    """Restate a hardware finding as the cause of the symptom, whose kind and proof it takes."""
    fault = finding.reason
    assert isinstance(fault, HardwareFault)
    if not (symptom.kind == "communication_stall" or "cuts" in fault.effects):
        return replace(symptom, reason=fault, bad_nodes=finding.bad_nodes)
    # A cut holds up the ranks on both sides, so the suspects are those on the fault's own nodes.
    suspects, bad_nodes = finding.suspects, finding.bad_nodes
    if symptom.kind != "communication_stall":
        suspects = tuple(one for one in symptom.suspects if one.host in fault.hosts) or suspects
    if symptom.kind == "node_lost":
        # If none of the lost nodes is at fault, then it is this node that is cut off from them.
        lost = tuple(host for host in symptom.bad_nodes if host in bad_nodes)
        bad_nodes = lost or bad_nodes or symptom.bad_nodes
    answered: tuple[type[gaps.Gap], ...] = (gaps.WhichLink, gaps.GpuOrLink, gaps.NoFirstCause)
    answered += (gaps.NoStartEvents,) if suspects or fault.blames_node else ()
    answered += (gaps.WhyNodeLost,) if bad_nodes != symptom.bad_nodes else ()
    return replace(
        symptom,
        reason=fault,
        suspects=suspects,
        waiting=symptom.waiting - {suspect.rank for suspect in suspects},
        gaps=(*finding.gaps, *(gap for gap in symptom.gaps if not isinstance(gap, answered))),
        bad_nodes=bad_nodes,
    )


def main_finding(
    context: RuleContext, found: Finding | None, added: Sequence[Finding]
) -> Finding | None:
    """Choose between the finding about ranks and those about nodes.

    The first rests on the ranks that were heard, and these may only be waiting for the others.
    """
    snapshot = context.snapshot
    absent = next((f for f in added if isinstance(f.reason, NodesAbsent)), None)
    if not snapshot.ranks:
        return found or absent
    if not context.has_unheard_ranks or (found is not None and found.proven):
        return found
    blamed = {suspect.rank for suspect in found.suspects} if found else set()
    if context.out_of_time and blamed & (snapshot.ranks.keys() - context.held_up):
        return found  # It blames a rank that waits for nobody.
    if snapshot.lost:
        return next((f for f in added if isinstance(f.reason, NodeLost)), None)
    joined = any(state.beat.epoch for state in snapshot.ranks.values())
    if snapshot.blind or (joined and blamed.isdisjoint(context.graph.absent)):
        # The unheard ranks exist and may be at work, so nothing is said while the job lives.
        return found if snapshot.over or not context.live else None
    if absent is not None and found is not None and found.kind == "missing_rank":
        return absent
    return found
