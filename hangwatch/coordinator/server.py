"""Connects the core to the world: reads the sockets and the clock, and performs its effects."""

import gc
import logging
import os
import time
from collections import deque

from msgspec.structs import replace

from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.coordinator import TICK_S, Coordinator
from hangwatch.coordinator.core.events import (
    Event,
    HandshakeRefused,
    IncidentSaved,
    ListenFailed,
    OwnerExited,
    Received,
    Tick,
    TickMeasured,
)
from hangwatch.coordinator.core.states import REPORT_WAIT_S, Reporting
from hangwatch.coordinator.exporter import MetricsExporter
from hangwatch.coordinator.history import HistoryKeeper
from hangwatch.coordinator.output import OutputThread
from hangwatch.coordinator.recording import EventRecorder, describe
from hangwatch.coordinator.sockets import Sockets
from hangwatch.coordinator.status import StatusReader
from hangwatch.coordinator.store import IncidentStore
from hangwatch.diagnosis import merged_stacks
from hangwatch.report import notices
from hangwatch.report.wording.stacks import describe_dump
from hangwatch.runtime.clock import WatchClock, timestamp
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir, mark, run_helper
from hangwatch.transport import wire

log = logging.getLogger(__name__)

_HURRIED_S = 0.01
_LONG_ROUND_S = 0.05
_MANY_NODES, _NAP_S = 256, 0.004  # Their messages cost less when read several at a time.
_GOODBYE_S = 1.0


