"""Describes a Ray process's lasting tasks and their waits, from the agent's thread."""

from __future__ import annotations

import _thread
from time import monotonic

from .. import places
from ..safety import module_attribute
from . import coroutines, parking, work
from .tasks import Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .tasks import TaskBook
    from .waits import Waiter
    from .work import Record

_INTERVAL_S = 0.5
_MAX_TASKS, _MAX_WORK = 32, 96  # in one record
# The pauses between readings of the cluster. Thousands of workers may be waiting at once.
_DRIVER_READING_S, _WORKER_READING_S, _LONGEST_READING_S = 2.0, 6.0, 30.0
_TRAINERS = ("TrainingThread(", "RunnerThread")  # The threads of Ray Train, by name or by class.


def is_trainer(thread: Any) -> bool:
    """Return whether Ray Train or Ray Tune runs the user's function in this thread."""
    return any(str(name).startswith(_TRAINERS) for name in (thread.name, type(thread).__name__))


class TaskSampler:
    """Keeps the record of a `TaskBook` up to date."""

    def __init__(self, book: TaskBook) -> None:
        self._book = book
        self.worker: Any = None  # Ray's own object, for as long as its core may be called.
        self._in_use = _thread.allocate_lock()
        self._sampled_at = 0.0
        self._published: object = None
        self._main_thread = book.rank.endpoint.main_thread
        self._callbacks: dict[int, object] = {}  # What each event loop was running.
        self._cluster: work.Cluster | None = None
        self._unstarted: set[str] = set()  # The work that the last sample asked the cluster about.
        self._read_after, self._read_pause_s = 0.0, 0.0
        self._stacks: dict[str, list[places.FrameRow]] = {}
        self._past_moves = 0  # Those of helper threads that have ended.

    def disconnect(self) -> None:
        """Stop calling Ray's core, which ends the process if it is used after its shutdown."""
        self.worker = None
        if self._in_use.acquire(timeout=2.0):
            self._in_use.release()

    def tick(self) -> None:
        if monotonic() - self._sampled_at >= _INTERVAL_S:
            self._sample()

    def stacks(self) -> dict[str, list[places.FrameRow]]:
        """Return the stack of each task that the main thread's does not show, by the task's id."""
        self._sample(in_full=True)
        return self._stacks

    def _sample(self, in_full: bool = False) -> None:
        book = self._book
        self._sampled_at = monotonic()
        frames = places.current_frames()
        self._follow_training(frames)
        if self._main_thread != book.rank.endpoint.main_thread:
            self._main_thread = book.rank.endpoint.main_thread
            book.rank.endpoint.publish()
        with self._in_use:
            sampled = self._describe(frames, in_full)
        # The facts are compared too, since two threads that publish may overtake each other.
        if (state := (sampled, dict(book.facts))) != self._published:
            book.sampled, self._published = sampled, state
            book.publish()

    def _follow_training(self, frames: dict[int, FrameType]) -> None:
        """Adopt a thread that a task has left behind to train, for as long as it does."""
        book, rank = self._book, self._book.rank
        ident = book.training.thread if book.training else rank.tracker.stepping_thread
        thread = module_attribute("threading", "_active").get(ident)
        own = type(thread).__name__ in ("_MainThread", "_DummyThread")
        if book.facts["kind"] == "driver" or own or ident in parking.loop_threads():
            return
        stack = places.rows(frames.get(ident or 0))
        trains = thread and (is_trainer(thread) or any(rank.code.is_user(r[0]) for r in stack))
        if trains and book.training is None:
            book.training_begins(thread)
        elif not trains and book.training is not None:
            book.training_ends()

    def _describe(self, frames: dict[int, FrameType], in_full: bool) -> dict[str, object]:
        book = self._book
        running = [*filter(None, [book.training]), *book.in_order()]
        for task in running:
            task.samples += 1
        lasting = [task for task in running if task.samples > 1][:_MAX_TASKS]
        suspended = {}
        if book.is_async:
            threads = list(frames.values()) if in_full else []
            suspended = coroutines.read(book.rank.code.is_user, threads) if lasting else {}
            lasting = self._unless_loop_is_blocked(lasting, frames)
        busy: set[object] = {
            *(task.thread for task in running + lasting),
            *(task.id for task in running),
        }
        helpers = self._helpers(busy, frames)
        room, self._stacks, records = [_MAX_WORK], {}, []
        for task in lasting:
            if task.thread is None:
                own = suspended.get(task.id) or coroutines.Suspended()
                parked, stack = own.parked, own.stack
                task.countdown = task.countdown or coroutines.Countdown()
                task.countdown.note(own.count)
            else:
                parked = self._is_parked(task, frames.get(task.thread))
                other = task.thread != book.rank.endpoint.main_thread
                stack = places.rows(frames.get(task.thread)) if other else []
            records.append(self._record(task, parked, helpers, room))
            if stack:
                self._stacks[records[-1]["id"]] = stack
        self._explain([one for record in records for one in record["awaits"]])
        # A worker's core may shut down unannounced, but only while it runs nothing.
        core, submissions = self._core(), book.submissions
        return {
            "tasks": records,
            "turnover": book.turnover,
            "last_ended": book.last_ended,
            "has_submitted": submissions.has_any,
            "created": submissions.lately_alive(core) if core and running else [],
        }

    def _unless_loop_is_blocked(
        self, tasks: list[Task], frames: dict[int, FrameType]
    ) -> list[Task]:
        """Return one task for a loop that stands in one callback, since its others cannot run."""
        before = self._callbacks
        threads = parking.loop_threads()
        self._callbacks = {ident: parking.running_callback(frames.get(ident)) for ident in threads}
        blocked = next(
            (t for t in threads if (c := self._callbacks[t]) and c == before.get(t)), None
        )
        first = next((task for task in tasks if task.thread is None), None)
        if blocked is None or first is None:
            return tasks
        alone = len(self._book.running) == 1
        kept = [task for task in tasks if task.thread is not None]
        blocking = Task(first.id, first.name if alone else "", blocked)
        blocking.number, blocking.step = first.number, first.step
        blocking.countdown = first.countdown
        return [*kept, blocking]

    def _helpers(self, busy: set[object], frames: dict[int, FrameType]) -> list[Waiter]:
        """Return the waiters that are no task, and forget those that have ended."""
        waiters, found = self._book.waiters.all, []
        for key, waiter in list(waiters.items()):
            waiter.expire()
            if key not in busy and (key in frames or waiter.futures or waiter.refs):
                found.append(waiter)
            elif key not in busy:
                self._past_moves += waiters.pop(key, waiter).moves
        return found

    def _is_parked(self, task: Task, frame: FrameType | None) -> bool:
        if self._book.is_concurrent and task.native_id:
            task.poll_watch = task.poll_watch or parking.PollWatch(task.native_id)
            if task.poll_watch.polls():
                return True
        return parking.is_in_a_wait(frame)

    def _record(self, task: Task, parked: bool, helpers: list[Waiter], room: list[int]) -> Record:
        book = self._book
        own = book.waiters.of(task.id if task.thread is None else task.thread)
        call, refs, more = self._awaited([own], with_futures=parked or task.thread is None)
        moves = own.moves + (task.countdown.moves if task.countdown else 0)
        endless = refs and own.refs and own.endless and not any(one.refs for one in helpers)
        # Elsewhere no other call can arrive and help this task on.
        open_ended = (parked and (book.is_concurrent or book.training)) or own.gave_up_at
        if parked and not refs:
            call, refs, more = self._awaited(helpers, with_futures=True)
            moves += self._past_moves + sum(helper.moves for helper in helpers)
        elif refs:
            open_ended = False
        awaits = [work.group_record(ref.hex()) for ref in refs if work.is_group(ref)]
        if objects := [ref for ref in refs if not work.is_group(ref)]:
            awaits += book.submissions.describe(self._core(), objects, room) if self._core() else []
        # Ray Train's controller polls its workers all the time, also when they are stuck. It thus
        # has no progress of its own to be judged by, and must count as parked.
        polls = book.facts.get("module", "").startswith("ray.train.") and task is not book.training
        return {
            "id": task.id[:8].hex(),
            "name": task.name[:80],
            "moves": 0 if polls else moves,
            "parked": bool(polls or open_ended or more or (refs and room[0] <= 0)),
            "call": call,
            "awaits": awaits,
            "endless": bool(endless and not (book.is_concurrent or book.training)),
            "number": task.number,
            "untried": (task.number, task.step, own.moves) == (1, book.rank.tracker.steps, 0),
        }

    def _core(self) -> Any:
        return getattr(self.worker, "core_worker", None)

    def _awaited(self, waiters: list[Waiter], with_futures: bool) -> tuple[str, list[Any], bool]:
        """Return the call in which these wait, their unready objects, and whether more follow."""
        call, refs, more, core = "", list[object](), False, self._core()
        for waiter in waiters if core else ():
            blocking, cut = waiter.blocked_on(core)
            expected = waiter.expected() if with_futures and not blocking else []
            call = call or (waiter.call if blocking else "await" if expected else "")
            refs, more = refs + blocking + expected, more or cut
        return call, refs, more

    def _explain(self, awaits: list[Record]) -> None:
        """Say which of the work is queued. The cluster is asked ever more rarely while it lasts."""
        for record in awaits:
            awaits += record.get("inputs", ())
        unsure = [record for record in awaits if "needs" in record]
        before, self._unstarted = self._unstarted, {record["id"] for record in unsure}
        if before.isdisjoint(self._unstarted):
            is_driver = self._book.facts["kind"] == "driver"
            self._read_pause_s = _DRIVER_READING_S if is_driver else _WORKER_READING_S
            self._cluster, self._read_after = None, monotonic() + self._read_pause_s
        elif monotonic() >= self._read_after:
            self._read_pause_s = min(1.25 * self._read_pause_s, _LONGEST_READING_S)
            self._read_after = monotonic() + self._read_pause_s
            try:
                self._cluster = work.Cluster(self.worker.gcs_client)
            except Exception:  # The GCS is busy or gone, and Ray has its own errors for that.
                self._cluster = None
        for record in unsure if self._cluster else ():
            self._cluster.explain(record)  # type: ignore[union-attr]
