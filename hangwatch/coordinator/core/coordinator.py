"""The entry to the core: takes events, moves the job between its states, and returns effects."""

from hangwatch.coordinator.core import heartbeats
from hangwatch.coordinator.core.actor_monitor import ActorMonitor
from hangwatch.coordinator.core.effects import (
    Effect,
    Exit,
    Kill,
    Listen,
    MarkRegistered,
    Send,
    Warn,
)
from hangwatch.coordinator.core.events import (
    Event,
    HandshakeRefused,
    IncidentSaved,
    ListenFailed,
    OwnerExited,
    Peer,
    Received,
    Tick,
    TickMeasured,
)
from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.ledger import Ledger
from hangwatch.coordinator.core.monitor import WorldMonitor
from hangwatch.coordinator.core.nodes import Node
from hangwatch.coordinator.core.queries import QueryHandler
from hangwatch.coordinator.core.rendezvous import RendezvousMonitor
from hangwatch.coordinator.core.requests import PendingRequests
from hangwatch.coordinator.core.states import (
    REPORT_WAIT_S,
    Active,
    Done,
    Draining,
    Finishing,
    Killing,
    Reporting,
    Standby,
)
from hangwatch.coordinator.core.summary import JobHistory
from hangwatch.coordinator.core.worlds import World
from hangwatch.model.hostlist import MAX_NODES
from hangwatch.model.notices import HandedOver, NodesSilent, TooManyNodes
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.transport import wire

TICK_S = 0.1
_TICK_S_PER_NODE = 0.5 / 2**14
_ORPHANED_S = 10.0
_DRAINING_S = 15.0
_KILLING_S = 7.0


