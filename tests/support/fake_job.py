"""A simulated job around the real coordinator core, on a clock that the test controls.

The ranks train in lockstep: each computes for `step_s`, calls all_reduce at line `COLLECTIVE`, and
finishes the step when all have made that call. A test injects a fault, calls `run`, and then reads
what the coordinator has decided. No process is started, and ten minutes take about a second.
"""

import math
from dataclasses import dataclass, field

import pytest
import states
from msgspec.structs import replace

from hangwatch.coordinator import store
from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.coordinator import Coordinator
from hangwatch.coordinator.core.events import IncidentSaved, Peer, Received, Tick, TickMeasured
from hangwatch.model import (
    Call,
    Count,
    Ending,
    Error,
    Frame,
    Process,
    RankHeartbeat,
    RankState,
    Step,
    Thread,
)
from hangwatch.model.plan import JobPlan, Reruns, SchedulerInfo
from hangwatch.model.settings import Settings
from hangwatch.report import notices
from hangwatch.transport import wire

# Lines of the simulated script.
COMPUTE, COLLECTIVE, STUCK, BARRIER, RAISE, EXIT = 10, 11, 20, 21, 22, 23
FAULT_AT = 5.0
_KEPT_CALLS = 16


@dataclass
class FakeRank:
    """One rank. A test may set `fields`, which go into its heartbeat as they are."""

    rank: int
    node: str
    step_s: float
    run: int = 0  # how many processes have had this rank before
    step: int = 0
    calls: list = field(default_factory=list)  # the latest ones
    issued: int = 0
    in_call: bool = False
    stepped_at: float = 0.0
    progress_at: float = 0.0
    call_at: float = 0.0
    active_at: float | None = None
    steps: list = field(default_factory=list)  # not yet sent
    next_op: str = "all_reduce"
    stuck_since: float = 0.0
    stuck_until: float = 0.0
    stuck_doing: str | None = None
    stuck_phase: str = "train"
    ending: tuple | None = None  # an Ending, and its time
    dead: bool = False
    fields: dict = field(default_factory=dict)


@dataclass
class FakeNode:
    """One node's relay. A test may set `fields`, which go into its heartbeat as they are."""

    name: str
    peer: Peer
    cut_until: float = 0.0
    sent: tuple = (None, -math.inf)  # the news in its last heartbeat, and when that was sent
    requests: list = field(default_factory=list)
    status: int | None = None  # of its command, once that has ended
    released: bool = False
    fields: dict = field(default_factory=dict)


