"""The best verdict that stacks, /proc and NVML allow. Pure, and never proof."""

from collections import Counter
from dataclasses import dataclass, field

from hangwatch.diagnosis import gpus, motion, processes, stacks, suspects
from hangwatch.diagnosis.activity import SampledJob
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.endings import fate
from hangwatch.diagnosis.ranking import with_hardware
from hangwatch.diagnosis.reading import place
from hangwatch.diagnosis.rules.communication import first_collective
from hangwatch.diagnosis.rules.hardware import gpu_fault
from hangwatch.diagnosis.sequences import minority, sides
from hangwatch.model import INCIDENT_FORMAT, Incident, Kind, RankState, ReportedSuspect, Snapshot
from hangwatch.model.findings import Finding, Reason
from hangwatch.model.suspects import Suspect
from hangwatch.report import sampled as caveats
from hangwatch.report.wording import advice, hardware, phrases, stalls
from hangwatch.report.wording.gaps import describe_gaps
from hangwatch.report.wording.passage import describe
from hangwatch.report.wording.phrases import where
from hangwatch.report.wording.stacks import describe_stacks
from hangwatch.report.wording.suspects import describe_suspects
from hangwatch.runtime import words

_MESSAGES = ("send", "recv", "send_object_list", "recv_object_list", "new_group")


@dataclass
class _Draft:
    kind: Kind
    headline: str
    suspects: list[ReportedSuspect]
    waiting: set[int] = field(default_factory=set)
    evidence: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    bad_nodes: list[str] = field(default_factory=list)


def _add_gpus(snapshot: Snapshot, draft: _Draft) -> None:
    context = RuleContext(snapshot)
    named = tuple(Suspect(suspect.rank, "current") for suspect in draft.suspects)
    symptom = Finding(draft.kind, Reason(), named, waiting=frozenset(draft.waiting))
    findings = with_hardware(context, symptom, list(filter(None, [gpu_fault(context)])))
    for fault in (finding for finding in findings if finding is not symptom):
        passage = describe(fault.reason, fault, snapshot)
        draft.advice, draft.bad_nodes = list(passage.advice), list(fault.bad_nodes)
        if fault is findings[0]:
            draft.headline += f"; {passage.headline}"
            draft.suspects = describe_suspects(fault.suspects) or draft.suspects
            draft.waiting, draft.unknown = set(fault.waiting), describe_gaps(fault.gaps)
    overview = gpus.overview(snapshot, {s.rank for s in draft.suspects if s.rank is not None})
    draft.evidence += hardware.gpu_lines(overview, snapshot)
    draft.advice += [] if findings[1:] else hardware.gpu_advice(overview)


def position(picture: SampledJob, rank: int) -> str:
    """`in barrier at train.py:7`"""
    frame, stand = place(picture.snapshot.ranks[rank].process.stack), picture.activities[rank]
    what = f"in {stand.call}" if stand.call else "on the GPU" if stand.kind == "gpu" else ""
    return f"{what} at {where(frame)}".strip() if frame else what


def who_waits(picture: SampledJob, culprits: set[int]) -> str:
    if not picture.waiting:
        return ""
    places = {position(picture, rank) for rank in picture.waiting}
    text = f"; {words.ranks(picture.waiting, 'waits', 'wait')}"
    text += " for it" if len(culprits) == 1 else " for them"
    return f"{text} {places.pop()}" if len(places) == 1 else text


def judge(picture: SampledJob) -> Incident | None:
    """None where the job moves, or where nothing can be said."""
    finding = _examine(picture)
    if finding is None:
        return None
    seen, snapshot = picture, picture.snapshot
    _add_gpus(snapshot, finding)
    blamed = {suspect.rank for suspect in finding.suspects if suspect.rank is not None}
    subjects = (
        blamed & picture.snapshot.ranks.keys() or finding.waiting or picture.snapshot.ranks.keys()
    )
    phases = Counter(picture.snapshot.ranks[rank].beat.phase for rank in sorted(subjects))
    time = words.duration(seen.sampling.duration_s)
    return Incident(
        format=INCIDENT_FORMAT,
        world=0,
        kind=finding.kind,
        phase=phases.most_common(1)[0][0],
        headline=f"{finding.headline} (seen for {time})",
        suspects=finding.suspects,
        waiting=sorted(finding.waiting),
        evidence=[
            *finding.evidence,
            *caveats.evidence(seen),
        ],
        stacks=describe_stacks(stacks.merge(snapshot, finding.waiting, blamed)),
        unknown=[*finding.unknown, *caveats.unknown(seen)],
        advice=[*finding.advice, *caveats.advice(seen)],
        bad_nodes=finding.bad_nodes,
    )


