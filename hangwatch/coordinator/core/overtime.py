"""Tells the user of a busy rank that has passed its timeout, long before it counts as hung."""

import math
from collections.abc import Iterable, Mapping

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


class OvertimeWatch:
    """Gives one notice for each stretched deadline, unless its place has had one before."""

    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        self._world = world
        self._known: set[Frame | None] = set()  # the places of the earlier notices
        # A loop has several lines, so each busy rank's are gathered until it moves on.
        self._places: dict[int, set[Frame | None]] = {}
        self._overdue: set[int] = set()
        self._held_back: BusyPastTimeout | None = None  # until its rank's stack has been read

    def check(
        self, beats: Mapping[int, RankHeartbeat], graph: Graph, deadline_at: float, now: float
    ) -> int | None:
        """Look at a world whose deadline, stretched or not, is still to come.

        Return a rank whose stack `take_snapshot` needs, because it holds the GIL and so the line in
        its heartbeat is out of date.
        """
        for rank in [r for r in self._places if r not in beats or _has_moved(beats[r])]:
            del self._places[rank]
            self._overdue.discard(rank)
        if deadline_at == math.inf or self._world.interrupted or len(self._known) > _MAX_PLACES:
            return None
        busy = {rank for rank, beat in beats.items() if _is_busy(beat)}
        for rank in busy:
            seen = self._known if rank in self._overdue else self._places.setdefault(rank, set())
            if not beats[rank].holds_gil:
                seen.add(beats[rank].place)
        if busy <= self._overdue:
            return None
        job = self._job
        for wait in deadlines.stretched(beats, graph, job.settings, self._world.pace):
            ranks = sorted((busy & wait.ends) - self._overdue)
            if not graph.waits:
                ranks = [rank for rank in ranks if not _may_wait_unseen(beats[rank])]
            if ranks and job.worlds.pause.running_s(now) >= wait.timeout_s:
                self._overdue.update(ranks)
                notice = self._notice(ranks, beats, graph, wait)
                if notice is not None and notice.last_seen:
                    self._held_back = notice
                    return notice.ranks[0]
                self._tell(notice, ranks)
        return None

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
        self._tell(None if notice.place in self._known else notice, ())

    def _notice(
        self,
        ranks: list[int],
        beats: Mapping[int, RankHeartbeat],
        graph: Graph,
        wait: deadlines.Stretch,
    ) -> BusyPastTimeout | None:
        new = (beats[r] for r in ranks if beats[r].holds_gil or beats[r].place not in self._known)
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
        self._known.update(*(self._places[rank] for rank in ranks))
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
