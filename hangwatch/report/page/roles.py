"""The part that each rank plays, which every section marks in the same way."""

import re
from collections.abc import Collection
from typing import Literal

from hangwatch.model import Incident, Snapshot

Role = Literal["suspect", "unheard", "ended", "waiting", "other"]
ORDER: tuple[Role, ...] = ("suspect", "unheard", "ended", "waiting", "other")  # the odd ones first
MAX_RANKS = 2**20

_NAMED = re.compile(r"ranks? ([-\d,.]{1,320})(?: and (\d{1,9}) more)?")
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9})|,(\d{1,9}),\.\.\.,(\d{1,9}))?")


class Roles:
    def __init__(self, incident: Incident | None, snapshot: Snapshot | None) -> None:
        suspects = incident.suspects if incident else []
        self.suspects = {suspect.rank for suspect in suspects if suspect.rank is not None}
        self.waiting = set(incident.waiting if incident else ()) - self.suspects
        self._of: dict[int, Role] = dict.fromkeys(self.waiting, "waiting")
        if snapshot is not None:
            # A rank that is merely not in the snapshot may have been left out to save room.
            lost = (beat.rank for node in snapshot.lost for beat in node.beats)
            undumped = snapshot.coverage.missing_rank == "no dump"
            expected = range(min(snapshot.size, MAX_RANKS)) if undumped else snapshot.homes
            unborn = set(expected) - snapshot.ranks.keys() - self.waiting
            for rank in (*snapshot.unanswered, *lost, *unborn):
                self._of[rank] = "unheard"
            for rank, state in snapshot.ranks.items():
                if state.beat.dead:
                    self._of.setdefault(rank, "ended")
        self._of.update(dict.fromkeys(self.suspects, "suspect"))

    @property
    def known(self) -> Collection[int]:
        return self._of.keys()

    def of(self, rank: int) -> Role:
        return self._of.get(rank, "other")

    def shared(self, ranks: Collection[int]) -> Role:
        """The role of them all, or else none in particular."""
        found = set(map(self.of, ranks))
        return found.pop() if len(found) == 1 else "other"

    def of_named(self, who: str) -> Role:
        ranks, more = named(who)
        role = self.shared(ranks)
        # Those that a long list leaves out may be innocent.
        doubt = role == "suspect" and more and len(ranks) + more != len(self.suspects)
        return "other" if doubt else role


def named(who: str) -> tuple[set[int], int]:
    """The ranks that `words.ranks` has written, and how many more it has only counted.

    An incident has its stacks and tables in words alone, and may have lost its snapshot.
    """
    match = _NAMED.match(who)
    ranks: set[int] = set()
    for first, last, second, end in _SPAN.findall(match[1])[:16] if match else ():
        stride = max(1, int(second or 0) - int(first))
        ranks.update(range(int(first), min(int(last or end or first) + 1, MAX_RANKS), stride))
    return ranks, int(match[2] or 0) if match else 0
