"""A simulated Ray job on one node, around the real coordinator core and on a fake clock.

A test says what each process runs and awaits. A process makes no progress unless it is in `moving`.
"""

import states
from msgspec.structs import replace

from hangwatch.coordinator import store
from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.coordinator import Coordinator
from hangwatch.coordinator.core.events import IncidentSaved, Peer, Received, Tick, TickMeasured
from hangwatch.model import Call, Count, Process, RankHeartbeat, RankState, Thread
from hangwatch.model.actors import RayProcess, RayTask, Shortage, Work
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import EVERY_PHASE, Settings
from hangwatch.report import notices
from hangwatch.transport import wire

_PEER, _TICK_S = Peer(True, b"n1"), 0.5


def call(actor, task="go", **fields):
    """Return the work of a call to an actor, whose name is also its id."""
    return Work("task", task, actor, f"{actor}.{task}", **fields)


def pending(name, resource="GPU", total=0.0, kind="task"):
    """Return work that is queued for one of a resource, of which none is free."""
    lack = Shortage(resource, 1.0, 0.0, total, "node")
    actor = name if kind == "actor" else ""
    return Work(kind, name, actor, name, needs={resource: 1.0}, queued=True, lacks=(lack,))


def task(*awaits, id="go", **fields):
    return RayTask(id, id, call="ray.get" if awaits else "", awaits=awaits, **fields)


class FakeRay:
    """The processes are known by their names. Each stands at the line that is its pid."""

    def __init__(self, timeout=10.0, on_hang="report"):
        settings = Settings(timeout={EVERY_PHASE: timeout} if timeout else {}, on_hang=on_hang)
        self.core = Coordinator(JobPlan(settings, "/out", "n1", 1, wrapped=True))
        self.now, self.beats, self.moving, self.log = 0.0, {}, set(), []
        self.endings, self.errors, self.status = {}, {}, None
        self._moved_at, self._requests = {}, []

    def add(self, name, *tasks, kind="actor", rank=None, calls=0, size=2, world="a", **ray):
        """Add or replace a process. One with a `rank` has made `calls` collectives in its world."""
        pid = self.beats[name].pid if name in self.beats else 100 + len(self.beats)
        actor, title = name if kind == "actor" else "", name.rstrip("0123456789")
        title = "" if kind == "driver" else title
        ray = RayProcess(kind, title, actor=actor, tasks=tasks, busy=bool(tasks), **ray)
        beat = RankHeartbeat(id=name, host="n1", pid=pid, ray=ray)
        if rank is not None:
            counts = [Count(states.channel(range(size), world), calls)]
            beat = replace(beat, rank=rank, size=size, key=world, asked=(world, rank), epoch=1)
            beat = replace(beat, counts=counts, step=5, phase="train")
        self.beats[name], self._moved_at[name] = beat, self.now
        return self

    def driver(self, *awaits):
        return self.add("driver", task(*awaits, id="script"), kind="driver")

    def change(self, name, **fields):
        self.beats[name] = replace(self.beats[name], **fields)
        return self

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self.now < end and not until():
            self.now += _TICK_S
            self._moved_at |= dict.fromkeys(self.moving, self.now)
            beats = list(map(self._beat, self.beats))
            ended = {"last": self.status is not None, "failed": bool(self.status)}
            messages = [wire.Heartbeat("n1", "n1", beats, sent_at=self.now, **ended)]
            for request in self._requests:
                found = [self._state(name) for name in request.ids if name in self.beats]
                messages.append(wire.StateReply("n1", request.request_id, found))
            self._requests = []
            received = Received([(_PEER, message) for message in messages], self.now)
            for event in (received, Tick(), TickMeasured(0.0)):
                self._handle(event)
        return self

    def _handle(self, event):
        for effect in self.core.handle(event, self.now):
            self.log.append(effect)
            if isinstance(effect, (effects.SaveIncident, effects.AddNote)):
                self._handle(IncidentSaved(effect.incident, effect.revision))
            elif isinstance(message := getattr(effect, "message", None), wire.StateRequest):
                self._requests.append(message)
            elif isinstance(message, wire.ForgetRanks):
                self.beats = {k: beat for k, beat in self.beats.items() if k not in message.ids}

    def _beat(self, name):
        beat, age_s = self.beats[name], self.now - self._moved_at[name]
        if beat.ray is None:
            return replace(beat, progress_age_s=age_s)
        tasks = tuple(replace(one, age_s=age_s) for one in beat.ray.tasks)
        ray = replace(beat.ray, tasks=tasks, turnover_age_s=age_s)
        return replace(beat, ray=ray, progress_age_s=age_s)

    def _state(self, name):
        beat = self._beat(name)
        main = Thread("MainThread", (states.at(beat.pid),), main=True)
        made = [Call(c.channel.key, c.issued, "all_reduce", 5, main.stack) for c in beat.counts]
        process = Process(beat.pid, source="agent", threads=[main])
        ending, error = self.endings.get(name), self.errors.get(name)
        return RankState(beat, process, made, ending=ending, task_error=error)

    def effects(self, kind):
        return [effect for effect in self.log if isinstance(effect, kind)]

    @property
    def incidents(self):
        """The latest form of each incident, in words."""
        saved = {effect.incident: effect for effect in self.effects(effects.SaveIncident)}
        return list(map(store.incident_of, saved.values()))

    @property
    def outcome(self):
        """The kind of the only incident, and the names of the processes that it blames."""
        [incident] = self.incidents
        names = {beat.pid: name for name, beat in self.beats.items()}
        return incident.kind, sorted(names[suspect.pid] for suspect in incident.suspects)

    @property
    def said(self):
        """The notes and warnings so far."""
        notes = [notices.note_line(effect.note) for effect in self.effects(effects.AddNote)]
        return notes + [notices.warning_line(e.warning) for e in self.effects(effects.Warn)]
