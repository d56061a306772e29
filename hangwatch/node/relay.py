"""The relay's loop: polls the journals, sends heartbeats, and does what the coordinator asks."""

import contextlib
import os
import shutil
import sys
import time
import zlib

import msgspec
import zmq

from hangwatch.agent import layout
from hangwatch.node import killing
from hangwatch.node.answers import Answers
from hangwatch.node.head_finder import HeadFinder
from hangwatch.node.no_ranks import NoRanksWarning
from hangwatch.node.pacing import HeartbeatPacer
from hangwatch.node.registry import RankRegistry
from hangwatch.node.suspension import is_suspended
from hangwatch.node.uplink import Uplink
from hangwatch.probes import procfs
from hangwatch.runtime.clock import INTERRUPT_LASTS_S, WatchClock
from hangwatch.runtime.rundir import RunDir, mark, run_helper
from hangwatch.runtime.stderr import say
from hangwatch.transport import wire

POLL_S = 0.2
_FAREWELL_S = 3.0  # for a coordinator that does not answer the last heartbeat
_LAST_DIAL_S = 1.0  # for a job that fails before the head node has been found


class Relay:
    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._plan = plan = run_dir.read_plan()
        self._node = f"{plan.node}/{run_dir.path.name}"
        self._roster = RankRegistry(run_dir.path, plan.node)
        self._clock = WatchClock()
        self._uplink = Uplink(run_dir, self._node, plan.node)
        self._cadence = HeartbeatPacer(spread=zlib.crc32(os.fsencode(self._node)) / 2**32)
        self._meetings = HeadFinder(run_dir, plan)
        self._answers = Answers(run_dir.path, self._node, self._roster)
        self._absence = NoRanksWarning(run_dir, plan.owner) if plan.wrapped else None
        self._orders: int | None = sys.stdin.fileno()  # from the owner, while it lives
        self._command: int | None = None
        self._interrupted_at = -INTERRUPT_LASTS_S
        self._ended_at: float | None = None
        self._failed = False
        self._sent_at = 0.0
        self._sent: object = None
        self._parting = False  # this node's coordinator has had the last heartbeat
        self._done = False

    def run(self) -> None:
        while not self._done:
            # On another node than the head, a suspension leaves the other ranks waiting.
            paused = not self._uplink.away and is_suspended(
                self._plan, self._command, self._meetings.launch, self._roster
            )
            now = self._clock.now(paused)
            self._roster.poll(now)
            self._follow_nodes(now)
            self._check_end(now)
            for states in self._answers.take(wait_s=0.02):
                self._uplink.send(states)
            self._send_heartbeat(now, paused)
            self._wait(now)
        self._uplink.close(
            wire.Heartbeat(self._node, self._plan.node, [], last=True, reports_to_head=True)
        )
        self._explain_absence(self._clock.now(), ended=True)
        if self._orders is None:
            shutil.rmtree(self._run_dir.path, ignore_errors=True)

    def _follow_nodes(self, now: float) -> None:
        ranks = self._roster.ranks()
        live = [watched.identity for watched in ranks if not watched.dead]
        self._uplink.aim(self._meetings.current(live, now), now)
        self._uplink.tick(now, joined=any(watched.identity.epoch for watched in ranks))
        if self._uplink.away:
            self._answers.tell_of_endings(now)
        if ranks:
            self._answers.gpus.start()
        if ranks and self._absence is not None:
            mark(self._run_dir.registered)
            self._absence = None
        self._explain_absence(now, ended=False)

    def _explain_absence(self, now: float, ended: bool) -> None:
        launch = self._meetings.launch
        # A launcher that waits for other nodes is the coordinator's to report.
        if self._absence is not None and not (launch and launch.waiting and launch.multi_node):
            self._absence.check(now, ended, self._failed, bool(launch and not launch.ended))

    def _wait(self, now: float) -> None:
        poller = zmq.Poller()
        # Woken by a rank's death, the relay may read its status before its parent reaps it.
        deaths = (watched.life.descriptor for watched in self._roster.live())
        for source in (*self._uplink.sockets, self._orders, *deaths):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        hurried = self._answers.pending or self._sent is None or self._parting
        ready = dict(poller.poll(20 if hurried else int(POLL_S * 1000)))
        if self._orders in ready:
            self._read_orders(now)
        for message in self._uplink.receive(now):
            self._obey(message)

    def _read_orders(self, now: float) -> None:
        lines = os.read(sys.stdin.fileno(), 4096).decode().splitlines()
        if not lines:
            self._orders = None
        for word, _, value in (line.partition(" ") for line in lines):
            if word == "command":
                self._command = int(value)
            elif word == "interrupted":
                self._interrupted_at = now
            elif word == "ended":
                self._ended_at, self._failed = now, value != "0"

    def _check_end(self, now: float) -> None:
        if self._parting and not self._uplink.sockets[0].poll(0, zmq.POLLOUT):
            self._done = True  # It has left, and ZeroMQ drops a dismissal that was still unread.
        elif self._ended_at is not None:
            if now - max(self._ended_at, self._uplink.heard_at) > _FAREWELL_S:
                # Where the head node is gone, this node's coordinator has the last word.
                self._done = not self._uplink.away or self._run_dir.killed.exists()
                self._ended_at = now
                if not self._done:
                    self._uplink.give_up(now)
        elif self._orders is None and not (self._roster.live() or procfs.alive(self._command or 0)):
            self._ended_at = now  # The owner was killed, and the watch went on while the job did.

    def _send_heartbeat(self, now: float, paused: bool) -> None:
        ranks, launch = self._roster.ranks(), self._meetings.launch
        interrupted = now - self._interrupted_at < INTERRUPT_LASTS_S
        last = self._ended_at is not None
        if self._ended_at is not None and self._uplink.seeking and self._failed:
            last = now - self._ended_at > _LAST_DIAL_S
        rhythm = self._cadence.rhythm
        # A rank that has just gone quiet is reported at once, for a proof's sake.
        quiet = [rhythm.heartbeat_s <= 1 and w.quiet_s(now) >= rhythm.quiet_s for w in ranks]
        lives = [(w.id, w.dead, w.ending is None, w.identity.epoch) for w in ranks]
        summary = (lives, quiet, interrupted, paused, last, self._uplink.route)
        news = summary != self._sent or paused
        if news or now - self._sent_at >= rhythm.keepalive_s:
            heartbeat = wire.Heartbeat(
                self._node,
                self._plan.node,
                [watched.beat(now) for watched in ranks],
                interrupted,
                paused,
                last,
                self._failed,
                self._plan.own_log,
                launch,
                {watched.id: steps for watched in ranks if (steps := watched.take_steps())},
                time.monotonic(),
                now,
            )
            heartbeat.setup = next((w.setup() for w in ranks if not w.identity.rank), {})
            for watched in ranks:
                watched.history.gpu = self._answers.gpus.latest(
                    watched.identity.gpu, watched.environment
                )
            sent = self._uplink.send_heartbeat(
                self._cadence.choose(heartbeat, news or last, now), now
            )
            self._sent, self._sent_at = summary if sent else None, now
            self._parting = (self._parting or (sent and last)) and not self._uplink.away

    def _obey(self, message: wire.Message | None) -> None:
        if isinstance(message, wire.StateRequest):
            self._answers.answer(message, self._cadence.told, self._clock.now())
        elif isinstance(message, wire.Ack):
            self._cadence.hear(message)
        elif isinstance(message, wire.ForgetRanks):
            self._roster.forget(message.ids)
        elif isinstance(message, wire.PrintLine):
            say(message.line)
        elif isinstance(message, wire.KillOrder) and not self._run_dir.killed.exists():
            self._kill(message)
        elif isinstance(message, wire.Release):
            self._done = self._ended_at is not None
            self._roster.forget([watched.id for watched in self._roster.ranks()])

    def _kill(self, kill: wire.KillOrder) -> None:
        with contextlib.suppress(OSError):
            self._run_dir.killed.write_bytes(msgspec.json.encode(kill))
        plan, description = self._plan, os.environ.get(layout.DAEMON_VARIABLE, "")
        launch = self._meetings.launch

        def find() -> set[int]:
            roots = {watched.pid for watched in self._roster.live() if watched.life.check()}
            if plan.wrapped and self._orders is not None:
                roots |= set(procfs.children(plan.owner))  # orphans come to the wrapper
            elif not plan.wrapped:
                roots |= {launch.pid} if launch and description and not launch.ended else set()
                roots = {pid for root in roots for pid in killing.lineage(root, description)}
            return killing.job_processes(str(self._run_dir.path), roots) - {plan.owner}

        # On SIGTERM, DeepSpeed's runner ends whatever bears the script's name, on every host.
        if left := killing.end(find, abrupt=self._meetings.runners):
            say(f"even SIGKILL has not ended pid {', '.join(map(str, sorted(left)))}")
        self._ended_at = self._clock.now()


def main() -> None:
    run_helper("relay", lambda run_dir: Relay(run_dir).run())
