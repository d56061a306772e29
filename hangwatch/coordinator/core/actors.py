"""The table of a Ray job's processes, and the requests for their states.

A worker that has joined no process group is in no world. Its heartbeat is read from its node's.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hangwatch.coordinator.core import actor_deadlines
from hangwatch.coordinator.core.call_pace import CallPace
from hangwatch.coordinator.core.effects import Effect, Send
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.pace import Pace
from hangwatch.coordinator.core.worlds import World, Worlds
from hangwatch.model import RankHeartbeat, RankState, Stall
from hangwatch.transport import wire

_ANSWER_WAIT_S, _NATIVE_WAIT_S = 6.0, 20.0
_REPORT_WAIT_S = 10.0  # An actor that has been alive for this long should have been heard.
_MAX_REMEMBERED = 2**16

TakeStates = Callable[[list[RankState], float], None]  # It gets the states, and the time.


@dataclass
class _Request:
    take: TakeStates
    nodes: set[str]  # those that have yet to answer
    until: float
    states: list[RankState] = field(default_factory=list)


class Actors:
    """What the job knows of Ray's driver and workers. It is `in_use` once any has reported."""

    def __init__(self, worlds: Worlds, nodes: Nodes, emit: Callable[[Effect], None]) -> None:
        self._worlds, self._nodes, self._emit = worlds, nodes, emit
        self.in_use = False
        self.has_workers = False  # At least one has been heard.
        self.has_submitted = False
        self.stalls: dict[World, Stall] = {}  # those that a world's own rules are to explain
        self._paces: dict[str, Pace] = {}  # of the workers without a rank that make steps
        self._calls = CallPace()
        self._heard: set[str] = set()  # the ids of actors
        self._unheard: dict[str, float] = {}  # those that are alive, and since when
        self._paused_at = -float("inf")  # when a person was last at a debugger
        self._requests: dict[int, _Request] = {}
        self._last_id = 0  # These count down, and those of the worlds count up.

    def note(self, beats: list[RankHeartbeat], now: float, clock_s: float | None) -> None:
        """Learn from the heartbeats of one node."""
        for beat in beats:
            if (ray := beat.ray) is None:
                continue
            self.in_use = True
            self.has_workers |= ray.is_worker
            self.has_submitted |= ray.has_submitted
            if len(self._heard) + len(self._unheard) < _MAX_REMEMBERED:
                self._heard.add(ray.actor)
                self._unheard |= {one: self._unheard.get(one, now) for one in ray.created}
                self._worlds.dead_actors.update(ray.deaths)
            self._paused_at = now if beat.debugger else self._paused_at
            self._calls.note(beat)
            if beat.dead or beat.has_rank:
                self._paces.pop(beat.id, None)
            elif ray.is_worker and beat.step and clock_s is not None:
                self._paces.setdefault(beat.id, Pace()).note(beat, clock_s)
                self._worlds.furthest_step = max(self._worlds.furthest_step, beat.step)

    def unreached(self, now: float) -> int:
        """Count the actors that the job has created, and that no relay has reported."""
        self._unheard = {one: at for one, at in self._unheard.items() if one not in self._heard}
        return sum(now - at > _REPORT_WAIT_S for at in self._unheard.values())

    def governs(self, world: World) -> bool:
        """Return whether the world's deadlines depend on waits in Ray, and so are set here."""
        if not self.in_use or world.lost_members():
            return False
        beats = (member.beat for member in world.members.values() if not member.beat.dead)
        return any(
            ray.is_worker or ray.has_submitted or not beat.has_rank
            for beat in beats
            if (ray := beat.ray) is not None
        )

    def paces(self) -> actor_deadlines.Paces:
        steps = [*(world.pace for world in self._worlds.all), *self._paces.values()]
        return actor_deadlines.Paces(steps, self._calls)

    def reported(self) -> Iterator[tuple[str, RankHeartbeat]]:
        """Yield each process of the nodes that answer, living or dead, with its node's id."""
        for name, node in self._nodes.all.items():
            for beat in () if node.lost or node.released else node.heartbeat.beats:
                yield name, beat

    def beats(self, now: float, fresh: Iterable[RankState] = ()) -> list[RankHeartbeat]:
        """Return every process's heartbeat as of `now`, taking that of a `fresh` state as it is."""
        answers = {state.beat.id: state.beat for state in fresh}
        known = [
            (answers[beat.id], 0.0)
            if beat.id in answers
            else (beat, now - self._nodes.all[node].heard_at)
            for node, beat in self.reported()
        ]
        phase = self.phase()
        longest_s = min(now - self._paused_at, self._worlds.pause.running_s(now))
        return [actor_deadlines.aged(beat, phase, gone_s, longest_s) for beat, gone_s in known]

    def phase(self) -> str:
        beats = (beat for _, beat in self.reported())
        return actor_deadlines.job_phase(beats, self._worlds.furthest_step > 0)

    def request(
        self, ids: set[str], take: TakeStates, now: float, stacks: bool = True, native: bool = False
    ) -> None:
        """Ask the relays for the states of these processes, and have them passed to `take`."""
        by_node: dict[str, list[str]] = {}
        for node, beat in self.reported():
            if beat.id in ids and self._nodes.answers(node, now):
                by_node.setdefault(node, []).append(beat.id)
        self._last_id -= 1
        for node, asked in by_node.items():
            message = wire.StateRequest(
                self._last_id, asked, stacks, 1, native=native, for_user=True
            )
            self._emit(Send(self._nodes.all[node].peer, message))
        wait_s = _NATIVE_WAIT_S if native else _ANSWER_WAIT_S
        self._requests[self._last_id] = _Request(take, set(by_node), now + wait_s)

    def take_reply(self, reply: wire.StateReply) -> None:
        if (request := self._requests.get(reply.request_id or 0)) and reply.node in request.nodes:
            request.nodes.remove(reply.node)
            request.states += reply.states

    def complete_requests(self, now: float) -> None:
        """Pass on the states of each request that is answered, or has timed out."""
        for number, request in list(self._requests.items()):
            if not request.nodes or now >= request.until:
                del self._requests[number]
                request.take(request.states, now)

    @property
    def awaits_answers(self) -> bool:
        return bool(self._requests)
