"""The state machine of one world: when to request a snapshot, and what to do with its verdict."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from hangwatch.agent.layout import RING_RECORDS
from hangwatch.coordinator.core import deadlines, endings, focus, policy, unseen
from hangwatch.coordinator.core.effects import SavePositions, Transition
from hangwatch.coordinator.core.incidents import OpenIncident, fault_key
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.overtime import OvertimeWatch
from hangwatch.coordinator.core.requests import Purpose, SnapshotRequest
from hangwatch.coordinator.core.schedule import CheckSchedule
from hangwatch.coordinator.core.snapshots import lost_nodes
from hangwatch.coordinator.core.states import (
    FIRST_PAUSE_S,
    AwaitingDeadline,
    Backoff,
    Checking,
    Closing,
    Confirming,
    Done,
    Hung,
    ProofSearch,
    Recovering,
    Retries,
    Running,
    WorldState,
    call_counts,
)
from hangwatch.coordinator.core.tracing import WorldLog
from hangwatch.coordinator.core.warnings import WorldWarnings
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import diagnose, may_prove
from hangwatch.diagnosis.reading import is_unread
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Lost, RankHeartbeat, Snapshot, Stall, Trend
from hangwatch.model.findings import Verdict

Beats = Mapping[int, RankHeartbeat]

_QUIET_S = 0.6
_LEAST_CALLS, _CALLS_PER_SNAPSHOT = 512, 2**16
_CONFIRM_AFTER_S = 0.25
_NO_VERDICT_PAUSE_S = 0.5
_TIE_WAIT_S = 5.0
_RECOVERY_S = 1.0  # A victim that prints its traceback seems to make progress for a moment.


class WorldMonitor:
    """Watches one world. `check` runs on each tick, and `take_snapshot` on each answer.

    At most one request is under way, and the world is not checked until it is answered.
    """

    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        self.world = world
        self.state: WorldState = Running()
        self.request: SnapshotRequest | None = None
        self.schedule = CheckSchedule(world, job.nodes)
        self.log = WorldLog(job, world)
        self._warnings = WorldWarnings(job, world)
        self._overtime = OvertimeWatch(job, world)
        self._positions_saved = False
        self._stalled_at_sigterm: bool | None = None
        self._also_in_full: set[int] = set()  # ranks that a large world's verdict has pointed to

    @property
    def incident(self) -> OpenIncident | None:
        """The hang that is open in this world."""
        state = self.state.hung if isinstance(self.state, Recovering) else self.state
        return state.incident if isinstance(state, (Hung, Closing, Done)) else None

    @property
    def interrupted(self) -> bool:
        return self._job.interrupted or self.world.interrupted

    @property
    def _has_ended(self) -> bool:
        return self.world.over or self._job.is_finishing

    @property
    def _owes_positions(self) -> bool:
        stopped = self._job.plan.scheduler.stops_by_signal and self.interrupted
        return (stopped or bool(self._stalled_at_sigterm)) and not self._positions_saved

    def _enter(self, state: WorldState, reason: str) -> None:
        before, after = type(self.state).__name__, type(state).__name__
        if before != after:
            self._job.emit(Transition(self.log.subject, before, after, reason))
        self.state = state
        if isinstance(state, Running):
            self._also_in_full = set()

    def check(self, now: float) -> None:
        """Decide whether a snapshot is needed now, and if so, set `request`."""
        world, closing = self.world, self._has_ended
        self._follow_end(closing)
        if not self._job.terminated:
            self._stalled_at_sigterm = None
        elif self._stalled_at_sigterm is None:  # It is judged once, before the ranks react.
            self._stalled_at_sigterm = bool(self.incident) or endings.is_stalled(self._job, world)
        if world.killed:
            return self._enter(Done(self.incident), "its ranks were killed") if closing else None
        if self._job.worlds.pause.active and not (closing or self._owes_positions):
            self.schedule.deadline_at = math.inf
            return None
        if self.incident is None:
            if world.audit.is_due(now, closing) and (
                closing or not self.schedule.has_priority(now)
            ):
                return self._request("audit")
            if trend := world.trends.check(now, closing):
                return self._request("trend", trend)
        if not (closing or self._owes_positions or self._is_due(now)):
            return None
        beats = world.beats(now)
        self.schedule.begin(now)
        self._warnings.check_ranks(beats, now)
        if self._owes_positions and (not world.over or any(b.failed for b in beats.values())):
            return self._request("positions")
        if closing:
            return self._close(beats, now)
        return self._check_ranks(beats, now) if world.alive and beats else None

    def _follow_end(self, closing: bool) -> None:
        if closing and not isinstance(self.state, Closing):
            reason = "the job has ended" if self._job.is_finishing else "all ranks have ended"
            self._enter(Closing(self.incident), reason)
        elif not closing and isinstance(self.state, Closing):
            incident = self.state.incident
            state = Hung(incident, None, Retries()) if incident else Running()
            self._enter(state, "the ranks of a lost node are back")

    def _is_due(self, now: float) -> bool:
        state = self.state
        if isinstance(state, (Running, Checking, Confirming)):
            proving = state.search.stacks is not None or bool(self._also_in_full)
        else:
            proving = self.incident is not None and self.incident.verdict.proven
        return self.schedule.is_due(state, proving, now)

    def _request(self, purpose: Purpose, trend: Trend | None = None) -> None:
        request = self.request = SnapshotRequest(self.world, purpose, _LEAST_CALLS, trend)
        if request.stacks or purpose == "audit":  # The others need only the latest calls.
            share = min(RING_RECORDS, _CALLS_PER_SNAPSHOT // self.world.size)
            request.calls = max(_LEAST_CALLS, share)
        if purpose == "early":  # Well past the deadline, since fresher ages may put that off.
            request.as_of = self.schedule.deadline_at + self.schedule.lead_s

    def choose_focus(self, request: SnapshotRequest, now: float) -> None:
        """In a large world, limit the request to the ranks that a verdict may need in full."""
        if self.schedule.large and request.purpose != "overtime":
            graph = self.schedule.reusable_graph or Graph(self.world.beats(now))
            late = request.trend.ranks if request.trend else []
            request.focus = focus.choose(graph.beats, graph, late)
            request.focus |= self._also_in_full & graph.beats.keys()

    def _check_ranks(self, beats: Beats, now: float) -> None:
        schedule = self.schedule
        if isinstance(self.state, AwaitingDeadline) and schedule.graph is None:
            self._enter(Checking(self.state.search, self.state.retries), "call counts changed")
        graph = schedule.graph = schedule.graph or Graph(beats)
        stall, schedule.deadline_at, exempt = self._find_stall(beats, graph, now)
        self.log.report_progress(beats, graph, schedule.deadline_at, exempt, now)
        if isinstance(state := self.state, AwaitingDeadline):
            if stall and {suspect.rank for suspect in state.verdict.suspects} <= set(stall.ranks):
                return self._open(state.verdict, replace(state.snapshot, stall=stall), now, now)
            if stall is None and schedule.deadline_at - now <= schedule.lead_s:
                return None
            self._enter(Checking(state.search, state.retries), "the early verdict is out of date")
        if isinstance(self.state, (Hung, Recovering)):
            self._follow_hang(self.state, beats, stall, now)
        elif isinstance(self.state, (Running, Checking, Confirming)):
            self._search(self.state, beats, graph, stall, now)
        return None

    def _find_stall(
        self, beats: Beats, graph: Graph, now: float
    ) -> tuple[Stall | None, float, str | None]:
        """Return the stall, the time of the next deadline, and why none applies if none does."""
        world, worlds = self.world, self._job.worlds
        if self._job.actors.governs(world):
            stall = self._job.actors.stalls.get(world)
            return stall, now if stall else math.inf, None if stall else "Ray's waits decide"
        exempt = deadlines.exemption(world, worlds, beats, now)
        if exempt := exempt or unseen.exemption(self._job, world, beats, now):
            return None, math.inf, exempt
        may_idle = deadlines.may_idle(world, worlds, beats)
        stall, left_s = deadlines.assess(beats, graph, self._job.settings, world.pace, may_idle)
        stall, left_s = worlds.pause.discount(stall, left_s, now)
        return stall, now + left_s, "it may be an idle server or helper" if may_idle else None

    def _search(
        self,
        state: Running | Checking | Confirming,
        beats: Beats,
        graph: Graph,
        stall: Stall | None,
        now: float,
    ) -> None:
        """Look for a fault in a world that has no open hang."""
        search = state.search
        retries = Retries() if isinstance(state, Running) else state.retries
        if now < retries.not_before:
            return None

        def start_checking(reason: str) -> None:
            if isinstance(state, Running):
                self._enter(Checking(search, retries), reason)

        if stall or any(node.coincides and node.beats for node in self._lost(beats, now)):
            start_checking("a deadline has passed" if stall else "ranks stopped with a lost node")
            return self._request("deadline") if now >= retries.unexplained.due_at else None
        quiet = self.schedule.quiet_ranks(beats)
        differ = not self.interrupted and self.schedule.digests_differ(graph, quiet)
        if differ and (counts := call_counts(beats, quiet)) != search.counts:
            self._enter(Checking(ProofSearch(counts, Backoff(now)), retries), "digests differ")
            return self._request("proof")
        if not isinstance(state, Confirming) and self.schedule.is_deadline_near(beats, now):
            start_checking("a deadline is near")
            return self._request("early")
        retries.unexplained = Backoff()
        self._warnings.check_waits(beats, graph)
        unread = self._overtime.check(beats, graph, self.schedule.deadline_at, now)
        if unread is not None:
            self.request = SnapshotRequest(self.world, "overtime", focus={unread})
            return None
        if not quiet or self.interrupted or self.world.size == 1:
            return self._enter(Running(search), "interrupted" if quiet else "no rank is quiet")
        start_checking("ranks are quiet")
        if self._job.nodes.policy.heartbeat_s > 1 and not focus.may_prove(graph):
            return None
        if (counts := call_counts(beats, quiet)) != search.counts:
            self._enter(Checking(ProofSearch(counts), retries), "call counts changed")
            return self._request("scan")
        return self._request("proof") if search.stacks and now >= search.stacks.due_at else None

    def _follow_hang(
        self, state: Hung | Recovering, beats: Beats, stall: Stall | None, now: float
    ) -> None:
        """Resolve the open hang, or request a snapshot to update it or to act on it."""
        hung = state if isinstance(state, Hung) else state.hung
        incident = hung.incident
        # A node that is back is no longer a suspect, even if the others still wait for its work.
        back = incident.verdict.kind == "node_lost" and not self._lost(beats, now)
        cleared = back and now >= self.world.healing_until
        if stall is None and (cleared or incident.has_moved(beats, now)):
            if isinstance(state, Hung):
                self._enter(Recovering(hung, now), "the node is back" if cleared else "progress")
            elif now - state.since >= _RECOVERY_S:
                incident.resolve(now)
                self._enter(Running(), "the progress has lasted")
            return None
        self._enter(hung, "the ranks have stalled again")
        if now < hung.retries.not_before:
            return None
        if cleared or (not incident.acted and self._may_act(incident, beats, stall, now)):
            return self._request("update") if now >= hung.retries.unexplained.due_at else None
        if incident.is_collapsing(beats) or (stall is not None and stall.looping):
            return None
        changed = call_counts(beats, incident.ranks) != hung.counts
        return self._request("update") if changed and incident.quiet_s(beats) >= _QUIET_S else None

    def _lost(self, beats: Beats, now: float) -> list[Lost]:
        return lost_nodes(self._job, self.world, self.world.lost_members(), beats, now)

    def _may_act(
        self, incident: OpenIncident, beats: Beats, stall: Stall | None, now: float
    ) -> bool:
        if lost := self._lost(beats, now):
            # Unless the ranks stopped along with the node, it may be hangwatch's own connection
            # that has failed, and the ranks over there may still be working.
            down = incident.verdict.kind == "node_lost" and any(node.coincides for node in lost)
            stall = stall if down else None
        if unseen.forbids_action(self._job, self.world, beats):
            stall = None
        proven = incident.verdict.proven
        quiet_s = min(incident.quiet_s(beats), self._job.worlds.pause.running_s(now))
        helps_recovery = self._job.settings.on_hang == "kill-ranks"
        recovers = not helps_recovery and any(beat.recovers for beat in beats.values())
        allowed = policy.allows_action(proven, quiet_s, stall, recovers)
        if not allowed:
            self.log.report_no_action(proven, quiet_s, stall, recovers, bool(lost), now)
        return allowed

    def _close(self, beats: Beats, now: float) -> None:
        if self.incident is not None:
            endings.close_incident(self._job, self.incident, beats, self.interrupted, now)
        elif endings.needs_explaining(self.world, beats) and not self.interrupted:
            return self._request("final")
        return self._enter(Done(self.incident), "nothing more is to be explained")

    def take_snapshot(
        self, request: SnapshotRequest, snapshot: Snapshot, taken_at: float, now: float
    ) -> None:
        """Act on the answer to `request`. `taken_at` lies ahead if it shows a future deadline."""
        job, world, state = self._job, self.world, self.state
        self.log.report_snapshot(request, snapshot)
        if request.trend is not None:
            world.trends.examine(request.trend, snapshot, job.incidents, now)
        elif request.purpose == "overtime":
            self._overtime.take_snapshot(snapshot)
        elif request.purpose == "audit":
            world.audit.examine(snapshot, job.incidents, now, isinstance(state, Closing))
        elif request.purpose == "positions" or (request.stacks and self._owes_positions):
            self._positions_saved = True
            job.emit(SavePositions(snapshot))
        elif not snapshot.ranks and self._has_ended:
            self._enter(Done(self.incident), "no rank is left to examine")
        elif isinstance(state, Closing):
            if self._has_ended:
                self._conclude(diagnose(snapshot), snapshot, taken_at)
        elif isinstance(state, (Checking, Confirming, Hung)):
            if not snapshot.ranks:
                state.retries.not_before = now + FIRST_PAUSE_S
            elif request.stacks:
                self._diagnose(state, snapshot, taken_at, now)
            elif isinstance(state, Checking) and may_prove(snapshot):
                state.search.stacks = Backoff(now)
            elif isinstance(state, Checking) and set(snapshot.unanswered) - snapshot.lost_ranks:
                # The odd call may be in a journal that came too late, so read them again.
                state.search.counts, state.retries.not_before = None, now + FIRST_PAUSE_S

    def _diagnose(
        self, state: Checking | Confirming | Hung, snapshot: Snapshot, taken_at: float, now: float
    ) -> None:
        beats, ended, early = snapshot.beats, self._has_ended, taken_at > now
        if ended and isinstance(state, Hung):
            return None
        paused = self._job.worlds.pause.active or any(beat.debugger for beat in beats.values())
        if paused and not ended:
            return self._back_off(state, beats, now)
        kept = self.schedule.reusable_graph
        graph = kept if kept is not None and kept.beats.keys() == beats.keys() else Graph(beats)
        if not snapshot.unanswered and not ended:
            stall, deadline_at, _ = self._find_stall(beats, graph, now)
            snapshot = replace(snapshot, stall=stall)
            self.schedule.deadline_at = self.schedule.deadline_at if early else deadline_at
        verdict = diagnose(snapshot, graph)
        self.log.report_verdict(verdict, snapshot)
        if ended and verdict is None:
            return None  # The end has overtaken this snapshot, so a final one must show it.
        if ended and verdict is not None and (verdict.crashed or self._job.is_finishing):
            return self._conclude(verdict, snapshot, taken_at)
        if verdict is None or verdict.crashed:
            return self._back_off(state, beats, now)
        if not (self._also_in_full or isinstance(state, Hung) or ended):
            self._also_in_full = focus.worth_a_second_look(verdict, snapshot)
            if self._also_in_full:
                return None
        if early and not isinstance(state, Hung):
            if snapshot.stall and graph is kept:
                waiting = AwaitingDeadline(state.search, state.retries, verdict, snapshot)
                self._enter(waiting, "a verdict is ready ahead of its deadline")
            return None
        if self._waits_for_tie(state.retries, verdict, snapshot, now):
            return None
        if not isinstance(state, Hung) and verdict.proven and snapshot.stall is None:
            involved = [*verdict.waiting, *fault_key(verdict)[1]]
            proof = (fault_key(verdict), call_counts(beats, involved))
            repeated = isinstance(state, Confirming) and state.proof == proof
            if not (repeated or self.schedule.one_snapshot_proves(beats, involved, now)):
                state.search.stacks = Backoff(now + _CONFIRM_AFTER_S)
                return self._enter(Confirming(state.search, state.retries, proof), "a first proof")
        return self._open(verdict, snapshot, taken_at, now)

    def _back_off(self, state: Checking | Confirming | Hung, beats: Beats, now: float) -> None:
        """Put off the next snapshot, because this one has shown no hang."""
        state.retries.not_before = now + _NO_VERDICT_PAUSE_S
        state.retries.unexplained.postpone(now)
        if isinstance(state, Hung):
            state.counts = call_counts(beats, state.incident.ranks)
            return
        if state.search.stacks is not None:
            state.search.stacks.postpone(now)
        self._enter(Checking(state.search, state.retries), "the proof did not hold")

    def _waits_for_tie(
        self, retries: Retries, verdict: Verdict, snapshot: Snapshot, now: float
    ) -> bool:
        """Return whether to hold back a tie, which the call of a late rank could still break."""
        if verdict.is_tie and any(
            is_unread(state) and state.process.state in ("running", "sleeping")
            for state in snapshot.ranks.values()
        ):
            retries.tie_since = now if retries.tie_since is None else retries.tie_since
            if now - retries.tie_since < _TIE_WAIT_S:
                return True
        retries.tie_since = None
        return False

    def _open(self, verdict: Verdict, snapshot: Snapshot, taken_at: float, now: float) -> None:
        """Open an incident for the verdict or update the open one, and act if the policy allows."""
        beats, state = snapshot.beats, self.state
        if isinstance(state, Hung):
            incident, retries = state.incident, state.retries
            if not incident.is_collapsing(beats):
                incident.update(verdict, snapshot, taken_at)
        else:
            earlier, retries = self.world.audit.take_incident(verdict), Retries()
            incident = self._job.incidents.report(earlier, verdict, snapshot, taken_at)
        retries.not_before = now + FIRST_PAUSE_S
        cause = "the proof holds" if verdict.proven else "a deadline has passed or a node is lost"
        hung = Hung(incident, call_counts(beats, incident.ranks), retries)
        self._enter(hung, f"{verdict.kind}: {cause}")
        if self._may_act(incident, beats, snapshot.stall, now):
            self._job.act(incident, self.world)

    def _conclude(self, verdict: Verdict | None, snapshot: Snapshot, taken_at: float) -> None:
        endings.report_end(self._job, self.world, verdict, snapshot, taken_at)
        self._enter(Done(self.incident), "the last snapshot has been examined")
