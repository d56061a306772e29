"""Keeps the list of the tasks that a process runs, and chooses the thread that acts for it.

The rest of the agent follows one main thread. Ray may run the user's code in any thread, so the
main thread here is the one that trains, or else that of the oldest task.
"""

from __future__ import annotations

import _thread

from .. import layout
from ..introspection import describe_error
from ..safety import module_attribute, thread_ident
from . import parking
from .waits import Waiters
from .work import Submissions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..rank import RankAgent
    from .coroutines import Countdown

SCRIPT, TRAINING = b"script", b"training"  # The ids of the work that is no task of Ray's.
_MAX_DEATHS = 64


class Task:
    """Something that the process is running. `thread` is None for an asynchronous task."""

    def __init__(self, id: bytes, name: str, thread: int | None, native_id: int = 0) -> None:
        self.id, self.name, self.thread, self.native_id = id, name, thread, native_id
        self.samples = 0  # How many have seen it.
        self.number = 0  # Which of the process's tasks of this name it is, counting from 1.
        self.step = 0  # The process's step when it began.
        self.poll_watch: parking.PollWatch | None = None
        self.countdown: Countdown | None = None


class TaskBook:
    """The state of a driver or a worker. `facts` are its record's fields that seldom change."""

    def __init__(self, rank: RankAgent, kind: str) -> None:
        self.rank = rank
        self.facts: dict[str, Any] = {"kind": kind, "name": "", "deaths": []}
        self.running: dict[bytes, Task] = {}  # The oldest is first.
        self.training: Task | None = None
        self.is_concurrent = False  # The actor can run several tasks at once.
        self.is_async = False
        self.turnover = 0  # How many tasks have ended beside others that went on.
        self._begun: dict[str, int] = {}  # How many tasks of each name.
        self._stepping: set[str] = set()  # The names of a threaded actor's tasks that make steps.
        self.last_ended = ("", 0)  # That task's name and number.
        self.waiters = Waiters()
        self.submissions = Submissions()
        self.sampled: dict[str, object] = {}  # The rest of its record.
        if kind == "driver":
            self.running[SCRIPT] = Task(SCRIPT, "", rank.endpoint.main_thread)

    def publish(self, **facts: object) -> None:
        """Write the record to the journal, with these facts changed."""
        self.facts.update(facts)
        self.rank.journal.put(layout.RAY_SLOT, {**self.facts, **self.sampled})

    def task_begins(self, key: bytes, name: str) -> None:
        thread = None if self.is_async else thread_ident()
        task = Task(key, name, thread, _thread.get_native_id())
        task.number = self._begun[name] = self._begun.get(name, 0) + 1
        task.step = self.rank.tracker.steps
        if self.facts.get("raised"):
            self.publish(raised=None)
        self.running[key] = task
        self._follow_oldest(turned_over=len(self.running) == 1)

    def task_ends(self, key: bytes) -> None:
        task = self.running.pop(key, None)
        if task is not None:
            self.last_ended, tracker = (task.name[:80], task.number), self.rank.tracker
            stepped = task.step != tracker.steps and task.thread == tracker.stepping_thread
            if stepped and self.is_concurrent:
                self._stepping.add(task.name)
        self.waiters.all.pop((task and task.thread) or key, None)
        self.turnover += self.training is None
        if not self.running and self.training is None:
            self.rank.tracker.clock.disturbed = True  # The wait for a call is no part of a step.
        self._follow_oldest(turned_over=not self.running)

    def in_order(self) -> list[Task]:
        """Return the running tasks: those of methods that make steps, and then the oldest."""
        return sorted(self.running.values(), key=lambda one: one.name not in self._stepping)

    def _follow_oldest(self, turned_over: bool) -> None:
        """Let the oldest task stand for the process, unless another task or thread trains.

        Calls that come and go beside older work are no progress of that work. They may be polls.
        """
        if self.training is not None:
            return
        rank = self.rank
        try:
            oldest = next(iter(self.in_order() if self._stepping else self.running.values()), None)
        except RuntimeError:
            return  # Another thread has begun or ended a task, and comes here next.
        # The agent's thread needs the GIL, which a stuck task may never let go of.
        rank.tracker.counters[layout.RAY_TASK] = (
            int.from_bytes(oldest.id[:8], "big") if oldest else 0
        )
        if oldest is not None and oldest.thread is not None:
            rank.endpoint.main_thread = oldest.thread
        if turned_over:
            rank.tracker.progress()

    def follow_loop(self) -> None:
        """Make the actor's event loop the main thread, once Ray has started it."""
        if self.training is None and (threads := parking.loop_threads()):
            self.rank.endpoint.main_thread = threads[0]

    def training_begins(self, thread: Any) -> None:
        """Treat a thread as a task, since it runs the training loop beside Ray's own calls."""
        self.training = Task(TRAINING, "", thread.ident, thread.native_id)
        self.rank.endpoint.main_thread = thread.ident
        self.rank.tracker.counters[layout.RAY_TASK] = 0
        self.rank.tracker.progress()

    def training_ends(self) -> None:
        self.training = None
        self.rank.endpoint.main_thread = module_attribute("threading", "_main_thread").ident
        self.follow_loop()
        self._follow_oldest(turned_over=True)

    def task_raised(self, error: BaseException) -> None:
        """Keep the exception of a task, until the next one begins. Its caller may never look."""
        described: dict[str, Any] = describe_error(error)
        self.publish(raised={**described, "stack": described["stack"][-12:]})

    def worker_died(self, actor: str) -> None:
        """Note that Ray has called the death of this actor unexpected."""
        if actor not in self.facts["deaths"]:
            self.publish(deaths=[*self.facts["deaths"], actor][-_MAX_DEATHS:])
