"""Watches one world: decides when to take a snapshot, and what to do with its verdict."""

import math
import time
from collections.abc import Iterable

from msgspec.structs import replace

from hangwatch.agent.layout import RING_RECORDS
from hangwatch.coordinator import policy
from hangwatch.coordinator.core import deadlines, focus
from hangwatch.coordinator.core.incidents import Case, gist
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.requests import Want
from hangwatch.coordinator.core.schedule import Looks
from hangwatch.coordinator.core.snapshots import lost_nodes
from hangwatch.coordinator.core.warnings import Cautions
from hangwatch.coordinator.core.worlds import World
from hangwatch.coordinator.status import Outlook
from hangwatch.diagnosis import diagnose, early_exit, may_prove
from hangwatch.diagnosis.endings import was_told_to_stop
from hangwatch.diagnosis.reading import is_unread
from hangwatch.diagnosis.twins import TIE
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Lost, RankHeartbeat, Snapshot, Stall, Verdict

QUIET_S = 0.6
_FEW_CALLS, _ALL_CALLS = 512, 2**16
_CONFIRM_AFTER_S = 0.25
_UNREAD_S = 5.0
_RETRY_S = 1.0
_LONGEST_RETRY_S = 60.0
_SETTLE_S = 1.0  # a victim that prints its traceback seems to progress, for a moment


