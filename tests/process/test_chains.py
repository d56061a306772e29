"""Real ranks that wait for their own threads, tasks and children. None of them needs torch."""

from jobs import KILL, details

SCRIPT = """\
import asyncio, multiprocessing, os, queue, signal, threading, time
import hangwatch

def parse(ready):
    ready.put(int("cut off"))  # raises

def dead_thread():
    ready = queue.Queue()
    threading.Thread(target=parse, args=(ready,)).start()
    ready.get()

async def call_tool():
    await asyncio.Future()  # awaits

async def rollouts():
    await asyncio.gather(asyncio.sleep(0), call_tool())

def decode(index):
    os.kill(os.getpid(), signal.SIGKILL)

def killed_worker():
    next(multiprocessing.Pool(2).imap(decode, [0]))  # maps

def dead_child():
    ready = multiprocessing.Queue()
    multiprocessing.Process(target=parse, args=(ready,)).start()
    ready.get()  # gets

def unread_queue():
    frames = multiprocessing.Queue()
    child = multiprocessing.Process(target=frames.put, args=(bytes(500_000),))
    child.start()
    child.join()  # joins

def polled_worker():
    import dis
    with multiprocessing.Pool(1) as earlier:
        earlier.apply(int)
    pool = multiprocessing.Pool(2)
    result = pool.apply_async(decode, [0])
    while not result.ready():
        time.sleep(0.5)  # polls

multiprocessing.set_start_method("fork")
hangwatch.step()
ways = [dead_thread, lambda: asyncio.run(rollouts()), killed_worker, dead_child, unread_queue]
[*ways, polled_worker][int(os.environ["RANK"])]()
"""
LAUNCH = "for r in 0 1 2 3 4 5; do RANK=$r WORLD_SIZE=6 MASTER_PORT=1 python train.py & done; wait"


def test_each_rank_is_placed_at_the_end_of_its_chain(job):
    job.write(SCRIPT).start(["bash", "-c", LAUNCH], KILL)
    incident = job.verdict()
    found = [(s["rank"], s["role"], s["line"]) for s in incident["suspects"]]
    assert found == [
        (0, "rank", job.line("raises")),
        (1, "rank", job.line("awaits")),
        (2, "rank", job.line("maps")),
        (3, "rank", job.line("gets")),
        (3, "worker", job.line("raises")),
        (4, "rank", job.line("joins")),
        (4, "worker", None),
        (5, "rank", job.line("polls")),
    ]
    assert "(parse) died of ValueError" in details(incident, 0)
    assert "waits for a result from task call_tool" in details(incident, 1)
    assert "died of SIGKILL" in details(incident, 2)
    assert "died of ValueError" in details(incident, 3)
    assert "QueueFeederThread waits for room in a pipe" in details(incident, 5)
    assert "waits for a result from its pool's child" in details(incident, 7)
