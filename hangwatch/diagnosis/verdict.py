"""The entry points of the diagnosis. They run the rules, and complete findings to a verdict."""

from collections import Counter

from msgspec.structs import replace

from hangwatch.diagnosis import acting, counts, gpus, proofs, races, stacks
from hangwatch.diagnosis.activity import SampledJob
from hangwatch.diagnosis.actors.verdict import diagnose_actors
from hangwatch.diagnosis.causes import with_cause
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.ranking import main_finding, weigh_hardware
from hangwatch.diagnosis.reading import enqueues, phase_of
from hangwatch.diagnosis.rules import HARDWARE_RULES, RULES, early, host, mismatch, ports, slowness
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Snapshot, Unavailable, gaps
from hangwatch.model.findings import Finding, MergedStack, Verdict
from hangwatch.model.gaps import Gap
from hangwatch.model.stacks import stuck_children


def diagnose(snapshot: Snapshot, graph: Graph | None = None) -> Verdict | None:
    """Return the verdict on a hang or a crash, or None if there is nothing to report yet.

    A finding is reported once it is proven, a deadline has passed, a node is lost or the job has
    ended. One that rests on samples is reported at once, since no deadline will come. Pass `graph`
    if the wait-for graph of the snapshot's heartbeats is at hand already.
    """
    if snapshot.actors:
        return _about_actors(snapshot)
    if corrected := counts.caught_up(snapshot):
        snapshot, graph = corrected, None
    context = RuleContext(acting.by_main_threads(snapshot), graph)
    rules = [rule for rule in RULES if rule.applies(context)]
    surest = _about_ranks(context)
    unsure = context.stage == "overdue" and not (surest and surest.proven)
    if unsure and (seen := acting.view(snapshot)):
        clearer = _about_ranks(RuleContext(seen.snapshot))
        surest = acting.restate(clearer, seen, snapshot) if clearer else surest
    added = [found for rule in rules if rule.about != "ranks" and (found := rule.check(context))]
    symptom = main_finding(context, surest, added)
    if symptom is None:
        return None
    certain = symptom.proven or symptom.kind == "node_lost"
    if not certain and context.stage in ("running", "exiting"):
        return None
    crashed = snapshot.over or context.stage == "ended"
    crashed |= snapshot.coverage.log and symptom.kind in ("rank_exited", "node_lost")
    return _verdict(snapshot, context, symptom, crashed)


def _about_actors(snapshot: Snapshot) -> Verdict | None:
    """Return the verdict on Ray's processes. Without ranks, a node's fault is only evidence."""
    context, verdict = RuleContext(snapshot), diagnose_actors(snapshot)
    asides = (*host.out_of_memory(context), *ports.failed_ports(context))
    return verdict and replace(verdict, asides=asides)


def _about_ranks(context: RuleContext) -> Finding | None:
    """Return the finding of the first rule about ranks that has one."""
    rules = (rule for rule in RULES if rule.about == "ranks" and rule.applies(context))
    found = next(filter(None, (rule.check(context) for rule in rules)), None)
    return None if found is None else proofs.tested(context, found)


def may_prove(snapshot: Snapshot) -> bool:
    """Return whether the journals alone hint at a provable fault.

    Taking stacks disturbs the ranks, so before a deadline it is only done after such a hint.
    """
    beats = snapshot.beats
    graph = Graph(beats)
    gone = [rank for rank, beat in beats.items() if beat.dead or beat.failed]
    # On NCCL a rank that has raised can block in destroy_process_group, before its script is over.
    gone += [r for r, s in snapshot.ranks.items() if s.thread_error and s.beat.phase == "shutdown"]
    if graph.on(gone) or graph.cycle(beats):
        return True
    # Gloo may let a member through a misnumbered group, so that call need not be its last.
    states = snapshot.ranks.values()
    latest = (state.calls[-1] for state in states if state.calls)
    open_calls = {(call.channel, call.seq) for call in latest if call.op == "new_group"}
    made = (c for s in states if open_calls for c in s.calls if (c.channel, c.seq) in open_calls)
    if len({call.elements for call in made}) > 1:
        return True
    return any(found.may_hang for found in mismatch.find_all(snapshot, graph))


def wrong_data(snapshot: Snapshot) -> list[Verdict]:
    """Return a verdict for each mismatch that did not hang the job, but gave it wrong data."""
    return [_advisory(snapshot, finding) for finding in mismatch.passed(snapshot)]


def explain_trend(snapshot: Snapshot) -> Verdict | None:
    """Return the verdict on `snapshot.trend`, or None if it is harmless or has no profiles."""
    if snapshot.trend is None or not any(state.periods for state in snapshot.ranks.values()):
        return None
    finding = slowness.explain(snapshot, snapshot.trend)
    return None if finding is None else _advisory(snapshot, finding)


def early_exit(snapshot: Snapshot) -> Verdict | None:
    """Return a verdict if the job has ended with status 0 without doing its planned work."""
    finding = early.explain(snapshot)
    return None if finding is None else _advisory(snapshot, finding)


