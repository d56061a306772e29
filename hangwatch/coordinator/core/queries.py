"""Answers the user's commands, which look into the job and change nothing in it."""

from collections.abc import Callable, Mapping
from functools import partial

from hangwatch.coordinator import status
from hangwatch.coordinator.core import focus
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.monitor import Watch
from hangwatch.coordinator.core.requests import Questions, Want
from hangwatch.coordinator.core.summary import Summary
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis import merged_stacks
from hangwatch.model import Snapshot
from hangwatch.model.status import Dump, Status
from hangwatch.runtime import words
from hangwatch.transport import wire

Respond = Callable[[wire.Reply], None]

_MAX_WAITING = 16  # for one dump
_KEPT_S_A_RANK = 1 / 2**15  # A large job's status takes a while to make, so it is used again.


class Visitors:
    def __init__(
        self, job: Job, questions: Questions, summary: Summary, watches: Mapping[World, Watch]
    ) -> None:
        self._job, self._questions, self._summary, self._watches = job, questions, summary, watches
        self._status: tuple[Status, float] | None = None  # and until when it holds
        self._waiting: dict[bool, list[Respond]] = {}  # by whether they want C frames

    def receive(self, look: wire.Query, reply: Respond, now: float) -> None:
        home = self._job.nodes.home
        if home is not None and home.heartbeat.head is not None:
            reply(wire.Reply(head=home.heartbeat.head))
        elif look.topic == "status":
            reply(wire.Reply(status=self._describe(now)))
        elif look.topic == "record":
            reply(wire.Reply(record=self._summary.record()))
        else:
            self._dump(look.topic == "native stacks", reply, now)

    def _describe(self, now: float) -> Status:
        paused = self._job.nodes.home is not None and self._job.nodes.home.heartbeat.paused
        if self._status is not None and now < self._status[1] and not paused:
            return self._status[0]
        job, plan = self._job, self._job.plan
        worlds = [
            status.describe(world, job.nodes, watch.outlook, now)
            for world, watch in sorted(self._watches.items(), key=lambda item: -item[0].size)
            if world.members
        ]
        for described in worlds if paused else ():
            described.state, described.summary = "suspended", "no time counts until it is resumed"
        notices = job.output.notices
        states = [world.state for world in worlds]
        states += ["hung"] if any(n.hangs and n.open for n in notices) and not worlds else []
        found = Status(
            job=plan.name,
            host=plan.node,
            out=plan.out,
            script=job.setup.get("script"),
            running_s=round(now, 1),
            state="hung" if "hung" in states else next(iter(states), "starting"),
            worlds=worlds,
            incidents=notices,
            notes=self._notes(),
        )
        kept_s = 0 if paused else _KEPT_S_A_RANK * sum(world.size for world in worlds)
        self._status = (found, now + kept_s)
        return found

    def _notes(self) -> list[str]:
        nodes = self._job.nodes
        notes = []
        if nodes.apart is not None:
            notes.append(
                f"this node is not in touch with {nodes.apart.head}, so it sees only itself"
            )
        if lost := [node.name for node in nodes.present() if node.lost]:
            notes.append(words.nodes(lost, "does not answer", "do not answer"))
        return notes

    def _dump(self, native: bool, reply: Respond, now: float) -> None:
        """Those who ask while a dump is under way get that one."""
        waiting = self._waiting.setdefault(native, [])
        waiting += [reply][: _MAX_WAITING - len(waiting)]
        if len(waiting) > 1:
            return
        worlds = [world for world in self._job.worlds.all if world.alive]
        dumps: dict[World, Dump] = {}

        def finish() -> None:
            if len(dumps) == len(worlds):
                for tell in self._waiting.pop(native):
                    tell(wire.Reply(dumps=sorted(dumps.values(), key=lambda dump: -dump.size)))

        def answered(world: World, snapshot: Snapshot, *times: float) -> None:
            dumps[world] = Dump(snapshot.size, *merged_stacks(snapshot, native))
            finish()

        for world in worlds:
            chosen = None if world.size <= focus.WHOLE_WORLD else set[int]()
            want = Want(stacks=True, focus=chosen, native=native, visit=True)
            self._questions.ask(world, want, now, partial(answered, world))
        finish()
