"""What the agent makes of a Ray process's polls and coroutines. Strings stand in for objects."""

import asyncio
import contextvars
import sys
import threading
from types import SimpleNamespace

import pytest

from hangwatch.agent.ray import coroutines
from hangwatch.agent.ray.waits import Waiter


def poll(waiter, ref, ready):
    waiter.begin("ray.wait", [ref], False)
    waiter.end(timed_out=not ready)


def test_a_loop_that_polls_each_object_in_turn_is_one_wait_for_the_unready_one():
    waiter = Waiter()
    for _ in range(10):
        poll(waiter, "stuck", ready=False)
        poll(waiter, "finished", ready=True)
    assert (waiter.moves, waiter.refs) == (1, ["stuck"])


def test_a_loop_that_gets_new_objects_between_its_polls_makes_progress():
    waiter = Waiter()
    for step in range(10):
        poll(waiter, "evaluation", ready=False)
        poll(waiter, f"batch {step}", ready=True)
    assert (waiter.moves, waiter.refs) == (10, ())


@pytest.mark.parametrize(
    ("counts", "moves"), [((9, 8, 8, 5, 2), 3), ((2, 1) * 10, 1), ((3, 2, 9, 8), 2)]
)
def test_coroutines_that_finish_are_progress_unless_they_only_come_and_go(counts, moves):
    countdown = coroutines.Countdown()
    for count in counts:
        countdown.note(count)
    assert countdown.moves == moves


def test_a_coroutines_stack_goes_on_in_the_thread_that_it_awaits(monkeypatch):
    task_id = contextvars.ContextVar("task_id")
    monkeypatch.setitem(sys.modules, "ray._raylet", SimpleNamespace(async_task_id=task_id))
    began, release = threading.Event(), threading.Event()

    def reward():
        began.set()
        release.wait()

    async def rollout(turn):
        async with turn:
            await asyncio.to_thread(reward)

    async def generate():
        task_id.set(SimpleNamespace(binary=lambda: b"task"))
        turn = asyncio.Lock()
        await asyncio.gather(*(rollout(turn) for _ in range(3)))

    async def look():
        running = asyncio.create_task(generate())
        try:
            while not began.is_set():
                await asyncio.sleep(0.01)
            return coroutines.read(__file__.__eq__, sys._current_frames().values())[b"task"]
        finally:
            release.set()
            await running

    found = asyncio.run(look())
    assert found.count == 4
    assert [name for file, _, name in found.stack if file == __file__] == ["rollout", "reward"]