def merged_stacks(
    snapshot: Snapshot, native: bool
) -> tuple[tuple[MergedStack, ...], tuple[Gap, ...]]:
    """Return the stacks of a job that need not hang, the rarest first, and what they lack.

    `native` says that C frames were asked for.
    """
    if snapshot.actors:
        return stacks.merge_by_name((), snapshot.actors), ()
    found = _snapshot_gaps(snapshot, set(), with_stacks=True)
    plain = [r for r, s in snapshot.ranks.items() if not (s.process.native or s.beat.dead)]
    if native and plain:
        found.append(gaps.NoNativeFrames(tuple(plain)))
    return stacks.merge(snapshot, waiting=(), blamed=None), tuple(found)


def missing_readings(snapshot: Snapshot) -> list[Gap]:
    """Return a gap for each probe and each reason why it has failed. Unread is never healthy."""
    order = {rank: index for index, rank in enumerate(snapshot.ranks)}
    failures = []
    for item in snapshot.evidence_of(Unavailable):
        # A failure that is about the node has no ranks, and comes last.
        places = [order[rank] for rank in item.ranks if rank in order]
        if places or not item.ranks:
            failures.append((min(places, default=len(order)), item))
    hosts: dict[tuple[str, str], dict[str, None]] = {}
    for _, item in sorted(failures, key=lambda failure: failure[0]):
        hosts.setdefault((item.probe, item.why), {})[item.host] = None
    return [
        gaps.NoReading(probe=probe, hosts=tuple(names), why=why)
        for (probe, why), names in hosts.items()
    ]


def _advisory(snapshot: Snapshot, finding: Finding) -> Verdict:
    """Complete a finding about a job that neither hangs nor fails. Hardware may explain it too."""
    return _verdict(snapshot, RuleContext(snapshot), finding, advisory=True)


def _verdict(
    snapshot: Snapshot,
    context: RuleContext,
    symptom: Finding,
    crashed: bool = False,
    advisory: bool = False,
) -> Verdict:
    symptom = races.with_race(snapshot, symptom)
    if not advisory:
        symptom = with_cause(snapshot, symptom)
    faults = [finding for rule in HARDWARE_RULES for finding in rule(context)]
    leading, asides = weigh_hardware(context, symptom, faults)
    findings = (*leading, symptom)
    suspects = next((finding.suspects for finding in findings if finding.suspects), ())
    blamed = {suspect.rank for suspect in suspects if suspect.rank is not None}
    known, waiting = snapshot.ranks.keys(), findings[0].waiting
    states = [snapshot.ranks[rank] for rank in sorted(blamed & known or waiting & known or known)]

    phase = next((finding.phase for finding in findings if finding.phase), None)
    phase = phase or Counter(map(phase_of, states)).most_common(1)[0][0]
    if advisory and phase == "shutdown":
        phase = "train"  # It was only noticed at the end.
    step = findings[0].step
    if step is None:
        stepping = [s.beat.step for s in states if s.beat.looped_s is None]
        step = min(stepping, default=max((b.step for b in snapshot.beats.values()), default=0))

    with_stacks = snapshot.coverage.stacks and not advisory
    return Verdict(
        findings=findings,
        asides=asides,
        phase=phase,
        step=step if snapshot.coverage.steps and (step or phase == "train") else None,
        crashed=crashed,
        advisory=advisory,
        stacks=stacks.merge(snapshot, waiting, blamed) if with_stacks else (),
        gpus=gpus.overview(snapshot, blamed),
        gaps=(*_snapshot_gaps(snapshot, blamed, not advisory), *missing_readings(snapshot)),
    )


def _snapshot_gaps(snapshot: Snapshot, blamed: set[int], with_stacks: bool) -> list[Gap]:
    """Return what the snapshot lacks. A suspect's absence is left out, since it is the finding."""
    if snapshot.coverage.samples:
        return SampledJob(snapshot).gaps()
    if snapshot.coverage.limited_by == "log":
        return []
    states = snapshot.ranks
    lost = snapshot.lost_ranks - blamed
    missing = set(range(snapshot.size)) - set(states) - set(snapshot.unanswered) - blamed - lost
    stackless = {
        rank
        for rank, state in states.items()
        for process in (state.process, *(stuck_children(state) if rank in blamed else ()))
        if with_stacks and process.python and process.source is None and process.state != "dead"
    }
    unsure = [
        rank
        for rank, state in states.items()
        if with_stacks and state.in_flight is None and state.process.source == "agent"
        if enqueues(state)
    ]
    unread = (r for r in blamed & states.keys() if with_stacks and states[r].beat.unread)
    found = [
        gaps.GpuProgress(tuple(unsure)),
        gaps.NotInSnapshot(tuple(missing), why=snapshot.coverage.missing_rank),
        gaps.Unanswered(tuple(lost.union(snapshot.unanswered))),
        gaps.NoStack(tuple(stackless)),
        gaps.CallsNotRecorded(tuple(rank for rank, state in states.items() if state.beat.broken)),
        gaps.CallsUnread(tuple(sorted(unread))),
    ]
    return [gap for gap in found if gap.ranks]