class FakeJob:
    """`settings` are fields of `Settings`, and `timeout` may be a number for every phase."""

    def __init__(
        self, size=3, nodes=1, step_s=0.2, tick_s=0.1, scheduler=None, reruns=None, **settings
    ):
        if isinstance(timeout := settings.get("timeout"), (int, float)):
            settings["timeout"] = {"default": float(timeout)}
        self.plan = JobPlan(
            Settings(**settings),
            "/out",
            "n1",
            1,
            wrapped=True,
            scheduler=scheduler or SchedulerInfo(),
            reruns=reruns or Reruns(),
        )
        self.core = Coordinator(self.plan)
        self.now, self._ticks, self._tick_s = 0.0, 0, tick_s
        names = [f"n{index + 1}" for index in range(nodes)]
        self.nodes = {name: FakeNode(name, Peer(name == "n1", name.encode())) for name in names}
        self.ranks = [FakeRank(r, names[r * nodes // size], step_s) for r in range(size)]
        self.log = []  # every effect but Send, with its time
        self.requests = []  # every StateRequest, with its time
        self.kills = []  # for each kill order that a relay has had, its time and the node
        self.saving_takes_s = 0.0
        self._saving = []
        self.group = states.channel(range(size))
        self._forgotten = set()

    # Faults

    def stick(self, rank, seconds=math.inf, doing=None, phase="train"):
        """Keep a rank from its next call. It may be `doing` "work" on the CPU, or "progress"."""
        one = self.ranks[rank]
        one.stuck_since = self.now
        one.stuck_until, one.stuck_doing, one.stuck_phase = self.now + seconds, doing, phase

    def mismatch(self, rank):
        """Have a rank call barrier where the others call all_reduce."""
        self.ranks[rank].next_op = "barrier"

    def crash(self, rank, stays_alive=False, text="ValueError: bad batch"):
        """Have a rank raise. The launcher does not notice, so the others wait for it."""
        error = Error(text, (states.at(RAISE),))
        self._end(rank, Ending("exception", 0.0, "train", 1, None, error.stack, error))
        self.ranks[rank].dead = not stays_alive

    def leave(self, rank):
        """Have a rank call sys.exit(0)."""
        self._end(rank, Ending("sys.exit", 0.0, "train", 0, stack=(states.at(EXIT),)))

    def cut(self, node, seconds=math.inf, ranks_too=True):
        """Silence a node's relay and, unless only hangwatch's connection fails, its ranks."""
        self.nodes[node].cut_until = self.now + seconds
        for one in self.ranks:
            if ranks_too and one.node == node:
                self.stick(one.rank, seconds)

    def end(self, status=0, node=None):
        """End the command on one node or on all. With an error, its ranks get SIGTERM."""
        for name in [node] if node else self.nodes:
            self.nodes[name].status = status
            for one in self.ranks:
                if one.node == name:
                    signalled = Ending("signal", 0.0, "train", signal=15)
                    self._end(one.rank, signalled if status else Ending("return", 0.0, "train", 0))

    def restart(self):
        """Replace all ranks by new processes, as an elastic launcher does."""
        self.ranks = [
            FakeRank(r.rank, r.node, r.step_s, r.run + 1, progress_at=self.now) for r in self.ranks
        ]

    def _end(self, rank, ending):
        one = self.ranks[rank]
        one.ending, one.dead = one.ending or (ending, self.now), True

    # Running

    def run(self, seconds, until=lambda: False):
        """Let time pass, but no longer than `until` is false and the coordinator runs."""
        end = self.now + seconds
        while self.now < end - 1e-6 and not (self.exited or until()):
            self._ticks += 1
            self.now = self._ticks * (self._tick_s + 1e-9)  # never just short of a whole tick
            self._train()
            self.deliver([(n.peer, m) for n in self.nodes.values() for m in self._speak(n)])
        return self

    def deliver(self, messages):
        """Make one round of the server's loop."""
        self.handle(Received(messages, self.now))
        while self._saving and self._saving[0][0] <= self.now:
            self.handle(self._saving.pop(0)[1])
        self.handle(Tick())
        self.handle(TickMeasured(0.0))

    def handle(self, event):
        if isinstance(event, IncidentSaved):
            self.log.append((self.now, event))
        for effect in self.core.handle(event, self.now):
            if isinstance(effect, effects.Send):
                self.receive(effect.peer, effect.message)
                continue
            self.log.append((self.now, effect))
            if isinstance(effect, (effects.SaveIncident, effects.AddNote)):
                saved = IncidentSaved(effect.incident, effect.revision)
                self._saving.append((self.now + self.saving_takes_s, saved))
            elif isinstance(effect, effects.Kill):
                for peer in effect.peers:
                    self.receive(peer, wire.KillOrder(""))
            elif isinstance(effect, effects.KillRanks):
                for peer, ids in effect.ids.items():
                    self.receive(peer, wire.RankKillOrder("", ids))

    def receive(self, peer, message):
        """Act as the relay does that gets this message."""
        node = self.nodes.get(peer.identity.decode())
        if node is None or self.now < node.cut_until or node.released:
            return
        if isinstance(message, wire.StateRequest):
            node.requests.append(message)
            self.requests.append((self.now, message))
        elif isinstance(message, wire.ForgetRanks):
            self._forgotten.update(message.ids)
        elif isinstance(message, wire.KillOrder):
            self.kills.append((self.now, node.name))
            self.end(137, node.name)
        elif isinstance(message, wire.RankKillOrder):
            self.kills.append((self.now, node.name))
            for one in self.ranks:
                if _id(one) in message.ids:
                    self._end(one.rank, Ending("signal", 0.0, "train", signal=9))
        elif isinstance(message, wire.Release):
            node.released = True

    def _train(self):
        now = self.now
        for one in self.ranks:
            if one.ending or one.in_call:
                continue
            if now < one.stuck_until:
                one.active_at = now if one.stuck_doing else one.active_at
                one.progress_at = now if one.stuck_doing == "progress" else one.progress_at
            elif now - one.stepped_at >= one.step_s - 1e-6:
                self._call(one)
        ready = all(one.in_call and not one.ending for one in self.ranks)
        if ready and len({one.calls[-1].op for one in self.ranks}) == 1:
            for one in self.ranks:
                one.step += 1
                one.steps.append(
                    Step(one.step, 0, now - one.stepped_at, arrivals=[(1, one.call_at)])
                )
                one.in_call, one.stepped_at, one.progress_at = False, now, now

    def _call(self, one):
        one.issued, one.in_call, one.call_at = one.issued + 1, True, self.now
        barrier = one.next_op == "barrier"
        site, shape = (
            states.at(BARRIER if barrier else COLLECTIVE),
            () if barrier else (4, "float32"),
        )
        call = Call(self.group.key, one.issued, one.next_op, one.step, (site,), *shape)
        one.calls = [*one.calls[-_KEPT_CALLS:], call]

    def _speak(self, node):
        if self.now < node.cut_until or node.released:
            return
        ranks = [r for r in self.ranks if r.node == node.name and _id(r) not in self._forgotten]
        for request in node.requests:
            asked = [self.state_of(one, request.stacks) for one in ranks if _id(one) in request.ids]
            yield wire.StateReply(node.name, request.request_id, asked)
        node.requests = []
        quiet = [self.now - max(one.progress_at, one.call_at) >= 0.6 for one in ranks]
        news = (
            quiet,
            [(one.dead, bool(one.ending)) for one in ranks],
            node.status,
            {**node.fields},
        )
        if news == node.sent[0] and self.now - node.sent[1] < 1:
            return
        node.sent = (news, self.now)
        if node.name != "n1" and (dead := [self.state_of(r, True) for r in ranks if r.dead]):
            yield wire.StateReply(node.name, None, dead)
        heartbeat = wire.Heartbeat(node.name, node.name, [self._beat(one) for one in ranks])
        heartbeat.steps = {_id(one): one.steps for one in ranks if one.steps}
        heartbeat.last, heartbeat.failed = node.status is not None, bool(node.status)
        yield replace(
            heartbeat, sent_at=self.now, clock_s=self.now, quiet=any(quiet), **node.fields
        )
        for one in ranks:
            one.steps = []

    def _beat(self, one):
        now, ending = self.now, one.ending and one.ending[0]
        stuck = now < one.stuck_until and not one.in_call
        beat = RankHeartbeat(
            id=_id(one),
            host=one.node,
            pid=100 + one.rank,
            key="job",
            rank=one.rank,
            size=len(self.ranks),
            asked=("n1", one.rank),
            epoch=1,
            step=one.step,
            phase=one.stuck_phase if stuck else "train",
            progress_age_s=now - one.progress_at,
            call_age_s=now - one.call_at,
            active_age_s=None if one.active_at is None else now - one.active_at,
            counts=[Count(self.group, one.issued)],
            place=one.calls[-1].site[0] if one.in_call else states.at(STUCK if stuck else COMPUTE),
            communicating=one.in_call and not ending,
            left=bool(ending) and ending.how != "signal",
            failed=bool(ending) and ending.status != 0,
            dead=one.dead,
        )
        return replace(beat, **one.fields) if one.fields else beat

    def state_of(self, one, stacks):
        """Return what the relay answers about a rank."""
        beat = self._beat(one)
        process = Process(beat.pid, state="dead" if one.dead else "sleeping")
        if stacks and not one.dead:
            inner = (Frame(states.C10D, 1, one.calls[-1].op),) if one.in_call else ()
            stack = (Frame("/usr/lib/threading.py", 1, "_shutdown"),) if one.ending else None
            process.source = "agent"
            process.threads = [Thread("MainThread", stack or (beat.place, *inner), main=True)]
        ending = one.ending and replace(one.ending[0], age_s=self.now - one.ending[1])
        return RankState(beat, process, list(one.calls), ending=ending)

    # Results

    def effects(self, kind):
        """Return the effects of one type so far, each with its time."""
        return [(at, effect) for at, effect in self.log if isinstance(effect, kind)]

    @property
    def exited(self):
        return bool(self.log) and isinstance(self.log[-1][1], effects.Exit)

    @property
    def reported_at(self):
        """When the first incident was reported, or None."""
        return next((at for at, _ in self.effects(effects.SaveIncident)), None)

    @property
    def killed_at(self):
        """When the first kill was ordered, or None."""
        return next((at for at, _ in self.effects(effects.Kill)), None)

    @property
    def incidents(self):
        """Each incident as it would now stand in its file."""
        found = {}
        for _, effect in self.effects((effects.SaveIncident, effects.AddNote)):
            notes = found[effect.incident].notes if effect.incident in found else []
            if isinstance(effect, effects.AddNote):
                notes = [*notes, notices.note_line(effect.note)]
                incident = replace(found[effect.incident], resolved=effect.resolved)
            else:
                incident = store.incident_of(effect)
            found[effect.incident] = replace(incident, notes=notes)
        return list(found.values())

    @property
    def warnings(self):
        return [notices.warning_line(effect.warning) for _, effect in self.effects(effects.Warn)]

    def states_of(self, subject="world"):
        """Return the states that the world, or the "job", has entered."""
        transitions = (effect for _, effect in self.effects(effects.Transition))
        return [one.after for one in transitions if one.subject.startswith(subject)]


def _id(one):
    return f"{one.node}/{100 + one.rank}" + "+" * one.run


def training(**options):
    """Return a job that has trained healthily until FAULT_AT."""
    return FakeJob(**options).run(FAULT_AT)


def after_fault(at):
    """Match a time that is about this many seconds after FAULT_AT."""
    return pytest.approx(FAULT_AT + at, abs=0.7)
