"""The coordinator's loop: the messages, the questions under way, the action, and its own end."""

import gc
import os
import time
from functools import partial

from hangwatch.coordinator import rhythm
from hangwatch.coordinator.core.heartbeats import Hearing
from hangwatch.coordinator.core.incidents import Case
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.monitor import Watch
from hangwatch.coordinator.core.nodes import Node
from hangwatch.coordinator.core.queries import Visitors
from hangwatch.coordinator.core.rendezvous import Muster
from hangwatch.coordinator.core.requests import Questions
from hangwatch.coordinator.core.summary import Summary
from hangwatch.coordinator.core.worlds import World
from hangwatch.coordinator.exporter import Exporter
from hangwatch.coordinator.output import Output
from hangwatch.coordinator.sockets import Route, Sockets
from hangwatch.model import Snapshot
from hangwatch.model.hostlist import MAX_NODES
from hangwatch.model.plan import Meeting
from hangwatch.runtime import words
from hangwatch.runtime.clock import WatchClock
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir, mark, run_helper
from hangwatch.transport import wire

TICK_S = 0.1
_TICK_S_A_NODE = 0.5 / 2**14
_MANY_NODES, _NAP_S = 256, 0.004  # Their messages cost less when taken several at a time.
_ORPHANED_S = 10.0
_REPORT_WAIT_S = 5.0
# Once the head node's command has ended: for ranks that run on elsewhere, and for a kill there.
_LINGER_S = 15.0
_KILLING_S = 7.0
_BYE_S = 1.0


