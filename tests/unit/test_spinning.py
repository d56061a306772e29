"""Which CPU time of a GPU rank is work, from the agent's sample to the rank's heartbeat."""

import os
import time
from types import SimpleNamespace

import pytest

from hangwatch.agent import layout, phases
from hangwatch.agent.journal import Journal
from hangwatch.agent.stands import SYNCHRONISING
from hangwatch.model import Gpu
from hangwatch.node.tracker import RankTracker
from hangwatch.probes import procfs

MAIN, PYTHON_THREAD = os.getpid(), 1
IDENTITY = {"pid": MAIN, "rank": 0, "size": 1, "epoch": 0, "recovers": False}
IDENTITY |= dict.fromkeys(("parent", "key", "variable", "asked"))
IDENTITY |= {"user": [], "library": [], "frameworks": []}
PENDING = {"rows": [(1, 7, 6, None)]}
CONNECTING = {**PENDING, "blocked_in": (1, 7)}


def thread(name="python", cpu=1.0, kernel=0.0, faults=0, state="R"):
    """Return what a thread uses in each second."""
    return procfs.ThreadUse(name, state, cpu, kernel * cpu, faults, float(state == "R"))


ASLEEP, RUNNING, STARVED = thread(cpu=0, state="S"), thread(), thread(cpu=0.01)
PROXY, AUTOGRAD = thread("NCCL Progress 0"), thread("pt_autograd_0")
POLLING = thread(kernel=0.6)


class Rank:
    """A real journal and tracker, whose /proc is made up."""

    def __init__(self, folder, monkeypatch):
        self.now, self.rates, self.ended_cpu, self.child_cpu = 0, {}, 0.0, 0.0
        self.reads = 0
        self.journal = Journal(str(folder / f"{MAIN}-1.journal"), IDENTITY)
        self.tracker = RankTracker(folder / f"{MAIN}-1.journal", "host", 0.0)
        monkeypatch.setattr(procfs, "descendants", lambda *args: [2])
        monkeypatch.setattr(procfs, "bytes_moved", lambda pid: 0)
        monkeypatch.setattr(procfs, "thread_ids", lambda pid: list(self.rates))
        monkeypatch.setattr(procfs, "threads", self._threads)
        monkeypatch.setattr(procfs, "stat", self._stat)
        monkeypatch.setattr(procfs, "runnable_s", self._runnable_s)
        monkeypatch.setattr(self.tracker, "_is_background_script", lambda: False)

    def _threads(self, pid, ids):
        ids = set(ids)
        self.reads += len(ids)
        return {
            tid: procfs.ThreadUse(*rate[:2], *(value * self.now for value in rate[2:]))
            for tid, rate in self.rates.items()
            if tid in ids
        }

    def _stat(self, pid):
        own = self.ended_cpu + sum(rate.cpu_s for rate in self.rates.values())
        return SimpleNamespace(
            cpu_s=self.now * (own if pid == MAIN else self.child_cpu), dead=False, threads=1
        )

    def _runnable_s(self, pid):
        return self.now * self.rates[MAIN].runnable_s if pid == MAIN else 0.0

    def run(self, *threads, seconds=6, returns=False, on_gpu=False, in_backward=False, **sample):
        """Let time pass with these threads, and return the heartbeat.

        The first is the main thread, and the second also runs Python. The others are native.
        """
        self.rates = dict(zip((MAIN, PYTHON_THREAD, *range(10, 999)), threads, strict=False))
        for _ in range(seconds):
            self.now += 1
            stand = {"since": self.now if returns else 0, "on_gpu": on_gpu}
            stand |= {"in_backward": in_backward, "python_threads": [MAIN, PYTHON_THREAD]}
            record = {"at": time.monotonic() + 60, "uses_gpu": True, "stand": stand, **sample}
            self.journal.put(layout.SAMPLE_SLOT, record)
            self.tracker.poll(self.now, frozenset())
        return self.tracker.heartbeat(self.now)


@pytest.fixture
def rank(tmp_path, monkeypatch):
    rank = Rank(tmp_path, monkeypatch)
    yield rank
    rank.tracker.close()


ITEM = {"on_gpu": True, "flags": [SYNCHRONISING]}
BACKWARD = {"on_gpu": True, "in_backward": True}
WAITING = {
    "in item": ([RUNNING], ITEM, True),
    "in item, beside the proxy": ([RUNNING, ASLEEP, PROXY], ITEM, True),
    "in item, on an overloaded node": ([STARVED], ITEM, True),
    "in item, under NUMA balancing": ([thread(faults=5)], ITEM, True),
    "in item, under blocking sync": ([ASLEEP, ASLEEP, PROXY], ITEM, True),
    "at a full launch queue": ([RUNNING], {"queues": PENDING}, True),
    "in backward": ([ASLEEP, ASLEEP, AUTOGRAD], BACKWARD, True),
    "in a hook": ([ASLEEP, ASLEEP, AUTOGRAD], {"in_backward": True, "queues": PENDING}, True),
    "connecting": ([RUNNING, ASLEEP, POLLING], {"queues": CONNECTING}, False),
    "asleep, with calls pending": ([ASLEEP, ASLEEP, PROXY], {"queues": PENDING}, False),
    "asleep, beside a nameless proxy": ([ASLEEP, ASLEEP, POLLING], {}, False),
    "polling a file, beside the proxy": ([ASLEEP, ASLEEP, PROXY], {"returns": True}, False),
}
WORKING = {
    "a loop of item": ([RUNNING], {**ITEM, "returns": True}, False),
    "Python code, with calls pending": ([RUNNING], {"queues": PENDING, "returns": True}, False),
    "a CPU operator": ([RUNNING, ASLEEP, PROXY], {}, False),
    "a CPU operator after finished calls": ([RUNNING], {"queues": {"rows": [(1, 7, 7, 7)]}}, False),
    "a CPU operator in the kernel": ([POLLING], {}, False),
    "a copy on the CPU": ([thread(faults=9000)], ITEM, False),
    "a backward pass on the CPU": ([RUNNING, ASLEEP], BACKWARD, False),
    "a hook": ([ASLEEP, ASLEEP, AUTOGRAD], {"in_backward": True}, False),
    "OpenMP under autograd": ([ASLEEP, ASLEEP, AUTOGRAD, AUTOGRAD], BACKWARD, True),
    "OpenMP, with calls pending": ([RUNNING, ASLEEP, RUNNING], {"queues": PENDING}, False),
    "a tokenizer": ([ASLEEP, ASLEEP, PROXY, RUNNING], {"queues": PENDING}, False),
    "a native thread that allocates": ([ASLEEP, ASLEEP, thread(kernel=1, faults=9000)], {}, False),
    "another Python thread": ([RUNNING, POLLING, PROXY], ITEM, True),
    "another thread, on an overloaded node": ([RUNNING, STARVED], ITEM, True),
    "a rank that holds the GIL": ([RUNNING], {**ITEM, "at": 0.0}, False),
    "a rank without a GPU": ([RUNNING, ASLEEP, PROXY], {**ITEM, "uses_gpu": False}, False),
}


