"""The top of the page: what has happened, and where the suspects are."""

from dataclasses import dataclass

from hangwatch.model import Frame, Incident, ReportedSuspect, Snapshot
from hangwatch.model.record import Record
from hangwatch.report import text
from hangwatch.report.wording.suspects import verb_for
from hangwatch.runtime import words
from hangwatch.runtime.words import count

_MAX_PLACES = 16
_MAX_PIDS = 4


@dataclass
class Banner:
    """The page's title."""

    tone: str  # a CSS class: alarm, notice, calm or plain
    label: str
    headline: str


@dataclass
class SuspectPlace:
    """The suspects that are at one line, and what is known about them."""

    who: str
    verb: str
    frame: Frame | None
    facts: list[str]
    details: list[str]


@dataclass
class SuspectPlaces:
    """The places that the page shows, and how many more there are."""

    shown: list[SuspectPlace]
    left_out: int


def banner(incident: Incident | None, snapshot: Snapshot | None, record: Record | None) -> Banner:
    """Return the incident's headline, or the state of the job if it has no incident."""
    if incident is not None:
        notice = incident.kind in ("slowdown", "straggler", "early_exit")
        tone = "calm" if incident.resolved else "notice" if notice else "alarm"
        label = ("Resolved: " if incident.resolved else "") + text.label(incident)
        return Banner(tone, label, incident.headline[:1].upper() + incident.headline[1:])
    if record is None:
        what = "This is where the ranks stood" if snapshot else "Nothing is known of this job"
        return Banner("plain", "No verdict", what)
    steps = count(record.steps, "step")
    if record.ended is None:
        return Banner("plain", "No incident so far", f"The job was running, and had made {steps}")
    if record.failed:
        return Banner("notice", "Failed, with no incident", f"The job failed after {steps}")
    return Banner("calm", "No incident", f"The job ended after {steps}")


def places(incident: Incident | None) -> SuspectPlaces:
    """Group the suspects by place. Those with a known place come first."""
    alike: dict[tuple[object, ...], list[ReportedSuspect]] = {}
    for one in incident.suspects if incident else ():
        key = (one.process, one.file, one.line, one.verb, one.rank is None, tuple(one.details))
        alike.setdefault(key, []).append(one)
    groups = sorted(alike.values(), key=lambda group: group[0].file is None)
    return SuspectPlaces(
        [_place(group) for group in groups[:_MAX_PLACES]], len(groups[_MAX_PLACES:])
    )


def _place(group: list[ReportedSuspect]) -> SuspectPlace:
    first = group[0]
    hosts = [suspect.host for suspect in group if suspect.host]
    ranks = [suspect.rank for suspect in group if suspect.rank is not None]
    facts = [words.nodes(hosts)] if hosts and not first.stands_for_node else []
    pids = [str(suspect.pid) for suspect in group if suspect.pid]
    facts += [f"pid {', '.join(pids)}"] if 0 < len(pids) <= _MAX_PIDS else []
    who = words.ranks(ranks) if ranks else words.nodes(hosts or ["?"])
    if not (ranks or first.stands_for_node):
        who = f"{first.process}{f' (x{len(group)})' if group[1:] else ''}"
    elif first.role != "rank":
        who = f"{first.process}{f' (x{len(group)})' if group[1:] else ''} of {who}"
    frame = None
    if first.file is not None:
        frame = Frame(first.file, first.line, first.function or "?", True, first.code)
    return SuspectPlace(who, verb_for(group), frame, facts, first.details)
