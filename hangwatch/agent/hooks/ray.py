"""Follows Ray's driver and workers: their tasks, and their calls that submit or await work.

Nearly every such call passes through `CoreWorker`. That is a Cython class, which cannot be patched,
so Ray is given a subclass before it connects. The hooks' arguments mirror Ray's.
"""

from __future__ import annotations

import os
import sys

from .. import identity, layout, process
from ..ray import jobs, sampler
from ..ray.tasks import TaskBook
from ..safety import attempt, hide_frame, module_attribute, note_fault, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..ray.waits import Waiter

_DRIVER_MODE = 0
_NO_TIMEOUT = (-1,)  # the further arguments of `get_objects`
_SUBMISSIONS = ("submit_task", "submit_actor_task", "create_actor")
_UNEXPECTED = ("SYSTEM_ERROR", "USER_ERROR", "NODE_OUT_OF_MEMORY")  # Ray's types of a worker's exit
# The methods that block: what the user calls each, and whether its result means a timeout.
_WAITS: dict[str, tuple[str, Callable[..., bool]]] = {
    "get_objects": ("ray.get", lambda *_: False),
    "wait": ("ray.wait", lambda lists, _, wanted, *rest: len(lists[0]) < wanted),
    "wait_placement_group_ready": ("PlacementGroup.wait", lambda ready, *_: not ready),
}


class _RayHooks:
    """The observers of one process. They do nothing until it belongs to a watched job."""

    def __init__(self, module: Any) -> None:
        self._worker = module.global_worker
        self._role = identity.role()
        self._book: TaskBook | None = None
        self._sampler: sampler.TaskSampler | None = None
        self._has_tried = False  # A worker serves one job for all its life.
        self._async_task = module_attribute("ray._raylet", "async_task_id")

    @property
    def book(self) -> TaskBook | None:
        book = self._book
        return book if book is not None and book.rank is process.rank else None  # not after a fork

    def _open(self, kind: str) -> TaskBook | None:
        if (rank := process.rank) is None:
            return None
        if self.book is None:
            self._book = book = TaskBook(rank, kind)
            self._sampler = sampler.TaskSampler(book)
            rank.on_tick, rank.endpoint.read_task_stacks = self._sampler.tick, self._sampler.stacks
        return self._book

    def connecting(self, node: Any, *args: Any, mode: int = 1, **kwargs: Any) -> None:
        is_internal = str(kwargs.get("namespace")).startswith("_ray_internal")
        if mode == _DRIVER_MODE and not is_internal and self._role != identity.LAUNCHER:
            process.become_rank()
            if (book := self._open("driver")) and layout.JOB_VARIABLE in os.environ:
                started = (one for kind in node.all_processes.values() for one in kind)
                book.publish(services=[one.process.pid for one in started])
                jobs.pass_on(node, kwargs["job_config"])

    def connected(self, *args: Any, **kwargs: Any) -> None:
        if self.book and self._sampler:
            self._sampler.worker = self._worker
            self.book.rank.tracker.progress()

    def disconnecting(self, *args: Any, **kwargs: Any) -> None:
        if self.book and self._sampler:
            self._sampler.disconnect()
            self.book.waiters.all.clear()

    def loading(self, manager: Any, job: Any, descriptor: Any) -> None:
        """Join the job before a task's code is loaded, as that can import modules for minutes."""
        if self._role != identity.RAY_WORKER:
            return
        core, module = self._worker.core_worker, str(descriptor.module_name)
        detached = _is_detached(core)
        if not self._has_tried and process.rank is None:  # or else `hangwatch.start()` has run
            self._has_tried = True
            is_service = detached and module.startswith("ray.")  # It serves the whole cluster.
            if jobs.join(None if is_service else core.get_job_config(), module):
                self._open("task")
                self.connected()
        if (book := self.book) is None or book.facts["kind"] == "actor":
            return
        facts = {"name": descriptor.function_name[:80], "module": module[:80], "detached": detached}
        if not (actor := core.get_actor_id()).is_nil():
            book.is_async = core.current_actor_is_asyncio()
            book.is_concurrent = book.is_async or core.current_actor_max_concurrency() > 1
            facts.update(kind="actor", name=descriptor.class_name[:80], actor=actor.hex())
            facts.update(label=self._worker.actor_name[:80])
            # Loading the class is the first part of the task that creates the actor.
            book.task_begins(core.get_current_task_id().binary(), "__init__")
        book.publish(**facts)

    def task_begins(self, worker: Any, task: Any, *args: Any) -> None:
        if (book := self.book) is None:
            return
        module, _, name = worker.current_task_function_name.rpartition(".")
        if book.facts["kind"] == "task":
            detached = _is_detached(worker.core_worker)
            facts = {"name": name[:80], "module": module[:80], "detached": detached}
            if not facts.items() <= book.facts.items():
                book.publish(**facts)
        book.task_begins(task.binary(), name)
        if book.is_async and name == "__init__":
            book.follow_loop()

    def task_ends(self, worker: Any, task: Any, *args: Any) -> None:
        if book := self.book:
            book.task_ends(task.binary())

    def thread_started(self, thread: Any) -> None:
        if (book := self.book) and book.facts["kind"] != "driver" and sampler.is_trainer(thread):
            book.training_begins(thread)

    def task_failed(self, error: Any, *args: Any, **kwargs: Any) -> None:
        # The caller makes such an object too, but from an exception without a traceback.
        cause = sys.exc_info()[1]
        if (book := self.book) and cause is not None and cause is error.cause:
            book.task_raised(cause)

    def actor_died(self, error: Any, *args: Any, **kwargs: Any) -> None:
        text = str(error.error_msg)
        if (book := self.book) and any(f"exit type: {kind}" in text for kind in _UNEXPECTED):
            book.worker_died(str(error.actor_id))

    def submit_task(self, refs: Any, language: Any, descriptor: Any, args: Any, *rest: Any) -> None:
        if (book := self.book) and refs:
            book.submissions.note(refs[0].binary()[:24], descriptor, args, rest[2], rest[6])

    def submit_actor_task(self, refs: Any, language: Any, actor: Any, *rest: Any, **_: Any) -> None:
        if (book := self.book) and refs:
            book.submissions.note(refs[0].binary()[:24], rest[0], rest[1], place=actor)

    def create_actor(self, actor: Any, language: Any, *rest: Any, **kwargs: Any) -> None:
        if book := self.book:
            needs, strategy = rest[5] or rest[4], kwargs.get("scheduling_strategy")
            book.submissions.note(actor.binary(), rest[0], rest[1], needs, strategy)
            if not rest[0].module_name.startswith("ray."):
                book.submissions.created.append(actor)

    def async_wait_placement_group_ready(self, ref: Any, group: Any, *rest: Any) -> None:
        if book := self.book:
            book.submissions.note_group(ref, group)

    def set_get_async_callback(self, _: Any, ref: Any, callback: Any) -> None:
        future = getattr(callback, "keywords", {}).get("py_future")
        if (book := self.book) and future is not None:
            task = self._async_task.get()
            waiter = book.waiters.current() if task is None else book.waiters.of(task.binary())
            waiter.expect(future, ref)