class Server:
    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._plan = run_dir.read_plan()
        self._clock = WatchClock()
        self._sockets = sockets = Sockets(run_dir)
        output = Output(self._plan, self._echo, lambda: self._summary.record())
        self._job = job = Job(self._plan, output, self._strike)
        self._hearing = Hearing(job, sockets)
        self._muster = Muster(job)
        self._summary: Summary = Summary(job)
        self._watches: dict[World, Watch] = {}
        self._questions = Questions(job, sockets)
        self._visitors = Visitors(job, self._questions, self._summary, self._watches)
        self._exporter = Exporter(job, run_dir)
        self._guests: dict[str, Route] = {}  # the other nodes, until they have said goodbye
        self._refusals: set[str] = set()
        self._behind_since: float | None = None
        self._hosting: Meeting | None = None
        self._home_ended_at: float | None = None
        self._kill: tuple[wire.KillOrder, float] | None = None

    def run(self) -> None:
        job, sockets, now, ticked_at = self._job, self._sockets, 0.0, 0.0
        while not self._finished(now):
            if len(job.nodes.all) > _MANY_NODES and not sockets.behind:
                time.sleep(_NAP_S)
            messages = sockets.receive(0.01 if job.ending else TICK_S)
            now = self._now()
            for route, message in messages:
                self._receive(route, message, now)
            self._questions.settle(now, sockets.behind)
            if self._is_tick_due(now - ticked_at, now):
                ticked_at = now
                self._tick(now)
        if job.in_charge:
            self._summary.close()
        job.output.close(_REPORT_WAIT_S)
        self._dismiss_the_others()
        if job.nodes.home is not None:
            sockets.send(job.nodes.home.route, wire.Release())
        sockets.close()

    def _now(self) -> float:
        home = self._job.nodes.home
        return self._clock.now(paused=home is not None and home.heartbeat.paused)

    def _is_tick_due(self, since_s: float, now: float) -> bool:
        """While messages wait, what is known is old. But a flood must not stop the ticks."""
        nodes = self._job.nodes
        if self._sockets.behind and self._behind_since is None:
            self._behind_since = now
        if self._sockets.behind and now - (self._behind_since or 0.0) < nodes.stale_s:
            return False
        self._behind_since = None
        tick_s = max(TICK_S, _TICK_S_A_NODE * len(nodes.all))
        return since_s >= tick_s or self._home_ended_at is not None

    def _dismiss_the_others(self) -> None:
        """A node that misses this would take the head for lost."""
        for route in self._guests.values():
            self._sockets.send(route, wire.Release())
        now, nodes = self._clock.now(), self._job.nodes
        silent = {name for name, node in nodes.all.items() if now - node.heard_at > nodes.stale_s}
        while self._guests.keys() - silent and self._clock.now() - now < _BYE_S:
            for _, message in self._sockets.receive(0.02):
                if isinstance(message, wire.Goodbye):
                    self._guests.pop(message.node, None)

    def _finished(self, now: float) -> bool:
        nodes = self._job.nodes
        silent_s = now - (nodes.home.heard_at if nodes.home else 0.0)
        if silent_s > _ORPHANED_S and os.getppid() != self._plan.owner:
            return True
        if self._kill is None:
            return self._job.ending and not self._job.worlds.all
        killing = any(not node.lost for node in nodes.others())
        return self._home_ended_at is not None and not (killing and now < self._kill[1])

    def _receive(self, route: Route, message: wire.Message, now: float) -> None:
        if isinstance(message, wire.Keepalive):
            self._hearing.pulse(route, message, now)
            if self._kill is not None and message.node in self._job.nodes.all:
                self._send_kill(self._job.nodes.all[message.node], self._kill[0])
        elif isinstance(message, (wire.Hello, wire.Heartbeat, wire.StateReply)):
            self._receive_from_node(route, message, now)
        elif isinstance(message, wire.Goodbye):
            self._guests.pop(message.node, None)
        elif isinstance(message, wire.Query):
            self._visitors.receive(message, partial(self._sockets.send, route), now)

    def _receive_from_node(
        self, route: Route, message: wire.Hello | wire.Heartbeat | wire.StateReply, now: float
    ) -> None:
        job = self._job
        if message.node not in job.nodes.all:
            if self._kill or job.ending:
                return  # It is of the next run.
            if max(len(job.nodes.all), len(self._guests)) >= MAX_NODES:
                self._sockets.refused.add(f"the job has over {MAX_NODES} nodes")
                return
        if route.socket is not self._sockets.local:
            self._guests[message.node] = route
        if isinstance(message, wire.Hello):
            self._sockets.send(route, wire.Ack(job.nodes.rhythm))
        elif isinstance(message, wire.Heartbeat):
            self._hear(route, message, now)
        elif message.request_id is None:
            job.worlds.keep_testaments(message.states, now)
        else:
            self._questions.hear(message, now)

    def _hear(self, route: Route, heartbeat: wire.Heartbeat, now: float) -> None:
        if heartbeat.beats and not self._job.worlds.all:
            mark(self._run_dir.registered)
        if heartbeat.reports_to_head:
            for case in self._cases():
                case.hand_over()
            self._watches.clear()
        node = self._hearing.heartbeat(route, heartbeat, now)
        if node is self._job.nodes.home and heartbeat.listen_at not in (None, self._hosting):
            self._listen(heartbeat.listen_at)
        if heartbeat.last:
            self._see_off(node, now)
        elif self._kill is not None:
            self._send_kill(node, self._kill[0])  # It may have been out of touch.

    def _listen(self, meeting: Meeting | None) -> None:
        self._hosting, self._job.nodes.deaf = meeting, False
        try:
            if meeting is not None:
                self._sockets.listen(meeting)
        except (HangwatchError, OSError) as error:
            self._job.nodes.deaf = True
            self._job.output.say(f"this node watches only itself: {error}")

    def _see_off(self, node: Node, now: float) -> None:
        job = self._job
        if node.heartbeat.failed and job.reruns_a_hang and not job.interrupted:
            for case in self._cases():  # It has died of the hang.
                self._strike(case)
        if node is job.nodes.home:
            self._home_ended_at = now if self._home_ended_at is None else self._home_ended_at
        elif not node.dismissed:
            node.dismissed = True
            job.worlds.lose(node.heartbeat.node)
            self._sockets.send(node.route, wire.Release())

    def _cases(self) -> list[Case]:
        cases = (self._muster.case, *(watch.case for watch in self._watches.values()))
        return [case for case in cases if case is not None]

    def _tick(self, now: float) -> None:
        job = self._job
        if self._kill is not None:
            return
        if self._sockets.any_refused():
            job.nodes.note_refusal(now)
        for why in sorted(self._sockets.refused - self._refusals):
            self._refusals.add(why)
            job.output.say(f"messages are being refused: {why}")
        job.nodes.rhythm = rhythm.of_job(job.worlds.all, job.settings)
        silent = job.nodes.silent(now)
        newly_lost = job.nodes.newly_lost(silent, now)
        if lost := [node for node in newly_lost if job.worlds.lose(node.heartbeat.node)]:
            which = words.nodes((node.name for node in lost), "has", "have")
            job.output.say(f"{which} not answered for {words.duration(now - lost[0].heard_at)}")
        job.ending = job.ending or self._may_end(now)
        self._muster.tick(now)
        self._summary.tick(now)
        self._exporter.tick(now)
        for world in self._watches.keys() - set(job.worlds.all):
            del self._watches[world]
            job.output.note_end(world.numbers.values())
        unheard = job.worlds.living_on(node.heartbeat.node for node in silent)
        for world in list(job.worlds.all):
            watch = self._watches.get(world) or self._watches.setdefault(world, Watch(job, world))
            if self._kill is None and not watch.asking:
                self._tend(world, watch, world not in unheard, now)

    def _may_end(self, now: float) -> bool:
        job = self._job
        if self._home_ended_at is None:
            return False
        waited_s = now - self._home_ended_at
        running = any(
            not (beat.dead or (beat.left and not beat.failed))
            for node in job.nodes.others()
            if now - node.heard_at < job.nodes.stale_s
            for beat in node.heartbeat.beats
        )
        said = job.interrupted or (self._cases() and job.settings.on_hang == "report")
        return not running or bool(said) or waited_s >= _LINGER_S

    def _tend(self, world: World, watch: Watch, heard: bool, now: float) -> None:
        """`heard`: every node that has a live rank of the world's answers."""
        job = self._job
        world.trends.stride = job.nodes.rhythm.stride
        if world.joined:
            job.worlds.number(world)
        if watch.finished:
            for node, ids in world.by_node().items():
                self._sockets.send(job.nodes.all[node].route, wire.ForgetRanks(ids))
            job.worlds.retire(world)
        elif (job.ending or watch.interrupted or heard) and (want := watch.wants(now)):
            watch.asking = True
            answered = partial(self._examine, world, watch, want.stacks)
            self._questions.ask(world, want, self._now(), answered)  # The look may have been long.

    def _examine(
        self, world: World, watch: Watch, stacks: bool, snapshot: Snapshot, at: float, now: float
    ) -> None:
        watch.asking = False
        if world.members and self._watches.get(world) is watch and self._kill is None:
            watch.examine(snapshot, stacks, at, now)

    def _echo(self, line: str) -> None:
        for node in self._job.nodes.others():
            if node.heartbeat.own_log:
                self._sockets.send(node.route, wire.PrintLine(line))

    def _strike(self, case: Case) -> None:
        action, incident = self._plan.settings.on_hang, case.incident
        if case.struck or incident is None or self._kill is not None:
            return
        case.struck = True
        if action == "report":
            case.note("--on-hang kill would have ended the job now")
            return
        case.note(f"ending the job (--on-hang {action})")
        self._job.output.flush(_REPORT_WAIT_S)
        reason = incident.headline
        if case.filing.path:
            elsewhere = f" on {self._plan.node}" if self._job.nodes.others() else ""
            reason += f"; see {case.filing.path}{elsewhere}"
        kill = wire.KillOrder(reason, self._job.worlds.furthest_step, incident.bad_nodes)
        self._kill = (kill, self._clock.now() + _KILLING_S)
        for node in self._job.nodes.present():
            self._send_kill(node, kill)

    def _send_kill(self, node: Node, kill: wire.KillOrder) -> None:
        leads = node is self._job.nodes.home
        self._sockets.send(
            node.route, wire.KillOrder(kill.reason, kill.step, kill.bad_nodes, leads)
        )


def main() -> None:
    # A large job's state is millions of objects with no cycles, and a collection visits them all.
    gc.set_threshold(200_000, 20, 1000)
    run_helper("coordinator", lambda run_dir: Server(run_dir).run())
