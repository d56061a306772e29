"""Tells the user of a busy rank that has passed its timeout, long before it counts as hung."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangwatch.coordinator.core import deadlines
from hangwatch.coordinator.core.effects import Warn
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Frame, RankHeartbeat, Snapshot
from hangwatch.model.backends import traits_of
from hangwatch.model.notices import BusyPastTimeout

_BUSY_NOW_S = 3.0  # Activity is measured once a second, and then has to be sent.
_LEAST_QUIET_S = 1.0
_MAX_PLACES = 4096


@dataclass(slots=True)
class _Spell:
    """A time in which one rank has been busy without progress."""

    quiet_s: float  # at the last check
    places: set[Frame | None] = field(default_factory=set)  # A loop has several lines.
    overdue: bool = False


class OvertimeWatch:
    """Gives one notice for each stretched deadline, unless its place has had one before."""

    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        self._world = world
        self._known: set[Frame | None] = set()  # the places of the earlier notices
        self._spells: dict[int, _Spell] = {}  # by rank
        self._held_back: BusyPastTimeout | None = None  # until its rank's stack has been read

    def check(
        self, beats: Mapping[int, RankHeartbeat], graph: Graph, deadline_at: float, now: float
    ) -> int | None:
        """Look at a world whose deadline, stretched or not, is still to come.

        Return a rank whose stack `take_snapshot` needs, because it holds the GIL and so the line in
        its heartbeat is out of date.
        """
        self._end_spells(beats)
        job = self._job
        interrupted = job.interrupted or self._world.interrupted
        if deadline_at == math.inf or interrupted or len(self._known) > _MAX_PLACES:
            return None
        untold = {rank for rank, beat in beats.items() if _is_busy(beat) and self._follow(beat)}
        if not untold:
            return None
        for wait in deadlines.stretched(beats, graph, job.settings, self._world.pace):
            ranks = sorted(untold & wait.ends)
            if not graph.waits:
                ranks = [rank for rank in ranks if not _may_wait_unseen(beats[rank])]
            if ranks and job.worlds.pause.running_s(now) >= wait.timeout_s:
                untold.difference_update(ranks)
                for rank in ranks:
                    self._spells[rank].overdue = True
                notice = self._notice(ranks, beats, graph, wait)
                if notice is not None and notice.last_seen:
                    self._held_back = notice
                    return notice.ranks[0]
                self._tell(notice, ranks)
        return None

    def _end_spells(self, beats: Mapping[int, RankHeartbeat]) -> None:
        """Forget the ranks that have moved. In a large job, that may be heard of seconds later."""
        for rank, spell in list(self._spells.items()):
            beat = beats.get(rank)
            if beat is None or _has_moved(beat) or beat.quiet_s < spell.quiet_s - _LEAST_QUIET_S:
                del self._spells[rank]
            else:
                spell.quiet_s = beat.quiet_s

    def _follow(self, beat: RankHeartbeat) -> bool:
        """Note where a busy rank is, and return whether it has yet to be found overdue."""
        spell = self._spells.get(beat.rank)
        if spell is None:
            spell = self._spells[beat.rank] = _Spell(beat.quiet_s)
        if beat.holds_gil:
            spell.places.discard(beat.place)  # It was out of date before that could be known.
        else:
            (self._known if spell.overdue else spell.places).add(beat.place)
        return not spell.overdue

    def take_snapshot(self, snapshot: Snapshot) -> None:
        """Give the notice that was held back, with its rank's true line if that could be read."""
        notice, self._held_back = self._held_back, None
        state = snapshot.ranks.get(notice.ranks[0]) if notice else None
        if notice is None or (state is not None and _has_moved(state.beat)):
            return
        main = state.process.main if state else None
        if own := [frame for frame in (main.stack if main else ()) if frame.user]:
            place = Frame(own[-1].file, own[-1].line, own[-1].function, user=True)
            notice = replace(notice, place=place, last_seen=False)
        self._tell(None if notice.place in self._known else notice, notice.ranks + notice.others)

    def _notice(
        self,
        ranks: list[int],
        beats: Mapping[int, RankHeartbeat],
        graph: Graph,
        wait: deadlines.Stretch,
    ) -> BusyPastTimeout | None:
        new = (beats[r] for r in ranks if self._known.isdisjoint(self._spells[r].places))
        if (first := next(new, None)) is None:
            return None
        alike = [first.rank] if first.holds_gil else [r for r in ranks if _at(beats[r], first)]
        return BusyPastTimeout(
            ranks=tuple(alike),
            place=first.place,
            last_seen=first.holds_gil,
            others=tuple(sorted(set(ranks).difference(alike))),
            waiters=tuple(sorted(graph.upstream(ranks).difference(ranks))),
            stalled_for_s=wait.still_s,
            left_s=deadlines.MAX_STRETCH * wait.timeout_s - wait.still_s,
        )

    def _tell(self, notice: BusyPastTimeout | None, ranks: Iterable[int]) -> None:
        """Give the notice if there is one, and remember all the places of `ranks`."""
        self._known.update(*(self._spells[rank].places for rank in ranks if rank in self._spells))
        if notice is not None:
            self._known.add(notice.place)
            self._job.emit(Warn(notice))


def _at(beat: RankHeartbeat, other: RankHeartbeat) -> bool:
    return beat.place == other.place and not beat.holds_gil


def _has_moved(beat: RankHeartbeat) -> bool:
    return beat.quiet_s < _LEAST_QUIET_S


def _is_busy(beat: RankHeartbeat) -> bool:
    """Return whether the rank is at work without progress, and in no wait for a peer or a GPU."""
    if beat.active_age_s is None or beat.communicating or beat.awaits_gpu or beat.dead:
        return False
    return not _has_moved(beat) and beat.active_age_s < min(_BUSY_NOW_S, beat.quiet_s / 2)


def _may_wait_unseen(beat: RankHeartbeat) -> bool:
    """Return whether a rank that nobody waits for could be polling a call that it has enqueued."""
    return any(traits_of(count.channel.backend).enqueues for count in beat.counts)
