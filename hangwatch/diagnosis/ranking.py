"""Decides which of the rules' findings make the verdict, and in what order."""

from collections.abc import Sequence

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.model.findings import Finding, HardwareFault
from hangwatch.model.reasons import NodeLost, NodesAbsent

_CODE_FAULTS = ("collective_mismatch", "deadlock")


def rank_findings(
    context: RuleContext, about_ranks: Finding | None, added: Sequence[Finding]
) -> tuple[Finding, ...]:
    """Return the findings that count, the most likely cause first.

    `about_ranks` is from the surest rule about ranks, and `added` from those about nodes and
    hardware. A hardware fault never makes a verdict alone, since a job can run on with one.
    """
    symptom = _main_finding(context, about_ranks, added)
    return () if symptom is None else with_hardware(context, symptom, added)


def with_hardware(
    context: RuleContext, symptom: Finding, added: Sequence[Finding]
) -> tuple[Finding, ...]:
    """Order a finding and the hardware faults that bear on it, and drop the other faults.

    A fault outranks a stall in communication, which has no cause of its own. It follows any
    other finding whose suspects run on the faulty hardware.
    """
    before, after = [], []
    blamed = {suspect.rank for suspect in symptom.suspects}
    for finding in added:
        fault = finding.reason
        # Calls that do not match are the code's fault, whatever hardware runs it.
        if not isinstance(fault, HardwareFault) or symptom.kind in _CODE_FAULTS:
            continue
        if symptom.kind == "communication_stall":
            named = {suspect.rank for suspect in finding.suspects}
            before.append(replace(finding, waiting=symptom.waiting - named))
        elif ranks := tuple(rank for rank in fault.ranks if rank in blamed):
            after.append(_narrowed(context, finding, fault, ranks))
    return (*before, symptom, *after)


def _main_finding(
    context: RuleContext, found: Finding | None, added: Sequence[Finding]
) -> Finding | None:
    """Choose between the finding about ranks and those about nodes.

    The first rests on the ranks that were heard, and these may only be waiting for the others.
    """
    snapshot = context.snapshot
    absent = next((f for f in added if isinstance(f.reason, NodesAbsent)), None)
    if not snapshot.ranks:
        return absent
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


def _narrowed(
    context: RuleContext, finding: Finding, fault: HardwareFault, ranks: tuple[int, ...]
) -> Finding:
    """Limit a hardware finding to the ranks that the main finding blames."""
    hosts = dict.fromkeys(context.snapshot.ranks[rank].beat.host for rank in ranks)
    return replace(
        finding,
        reason=replace(fault, ranks=ranks),
        suspects=tuple(suspect for suspect in finding.suspects if suspect.rank in ranks),
        bad_nodes=tuple(hosts),
    )
