"""When start-up is over for a rank that makes no steps, and which timeout it then has."""

import math
import os
import time

import pytest
from fake_job import FakeJob
from states import CHANNEL, beat

from hangwatch.agent import layout, phases
from hangwatch.agent.journal import Journal
from hangwatch.coordinator.core.deadlines import assess, timeout_of
from hangwatch.coordinator.core.pace import UNTIMED_S, Pace
from hangwatch.diagnosis.waits import Graph
from hangwatch.model.settings import Settings
from hangwatch.node.main_loop import ROUNDS
from hangwatch.node.tracker import RankTracker

IDENTITY = {
    "pid": os.getpid(),
    "parent": None,
    "key": "w",
    "rank": 0,
    "size": 2,
    "variable": None,
    "asked": ("w", 0),
    "epoch": 1,
    "recovers": False,
    "user": [],
    "library": [],
    "frameworks": [],
}


class Rank:
    """A journal that the test writes, and a tracker that polls it once a second."""

    def __init__(self, folder):
        path = folder / f"{os.getpid()}-1.journal"
        self.journal = Journal(str(path), IDENTITY)
        self.channel = self.journal.define("channel", {"world": "w", "channel": CHANNEL})
        self.tracker, self.now = RankTracker(path, "host", 0.0), 0.0

    def does(self, *ops, times=1, site=1, flags=()):
        """Make the calls this many times, and return the heartbeat after that."""
        for _ in range(times):
            for op in ops:
                self.journal.issue(self.channel, site, self.journal.name(op))
            self.journal.put(layout.SAMPLE_SLOT, {"at": time.monotonic(), "flags": flags})
            self.now += 1
            self.tracker.poll(self.now, frozenset())
        return self.tracker.heartbeat(self.now)


@pytest.fixture
def rank(tmp_path):
    made = Rank(tmp_path)
    yield made
    made.tracker.close()


@pytest.mark.parametrize("ops", [("broadcast", "all_reduce"), ("recv", "send"), ("all_gather",)])
def test_a_rank_that_keeps_computing_with_its_peers_evaluates(rank, ops):
    assert rank.does(*ops, times=ROUNDS).phase == "startup"
    found = rank.does(*ops, times=6)
    assert (found.phase, found.looped_s) == ("eval", 5)


def test_so_does_one_that_keeps_entering_a_model_but_not_one_that_stays_in_it(rank):
    assert rank.does(times=3 * ROUNDS, flags=[phases.IN_MODEL]).phase == "startup"
    for _ in range(ROUNDS):
        rank.does()
        found = rank.does(flags=[phases.IN_MODEL])
    assert found.phase == "eval"


@pytest.mark.parametrize(
    ("op", "flags"),
    [("broadcast", []), ("barrier", []), ("new_group", []), ("all_gather", [phases.TRANSFERRING])],
)
def test_loading_a_model_is_start_up(rank, op, flags):
    assert rank.does(op, times=5 * ROUNDS, flags=flags).phase == "startup"


def test_many_calls_that_are_each_made_once_are_start_up(rank):
    assert {rank.does("all_reduce", site=site).phase for site in range(50)} == {"startup"}


def test_the_time_spent_loading_does_not_age_the_loop(rank):
    rank.does("broadcast", times=100)
    assert rank.does("all_reduce", times=ROUNDS + 3).looped_s == 2


def test_replays_of_a_graph_keep_a_loop_going(rank):
    rank.does("all_reduce", times=ROUNDS + 1)
    assert rank.does(times=9).looped_s == 0
    rank.journal.counters[layout.REPLAYS] += 1
    assert rank.does().looped_s == 10


def test_training_or_a_new_world_ends_the_loop(rank):
    rank.does("all_reduce", times=2 * ROUNDS)
    rank.journal.put(layout.IDENTITY_SLOT, IDENTITY | {"epoch": 2})
    assert rank.does().phase == "startup"
    rank.does("all_reduce", times=2 * ROUNDS)
    rank.journal.counters[layout.PHASE] = layout.PHASES.index("train")
    found = rank.does("all_reduce")
    assert (found.phase, found.looped_s) == ("train", None)


