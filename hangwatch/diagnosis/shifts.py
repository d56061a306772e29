"""Tells calls that were paired by a slip from calls that come from different lines by right.

Rank 0 may broadcast from one branch and the others from another. Each side then keeps to a line of
its own. After a slip, one side makes the calls of the other, only earlier or later.
"""

from collections.abc import Mapping

from hangwatch.model import Call, RankState, Stack

_MAX_SHIFT = 16


class SiteHistories:
    """The sites of the ranks' calls on one channel."""

    def __init__(self, states: Mapping[int, RankState], channel: str) -> None:
        self._states, self._channel = states, channel
        self._read: dict[int, tuple[dict[int, Call], set[Stack]]] = {}
        self._first_paired: dict[tuple[int, int], dict[tuple[Stack, Stack], int]] = {}

    def _of(self, rank: int) -> tuple[dict[int, Call], set[Stack]]:
        if rank not in self._read:
            calls = {c.seq: c for c in self._states[rank].calls if c.channel == self._channel}
            self._read[rank] = calls, {call.site for call in calls.values()}
        return self._read[rank]

    def share_a_site(self, one: int, other: int, seq: int) -> bool:
        """Return whether either rank has ever used the site of the other's call number `seq`."""
        (mine, my_sites), (theirs, their_sites) = self._of(one), self._of(other)
        return mine[seq].site in their_sites or theirs[seq].site in my_sites

    def is_late(self, late: int, other: int, seq: int) -> bool:
        """Return whether `late` made a few extra calls from `seq` on, and then all of `other`'s.

        At least as many calls must agree as were extra, since any loop repeats itself.
        """
        mine, theirs = self._of(late)[0], self._of(other)[0]
        for shift in range(1, _MAX_SHIFT + 1):
            later = mine.get(seq + shift)
            if later is None or not self._is_counterpart(late, later, other, theirs[seq]):
                continue
            numbers = range(seq, min(max(theirs), max(mine) - shift) + 1)
            pairs = ((mine.get(number + shift), theirs.get(number)) for number in numbers)
            alike = (a and b and self._may_match(late, a, other, b) for a, b in pairs)
            if len(numbers) >= shift and all(alike):
                return True
        return False

    def _is_counterpart(self, one: int, mine: Call, other: int, theirs: Call) -> bool:
        """Return whether the calls have one site, or sites that were paired before `theirs`."""
        if (one, other) not in self._first_paired:
            calls = self._of(other)[0]
            newest_first = (c for c in reversed(self._of(one)[0].values()) if c.seq in calls)
            self._first_paired[one, other] = {
                (c.site, calls[c.seq].site): c.seq for c in newest_first
            }
        first = self._first_paired[one, other].get((mine.site, theirs.site), theirs.seq)
        return mine.site == theirs.site or first < theirs.seq

    def _may_match(self, one: int, mine: Call, other: int, theirs: Call) -> bool:
        """Return whether the calls have one site, or are alike and each from a rank's own site."""
        if mine.site == theirs.site:
            return True
        own = mine.site not in self._of(other)[1] and theirs.site not in self._of(one)[1]
        return own and (mine.op, mine.elements) == (theirs.op, theirs.elements)