def _is_detached(core: Any) -> bool:
    """Return whether the present task is a detached actor's, or was submitted by one."""
    return not core.get_current_root_detached_actor_id().is_nil()


def _noting(original: Any, after: Callable[..., None]) -> Any:
    """Return a method that passes the result and the arguments of `original` to `after`."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        try:
            after(result, *args, **kwargs)
        except Exception as error:
            note_fault(error)
        return result

    return method


def _waiting(original: Any, hooks: _RayHooks, call: str, timed_out: Callable[..., bool]) -> Any:
    """Return a method that makes its thread a waiter. `timed_out` judges the call's result."""

    def begin(awaited: Any, *args: Any) -> Waiter | None:
        book, refs = hooks.book, awaited if type(awaited) is list else [awaited]
        if book is None or not refs:
            return None
        waiter = book.waiters.current()
        waiter.begin(call, refs, args == _NO_TIMEOUT)
        return waiter

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        waiter = None
        try:
            waiter = begin(*args)
        except Exception as error:
            note_fault(error)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            if waiter is not None:
                waiter.end(type(error).__name__ == "GetTimeoutError")
            hide_frame(error)
            raise
        try:
            if waiter is not None:
                waiter.end(timed_out(result, *args))
        except Exception as error:
            note_fault(error)
        return result

    return method


def _watched_core(base: Any, hooks: _RayHooks) -> type:
    methods = {name: _waiting(getattr(base, name), hooks, *rest) for name, rest in _WAITS.items()}
    for name in (*_SUBMISSIONS, "async_wait_placement_group_ready", "set_get_async_callback"):
        if hasattr(base, name):
            methods[name] = _noting(getattr(base, name), getattr(hooks, name))
    return type(base.__name__, (base,), {**methods, "__slots__": (), "__module__": base.__module__})


def watch_worker(module: Any) -> None:
    """Hook `ray._private.worker`, which has imported everything else that is hooked here."""
    hooks, raylet = _RayHooks(module), sys.modules["ray._raylet"]
    raylet.CoreWorker = _watched_core(raylet.CoreWorker, hooks)  # type: ignore[attr-defined]
    observe(module, "connect", hooks.connecting, hooks.connected)
    observe(module, "disconnect", hooks.disconnecting)
    observe(sys.modules["ray.exceptions"].ActorDiedError, "__init__", after=hooks.actor_died)
    if identity.role() == identity.RAY_WORKER:
        attempt(jobs.drop_empty_entry)
        observe(module.FunctionActorManager, "load_actor_class", hooks.loading)
        observe(module.FunctionActorManager, "get_execution_info", hooks.loading)
        observe(module.Worker, "record_task_log_start", hooks.task_begins)
        observe(module.Worker, "record_task_log_end", hooks.task_ends)
        observe(module.RayTaskError, "__init__", after=hooks.task_failed)
        observe(sys.modules["threading"].Thread, "start", after=hooks.thread_started)


def watch_environments(context: Any) -> None:
    """Keep the agent in a worker whose runtime environment sets PYTHONPATH."""
    observe(context, "update_envs", after=jobs.keep_agent)


def watch_training(thread_runner: Any) -> None:
    """Record the exception that ends a training function, which Ray Train catches and sends on."""

    def failed(error: BaseException, *args: Any, **kwargs: Any) -> None:
        if process.rank is not None and isinstance(error, Exception):
            process.rank.exits.function_failed(error)

    observe(thread_runner, "construct_user_exception_with_traceback", failed)


def watch_bars(module: Any) -> None:
    """Count the moves of Ray's own progress bars."""

    def moved(bar: Any, n: Any = 1) -> None:
        if n:
            process.tracker.progress()

    observe(module.tqdm, "update", moved)