def test_a_bare_accept_is_idle_only_after_start_up(rank):
    assert rank.does(flags=[phases.SERVING]).idle
    assert not rank.does(flags=[phases.ACCEPTING]).idle
    rank.does("all_reduce", times=2 * ROUNDS)
    assert rank.does(flags=[phases.ACCEPTING]).idle


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([("socketserver.py", "serve_forever"), ("selectors.py", "select")], phases.SERVING),
        ([("app.py", "main"), ("socket.py", "accept")], phases.ACCEPTING),
        ([("socketserver.py", "serve_forever"), ("app.py", "do_POST")], None),
        ([("subprocess.py", "_communicate"), ("selectors.py", "select")], None),
        ([], None),
    ],
)
def test_the_frames_of_a_wait_for_a_request(ends, expected):
    assert phases.request_wait([(f"/lib/{file}", 1, name) for file, name in ends]) == expected


@pytest.mark.parametrize(
    ("file", "function", "expected"),
    [
        ("/lib/threading.py", "wait", False),
        ("app.py", "handle", True),
        ("/lib/torch/nn/modules/module.py", "_call_impl", True),
        ("/lib/torch/distributed/distributed_c10d.py", "all_reduce", True),
    ],
)
def test_the_frames_of_a_thread_that_handles_a_request(file, function, expected):
    assert phases.is_at_work([(file, 1, function)], "app.py".__eq__) == expected


@pytest.mark.parametrize(
    ("timeouts", "fields", "expected"),
    [
        ({"startup": 600.0}, {"looped_s": 599}, 600),
        ({"startup": 600.0}, {"looped_s": 601}, 60),
        ({"startup": 30.0}, {"looped_s": 1}, 60),
        ({"startup": "off"}, {"looped_s": 9999}, math.inf),
        ({"startup": 1800.0, "eval": "auto"}, {"looped_s": 9999}, 1800),
        ({}, {"looped_s": 999, "idle": True}, math.inf),
    ],
)
def test_a_loop_that_may_be_a_warm_up_keeps_the_timeout_of_start_up(timeouts, fields, expected):
    settings = Settings(timeout={"default": 60.0, **timeouts})
    assert timeout_of(beat(0, phase="eval", step=0, **fields), settings, Pace())[0] == expected


def test_a_rank_that_only_evaluates_is_not_timed_by_its_peers_steps():
    pace = Pace()
    for step in range(1, 5):
        pace.note(beat(0, phase="train", step=step), step)
    assert pace.timeout_s("train", compiling=False) < UNTIMED_S
    evaluator = beat(1, phase="train", step=0, looped_s=9999)
    assert timeout_of(evaluator, Settings(), pace)[0] == UNTIMED_S


def test_a_warm_up_does_not_shorten_the_first_real_evaluation():
    pace = Pace()
    pace.note(beat(0, phase="eval", step=0, looped_s=1), 0)
    pace.note(beat(0, phase="train", step=1), 1)
    assert pace.timeout_s("eval", compiling=False) == UNTIMED_S


def test_collectives_alone_keep_a_sampler_alive():
    beats = {0: beat(0, step=0, looped_s=999, progress_age_s=999, call_age_s=0)}
    assert assess(beats, Graph(beats), Settings(timeout={"default": 9.0}), Pace(), False)[0] is None


def test_a_sampler_is_part_of_its_peers_training():
    job = FakeJob(timeout=10)
    job.run(5)
    job.stick(2, phase="startup")
    job.ranks[2].fields = {"step": 0, "looped_s": 4.0}
    job.run(20)
    [incident] = job.incidents
    assert (incident.phase, incident.step) == ("train", job.ranks[0].step)
