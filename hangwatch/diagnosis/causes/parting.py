"""Moves the suspects to the call at which the ranks parted, if the hang only follows from that."""

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.causes import parties
from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, Snapshot
from hangwatch.model.causes import Parted
from hangwatch.model.findings import Finding
from hangwatch.model.suspects import Suspect, WentOnTo


def parted(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Put each suspect at its call that was paired with one from another line."""
    divergence, blamed = finding.divergence, parties.blamed(finding)
    if divergence is None or not divergence.crossed or not parties.at_the_hang(finding):
        return None
    calls = divergence.calls
    ranks = sorted(blamed & calls.keys())
    if not ranks:
        return None
    own = calls[ranks[0]]
    others = [call for call in calls.values() if place(call.site) != place(own.site)]
    if not others or any(c.site == own.site for rank, c in calls.items() if rank not in blamed):
        return None  # Other ranks parted there than those that the hang points to.

    def moved(suspect: Suspect) -> Suspect:
        if suspect.rank is None or suspect.rank not in calls or suspect.role != "rank":
            return suspect
        found = suspects.calling(snapshot.ranks[suspect.rank], calls[suspect.rank])
        elsewhere = suspect.place is not None and suspect.place != found.place
        later = [WentOnTo(suspect.place)] if suspect.place and elsewhere else []
        return replace(found, meaning="earlier", facts=(*found.facts, *later))

    def makers(call: Call) -> tuple[int, ...]:
        return tuple(rank for rank, made in calls.items() if made.site == call.site)

    cause = Parted(makers(own), own, others[0], makers(others[0]))
    return replace(finding, cause=cause, suspects=tuple(map(moved, finding.suspects)))
