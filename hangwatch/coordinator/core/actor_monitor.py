"""Watches the waits of a Ray job: it reports a stall itself, or leaves it to a world's rules."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from hangwatch.coordinator.core import actor_deadlines, policy
from hangwatch.coordinator.core.actor_deadlines import Judgement
from hangwatch.coordinator.core.actor_deaths import DeathWatch
from hangwatch.coordinator.core.effects import Warn
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.monitor import WorldMonitor
from hangwatch.coordinator.core.states import Backoff
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import diagnose
from hangwatch.diagnosis.actors.graph import ActorGraph, Runner
from hangwatch.model import Process, RankState, Snapshot, Stall
from hangwatch.model.notices import CannotJudge, EndedUnresolved, WorkUnseen

_INTERVAL_S, _INTERVAL_S_PER_PROCESS = 0.5, 0.002
_RECOVERY_S = 1.0
_YIELD_S = 5.0  # How long a world of the actors' children gets to report its own stall first.
_MAX_ASKED = 256


class ActorMonitor:
    """Judges a Ray job as a whole. It has one open hang at most, and none beside a world's."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.incident: OpenIncident | None = None
        self.judgements: list[Judgement] = []  # of the last check, for `hangwatch status`
        self._deaths = DeathWatch(job)
        self._checked_at = -math.inf
        self._interval_s = _INTERVAL_S
        self._stalled_at = 0.0  # when a check last found the open hang
        self._asking = False
        self._retry = Backoff()
        self._fault: tuple[str, set[str]] = ("", set())  # what the open hang was last diagnosed as
        self._warned = False

    def tick(self, monitors: Collection[WorldMonitor], now: float) -> None:
        job = self._job
        if not job.actors.in_use or job.is_killing:
            return
        if job.is_finishing:
            self._close(now)
        elif now - self._checked_at >= self._interval_s and not self._asking:
            self._checked_at = now
            self._deaths.collect(now)
            unsure = any(not node.lost for node in job.nodes.silent(now))
            if unsure or job.interrupted:
                job.actors.stalls.clear()
            else:
                self._check(monitors, now)

    @property
    def is_done(self) -> bool:
        return not self._job.actors.in_use or self._deaths.is_done

    def _close(self, now: float) -> None:
        job, incident, self.incident = self._job, self.incident, None
        job.actors.stalls.clear()
        if incident is not None and not incident.acted:
            incident.note(EndedUnresolved()) if job.failed else incident.resolve(now)
        self._deaths.conclude(now)

    def _check(self, monitors: Collection[WorldMonitor], now: float) -> None:
        job = self._job
        graph = ActorGraph(job.actors.beats(now))
        self._interval_s = max(_INTERVAL_S, _INTERVAL_S_PER_PROCESS * len(graph.processes))
        self.judgements = actor_deadlines.judge_all(graph, job.settings, job.actors.paces())
        stalled = [one for one in self.judgements if one.stall is not None]
        if unjudged := next((one for one in self.judgements if one.unjudged), None):
            self._warn(unjudged)
        first = next((one for one in self.judgements if one.is_fault), None)
        if self.incident is not None:
            return self._follow_hang(self.incident, first, now)
        job.actors.stalls = self._for_worlds(stalled, monitors)
        if first is None or not job.in_charge:  # A node on its own cannot see who waits for whom.
            self._retry = Backoff()
        elif not first.hold.is_among_ranks and not _is_told(monitors, first.stall, now):
            job.actors.stalls.clear()
            self._ask(first, now)
        return None

    def _warn(self, judgement: Judgement) -> None:
        job, hold = self._job, judgement.hold
        if hold.kind == "unseen" and not self._warned:
            self._warned = True
            job.emit(Warn(WorkUnseen(hold.work[0].name)))
        elif hold.kind != "unseen" and not job.unjudged:
            job.unjudged = True
            job.emit(Warn(CannotJudge(judgement.still_s)))

    def _for_worlds(
        self, stalled: list[Judgement], monitors: Collection[WorldMonitor]
    ) -> dict[World, Stall]:
        """Return each world's stall, if its own rules can explain it or have done so already."""
        hung = {monitor.world for monitor in monitors if monitor.incident is not None}
        found: dict[World, Stall] = {}
        for _, hold, stall, *_ in stalled:
            waiting = (one for one in hold.path if one.peers or one.misses_peers)
            for runner in (*hold.suspects, *waiting):
                world = self._world_of(runner)
                if stall and world and (hold.is_among_ranks or world in hung):
                    known = found.setdefault(world, stall)
                    if runner.beat.rank not in known.ranks[-1:]:
                        found[world] = replace(known, ranks=(*known.ranks, runner.beat.rank))
        return {w: replace(one, ranks=tuple(sorted(set(one.ranks)))) for w, one in found.items()}

    def _world_of(self, runner: Runner) -> World | None:
        return self._job.worlds.of_member(runner.beat.id) if runner.beat.has_rank else None

    def _follow_hang(self, incident: OpenIncident, first: Judgement | None, now: float) -> None:
        """Resolve the open hang, or take a snapshot if it has changed or is to be acted on."""
        if first is not None:
            self._stalled_at = now
            if not incident.acted and (self._may_act(first) or _fault_of(first) != self._fault):
                self._ask(first, now)
        elif now - self._stalled_at >= _RECOVERY_S:
            self.incident = None
            if self._job.rank_kills.ended.isdisjoint(self._fault[1]):
                incident.resolve(now)
            else:
                incident.world_ended = True

    def _ask(self, judgement: Judgement, now: float) -> None:
        if now < self._retry.due_at:
            return
        self._retry.postpone(now)
        self._asking, hold = True, judgement.hold
        ids = dict.fromkeys(one.beat.id for one in (*hold.suspects, *hold.path, *judgement.start))
        start = tuple(one.beat.id for one in judgement.start)
        asked = set(list(ids)[:_MAX_ASKED])
        self._job.actors.request(asked, lambda states, at: self._diagnose(start, states, at), now)

    def _diagnose(self, start: tuple[str, ...], states: list[RankState], now: float) -> None:
        """Report the stall, if the fresh heartbeats in the answers still show it."""
        job, self._asking = self._job, False
        beats = [beat for beat in job.actors.beats(now, states) if not beat.dead]
        graph = ActorGraph(beats)
        runners = [graph.main(beat) for beat in beats if beat.id in start]
        if job.is_killing or job.is_finishing or not runners:
            return
        judgement = actor_deadlines.judge(graph, runners, job.settings, job.actors.paces())
        if not judgement.is_fault or (judgement.hold.is_among_ranks and self.incident is None):
            return
        answers = {state.beat.id: state for state in states}
        actors = [
            replace(answers[b.id], beat=b) if b.id in answers else RankState(b, Process(b.pid))
            for b in beats
        ]
        world = next(filter(None, map(self._world_of, judgement.hold.suspects)), None)
        number = self._deaths.world_number(world)
        stall = judgement.stall or Stall((), judgement.still_s, judgement.still_s)
        known = job.nodes.known_evidence(now)
        snapshot = Snapshot(number, 0, {}, stall, evidence=known, actors=actors, stalled=start)
        if verdict := diagnose(snapshot):
            self.incident = job.incidents.report(self.incident, verdict, snapshot, now)
            self._fault, self._stalled_at, self._retry = _fault_of(judgement), now, Backoff(now + 1)
            if self._may_act(judgement):
                job.act(self.incident, world)

    def _may_act(self, judgement: Judgement) -> bool:
        """Under `auto`, queued work is never ended, as an autoscaler may yet add a node for it.

        Nor is a job whose steps cannot be seen.
        """
        stall, hold = judgement.stall, judgement.hold
        unseen = self._job.unjudged and all(one.beat.unseen for one in hold.suspects)
        if stall and not stall.explicit and (unseen or any(one.queued for one in hold.path)):
            stall = None
        return policy.allows_action(hold.is_proven, judgement.still_s, stall, recovers=False)


def _fault_of(judgement: Judgement) -> tuple[str, set[str]]:
    return judgement.hold.kind, {one.beat.id for one in judgement.hold.suspects}


def _is_told(monitors: Collection[WorldMonitor], stall: Stall | None, now: float) -> bool:
    """Return whether a world has reported a hang, or is about to. That is the same fault."""
    recent = stall is not None and stall.stalled_for_s < stall.timeout_s + _YIELD_S
    return any(one.incident or (recent and one.schedule.deadline_at <= now) for one in monitors)
