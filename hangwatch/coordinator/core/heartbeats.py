"""Takes in the relays' heartbeats and pulses, and tells each relay that it is heard."""

from hangwatch.coordinator import rhythm
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.nodes import Node
from hangwatch.coordinator.sockets import Route, Sockets
from hangwatch.transport import wire

_ACK_S = 0.9
_HELD_UP_S = 0.5


class Hearing:
    def __init__(self, job: Job, sockets: Sockets) -> None:
        self._job, self._sockets = job, sockets

    def heartbeat(self, route: Route, heartbeat: wire.Heartbeat, now: float) -> Node:
        job, at_home = self._job, route.socket is self._sockets.local
        known = job.nodes.all.get(heartbeat.node)
        silent_s = now - known.heard_at if known else 0.0
        node = job.nodes.hear(route, heartbeat, now, at_home)
        worlds = len(job.worlds.all)
        # Steps cannot be timed by rare heartbeats.
        clock_s = (
            heartbeat.clock_s if job.nodes.rhythm_of(heartbeat.node).heartbeat_s <= 1 else None
        )
        job.worlds.hear(heartbeat.node, heartbeat.beats, self._sent(node, heartbeat, now), clock_s)
        if len(job.worlds.all) != worlds:  # at once, before thousands of nodes send everything
            job.nodes.rhythm = rhythm.of_job(job.worlds.all, job.settings)
        job.setup = heartbeat.setup if len(heartbeat.setup) >= len(job.setup) else job.setup
        # Slurm stops a step on all of its nodes. Otherwise a signal to another node is a fault.
        for world in (
            job.worlds.of_node(heartbeat.node)
            if job.plan.scheduler.stops_by_signal and not at_home
            else ()
        ):
            world.interrupted |= heartbeat.interrupted
        if node.lost:
            node.lost = False
            if job.worlds.regain(heartbeat.node, silent_s, now):
                job.output.say(f"node {node.name} answers again")
        self._note(node, heartbeat, now)
        return node

    def pulse(self, route: Route, pulse: wire.Keepalive, now: float) -> None:
        node = self._job.nodes.all.get(pulse.node)
        if node is None or node.lost or node.heartbeat.serial != pulse.serial:
            self._sockets.send(route, wire.Ack(self._job.nodes.rhythm, resend=True))
            return
        node.route, node.heard_at, node.pulse = route, now, pulse
        self._job.worlds.hear_pulse(pulse, self._sent(node, pulse, now))
        self._note(node, pulse, now)

    def _sent(self, node: Node, message: wire.Heartbeat | wire.Keepalive, now: float) -> float:
        """When thousands of nodes have news at once, a message waits for seconds."""
        delay_s = self._sockets.received_at - message.sent_at
        node.delays_s.append(delay_s)
        if delay_s - node.delays_s[0] < _HELD_UP_S:
            return now
        return now - min(delay_s - min(node.delays_s), self._job.nodes.rhythm.extra_timeout_s)

    def _note(self, node: Node, message: wire.Heartbeat | wire.Keepalive, now: float) -> None:
        nodes, name = self._job.nodes, message.node
        if message.quiet:
            nodes.quiet.add(name)
        else:
            nodes.quiet.discard(name)
        if message.steps:
            every = nodes.rhythm_of(name).stride == 1
            self._job.worlds.hear_steps(message.steps, min(node.delays_s), every, now)
        due = now - node.acked_at >= _ACK_S + nodes.rhythm.extra_timeout_s / 2
        if due or node.told_every_s != nodes.rhythm.heartbeat_s:
            node.acked_at, node.told_every_s = now, nodes.rhythm.heartbeat_s
            self._sockets.send(node.route, wire.Ack(nodes.rhythm_of(name)))
