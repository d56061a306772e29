"""The questions that are under way to the relays, each until its snapshot can be put together."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.snapshots import Gathering
from hangwatch.coordinator.core.worlds import World
from hangwatch.coordinator.sockets import Sockets
from hangwatch.model import Snapshot
from hangwatch.transport import wire

Answered = Callable[[Snapshot, float, float], None]  # with the time that it is of, and the present

ANSWER_WAIT_S = 1.8
_LAST_WAIT_S, _NATIVE_WAIT_S = 6.0, 20.0


@dataclass
class Want:
    stacks: bool  # Without them only journals are read, which the ranks cannot feel.
    calls: int = 1  # of each rank's most recent
    periods: list[tuple[int, int]] = field(default_factory=list)
    focus: set[int] | None = None  # In a large world, the ranks that are heard out.
    due_at: float | None = None  # Asked ahead of a deadline, it shows how things will stand then.
    native: bool = False
    visit: bool = False


@dataclass
class _Question:
    world: World
    want: Want
    asked_at: float
    pending: set[str]  # nodes
    gathering: Gathering
    answered: Answered
    heard_at: float


class Questions:
    def __init__(self, job: Job, sockets: Sockets) -> None:
        self._job = job
        self._sockets = sockets
        self._open: dict[int, _Question] = {}
        self._asked = 0

    def ask(self, world: World, want: Want, now: float, answered: Answered) -> None:
        nodes, seats, focus = self._job.nodes, world.seats(), want.focus
        everyone = focus is None or want.stacks
        ids: dict[str, list[str]] = {}
        for rank in seats if everyone else seats.keys() & (focus or ()):
            ids.setdefault(seats[rank].node, []).append(seats[rank].beat.id)
        whole = {seats[rank].beat.id for rank in focus or () if rank in seats}
        self._asked += 1
        pending = {node for node in ids if nodes.answers(node, now)}
        for node in pending:
            ask = wire.StateRequest(self._asked, ids[node], want.stacks, want.calls, want.periods)
            ask.full_ids = None if focus is None else [one for one in ids[node] if one in whole]
            ask.native, ask.for_user = want.native, want.visit
            self._sockets.send(nodes.all[node].route, ask)
        gathering = Gathering(self._job, world, asked=None if everyone else focus)
        self._open[self._asked] = _Question(world, want, now, pending, gathering, answered, now)

    def hear(self, answer: wire.StateReply, now: float) -> None:
        question = self._open.get(answer.request_id or 0)
        if question is not None and answer.node in question.pending:
            question.pending.remove(answer.node)
            question.heard_at = now
            question.gathering.add(answer, max(question.asked_at, now - ANSWER_WAIT_S))

    def settle(self, now: float, behind: bool) -> None:
        """`behind`: messages wait to be read, and answers may be among them."""
        for number, question in list(self._open.items()):
            if not self._awaits(question, now, behind):
                del self._open[number]
                aged = self._job.nodes.rhythm.heartbeat_s > 1  # Its first answers are seconds old.
                at = max(now, question.want.due_at or now)
                snapshot = question.gathering.assemble(at, aged)
                question.answered(snapshot, at if aged else question.asked_at, now)

    def _awaits(self, question: _Question, now: float, behind: bool) -> bool:
        nodes = self._job.nodes
        wait_s = ANSWER_WAIT_S
        last = self._job.ending and question.pending == {nodes.home and nodes.home.heartbeat.node}
        if last or question.want.visit:  # There is no second asking, and no hang is kept waiting.
            wait_s = _NATIVE_WAIT_S if question.want.native else _LAST_WAIT_S
        # Very many answers take a while to read, so there it is the last one that counts.
        since = min(
            now if behind else question.heard_at,
            question.asked_at + 2 * nodes.rhythm.extra_timeout_s,
        )
        return now - since < wait_s and any(not nodes.all[n].dismissed for n in question.pending)
