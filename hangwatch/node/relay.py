"""The relay's main loop: it polls the journals, sends heartbeats and obeys the coordinator.

Its owner, the wrapper or the node daemon, writes lines to its stdin: `command PID`, `interrupted
SIGNAL` and `ended STATUS`. When stdin closes, the owner has died.
"""

import logging
import os
import shutil
import signal
import sys
import time
import zlib
from pathlib import Path

import msgspec
import zmq

from hangwatch.agent import layout
from hangwatch.node import killing, ray_cluster
from hangwatch.node.head_finder import HeadFinder
from hangwatch.node.no_ranks import NoRanksWarning
from hangwatch.node.pacing import HeartbeatPacer
from hangwatch.node.registry import RankRegistry
from hangwatch.node.responder import StateResponder, target
from hangwatch.node.uplink import Uplink
from hangwatch.probes import procfs
from hangwatch.probes.gpus import GpuProbe
from hangwatch.probes.runner import ProbeRunner
from hangwatch.runtime.clock import INTERRUPT_LASTS_S, WatchClock
from hangwatch.runtime.rundir import RunDir, mark, run_helper
from hangwatch.runtime.stderr import say
from hangwatch.schedulers import kubernetes
from hangwatch.transport import wire

log = logging.getLogger(__name__)

POLL_S = 0.2
_RELEASE_WAIT_S = 3.0  # how long to wait for the coordinator once the command has ended
_HEAD_WAIT_S = 1.0  # how long a job that has failed still tries to reach its head node
_RAY_HEAD_WAIT_S = 60.0  # how long a node of a Ray cluster stays without word from the head node


