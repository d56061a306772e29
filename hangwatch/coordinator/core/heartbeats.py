"""Takes in heartbeats and keepalives, acknowledges them, and sets how much the relays send."""

import math

from hangwatch.coordinator.core.effects import Send, Warn
from hangwatch.coordinator.core.events import Peer
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.nodes import Node
from hangwatch.model.notices import NodeReturned
from hangwatch.transport import wire

_ACK_S = 0.9
_DELAYED_S = 0.5
_BEATS_PER_S = 2048  # A job of up to this many ranks sends every heartbeat in full.
_STEPS_PER_S = 4096
_SLOW_KEEPALIVE_RANKS = 2**16
_LEAST_QUIET_S = 2.0
_EXTRA_TIMEOUT_S = 12.0  # at 131,072 ranks


def update_send_policy(job: Job) -> None:
    """Ask the relays of a larger job to send less, so the coordinator's load stays bounded."""
    largest = max(job.worlds.all, key=lambda world: world.size, default=None)
    if largest is None or largest.size <= _BEATS_PER_S:
        job.nodes.policy = wire.SendPolicy()
        return
    step_s = largest.pace.longest_step_s() or 1.0
    halves = (limit / 2 for limit in job.settings.timeout.values() if isinstance(limit, float))
    job.nodes.policy = wire.SendPolicy(
        heartbeat_s=largest.size / _BEATS_PER_S,
        stride=2 ** max(0, math.ceil(math.log2(largest.size / _STEPS_PER_S / step_s))),
        quiet_s=min([float(math.ceil(max(_LEAST_QUIET_S, 2 * step_s))), *halves]),
        extra_timeout_s=_EXTRA_TIMEOUT_S * min(1.0, largest.size / 2**17),
        keepalive_s=1.0 if largest.size <= _SLOW_KEEPALIVE_RANKS else 2.0,
    )


def take_heartbeat(
    job: Job, peer: Peer, heartbeat: wire.Heartbeat, read_at: float, now: float
) -> Node:
    """Bring the tables of nodes and ranks up to date, and return the sender's node."""
    known = job.nodes.all.get(heartbeat.node)
    silent_s = now - known.heard_at if known else 0.0
    node = job.nodes.update(peer, heartbeat, now)
    if known is None:
        job.log("job", "a node has connected", node=node.name, ranks=len(heartbeat.beats))
    worlds = len(job.worlds.all)
    # Rare heartbeats cannot time steps.
    clock_s = heartbeat.clock_s if job.nodes.policy_of(heartbeat.node).heartbeat_s <= 1 else None
    sent_at = _estimate_sent_at(job, node, read_at - heartbeat.sent_at, now)
    job.actors.note(heartbeat.beats, now, clock_s)
    job.worlds.update(heartbeat.node, heartbeat.beats, sent_at, clock_s)
    if len(job.worlds.all) != worlds:
        update_send_policy(job)  # at once, before thousands of nodes send everything
    job.setup = heartbeat.setup if len(heartbeat.setup) >= len(job.setup) else job.setup
    # A scheduler stops ranks on all of their nodes. Otherwise a signal to another node is a fault.
    if job.plan.scheduler.stops_by_signal and not peer.local:
        for world in job.worlds.of_node(heartbeat.node):
            world.interrupted |= heartbeat.interrupted
    if node.lost:
        node.lost = False
        if job.worlds.regain(heartbeat.node, silent_s, now):
            job.emit(Warn(NodeReturned(node.name)))
    _take_steps_and_ack(job, node, heartbeat, now)
    return node


def take_keepalive(
    job: Job, peer: Peer, keepalive: wire.Keepalive, read_at: float, now: float
) -> None:
    """Note which ranks have moved, or ask for the heartbeat that the keepalive refers to."""
    node = job.nodes.all.get(keepalive.node)
    if node is None or node.lost or node.heartbeat.serial != keepalive.serial:
        job.emit(Send(peer, wire.Ack(job.nodes.policy, resend=True)))
        return
    node.hear(peer, now)
    node.keepalive = keepalive
    sent_at = _estimate_sent_at(job, node, read_at - keepalive.sent_at, now)
    job.worlds.note_movement(keepalive, sent_at)
    _take_steps_and_ack(job, node, keepalive, now)


def _estimate_sent_at(job: Job, node: Node, delay_s: float, now: float) -> float:
    """Return when a message was sent, on the coordinator's clock.

    A message waits for seconds if the network stalls, or if thousands of nodes report at once. The
    ages in it would otherwise seem that much younger. A delay beyond the node's silence is not
    believed: one of the two clocks has stood still, and that time must not count as a stall.
    """
    node.delays_s.append(delay_s)
    if delay_s - node.delays_s[0] < _DELAYED_S:
        return now
    longest_s = max(node.silent_s, job.nodes.policy.extra_timeout_s)
    return now - min(delay_s - min(node.delays_s), longest_s)


def _take_steps_and_ack(
    job: Job, node: Node, message: wire.Heartbeat | wire.Keepalive, now: float
) -> None:
    nodes, name = job.nodes, message.node
    if message.quiet:
        nodes.quiet.add(name)
    else:
        nodes.quiet.discard(name)
    if message.steps:
        complete = nodes.policy_of(name).stride == 1
        job.worlds.note_steps(message.steps, min(node.delays_s), complete, now)
    due = now - node.acked_at >= _ACK_S + nodes.policy.extra_timeout_s / 2
    if due or node.acked_heartbeat_s != nodes.policy.heartbeat_s:
        node.acked_at, node.acked_heartbeat_s = now, nodes.policy.heartbeat_s
        job.emit(Send(node.peer, wire.Ack(nodes.policy_of(name))))