class Watch:
    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        self._world = world
        self.finished = False
        self.case: Case | None = None
        self._not_before = 0.0
        self._examined: object = None  # the counts at the last look for a proof
        self._lead: tuple[float, float] | None = None  # when to take stacks, and the next pause
        self._unconfirmed: object = None
        self._moved_at: float | None = None
        self._cautions = Cautions(job, world)
        self._unexplained = (0.0, _RETRY_S)  # when to look again at a stall, and the next pause
        self._auditing = False
        self._unread_since = 0.0
        self._stood = False  # where the ranks stood has been written down
        self._looks = Looks(world, job.nodes)
        self._ahead = False  # the snapshot is sent for before the deadline
        self._closing = False  # the world had ended when the snapshot was sent for
        self.asking = False

    @property
    def outlook(self) -> Outlook:
        hung_at = None if self._looks.hung_at == math.inf else self._looks.hung_at
        return Outlook(self._looks.graph, hung_at, self.case.incident if self.case else None)

    def wants(self, now: float) -> Want | None:
        """The snapshot to take now, if any."""
        world, looks, began = self._world, self._looks, time.thread_time()
        looked_at, self._ahead = looks.at, False
        stacks = self._wants_stacks(now)
        if looks.at != looked_at:
            looks.cost_s = time.thread_time() - began
        if stacks is None:
            return None
        shared = min(RING_RECORDS, _ALL_CALLS // world.size)
        # A look for a proof needs only the last calls.
        want = Want(stacks, max(_FEW_CALLS, shared if stacks or self._auditing else 0))
        # Well past the deadline, since fresher ages may put that off a little.
        want.due_at = self._looks.hung_at + self._looks.lead_s if self._ahead else None
        if trend := world.trends.wanted:
            want.periods = trend.periods
        if looks.large:
            graph = looks.kept_graph or Graph(world.beats(now))
            want.focus = focus.choose(
                graph.beats, graph, trend.lag.ranks if trend and trend.lag else []
            )
        return want

    def _wants_stacks(self, now: float) -> bool | None:
        """Whether to take a snapshot now: True with stacks, False of journals alone, None not."""
        world = self._world
        closing = self._closing = world.over or self._job.ending
        due = self.case is None and world.audit.due(now, closing)
        self._auditing = due and (closing or not self._looks.are_needed(now))
        if self._auditing:
            return False
        if self.case is None and world.trends.due(now, closing):
            return False
        due = self._looks.is_due(now, self.case is not None, self._lead is not None)
        if not (closing or self._cancelled() or due):
            return None
        beats = world.beats(now)
        self._looks.begin(now)
        self._cautions.check(beats, now)
        if self._cancelled() and not (world.over and not any(b.failed for b in beats.values())):
            return True
        if closing:
            return self._close(beats, now)
        if not world.alive or not beats:
            return None
        graph = self._looks.graph = self._looks.graph or Graph(beats)
        stall = self._stall(beats, graph, now)
        if self._looks.prepared is not None:
            if stall is not None:
                self._confirm(*self._looks.prepared, stall, now)
            if self.case is not None or (
                stall is None and self._looks.hung_at - now <= self._looks.lead_s
            ):
                return None
            self._looks.prepared = None
        if self.case is not None:
            return self._follow(self.case, beats, stall, now)
        if now < self._not_before:
            return None
        if stall is not None or any(n.coincides and n.beats for n in self._lost(beats, now)):
            return True if now >= self._unexplained[0] else None
        if self._looks.is_imminent(beats, now):
            self._ahead = True
            return True
        self._unexplained = (0.0, _RETRY_S)
        self._cautions.check_waits(beats, graph)
        quiet = self._looks.quiet_ranks(beats)
        if not quiet or self.interrupted or world.size == 1:
            return None
        if self._job.nodes.rhythm.heartbeat_s > 1 and not focus.may_prove(graph):
            return None
        if (counts := _counts(beats, quiet)) != self._examined:
            self._examined, self._lead, self._unconfirmed = counts, None, None
            return False
        return True if self._lead is not None and now >= self._lead[0] else None

    def _confirm(self, verdict: Verdict, snapshot: Snapshot, stall: Stall, now: float) -> None:
        """The verdict was worked out ahead of its deadline, and no count has changed since."""
        if {suspect.rank for suspect in verdict.suspects} <= set(stall.ranks):
            snapshot, self._looks.prepared = replace(snapshot, stall=stall), None
            self._open(verdict, snapshot, now, now)

    @property
    def interrupted(self) -> bool:
        return self._job.interrupted or self._world.interrupted

    def _cancelled(self) -> bool:
        return self._job.plan.scheduler.stops_by_signal and self.interrupted and not self._stood

    def _lost(self, beats: dict[int, RankHeartbeat], now: float) -> list[Lost]:
        return lost_nodes(self._job, self._world, self._world.lost_members(), beats, now)

    def _close(self, beats: dict[int, RankHeartbeat], now: float) -> bool | None:
        case, job = self.case, self._job
        crashed = any(beat.failed for beat in beats.values())
        recovers = any(beat.recovers for beat in beats.values())
        if case is not None and beats and case.has_moved(beats, now) and not self.interrupted:
            case.resolve(now)
        elif case is not None and crashed and job.reruns_a_hang and not recovers:
            if not self.interrupted:
                job.strike(case)  # It has died of the hang.
        elif case is not None:
            case.note("the job ended with the hang unresolved")
        # A script on its own that raises has said all there is to say.
        alone = self._world.size == 1 and all(beat.left for beat in beats.values())
        short = (
            any(beat.short for beat in beats.values()) or len({b.step for b in beats.values()}) > 1
        )
        if case is None and (not alone if crashed else short) and not self.interrupted:
            return True
        self.finished = True
        return None

    def _stall(self, beats: dict[int, RankHeartbeat], graph: Graph, now: float) -> Stall | None:
        world, worlds = self._world, self._job.worlds
        self._looks.hung_at = math.inf
        if now < world.healing_until:
            return None
        others = [other for other in worlds.all if other is not world and other.alive]
        world.beside_others |= any(other.joined or other.stepped for other in others)
        if any(other.key == world.key and other.joined for other in others) and not any(
            beat.epoch for beat in beats.values()
        ):
            return None  # Its missing ranks are still busy with the previous script.
        initialised = any(beat.epoch for beat in beats.values())
        # A server, or a helper such as tensorboard, may idle for as long as it likes.
        live = [beat for beat in beats.values() if not beat.dead]
        helper = not world.joined and (world.beside_others or all(beat.aside for beat in live))
        server = initialised and bool(worlds.stepped_keys - {world.key})
        pending = any(beat.communicating for beat in live)
        idle_is_fine = (helper or server) and not (world.stepped or pending)
        stall, left_s = deadlines.assess(beats, graph, self._job.settings, world.pace, idle_is_fine)
        self._looks.hung_at = now + left_s
        return stall

    def _follow(
        self, case: Case, beats: dict[int, RankHeartbeat], stall: Stall | None, now: float
    ) -> bool | None:
        # A node that is back has been cleared, even if the others go on waiting for its work.
        back = case.kind == "node_lost" and not self._lost(beats, now)
        cleared = back and now >= self._world.healing_until
        if stall is None and (cleared or case.has_moved(beats, now)):
            self._moved_at = now if self._moved_at is None else self._moved_at
            if now - self._moved_at >= _SETTLE_S:
                case.resolve(now)
                self.case = self._moved_at = None
            return None
        self._moved_at = None
        if now < self._not_before:
            return None
        if cleared or (not case.struck and self._may_strike(case, beats, stall, now)):
            return True if now >= self._unexplained[0] else None
        if case.collapsing(beats) or (stall is not None and stall.looping):
            return None
        changed = _counts(beats, case.ranks) != self._examined and case.quiet_s(beats) >= QUIET_S
        return True if changed else None

    def _may_strike(
        self, case: Case, beats: dict[int, RankHeartbeat], stall: Stall | None, now: float
    ) -> bool:
        proven = case.incident is not None and case.incident.proven
        if lost := self._lost(beats, now):
            # Otherwise it may be hangwatch's link alone, and the ranks there may be at work.
            down = case.kind == "node_lost" and any(node.coincides for node in lost)
            stall = stall if down else None
        recovers = any(beat.recovers for beat in beats.values())
        return policy.may_strike(proven, case.quiet_s(beats), stall, recovers)

    def examine(self, snapshot: Snapshot, with_stacks: bool, taken_at: float, now: float) -> None:
        closing = self._world.over or self._job.ending
        if self._world.trends.wanted is not None:
            self._world.trends.examine(snapshot, self._job.output, now)
            return
        if self._auditing:
            self._world.audit.examine(snapshot, self._job.output, now, self._closing)
            return
        if with_stacks and self._cancelled():
            self._stand(snapshot)
            return
        if not snapshot.ranks:
            self._not_before, self.finished = now + _RETRY_S, closing
            return
        if not with_stacks:
            self._lead = (now, _RETRY_S) if may_prove(snapshot) else None
            return
        beats = snapshot.beats
        if self.case is not None and closing:
            return
        kept = self._looks.kept_graph
        graph = kept if kept is not None and kept.beats.keys() == beats.keys() else Graph(beats)
        if not snapshot.unanswered and not closing:
            hung_at = self._looks.hung_at
            snapshot = replace(snapshot, stall=self._stall(beats, graph, now))
            self._looks.hung_at = hung_at if taken_at > now else self._looks.hung_at
        verdict = diagnose(snapshot, graph)
        if closing and verdict is None and not self._closing:
            return  # The end has overtaken this snapshot, so another must show it.
        if closing and (verdict is None or verdict.crashed or self._job.ending):
            self.finished = True
            self._conclude(verdict, snapshot, taken_at)
            return
        case = self.case
        if verdict is None or verdict.crashed:
            self._back_off(now, _counts(beats, case.ranks) if case else self._examined)
            return
        if taken_at > now:
            self._looks.prepared = (verdict, snapshot) if snapshot.stall and graph is kept else None
            return
        if _may_learn_more(verdict, snapshot):
            self._unread_since = self._unread_since or now
            if now - self._unread_since < _UNREAD_S:
                return
        self._unread_since = 0.0
        if case is None and verdict.proven and snapshot.stall is None:
            involved = [*verdict.waiting, *gist(verdict)[1]]
            sighting = (gist(verdict), _counts(beats, involved))
            # A proof must hold in two snapshots.
            if sighting != self._unconfirmed and not self._looks.have_settled(beats, involved, now):
                self._unconfirmed, self._lead = sighting, (now + _CONFIRM_AFTER_S, _RETRY_S)
                return
        self._open(verdict, snapshot, taken_at, now)

    def _open(self, verdict: Verdict, snapshot: Snapshot, taken_at: float, now: float) -> None:
        beats = snapshot.beats
        case = self.case = self.case or self._new_case(verdict)
        if case.incident is None or case.incident.advisory or not case.collapsing(beats):
            case.record(verdict, snapshot, taken_at)
        self._examined, self._not_before = _counts(beats, case.ranks), now + _RETRY_S
        if self._may_strike(case, beats, snapshot.stall, now):
            self._job.strike(case)

    def _stand(self, snapshot: Snapshot) -> None:
        self._stood = True
        self._job.output.file_standing(snapshot)

    def _conclude(self, verdict: Verdict | None, snapshot: Snapshot, taken_at: float) -> None:
        """Slurm and an elastic launcher stop the ranks one by one, and the last ones then fail."""
        stopped = {r for r, s in snapshot.ranks.items() if s.ending and was_told_to_stop(s.ending)}
        blamed = {suspect.rank for suspect in verdict.suspects} if verdict else set()
        exited = verdict is not None and verdict.kind == "rank_exited" and blamed <= stopped
        if stopped and (verdict is None or exited):
            if self._job.plan.scheduler.stops_by_signal and len(stopped) > len(snapshot.ranks) / 2:
                self._stand(snapshot)
                return
            if any(beat.recovers for beat in snapshot.beats.values()):
                return
        if verdict is not None:
            verdict.crashed = True
        elif not self._job.failed:
            verdict = early_exit(snapshot)
        if verdict is not None:
            self._new_case(verdict).record(verdict, snapshot, taken_at)

    def _new_case(self, verdict: Verdict) -> Case:
        return self._world.audit.case_of(verdict) or Case(self._job.output)

    def _back_off(self, now: float, examined: object) -> None:
        pause_s = self._lead[1] if self._lead else math.inf
        self._lead = (now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)) if self._lead else None
        self._examined, self._unconfirmed, self._not_before = examined, None, now + 0.5
        # Ranks that wait for others out of sight must not be asked for their stacks without end.
        pause_s = self._unexplained[1]
        self._unexplained = (now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S))


def _may_learn_more(verdict: Verdict, snapshot: Snapshot) -> bool:
    """On a busy node an agent answers late, and its rank's call may break the tie."""
    return TIE in verdict.unknown and any(
        is_unread(state) and state.process.state in ("running", "sleeping")
        for state in snapshot.ranks.values()
    )


def _counts(beats: dict[int, RankHeartbeat], ranks: Iterable[int]) -> object:
    """The state that a verdict rests on: how far these ranks have called, and who has ended."""
    calls = {r: [count.issued for count in beats[r].counts] for r in ranks if r in beats}
    return calls, {rank for rank, beat in beats.items() if beat.dead or beat.left}