class Coordinator:
    """Makes all decisions about one job. `handle` is its only input and its only output."""

    def __init__(self, plan: JobPlan) -> None:
        self.job = job = Job(plan)
        self.history = JobHistory(job)
        self.ledger = Ledger(job)
        self.monitors: dict[World, WorldMonitor] = {}
        self.actors = ActorMonitor(job)
        self._rendezvous = RendezvousMonitor(job)
        self._requests = PendingRequests(job)
        self._queries = QueryHandler(job, self._requests)
        self._remote: dict[str, Peer] = {}  # the other nodes' relays, until they say goodbye
        self._listening_at: Meeting | None = None
        self._refusing_nodes = False
        self.owner_exited = False
        self._ticked_at = 0.0
        self._backlog = False
        self._backlog_since: float | None = None
        self._checked: list[WorldMonitor] = []  # in the tick that has yet to be measured

    def handle(self, event: Event, now: float) -> list[Effect]:
        """Return what is to be done about an event. `now` is in seconds, and never decreases."""
        job = self.job
        if isinstance(job.state, Done):
            return []
        match event:
            case Received():
                self._receive(event, now)
            case Tick():
                self._tick(now)
            case TickMeasured():
                self._finish_tick(event.cost_s, now)
            case IncidentSaved():
                saved = (event.incident, event.revision)
                if isinstance(state := job.state, Reporting) and saved == state.awaited:
                    self._kill(state.incident, "the report is saved", now)
                job.rank_kills.note_saved(*saved)
            case ListenFailed():
                job.nodes.cannot_listen = True
            case HandshakeRefused():
                job.nodes.note_wrong_key(now)
            case OwnerExited():
                self.owner_exited = True
        effects = job.effects.copy()
        job.effects.clear()
        return effects

    def _receive(self, received: Received, now: float) -> None:
        queries = []
        for peer, message in received.messages:
            if isinstance(message, wire.Keepalive):
                heartbeats.take_keepalive(self.job, peer, message, received.read_at, now)
                if message.node in self.job.nodes.all:
                    self._repeat_kill(self.job.nodes.all[message.node])
            elif isinstance(message, (wire.Hello, wire.Heartbeat, wire.StateReply)):
                self._receive_from_node(peer, message, received.read_at, now)
            elif isinstance(message, wire.Goodbye):
                self._remote.pop(message.node, None)
            elif isinstance(message, wire.Query):
                queries.append((peer, message))
        self._backlog = received.backlog
        for request, snapshot, taken_at in self._requests.completed(received.backlog, now):
            monitor = self.monitors.get(request.world)
            if request.purpose == "query":
                self._queries.take_snapshot(request, snapshot)
            elif monitor is not None and monitor.request is request:
                monitor.request = None
                if request.world.members and not self.job.is_killing:
                    monitor.take_snapshot(request, snapshot, taken_at, now)
        self.job.actors.complete_requests(now)
        # Last, so that an answer comes after the effects that save the incidents which it lists.
        for peer, query in queries:
            self._queries.take_query(peer, query, now)

    def _receive_from_node(
        self,
        peer: Peer,
        message: wire.Hello | wire.Heartbeat | wire.StateReply,
        read_at: float,
        now: float,
    ) -> None:
        job = self.job
        if message.node not in job.nodes.all and not self._admits_node():
            return
        if not peer.local:
            self._remote[message.node] = peer
        if isinstance(message, wire.Hello):
            job.emit(Send(peer, wire.Ack(job.nodes.policy)))
        elif isinstance(message, wire.Heartbeat):
            self._take_heartbeat(peer, message, read_at, now)
        elif message.request_id is None:
            job.worlds.keep_final_states(message.states, now)
            if not message.states and message.node in job.nodes.all:
                job.nodes.all[message.node].unasked_evidence = (message.evidence, now)
        elif message.request_id < 0:
            job.actors.take_reply(message)
        else:
            self._requests.take_reply(message, now)

    def _admits_node(self) -> bool:
        job = self.job
        if job.is_killing or job.is_finishing:
            return False  # The node belongs to the job's next run.
        full = max(len(job.nodes.all), len(self._remote)) >= MAX_NODES
        if full and not self._refusing_nodes:
            self._refusing_nodes = True
            job.emit(Warn(TooManyNodes(MAX_NODES)))
        return not full

    def _take_heartbeat(
        self, peer: Peer, heartbeat: wire.Heartbeat, read_at: float, now: float
    ) -> None:
        job = self.job
        if heartbeat.beats and not job.worlds.all:
            job.emit(MarkRegistered())
        if heartbeat.reports_to_head and not job.is_killing:
            for incident in self._open_hangs():
                incident.note(HandedOver())
            self.monitors.clear()
        node = heartbeats.take_heartbeat(job, peer, heartbeat, read_at, now)
        if node is job.nodes.home:
            self._follow_home(heartbeat)
        job.rank_kills.follow(node)
        if heartbeat.last:
            self._take_last_heartbeat(node, now)
        else:
            self._repeat_kill(node)

    def _follow_home(self, heartbeat: wire.Heartbeat) -> None:
        job = self.job
        if heartbeat.reports_to_head and isinstance(job.state, Active):
            job.enter(Standby(), "the head node's coordinator watches this node")
        elif not heartbeat.reports_to_head and isinstance(job.state, Standby):
            cut = heartbeat.isolation
            job.enter(Active(), f"head node: {cut.reason}" if cut else "this node's relay reports")
        if heartbeat.listen_at is not None and heartbeat.listen_at != self._listening_at:
            self._listening_at, job.nodes.cannot_listen = heartbeat.listen_at, False
            job.emit(Listen(heartbeat.listen_at))

    def _take_last_heartbeat(self, node: Node, now: float) -> None:
        job = self.job
        if node.heartbeat.failed and job.reruns_after_hang and not job.interrupted:
            for incident in self._open_hangs():  # The command has died of the hang.
                job.act(incident)
        if node is not job.nodes.home:
            # A relay that is released leaves at once, so it must have the kill order first.
            if not isinstance(job.state, Reporting):
                self._release(node)
            return
        job.command_ended = True
        if isinstance(job.state, (Standby, Active)):
            job.enter(Draining(now + _DRAINING_S), "this node's command has ended")

    def _release(self, node: Node) -> None:
        if not node.released:
            node.released = True
            self.job.worlds.lose(node.heartbeat.node)
            self.job.emit(Send(node.peer, wire.Release()))
            self.job.log("job", "a node's command has ended", node=node.name)

    def _open_hangs(self) -> list[OpenIncident]:
        found = [self._rendezvous.incident, self.actors.incident]
        found += (monitor.incident for monitor in self.monitors.values())
        return [incident for incident in found if incident is not None]

    def _kill(self, incident: OpenIncident, reason: str, now: float) -> None:
        job = self.job
        killing = Killing(
            incident, job.worlds.furthest_step, bool(job.nodes.remote()), now + _KILLING_S
        )
        job.enter(killing, reason)
        self._order_kill(killing, job.nodes.present())
        for node in job.nodes.remote():
            if node.heartbeat.last:
                self._release(node)

    def _repeat_kill(self, node: Node) -> None:
        """Repeat the order to a node that goes on reporting. It may have been out of touch."""
        if isinstance(self.job.state, Killing):
            self._order_kill(self.job.state, [node])

    def _order_kill(self, killing: Killing, nodes: list[Node]) -> None:
        home, incident = self.job.nodes.home, killing.incident
        peers, leader = [node.peer for node in nodes], home.peer if home else None
        bad_nodes, several = incident.verdict.bad_nodes, killing.several_nodes
        self.job.emit(Kill(incident.id, peers, leader, killing.step, bad_nodes, several))

    def _tick(self, now: float) -> None:
        job = self.job
        job.rank_kills.tick(now)
        if job.is_killing:  # The checks have stopped, but the hang still holds the GPUs.
            self.ledger.tick(now)
        if isinstance(job.state, Reporting):
            if job.state.until is not None and now >= job.state.until:
                self._kill(job.state.incident, "the report is taking too long", now)
        elif not job.is_killing and self._is_tick_due(now):
            self._ticked_at = now
            self._check_job(now)
        if reason := self._reason_to_exit(now):
            self._exit(reason, now)

    def _is_tick_due(self, now: float) -> bool:
        """Return whether to run the periodic checks.

        While messages are waiting, the tables are out of date, so the checks are put off. They are
        not put off for long, or a flood of messages could hide a hang.
        """
        nodes = self.job.nodes
        if self._backlog:
            self._backlog_since = now if self._backlog_since is None else self._backlog_since
            if now - self._backlog_since < nodes.stale_s:
                return False
        self._backlog_since = None
        interval_s = max(TICK_S, _TICK_S_PER_NODE * len(nodes.all))
        return now - self._ticked_at >= interval_s or self.job.command_ended

    def _check_job(self, now: float) -> None:
        job = self.job
        heartbeats.update_send_policy(job)
        silent = job.nodes.silent(now)
        newly_lost = job.nodes.mark_lost(silent, now)
        if lost := [node for node in newly_lost if job.worlds.lose(node.heartbeat.node)]:
            job.emit(Warn(NodesSilent([node.name for node in lost], now - lost[0].heard_at)))
        if isinstance(job.state, Draining) and (reason := self._reason_to_finish(job.state, now)):
            job.enter(Finishing(), reason)
        if notice := job.worlds.pause.update(now):
            job.emit(Warn(notice))
        self._rendezvous.tick(now)
        self.actors.tick(self.monitors.values(), now)
        self.history.tick(now)
        self.ledger.tick(now)
        for world in self.monitors.keys() - set(job.worlds.all):
            del self.monitors[world]
            job.incidents.note_end(world.numbers.values())
        unheard = job.worlds.living_on(node.heartbeat.node for node in silent)
        for world in list(job.worlds.all):
            if world not in self.monitors:
                self.monitors[world] = WorldMonitor(job, world)
            if not job.is_killing and self.monitors[world].request is None:
                self._check_world(self.monitors[world], world not in unheard, now)

    def _check_world(self, monitor: WorldMonitor, all_answer: bool, now: float) -> None:
        job, world = self.job, monitor.world
        world.trends.stride = job.nodes.policy.stride
        if world.joined:
            job.worlds.number(world)
        if isinstance(monitor.state, Done):
            for node, ids in world.by_node().items():
                job.emit(Send(job.nodes.all[node].peer, wire.ForgetRanks(ids)))
            job.worlds.retire(world)
        elif all_answer or job.is_finishing or monitor.interrupted:
            monitor.check(now)
            self._checked.append(monitor)
        else:
            monitor.log.report_unchecked(now)

    def _finish_tick(self, cost_s: float, now: float) -> None:
        """Share the tick's cost among the worlds that it checked, and start what must wait."""
        if isinstance(self.job.state, Reporting) and self.job.state.until is None:
            self.job.state.until = now + REPORT_WAIT_S
        checked, self._checked = self._checked, []
        measured = [one for one in checked if one.schedule.checked_at == self._ticked_at]
        ranks = sum(monitor.world.size for monitor in measured)
        for monitor in measured:
            monitor.schedule.cost_s = cost_s * monitor.world.size / ranks
        for monitor in checked:
            if monitor.request is not None:
                monitor.choose_focus(monitor.request, now)
                self._requests.send(monitor.request, now)

    def _reason_to_finish(self, draining: Draining, now: float) -> str | None:
        job = self.job
        running = any(
            not (beat.dead or beat.is_ray_worker or (beat.left and not beat.failed))
            for node in job.nodes.remote()
            if now - node.heard_at < job.nodes.stale_s
            for beat in node.heartbeat.beats
        )
        if not running:
            return "no rank runs on another node"
        if job.interrupted or (self._open_hangs() and job.settings.on_hang == "report"):
            return "the end of the job is explained already"
        return "ranks on other nodes have not ended in time" if now >= draining.until else None

    def _reason_to_exit(self, now: float) -> str | None:
        job, state = self.job, self.job.state
        if isinstance(state, Reporting):
            return None
        silent_s = now - (job.nodes.home.heard_at if job.nodes.home else 0.0)
        if self.owner_exited and silent_s > _ORPHANED_S:
            return "the owner and this node's relay are gone"
        if isinstance(state, Killing) and job.command_ended:
            others = now < state.until and any(not node.lost for node in job.nodes.remote())
            return None if others else "the job has been killed"
        closed = job.is_finishing and not job.worlds.all and self.actors.is_done
        return "every world is closed" if closed else None

    def _exit(self, reason: str, now: float) -> None:
        job, nodes = self.job, self.job.nodes
        job.enter(Done(), reason)
        summary = self.history.closing_summary() if job.in_charge else None
        silent = {name for name, node in nodes.all.items() if now - node.heard_at > nodes.stale_s}
        job.emit(Exit(summary, self._remote, silent, nodes.home.peer if nodes.home else None))