@pytest.mark.parametrize("case", WAITING)
def test_spinning_is_not_activity(rank, case):
    threads, sample, awaits_gpu = WAITING[case]
    beat = rank.run(*threads, **sample)
    assert (beat.active_age_s, beat.awaits_gpu) == (None, awaits_gpu)


@pytest.mark.parametrize("case", WORKING)
def test_work_is_activity(rank, case):
    threads, sample, awaits_gpu = WORKING[case]
    beat = rank.run(*threads, **sample)
    assert (beat.active_age_s, beat.awaits_gpu) == (0, awaits_gpu)


@pytest.mark.parametrize("worker", ["child_cpu", "ended_cpu"])
def test_children_and_short_lived_threads_work_beside_a_spinning_thread(rank, worker):
    setattr(rank, worker, 0.5)
    assert rank.run(RUNNING, **ITEM).active_age_s == 0


def test_a_snapshot_does_not_make_a_spinning_rank_active(rank):
    rank.run(RUNNING, **ITEM)
    rank.tracker.meter.reset()
    beats = [rank.run(RUNNING, seconds=1, **ITEM) for _ in range(3)]
    assert [(beat.active_age_s, beat.awaits_gpu) for beat in beats] == [(None, True)] * 3


def test_the_end_of_a_wait_is_activity_even_if_the_host_slept(rank):
    rank.run(ASLEEP, **ITEM)
    beat = rank.run(ASLEEP, seconds=1, returns=True, **ITEM)
    assert (beat.active_age_s, beat.awaits_gpu) == (0, False)


@pytest.mark.parametrize(("percent", "active"), [(0, False), (40, True), (None, True)])
def test_one_long_wait_is_activity_unless_the_gpus_memory_is_known_to_idle(rank, percent, active):
    rank.tracker.history.gpu = Gpu("GPU-a", 0, utilisation=100, memory_utilisation=percent)
    assert (rank.run(RUNNING, **ITEM).active_age_s == 0) == active


@pytest.mark.parametrize(
    ("percent", "queues", "worked"),
    [(40, CONNECTING, True), (0, CONNECTING, False), (None, CONNECTING, False), (40, None, False)],
)
def test_in_an_nccl_call_only_a_gpu_that_is_known_to_compute_counts(rank, percent, queues, worked):
    rank.tracker.history.gpu = Gpu("GPU-a", 0, utilisation=100, memory_utilisation=percent)
    beat = rank.run(RUNNING, flags=[phases.COMMUNICATING], queues=queues)
    assert (beat.gpu_worked, beat.awaits_gpu) == (worked, False)


@pytest.mark.parametrize("flags", [[SYNCHRONISING], [phases.COMMUNICATING]])
@pytest.mark.parametrize(("new_calls", "active"), [(0, True), (1, False)])
def test_a_gpu_that_works_through_queued_calls_is_active(rank, flags, new_calls, active):
    """Over a slow network, NVML shows its memory as idle. A loop of calls is no such queue."""
    rank.tracker.history.gpu = Gpu("GPU-a", 0, utilisation=100, memory_utilisation=0)
    rank.run(RUNNING, on_gpu=True, flags=flags, queues={"rows": [(1, 99, 0, None)]})
    for finished in range(1, 5):
        queues = {"rows": [(1, 99 + finished * new_calls, finished, None)]}
        beat = rank.run(RUNNING, seconds=1, on_gpu=True, flags=flags, queues=queues)
    assert (beat.active_age_s == 0) == active
    assert beat.gpu_worked == (active and phases.COMMUNICATING in flags)
    stuck = rank.run(RUNNING, seconds=3, on_gpu=True, flags=flags, queues=queues)
    assert stuck.active_age_s == (3 if active else None)


def test_sleeping_threads_are_seldom_read(rank):
    threads = [RUNNING, *[ASLEEP] * 500, PROXY]
    rank.run(*threads, **ITEM)
    rank.reads = 0
    assert rank.run(*threads, seconds=10, **ITEM).active_age_s is None
    assert rank.reads < len(threads)


def test_a_sleeper_that_begins_to_work_is_noticed_among_many_that_spin(rank):
    rank.run(RUNNING, ASLEEP, *[PROXY] * 8, **ITEM)
    beat = rank.run(RUNNING, thread(cpu=0.3, state="S"), *[PROXY] * 8, seconds=3, **ITEM)
    assert beat.active_age_s == 0
