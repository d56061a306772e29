"""Each rank's role in the verdict, which every section of the page marks in the same way."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from hangwatch.model import Incident, Snapshot, from_runs
from hangwatch.model.calls import MAX_RANKS
from hangwatch.model.incident import NamedRanks
from hangwatch.runtime import words

Role = Literal["suspect", "unheard", "ended", "waiting", "other"]
# The most notable role comes first.
ORDER: tuple[Role, ...] = ("suspect", "unheard", "ended", "waiting", "other")


class ListedRanks(NamedTuple):
    """The ranks that a label shows, and how many more it only counts, as in `and 12 more`."""

    ranks: set[int]
    more: int


def listed(named: NamedRanks) -> ListedRanks:
    """Split a label's ranks into those that it shows and a count of the rest.

    The page relies only on the ranks that are shown, because an incident of revision 0 has kept
    no others, and the same fault should give the same page.
    """
    known = set(from_runs(named.runs))
    shown = words.listed(known)
    return ListedRanks(shown, len(known) - len(shown) + named.unknown)


class RankRoles:
    """Knows which ranks are suspects, were not heard from, have ended, or only wait."""

    def __init__(self, incident: Incident | None, snapshot: Snapshot | None) -> None:
        suspects = incident.suspects if incident else []
        self.suspects = {suspect.rank for suspect in suspects if suspect.rank is not None}
        self.waiting = set(incident.waiting if incident else ()) - self.suspects
        self._of: dict[int, Role] = dict.fromkeys(self.waiting, "waiting")
        if snapshot is not None:
            # A rank may have been trimmed from the snapshot, so its absence alone means nothing.
            undumped = snapshot.coverage.missing_rank == "no dump"
            expected = range(min(snapshot.size, MAX_RANKS)) if undumped else snapshot.homes
            absent = set(expected) - snapshot.ranks.keys() - self.waiting
            for rank in (*snapshot.unanswered, *snapshot.lost_ranks, *absent):
                self._of[rank] = "unheard"
            for rank, state in snapshot.ranks.items():
                if state.beat.dead:
                    self._of.setdefault(rank, "ended")
        self._of.update(dict.fromkeys(self.suspects, "suspect"))

    @property
    def known(self) -> Collection[int]:
        """The ranks whose role is not "other"."""
        return self._of.keys()

    def of(self, rank: int) -> Role:
        return self._of.get(rank, "other")

    def shared(self, ranks: Collection[int]) -> Role:
        """Return the role that all these ranks have, or "other" if they differ."""
        found = set(map(self.of, ranks))
        return found.pop() if len(found) == 1 else "other"

    def of_label(self, label: ListedRanks) -> Role:
        """Return the role that all the ranks of a label have, or "other"."""
        role = self.shared(label.ranks)
        # The ranks that a long label only counts may be innocent.
        unsure = label.more and len(label.ranks) + label.more != len(self.suspects)
        return "other" if role == "suspect" and unsure else role