class Relay:
    """Reports the ranks of one node to the coordinator, until the node's command has ended."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._plan = plan = run_dir.read_plan()
        self._node = f"{plan.node}/{run_dir.path.name}"
        self._registry = RankRegistry(run_dir.path, plan.node)
        self._clock = WatchClock()
        self._uplink = Uplink(run_dir, self._node, plan.node)
        self._pacer = HeartbeatPacer(offset=zlib.crc32(os.fsencode(self._node)) / 2**32)
        self._head_finder = HeadFinder(run_dir, plan)
        self._probes = ProbeRunner(plan.node)
        self._gpus = self._probes.get(GpuProbe)
        self._gpus.run_dir = run_dir.path
        self._responder = StateResponder(run_dir.path, self._node, self._registry, self._probes)
        self._no_ranks = NoRanksWarning(run_dir, plan.owner) if plan.wrapped else None
        self._has_ranks = False
        # Ray's workers come and go, and some outlive the job. So its end is the head node's.
        self._serves_ray = not plan.wrapped and layout.RAY_DRIVER_VARIABLE in os.environ
        self._owner_pipe: int | None = sys.stdin.fileno()  # None once the owner has died
        self._command: int | None = None
        self._interrupted_at = -INTERRUPT_LASTS_S
        self._terminated = False
        self._ended_at: float | None = None
        self._failed = False
        self._sent_at = 0.0
        self._last_summary: object = None  # None if the last heartbeat could not be sent
        self._sent_last = False  # This node's own coordinator has been sent the last heartbeat.
        self._done = False

    def run(self) -> None:
        while not self._done:
            # The clock never pauses while the node reports to a head node elsewhere: suspending
            # this node alone leaves the rest of the job waiting, which is a real stall.
            paused = not self._uplink.reports_to_head and self._is_suspended()
            now = self._clock.now(paused)
            self._registry.poll(now)
            self._update_routing(now)
            self._note_first_rank(now)
            self._check_end(now)
            for reply in self._responder.take(wait_s=0.02):
                self._uplink.send(reply)
            self._send_heartbeat(now, paused)
            if self._last_summary is not None:  # The coordinator must know this node first.
                self._responder.send_ahead(self._uplink.route)
            self._wait(now)
        self._uplink.close(
            wire.Heartbeat(self._node, self._plan.node, [], last=True, reports_to_head=True)
        )
        self._warn_if_no_ranks(self._clock.now(), ended=True)
        if self._owner_pipe is None:
            shutil.rmtree(self._run_dir.path, ignore_errors=True)

    def _is_suspended(self) -> bool:
        """Return whether somebody has suspended the whole job, as opposed to stopping one rank.

        That is so if the owner is stopped, as by Ctrl-Z, or else if all ranks here are stopped
        along with whatever launched them.
        """
        if _is_stopped(self._plan.owner):
            return True
        ranks = self._registry.live_rank_pids()
        if not self._plan.wrapped:  # Ctrl-Z misses a node daemon, which may know no launcher.
            return bool(ranks) and all(map(_is_stopped, ranks))
        launcher = self._head_finder.launcher
        parents = {self._command, launcher.pid if launcher and not launcher.ended else None} - ranks
        return any(map(_is_stopped, parents)) and all(map(_is_stopped, ranks))

    def _update_routing(self, now: float) -> None:
        """Look for the head node, and keep up the connection to it."""
        ranks = self._registry.ranks()
        live = [
            tracker.identity for tracker in ranks if not (tracker.dead or tracker.ray.is_worker)
        ]
        self._uplink.connect(self._head_finder.current(live, now), now)
        self._uplink.tick(now, joined=any(tracker.identity.epoch for tracker in ranks))
        if self._uplink.reports_to_head:
            self._responder.send_final_states(now)
        if self._serves_ray and now - self._uplink.head_heard_at > _RAY_HEAD_WAIT_S:
            mark(self._run_dir.left)

    def _note_first_rank(self, now: float) -> None:
        """Tell the probes of the ranks, once one has registered. Until then, check why none has."""
        if not self._has_ranks and self._registry.ranks():
            self._has_ranks = True
            if self._no_ranks is not None:
                mark(self._run_dir.registered)
                self._no_ranks = None
        if self._has_ranks:
            live = (tracker for tracker in self._registry.ranks() if not tracker.dead)
            self._probes.watch([target(tracker, tracker.quiet_s(now)) for tracker in live])
        self._warn_if_no_ranks(now, ended=False)

    def _warn_if_no_ranks(self, now: float, ended: bool) -> None:
        launcher = self._head_finder.launcher
        # If a launcher is waiting for other nodes, the coordinator reports that.
        awaits_nodes = launcher and launcher.waiting and launcher.multi_node
        if self._no_ranks is not None and not awaits_nodes:
            self._no_ranks.check(now, ended, self._failed, bool(launcher and not launcher.ended))

    def _wait(self, now: float) -> None:
        """Sleep until the next poll, a message, a line from the owner or a death, and handle it."""
        poller = zmq.Poller()
        # If a rank's death wakes the relay, it can read the status before the parent reaps it.
        deaths = (tracker.lifetime.descriptor for tracker in self._registry.live())
        for source in (*self._uplink.sockets, self._owner_pipe, *deaths):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        hurried = self._responder.pending or self._last_summary is None or self._sent_last
        ready = dict(poller.poll(20 if hurried else int(POLL_S * 1000)))
        if self._owner_pipe in ready:
            self._read_owner_pipe(now)
        for message in self._uplink.receive(now):
            self._handle(message)

    def _read_owner_pipe(self, now: float) -> None:
        lines = os.read(sys.stdin.fileno(), 4096).decode().splitlines()
        if not lines:
            log.info("the owner has closed its pipe")
            self._owner_pipe = None
        for word, _, value in (line.partition(" ") for line in lines):
            log.info("the owner says: %s %s", word, value)
            if word == "command":
                self._command = int(value)
            elif word == "interrupted":
                self._interrupted_at, self._terminated = now, value == str(signal.SIGTERM.value)
            elif word == "ended":
                self._ended_at, self._failed = now, value != "0"

    def _check_end(self, now: float) -> None:
        """Notice when the command has ended, and decide when the relay may exit after that."""
        if self._sent_last and not self._uplink.sockets[0].poll(0, zmq.POLLOUT):
            # The coordinator has exited. If it sent a release, ZeroMQ has dropped that unread.
            log.info("the coordinator has exited after the last heartbeat")
            self._done = True
        elif self._ended_at is not None:
            if now - max(self._ended_at, self._uplink.heard_at) > _RELEASE_WAIT_S:
                log.warning("the coordinator has not answered the last heartbeat")
                # If the head node is gone, this node's own coordinator still gets to report.
                self._done = not self._uplink.reports_to_head or self._run_dir.killed.exists()
                self._ended_at = now
                if not self._done:
                    self._uplink.give_up(now)
        elif self._owner_pipe is None and not (
            self._registry.live() or procfs.alive(self._command or 0)
        ):
            log.info("the job has ended, after outliving the relay's owner")
            self._ended_at = now

    def _send_heartbeat(self, now: float, paused: bool) -> None:
        """Send a heartbeat or a keepalive if one is due, or at once if something has changed."""
        ranks, launcher = self._registry.ranks(), self._head_finder.launcher
        interrupted = now - self._interrupted_at < INTERRUPT_LASTS_S
        last = self._ended_at is not None
        unsent = self._uplink.awaits_head or (
            self._uplink.reports_to_head and self._responder.pending
        )
        if self._ended_at is not None and unsent and self._failed:
            last = now - self._ended_at > _HEAD_WAIT_S
        policy = self._pacer.policy
        # A rank that has just gone quiet or been read is reported at once, for an early proof.
        quiet = [policy.heartbeat_s <= 1 and t.quiet_s(now) >= policy.quiet_s for t in ranks]
        quiet += [policy.heartbeat_s <= 1 and t.is_unread() for t in ranks]
        rank_facts = [
            (t.id, t.dead, t.ending is None, t.identity.epoch, t.sample.debugger) for t in ranks
        ]
        summary = (rank_facts, quiet, interrupted, paused, last, self._uplink.route)
        changed = summary != self._last_summary or paused
        if changed or now - self._sent_at >= policy.keepalive_s:
            heartbeat = wire.Heartbeat(
                self._node,
                self._plan.node,
                [tracker.heartbeat(now) for tracker in ranks],
                interrupted,
                paused,
                last,
                self._failed,
                self._plan.own_log,
                launcher,
                {tracker.id: steps for tracker in ranks if (steps := tracker.take_steps())},
                time.monotonic(),
                now,
            )
            heartbeat.terminated = interrupted and self._terminated
            heartbeat.setup = next((t.setup() for t in ranks if not t.identity.rank), {})
            for tracker in ranks:
                tracker.history.gpu = self._gpus.latest(tracker.identity.gpu, tracker.environment)
            sent = self._uplink.send_heartbeat(
                self._pacer.choose(heartbeat, changed or last, now), now
            )
            self._last_summary, self._sent_at = summary if sent else None, now
            local = not self._uplink.reports_to_head
            self._sent_last = local and (self._sent_last or (sent and last))

    def _handle(self, message: wire.Message | None) -> None:
        if isinstance(message, wire.StateRequest):
            self._responder.answer(message, self._pacer.last_sent, self._clock.now())
        elif isinstance(message, wire.Ack):
            self._pacer.on_ack(message)
        elif isinstance(message, wire.ForgetRanks):
            self._registry.forget(message.ids)
        elif isinstance(message, wire.PrintLine):
            say(message.line)
        elif isinstance(message, wire.TerminationMessage):
            kubernetes.write_message(self._plan.termination_log, message.text)
        elif isinstance(message, wire.KillOrder) and not self._run_dir.killed.exists():
            self._kill(message)
        elif isinstance(message, wire.RankKillOrder):
            self._kill_ranks(message)
        elif isinstance(message, wire.Release):
            log.info("the coordinator has released this relay")
            self._done = self._ended_at is not None
            if self._serves_ray:
                mark(self._run_dir.left)
            self._registry.forget([tracker.id for tracker in self._registry.ranks()])

    def _kill_ranks(self, order: wire.RankKillOrder) -> None:
        """End the ranks, and save the reason in case their launcher gives up."""
        live = {t.id: t.pid for t in self._registry.ranks() if t.lifetime.check()}
        ranks = {live.pop(one) for one in order.ids if one in live}
        if ranks:
            log.warning("ending pids %s: %s", sorted(ranks), order.reason)
            kill = wire.KillOrder(order.reason, acts_for_job=not self._uplink.reports_to_head)
            _save_order(self._run_dir.ranks_killed, kill)
            family = {child for pid in ranks for child in procfs.descendants(pid)}
            shared = ray_cluster.shared_processes(family, self._registry.ranks())
            killing.end_ranks(ranks, frozenset((self._plan.owner, *live.values(), *shared)))

    def _kill(self, kill: wire.KillOrder) -> None:
        """Save the order, so that the owner learns the reason, and end the job's processes."""
        log.warning("ending the job: %s", kill.reason)
        _save_order(self._run_dir.killed, kill)
        plan, description = self._plan, os.environ.get(layout.DAEMON_VARIABLE, "")
        launcher = self._head_finder.launcher

        def find() -> set[int]:
            roots = {tracker.pid for tracker in self._registry.live() if tracker.lifetime.check()}
            if plan.wrapped and self._owner_pipe is not None:
                roots |= set(procfs.children(plan.owner))  # The wrapper adopts orphans.
            elif not plan.wrapped:
                if launcher and not launcher.ended:
                    roots.add(launcher.pid)
                roots = {pid for root in roots for pid in killing.lineage(root, description)}
            found = killing.job_processes(str(self._run_dir.path), roots) - {plan.owner}
            return found - ray_cluster.shared_processes(found, self._registry.ranks())

        # DeepSpeed's runner gets no SIGTERM, because it would react by killing every process with
        # the script's name, on every host.
        if survivors := killing.end(find, kill_at_once=self._head_finder.runner_pids):
            say(f"even SIGKILL has not ended pid {', '.join(map(str, sorted(survivors)))}")
        log.info("the kill is over; surviving pids: %s", sorted(survivors))
        self._ended_at = self._clock.now()


def _save_order(path: Path, order: wire.KillOrder) -> None:
    try:
        path.write_bytes(msgspec.json.encode(order))
    except OSError:
        log.exception("cannot save the reason for the kill")


def _is_stopped(pid: int | None) -> bool:
    found = procfs.stat(pid) if pid else None
    return found is not None and found.stopped


def main() -> None:
    run_helper("relay", lambda run_dir: Relay(run_dir).run())