class Server:
    """The coordinator's process. It decides nothing itself."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._plan = plan = run_dir.read_plan()
        self._clock = WatchClock()
        self.core = core = Coordinator(plan)
        self.sockets = Sockets(run_dir)
        self.output = OutputThread()
        self._store = IncidentStore(
            plan, self.output, self._echo, core.history.record, self._tell_pods
        )
        self._status = StatusReader(core, self._store)
        self._keeper = HistoryKeeper(core, run_dir, self._store, self.output.say)
        self._exporter = MetricsExporter(core.job, run_dir, self.output.say)
        self._recorder = EventRecorder(plan) if plan.settings.debug else None
        self._later: deque[Event] = deque()  # the outcomes of effects, also from the output thread
        self._refusals: set[str] = set()
        self._running = True

    def run(self) -> None:
        try:
            self._loop()
        finally:  # After an exception, the recording must include the event that caused it.
            self._stop_recording()
        self.sockets.close()
        self._keeper.close()
        if not self._store.writer.flush(_HURRIED_S):
            # A thread that hangs on a mount may outlast the process, and keep its stderr open.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def _loop(self) -> None:
        job, sockets, orphaned = self.core.job, self.sockets, False
        while self._running:
            if len(job.nodes.all) > _MANY_NODES and not sockets.backlog:
                time.sleep(_NAP_S)
            hurried = job.is_finishing or isinstance(job.state, Reporting)
            messages = sockets.receive(_HURRIED_S if hurried else TICK_S)
            now, round_began_s = self._now(), time.thread_time()
            self.dispatch(Received(messages, sockets.read_at, sockets.backlog), now)
            if not orphaned and (orphaned := os.getppid() != self._plan.owner):
                self._later.append(OwnerExited())
            self._note_refusals()
            while self._later:
                self.dispatch(self._later.popleft(), now)
            began_s = time.thread_time()
            self.dispatch(Tick(), now)
            ended_s = time.thread_time()
            # The clock tells a starved process from a suspended one by consecutive long gaps, so
            # it is only read twice in a round that has done much work.
            now = self._now() if ended_s - round_began_s > _LONG_ROUND_S else now
            self.dispatch(TickMeasured(ended_s - began_s), now)
            self._exporter.tick(now)
            self._keeper.tick(now)
            if job.nodes.home is not None and job.nodes.home.heartbeat.reports_to_head:
                self._stop_recording()  # or thousands of idle nodes would fill the shared disk

    def _stop_recording(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close()

    def _now(self) -> float:
        return self._clock.now(paused=self.core.job.paused)

    def _note_refusals(self) -> None:
        if self.sockets.any_handshake_refused():
            self._later.append(HandshakeRefused())
        for cause in sorted(self.sockets.refused - self._refusals):
            self._refusals.add(cause)
            self.output.say(notices.refusal_line(cause))

    def dispatch(self, event: Event, now: float) -> None:
        """Give one event to the core, and perform the effects that it returns."""
        if self._recorder is not None:
            self._recorder.add(event, now)
        for effect in self.core.handle(event, now):
            self._perform(effect, now)

    def _perform(self, effect: effects.Effect, now: float) -> None:
        match effect:
            case effects.Send():
                self.sockets.send(effect.peer, effect.message)
            case effects.Transition() | effects.Observation():
                if self._plan.settings.debug:
                    log.info("%s", describe(effect))
            case effects.Listen():
                self._listen(effect)
            case effects.MarkRegistered():
                mark(self._run_dir.registered)
            case effects.SaveIncident():
                self._store.save(effect)
                self._confirm_when_written(IncidentSaved(effect.incident, effect.revision))
            case effects.AddNote():
                self._store.add_note(effect)
                self._confirm_when_written(IncidentSaved(effect.incident, effect.revision))
            case effects.SavePositions():
                self._store.save_positions(effect.snapshot)
            case effects.SaveRecord():
                self._store.save_record(self._store.record())
            case effects.Warn():
                self.output.say(notices.warning_line(effect.warning))
            case effects.Kill():
                self._kill(effect)
            case effects.KillRanks():
                self._kill_ranks(effect)
            case effects.AnswerQuery(topic="status"):
                self.sockets.send(effect.peer, wire.Reply(status=self._status.read(now)))
            case effects.AnswerQuery():
                self.sockets.send(effect.peer, wire.Reply(record=self._store.record()))
            case effects.AnswerStacks():
                dumps = [
                    describe_dump(s.size, *merged_stacks(s, effect.native), len(s.actors))
                    for s in effect.snapshots
                ]
                for peer in effect.peers:
                    self.sockets.send(peer, wire.Reply(dumps=dumps))
            case effects.Exit():
                self._exit(effect)

    def _confirm_when_written(self, saved: IncidentSaved) -> None:
        """Tell the core once the incident is both shown and written."""
        self.output.submit(lambda: self._store.writer.submit(lambda: self._later.append(saved)))

    def _listen(self, effect: effects.Listen) -> None:
        try:
            self.sockets.listen(effect.meeting)
        except (HangwatchError, OSError) as error:
            self._later.append(ListenFailed())
            self.output.say(f"this node watches only itself: {error}")

    def _echo(self, line: str) -> None:
        for node in self.core.job.nodes.remote():
            if node.heartbeat.own_log:
                self.sockets.send(node.peer, wire.PrintLine(line))

    def _tell_pods(self, message: str) -> None:
        for node in self.core.job.nodes.remote():
            self.sockets.send(node.peer, wire.TerminationMessage(message))

    def _kill_reason(self, incident: int, several_nodes: bool) -> str:
        stored = self._store.stored[incident]
        host = self._plan.node if several_nodes else None
        return notices.kill_reason(stored.incident, stored.short_path, host)

    def _kill_ranks(self, kill: effects.KillRanks) -> None:
        reason = self._kill_reason(kill.incident, not all(peer.local for peer in kill.ids))
        for peer, ids in kill.ids.items():
            self.sockets.send(peer, wire.RankKillOrder(reason, ids))

    def _kill(self, kill: effects.Kill) -> None:
        reason = self._kill_reason(kill.incident, kill.several_nodes)
        for peer in kill.peers:
            order = wire.KillOrder(reason, kill.step, kill.bad_nodes, peer == kill.leader)
            self.sockets.send(peer, order)

    def _exit(self, effect: effects.Exit) -> None:
        self._running = False
        self._stop_recording()
        self._keeper.finish()
        if effect.summary is not None:
            self._store.save_record(replace(self._store.record(), ended=timestamp()))
            if not self._plan.settings.quiet:
                self.output.write(notices.summary_text(effect.summary))
        self._flush(REPORT_WAIT_S)
        self._keeper.wait_briefly()
        self._store.notifier.wait_briefly()
        self.output.flush(0.1)  # for the complaint of a notification that has failed
        self._release_remote(effect)
        if effect.home is not None:
            self.sockets.send(effect.home, wire.Release())

    def _flush(self, timeout_s: float) -> None:
        until, written = time.monotonic() + timeout_s, self._store.writer.marker()
        self.output.flush(timeout_s)
        written.wait(until - time.monotonic())

    def _release_remote(self, effect: effects.Exit) -> None:
        """Tell the remote relays that the job has ended.

        Wait up to 1 s for their replies, so that none of them reports a lost head node.
        """
        for peer in effect.remote.values():
            self.sockets.send(peer, wire.Release())
        awaited, began = effect.remote.keys() - effect.silent, self._clock.now()
        while awaited and self._clock.now() - began < _GOODBYE_S:
            for _, message in self.sockets.receive(0.02):
                if isinstance(message, wire.Goodbye):
                    awaited.discard(message.node)


def main() -> None:
    # A large job's state is millions of objects with no cycles, and a collection visits them all.
    gc.set_threshold(200_000, 20, 1000)
    run_helper("coordinator", lambda run_dir: Server(run_dir).run())
