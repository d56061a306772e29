"""Words the coordinator's warnings, its notes on incidents, and the summary that closes a job."""

from msgspec.structs import replace

from hangwatch.model import Incident, Stall
from hangwatch.model.notices import (
    ActionDue,
    AtDebugger,
    BusyPastTimeout,
    CannotJudge,
    ClosingSummary,
    EndedUnresolved,
    EndingRanks,
    GroupTimeoutAhead,
    HandedOver,
    HangResolved,
    IncidentNote,
    JobWarning,
    NodeReturned,
    NodesSilent,
    OutOfSight,
    RanksUnwatched,
    RerunFromStart,
    TooManyNodes,
    TrendResolved,
    WorkUnseen,
)
from hangwatch.report import text
from hangwatch.report.progress import bar_text
from hangwatch.report.wording import advice
from hangwatch.report.wording.phrases import at
from hangwatch.runtime import words
from hangwatch.runtime.secret import HOW_TO_SHARE

_STRETCHED_S = 3.0  # A verdict that comes this long after its timeout was put off by activity.
_LOSSES = {"compile": "recompilation", "gc": "garbage collection"}
_WHY_HOOKED = {
    "recorder": "Flight Recorder could not take over: it needs torch 2.9, gloo or NCCL, and its"
    " usual settings",
    "numbering": "Flight Recorder could not take over: it numbers these calls in another way",
    "threads": "the hook stays where other threads than the main one make the calls or steps",
    "kinds": "sends, receives and barriers stay hooked",
    "timing": "`--gpu-timing on` needs the hook to find a slow GPU",
}


def warning_line(warning: JobWarning) -> str:
    """Return the warning as one line, without the `hangwatch:` prefix."""
    match warning:
        case NodesSilent(names, silent_s):
            which = words.nodes(names, "has", "have")
            return f"{which} not answered for {words.duration(silent_s)}"
        case NodeReturned(name):
            return f"node {name} answers again"
        case TooManyNodes(limit):
            return refusal_line(f"the job has over {limit} nodes")
        case RanksUnwatched(ranks, wrong_key):
            remedy = (
                f"their node shares no secret with this one; {HOW_TO_SHARE}"
                if wrong_key
                else "start every node under hangwatch, and let it reach this one "
                "(see --coordinator)"
            )
            return f"{words.ranks(ranks, 'is', 'are')} not watched from here: {remedy}"
        case RerunFromStart(last_step):
            return (
                "WARNING: this rerun begins again at step 0: no rank was seen to load a "
                f"checkpoint, and the last run had reached step {last_step}. "
                "Make the script resume."
            )
        case AtDebugger(rank, debugger, place):
            return (
                f"rank {rank} has stopped in {debugger}{at(place)}: until it goes on, the clock "
                "is paused for all ranks, and nothing is reported or ended"
            )
        case WorkUnseen(name):
            return (
                f"cannot judge this wait: no watched process runs {name or 'the awaited task'}; "
                f"{advice.REACH_RAY}"
            )
        case CannotJudge(worked_s):
            return (
                f"cannot judge this job: it has kept working for {words.duration(worked_s)}, but "
                "its steps cannot be seen. While that lasts, only a --timeout can end it. "
                f"To have it watched, {advice.SHOW_STEPS}."
            )
        case GroupTimeoutAhead():
            return _group_timeout(warning)
        case BusyPastTimeout():
            return _busy_past_timeout(warning)


def refusal_line(cause: str) -> str:
    return f"messages are being refused: {cause}"


def _busy_past_timeout(notice: BusyPastTimeout) -> str:
    where = at(notice.place)
    if notice.last_seen and where:
        where = f" (last seen{where})"
    if notice.others:
        where += f", like {words.ranks(notice.others)} elsewhere,"
    line = f"{words.ranks(notice.ranks, 'is', 'are')} busy{where}"
    line += f" with no progress for {words.duration(notice.stalled_for_s)}"
    if notice.waiters:
        whom = "them" if len(notice.ranks) + len(notice.others) > 1 else "it"
        line += f"; {words.ranks(notice.waiters, 'waits', 'wait')} for {whom}"
    return f"{line}. If this goes on, it counts as hung in {words.duration(notice.left_s)}."


def _group_timeout(warning: GroupTimeoutAhead) -> str:
    doing = "is still at work"
    if bar := warning.bar:
        doing = f"needs about {words.duration(bar.left_s)} more ({bar_text(bar)})"
    setting = "new_group(timeout=...)"
    if warning.default_group:
        setting = advice.setting(warning.frameworks, "timeout")
    return (
        f"WARNING: rank {warning.rank} {doing}, but {words.ranks(warning.waiters)} will give up "
        f"waiting for it in {words.duration(warning.left_s)}, at the process group's timeout of "
        f"{words.duration(warning.timeout_s)}. Raise {setting}."
    )


