"""Real threads and tasks that wait, read by the agent and followed by the diagnosis."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import queue
import threading
import time
import weakref
from multiprocessing.pool import ThreadPool

import pytest
from jobs import until
from scenes import report, with_parties
from scenes import scene as scene
from states import at

from hangwatch.agent import origins, places
from hangwatch.diagnosis import chains
from hangwatch.model import Frame, LocalWait, Party, Process, Thread

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def parse(ready):
    ready.put(int("cut off"))


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_queue_leads_to_the_thread_that_died_filling_it(scene, kind):
    ready, other = kind(), kind()
    scene.cleanup.callback(ready.put, None)
    scene.start(parse, ready, name="reader").join()
    scene.start(parse, other, name="unrelated").join()

    def train():
        ready.get()

    incident = scene.expect(train, "train item", "parse ValueError")
    assert incident.suspects[0].function == "parse"
    assert "waiting for a thread that raised ValueError" in incident.headline
    assert "thread reader died of ValueError" in incident.suspects[0].details[-1]
    assert incident.advice[0].startswith("Mend that error")


def test_a_queue_inside_a_wrapper_leads_to_the_thread_that_was_given_it(scene):
    def generate(wrapper):
        int("cut off")

    class Streamer:
        def __init__(self):
            self.texts = queue.Queue()

    streamer = Streamer()
    scene.cleanup.callback(streamer.texts.put, None)
    scene.start(generate, streamer).join()
    scene.expect(streamer.texts.get, "- item", "generate ValueError")


def test_an_error_that_a_future_swallowed_is_found(scene):
    ready = queue.Queue()
    pool = scene.cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(1))
    scene.cleanup.callback(ready.put, None)
    pool.submit(parse, ready)
    scene.expect(ready.get, "- item", "parse ValueError")


class Prefetcher:
    def __init__(self, scene):
        self.scene, self.ready, self.lock = scene, queue.Queue(), threading.Lock()
        scene.cleanup.callback(self.ready.put, None)

    def fill(self, work):
        work()
        for batch in ():
            self.emit(batch)

    def emit(self, batch):
        self.ready.put(batch)

    def beat(self):
        with self.lock:
            pass
        self.scene.block()

    def refresh(self):
        with self.lock:
            self.scene.block()

    def take(self):
        self.ready.get()

    def look_up(self):
        with self.lock:
            pass


def test_a_thread_that_returned_is_named_and_one_that_only_shares_the_object_is_not(scene):
    loader = Prefetcher(scene)
    scene.start(loader.beat)
    scene.start(loader.fill, bool).join()
    incident = scene.expect(loader.take, "take item", "fill ended")
    assert incident.suspects[0].function == "take"


def test_a_thread_that_was_started_again_outranks_its_earlier_death(scene):
    loader = Prefetcher(scene)
    scene.start(loader.fill, int.bit_length).join()
    scene.start(loader.fill, scene.block)
    assert scene.expect(loader.take, "take item", "block stuck").suspects[0].function == "block"


def test_a_lock_leads_to_the_thread_inside_it(scene):
    cache = Prefetcher(scene)
    scene.start(cache.beat, name="has left it")
    scene.start(cache.refresh, name="holder")
    until(cache.lock.locked, pause_s=0.001)
    until(lambda: sum(f.f_code.co_name == "block" for f in places.current_frames().values()) == 2)
    incident = scene.expect(cache.look_up, "look_up lock", "block stuck")
    assert "taken by thread holder, judging" in incident.suspects[0].details[0]


def test_an_idle_worker_does_not_become_the_place(scene):
    requests, replies = queue.Queue(), queue.Queue()
    scene.cleanup.callback(requests.put, None)

    def serve():
        replies.put(requests.get())

    def ask():
        replies.get()

    scene.start(serve)
    assert scene.expect(ask, "ask item", "serve item").suspects[0].function == "ask"


def test_an_unknown_link_is_said_to_be_unknown(scene):
    done = threading.Event()
    scene.cleanup.callback(done.set)
    scene.start(scene.block)

    def train():
        done.wait()

    [suspect] = scene.expect(train, "train event").suspects
    assert suspect.function == "train"
    assert suspect.details[-1].endswith("who should set it is unknown")


def test_a_job_that_waits_for_a_turn_on_its_own_executor_is_a_deadlock(scene):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    scene.cleanup.callback(pool.shutdown, cancel_futures=True)

    def nested():
        pool.submit(bool).result()

    def train():
        concurrent.futures.wait([pool.submit(nested)])
        pool.shutdown()

    incident = scene.expect(train, "train result", "nested turn")
    assert incident.suspects[0].details[-1].endswith("a deadlock")


def test_a_thread_pool_leads_to_its_busy_worker(scene):
    pool = ThreadPool(3)
    scene.cleanup.callback(pool.join)
    scene.cleanup.callback(pool.close)
    scene.expect(lambda: pool.map(scene.block, [1]), "<lambda> pool", "block stuck")


async def call_tool(answers):
    if not answers:
        await asyncio.get_running_loop().create_future()


async def heartbeat():
    while True:
        await asyncio.sleep(100)


async def by_gather():
    await asyncio.gather(heartbeat(), *(call_tool(index != 3) for index in range(6)))


async def by_wait():
    await asyncio.wait([asyncio.ensure_future(c) for c in (heartbeat(), call_tool(False))])


async def by_completion():
    for reply in asyncio.as_completed([call_tool(True), call_tool(False)]):
        await reply


async def by_shield():
    await asyncio.shield(call_tool(False))


async def by_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(heartbeat())
        group.create_task(call_tool(False))


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request, scene):
    """Return a function that runs a coroutine in a new loop, beside an idle task."""
    loop = pytest.importorskip(request.param).new_event_loop()

    def cancel():
        for task in asyncio.all_tasks(loop):
            task.cancel()

    def run(coroutine):
        idle = loop.create_task(heartbeat())
        with contextlib.closing(loop), contextlib.suppress(asyncio.CancelledError):
            try:
                loop.run_until_complete(coroutine)
            finally:
                loop.run_until_complete(asyncio.wait([idle, *asyncio.all_tasks(loop)]))

    run.loop = loop
    scene.cleanup.callback(loop.call_soon_threadsafe, cancel)
    return run


@pytest.mark.parametrize("collect", [by_gather, by_wait, by_completion, by_shield, by_group])
def test_a_loop_leads_to_the_await_that_gets_no_answer(scene, run, collect):
    if collect is by_group and not hasattr(asyncio, "TaskGroup"):
        pytest.skip("needs Python 3.11")
    steps = ("run result", f"{collect.__name__} result", "call_tool future")
    assert scene.expect(lambda: run(collect()), *steps).suspects[0].function == "call_tool"


def test_the_one_stuck_task_is_found_among_many_that_queue_behind_it(scene, run):
    async def limited(slots):
        async with slots:
            await call_tool(False)

    async def collect():
        slots = asyncio.Semaphore(1)
        await asyncio.gather(*[limited(slots) for _ in range(300)][::-1])

    incident = scene.expect(
        lambda: run(collect()), "run result", "collect result", "call_tool future"
    )
    assert "one of 300" in "".join(incident.suspects[0].details)


def test_a_chain_runs_through_a_loop_in_another_thread_and_on_to_a_third(scene, run):
    async def reward():
        await run.loop.run_in_executor(pool, scene.block)

    def train():
        with contextlib.suppress(concurrent.futures.CancelledError):
            asyncio.run_coroutine_threadsafe(reward(), run.loop).result()

    pool = scene.cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(1))
    scene.start(run, heartbeat())
    scene.expect(train, "train result", "reward result", "block stuck")


def test_a_task_waits_for_whatever_blocks_its_loop(scene, run):
    async def blocks():
        await asyncio.sleep(0)
        scene.block()

    pending = asyncio.run_coroutine_threadsafe(by_shield(), run.loop)
    scene.cleanup.callback(pending.cancel)
    run.loop.call_soon(run.loop.create_task, blocks())
    scene.start(run, heartbeat())
    scene.expect(lambda: pending.exception(), "<lambda> result", "by_shield loop", "block stuck")


def test_a_queue_of_a_loop_leads_to_the_task_that_died(scene, run):
    async def produce(ready):
        await ready.put(int("cut off"))

    async def consume():
        ready = asyncio.Queue()
        producer = asyncio.ensure_future(produce(ready))
        producer.add_done_callback(asyncio.Task.exception)
        await ready.get()

    scene.expect(lambda: run(consume()), "run result", "consume item", "produce ValueError")


def test_reading_runs_none_of_the_jobs_code_and_keeps_nothing_alive(scene):
    touched = []

    class Touchy(dict):
        def note(self, *_):
            touched.append(1)

        __getattr__ = __iter__ = __len__ = __bool__ = __repr__ = __eq__ = values = note
        __class__ = __dict__ = ready = property(note)

    class Batch:
        pass

    def produce(touchy, ready):
        batch = Batch()
        batches.append(weakref.ref(batch))
        scene.block()
        del batch
        freed.set()
        ready.get()
        return lambda: touchy.ready.put(touchy.absent)

    batches, ready, freed = [], queue.Queue(), threading.Event()
    scene.cleanup.callback(lambda: [ready.put(None), ready.put(None)])
    scene.start(produce, Touchy(), ready)
    gc.disable()
    try:
        scene.expect(ready.get, "- item", "block stuck")
        os.write(scene.writing, b"x")
        assert freed.wait(30)
        assert (touched, batches[0]()) == ([], None)
    finally:
        gc.enable()


def test_only_so_many_threads_are_remembered_and_the_failed_ones_longest(scene, monkeypatch):
    monkeypatch.setattr(origins, "MAX_ORIGINS", 8)
    scene.start(parse, queue.Queue(), name="reader").join()
    for _ in range(30):
        scene.start(bool).join()
    assert len(origins.remembered()) <= 8
    assert origins.remembered()[-1].name == "reader"


def waiting(name, line, on, *indexes, **fields):
    return Party("thread", name, (at(line),), LocalWait(on, indexes, len(indexes), **fields))


def test_a_chain_is_cut_at_its_limit_and_ignores_an_index_out_of_range():
    long = [waiting(f"t{index}", index, "end", index + 1, 999) for index in range(50)]
    assert len(chains.follow(with_parties(*long))) == chains.MAX_LENGTH


def test_branches_that_wait_for_each_other_end_the_walk():
    ring = (waiting("a", 1, "end", 1, 2), waiting("b", 2, "lock", 2), waiting("c", 3, "lock", 1))
    incident = report(with_parties(*ring))
    assert incident.suspects[0].details[-1].endswith("a deadlock")


def test_the_idle_tasks_of_a_server_are_not_blamed():
    idle = [Party("task", on, (at(7),), LocalWait(on)) for on in ("time", "item", "event")]
    server = waiting("MainThread", 1, "work", 1, 2, 3, inferred=True)
    assert report(with_parties(server, *idle)).suspects[0].line == 1


def test_only_the_child_that_is_joined_is_a_suspect():
    children = [
        Process(pid, parent=101, source="agent", threads=[Thread("MainThread", (at(pid),), True)])
        for pid in (7, 8)
    ]
    found = (waiting("MainThread", 1, "end", 1), Party("process", "Process-2", pid=8))
    incident = report(with_parties(*found, children=children))
    assert [(suspect.pid, suspect.line) for suspect in incident.suspects] == [(101, 1), (8, 8)]


@pytest.mark.parametrize(("loop", "blamed"), [("run", [101]), ("worker", [101, 7])])
def test_a_child_that_waits_for_a_message_is_idle_unless_it_is_in_a_pools_job(loop, blamed):
    receive = Frame("/lib/multiprocessing/connection.py", 1, "recv")
    stack = (Frame("/lib/multiprocessing/pool.py", 1, loop), at(7), receive)
    child = Process(7, parent=101, source="agent", threads=[Thread("MainThread", stack, True)])
    main = Party("thread", "MainThread", (at(1), receive), LocalWait("pipe"))
    incident = report(with_parties(main, children=[child]))
    assert [suspect.pid for suspect in incident.suspects] == blamed


def test_a_dead_child_that_no_wait_leads_to_is_told_without_advice():
    dead = Party("process", "Process-1", pid=8, ended=True, status=-9)
    incident = report(with_parties(waiting("MainThread", 1, "event"), dead))
    assert "died of SIGKILL; whether it waits" in incident.suspects[0].details[-1]
    assert "SIGKILL" not in incident.headline + "".join(incident.advice)


def test_a_loop_that_polls_a_future_leads_to_its_job(scene):
    pool = scene.cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(1))

    def train():
        futures = [pool.submit(scene.block)]
        while not all(future.done() for future in futures):
            time.sleep(0.01)

    incident = scene.expect(train, "train result", "block stuck")
    assert "judging by its code" in incident.suspects[0].details[0]