def _examine(picture: SampledJob) -> _Draft | None:
    states, gone = picture.snapshot.ranks, set(picture.exited)
    stopped = {rank for rank, state in states.items() if state.process.state == "stopped"}
    if stopped:
        return _stuck(picture, stopped)
    if picture.sampling.exited_meanwhile or picture.ranks("moves"):
        return None
    needed = picture.waiting or picture.ranks("idle") == states.keys()
    if needed and (left := gone | picture.ranks("left")):
        return _departure(picture, left)
    if picture.ranks("busy"):  # It may be doing what all the others wait for.
        return _sick_gpu(picture)
    if culprits := _free(picture):
        return _stuck(picture, culprits)
    if picture.waiting:
        return _all_wait(picture)
    idle = words.ranks(states, "is idle", "are all idle")
    return _sick_gpu(picture) or _Draft(
        "all_stalled", f"{idle}, at unknown lines", [], unknown=["which rank holds up the others"]
    )


def _sick_gpu(picture: SampledJob) -> _Draft | None:
    if not any(gpu.faulty for gpu in gpus.by_rank(picture.snapshot).values()):
        return None
    return _Draft("communication_stall", "the job is not seen to move", [])


def _free(picture: SampledJob) -> set[int]:
    """The ranks that wait for no other. One that polls is most often waiting for a stuck one."""
    free = picture.ranks("stuck") or picture.ranks("polls") or picture.ranks("left")
    owners = {
        process.pid: rank
        for rank in free
        for process in (
            picture.snapshot.ranks[rank].process,
            *picture.snapshot.ranks[rank].children,
        )
    }

    def is_held(rank: int) -> bool:
        state = picture.snapshot.ranks[rank]
        awaits = (p.awaits for p in (state.process, *state.children) if p.awaits)
        return any(owners.get(pid, rank) != rank for found in awaits for pid in found.holders)

    return {rank for rank in free if not is_held(rank)} or free


def _suspects(picture: SampledJob, state: RankState) -> list[ReportedSuspect]:
    found = describe_suspects(suspects.stuck(state))
    hog = motion.gil_holder(picture.samples(state.process))
    if hog is not None and not hog.main:
        details = [f"in its thread {hog.name}", "holding the GIL"]
        found[0] = describe_suspects([suspects.at(state, motion.usual_stack(hog), "current")])[0]
        found[0].details = details
    if picture.activities[state.beat.rank].kind == "polls":
        found[0].details.append("going round a loop that only waits or tries again")
    if state.process.main is None:
        found[0].verb = "is at"
        for child in state.children:
            if child.awaited is not None or child.state in ("stopped", "disk"):
                why = f"waits for {child.awaited.text}" if child.awaited else f"is {child.state}"
                found[0].details.append(f"its child {child.pid} {why}".replace("is disk", "hangs"))
    return found


def _stuck(picture: SampledJob, culprits: set[int]) -> _Draft:
    states = [picture.snapshot.ranks[rank] for rank in sorted(culprits)]
    found = [suspect for state in states for suspect in _suspects(picture, state)]
    stuck = processes.summarise(states)
    doing = stalls.doing(stuck.standstill) if stuck.standstill else ""
    hogs = (motion.gil_holder(picture.samples(state.process)) for state in states)
    if any(hog is not None and not hog.main for hog in hogs):
        doing = " behind a thread that holds the GIL"
    headline = words.ranks(culprits, "is stuck", "are stuck") + doing
    kind: Kind = "all_stalled" if culprits == picture.snapshot.ranks.keys() else "lagging_rank"
    if {picture.activities[rank].call for rank in picture.waiting} == {"init_process_group"}:
        kind = "missing_rank"
    finding = _Draft(
        kind, headline + who_waits(picture, culprits), found, waiting=set(picture.waiting)
    )
    # Nothing watches this job, so no timeout can be set.
    finding.advice = advice.for_obstacles(stuck.obstacles, has_timeouts=False)
    if others := picture.ranks("stuck", "polls", "idle") - culprits:
        standing = words.ranks(others, "stands still too and waits", "stand still too and wait")
        finding.unknown.append(f"whether {standing} for the same cause".replace(" too and", " and"))
    if set(picture.exited):
        finding.evidence.append(
            words.sentence(words.ranks(set(picture.exited), "has exited", "have exited"))
        )
    return finding