def note_line(note: IncidentNote) -> str:
    """Return the note as one line, without the `hangwatch:` prefix."""
    match note:
        case HangResolved(after_s):
            return f"the hang is resolved, after {words.duration(after_s)}"
        case TrendResolved(kind):
            return f"the {kind} is resolved"
        case HandedOver():
            return "the incident is resolved here: the head node is watching again"
        case EndedUnresolved():
            return "the job ended with the hang unresolved"
        case ActionDue("report"):
            return "--on-hang kill would have ended the job now"
        case ActionDue():
            return f"ending the job (--on-hang {note.action})"
        case EndingRanks(found=True, in_ray=True):
            return "ending the hung workers, for Ray to restart (--on-hang kill-ranks)"
        case EndingRanks(in_ray=True):
            return (
                "--on-hang kill-ranks ends nothing, since it spares a driver and a detached actor"
            )
        case EndingRanks(found=True):
            return "ending the ranks, for their launcher to restart (--on-hang kill-ranks)"
        case EndingRanks():
            return "--on-hang kill-ranks ends nothing, since no rank has started"


def with_timing(incident: Incident, stall: Stall | None, stalled_for_s: float) -> Incident:
    """Add to a hang how long the job had been stalled. Other incidents stay as they are."""
    if incident.crashed or incident.advisory:
        return incident
    age = words.duration(stalled_for_s)
    line = f"Found {age} after the last progress."
    if stall is not None and not incident.proven:
        limit = words.duration(stall.timeout_s) + ("" if stall.explicit else " (auto)")
        if stalled_for_s > stall.timeout_s + _STRETCHED_S:
            limit += ", stretched by activity"
        line = f"Not proven: no progress for {age}, and the timeout is {limit}."
    evidence = [*incident.evidence, line]
    return replace(incident, evidence=evidence, stalled_for_s=round(stalled_for_s, 1))


def headline_for_other_nodes(incident: Incident, host: str, folder: str) -> str:
    """Return the one line about an incident that goes into the other nodes' own logs."""
    headline = text.headline(incident).removeprefix("hangwatch: ")
    return f"{headline} (the report is on {host}, in {folder})"


def kill_reason(incident: Incident, path: str | None, host: str | None) -> str:
    """Say why the job is ended. `host` is where the report is, if the job has several nodes."""
    if not path:
        return incident.headline
    return f"{incident.headline}; see {path}" + (f" on {host}" if host else "")


def _out_of_sight(parts: OutOfSight) -> list[str]:
    """Return a line of the summary for each part of the job that was not watched."""
    lines = []
    if parts.unjudged:
        lines.append(f"not watched: work whose steps could not be seen; {advice.SHOW_STEPS}")
    if parts.ray_workers or parts.actors:
        unreached = "Ray's workers" if parts.ray_workers else f"{parts.actors} of the job's actors"
        lines.append(f"not watched: {unreached}; {advice.REACH_RAY}")
    elif parts.training and not parts.unjudged:
        lines += [
            "if the work ran elsewhere, as on a cluster or in a detached job, watch it there",
            f"if it ran here, {advice.SHOW_STEPS}",
        ]
    if parts.ranks:
        lines.append(f"not watched: {words.ranks(parts.ranks)}")
    if count := parts.left_running:
        ranks = f"{count} rank{'s' * (count != 1)}"
        lines.append(f"no longer watched: {ranks} that the command has left running")
    return [f"  {line}" for line in lines]


def summary_text(summary: ClosingSummary) -> str:
    """Return the lines that close a job's log."""
    total = words.duration(sum(summary.phases_s.values()))
    work = f"{summary.steps} step{'s' * (summary.steps != 1)}"
    work += f" on {summary.size} rank{'s' * (summary.size != 1)}" if summary.size else ""
    unseen = _out_of_sight(summary.out_of_sight)
    if summary.out_of_sight.training:
        head = f"no training was seen in {total}, so it is unknown whether the job was healthy"
        return "\n".join([f"hangwatch: summary: {head}", *unseen]) + "\n"
    found = ", ".join(summary.incidents) or ("unknown" if unseen else "none")
    lines = [f"hangwatch: summary: {work} in {total}; incidents: {found}"]
    lines += unseen
    if spent := [f"{phase} {words.duration(s)}" for phase, s in summary.phases_s.items()]:
        lines.append(f"  time: {', '.join(spent)}")
    if times := summary.step_times:
        paces = {
            "at the start": times.start_s,
            "at the end": times.end_s,
            "on average": times.mean_s,
        }
        known = (f"{words.brief_duration(s)} {when}" for when, s in paces.items() if s is not None)
        lines.append(f"  a step: {', '.join(known)}")
        if lost := [f"{s:.0%} to {_LOSSES[kind]}" for kind, s in times.lost.items() if s >= 0.01]:
            lines.append(f"  lost, of the time in steps: {', '.join(lost)}")
        shares = {"data": summary.data_share, "other ranks": summary.waiting_share}
        if waits := [f"{part:.0%} for {what}" for what, part in shares.items() if part is not None]:
            lines.append(f"  waiting, of the time in steps: {', '.join(waits)}")
    if summary.unhooked:
        lines += [
            f"  left to Flight Recorder: {', '.join(summary.unhooked)}",
            "    not checked in those calls: roots, reduce ops, and mismatches that do not hang",
            "    (--collectives hook checks them all, at a cost for each call)",
        ]
    if summary.over_budget:
        share, why = summary.over_budget
        lines.append(f"  recording the calls took about {share:.0%} of a rank's time")
        lines.append(f"    ({_WHY_HOOKED[why]})")
    return "\n".join(lines) + "\n"