def _departure(picture: SampledJob, left: set[int]) -> _Draft:
    gone = set(picture.exited)
    host = next(iter(picture.snapshot.ranks.values())).beat.host
    finding = _Draft("rank_exited", "", [], waiting=set(picture.waiting))
    fates = [words.ranks(gone, "has exited", "have exited")] if gone else []
    finding.suspects = [
        ReportedSuspect(rank=rank, host=host, verb="has exited") for rank in sorted(gone)
    ]
    for rank in sorted(left - gone):
        state = picture.snapshot.ranks[rank]
        assert state.ending is not None
        fates.append(f"rank {rank} {phrases.ended(fate(state.ending))}")
        [suspect] = describe_suspects([suspects.ended(state, state.ending)])
        keepers = [t for t in state.process.threads if not t.main and place(t.stack)]
        suspect.details += [
            f"its thread {t.name} is at {where(place(t.stack) or t.stack[-1])}" for t in keepers[:3]
        ]
        finding.suspects.append(suspect)
        finding.advice = advice.for_ending(state.beat, state.ending)
        if state.ending.error is not None:
            finding.evidence.append(f"The error is the last that rank {rank} has in the job's log.")
    finding.headline = ", ".join(fates[:3]) + who_waits(picture, left)
    if silent := {s.rank for s in finding.suspects if s.file is None and s.rank is not None}:
        finding.unknown = [f"where and why {words.ranks(silent)} left: see the job's log"]
    if gone:
        finding.advice.append(
            "Let all ranks leave together, or exit with an error so that the launcher acts."
        )
    return finding


def _all_wait(picture: SampledJob) -> _Draft:
    waiting, states = picture.waiting, picture.snapshot.ranks
    if picture.snapshot.size == 1:
        return _stuck_alone(picture)
    # By all of the user's frames, since two branches may call one helper.
    groups = sides(
        {
            rank: (picture.activities[rank], tuple(f for f in states[rank].process.stack if f.user))
            for rank in sorted(waiting)
        }
    )
    told = [words.ranks(g, "waits", "wait") + f" {position(picture, g[0])}" for g in groups[::-1]]
    headline = "; ".join(told[:3]) + (f"; and {len(told) - 3} more places" if told[3:] else "")
    # A rank that is out of sight, or a GPU's queue, could hold up all of these.
    if len(groups) > 1 and picture.complete and picture.ranks("calls") == states.keys():
        return _mismatch(picture, groups, headline)
    finding = _Draft("communication_stall", headline, [], waiting=set(waiting))
    if picture.ranks("gpu"):
        finding.unknown.append(
            "which rank is at fault: with NCCL a rank waits at some later line, such as .item(), "
            "and not in the call that hangs"
        )
    elif picture.complete and waiting == states.keys():
        finding.unknown.append(
            "which rank is at fault: they may be in different groups or steps, or have made "
            "different calls earlier, or the network may have failed"
        )
    if picture.complete and waiting == states.keys():
        joining = all(picture.activities[rank].call == "init_process_group" for rank in waiting)
        first = first_collective(picture.snapshot, states.values()) if joining else None
        finding.advice = advice.for_communication(first)
    return finding


def _stuck_alone(picture: SampledJob) -> _Draft:
    [(rank, state)] = picture.snapshot.ranks.items()
    headline = f"rank {rank} waits {position(picture, rank)}"
    return _Draft("all_stalled", headline, describe_suspects(suspects.stuck(state)))


def _mismatch(picture: SampledJob, groups: list[list[int]], headline: str) -> _Draft:
    odd = minority(groups)
    messages = any(stand.call in _MESSAGES for stand in picture.activities.values())
    tie = len(odd) == len(picture.snapshot.ranks)
    return _Draft(
        "deadlock" if messages else "collective_mismatch",
        f"the ranks are in different calls: {headline}",
        describe_suspects(suspects.stuck(picture.snapshot.ranks[rank])[0] for rank in odd),
        waiting=set(picture.waiting),
        unknown=[
            "which side is wrong: neither is the larger"
            if tie
            else "whether these calls are in one group; the ranks that differ from most are named"
        ],
        advice=[
            "Pair every send with a receive, in the same order on both ranks."
            if messages
            else "The ranks took different branches, or had different numbers of batches. "
            "Decide it on all ranks together."
        ],
    )
