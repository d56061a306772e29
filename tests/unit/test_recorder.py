"""When Flight Recorder is read, how its entries become calls, and what is concluded from them."""

import json
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from states import beat, blamed, channel, snapshot, state

from hangwatch.agent import flight, layout, recorded
from hangwatch.agent.places import CodeMap
from hangwatch.coordinator.core.lateness import LatenessTracker
from hangwatch.diagnosis import diagnose
from hangwatch.diagnosis.reading import in_last_call
from hangwatch.model import Call, Step
from hangwatch.node.recorded import RecordedCalls
from hangwatch.node.waiting import WaitingShare
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.records import RecorderSample, SampleRecord


class Rank:
    """A rank with one group, whose reader runs on a fake clock. `dumped` has the dumps' times."""

    def __init__(self, monkeypatch, step_s=0.1):
        self.now, self.dumped, self.status = 0.0, [], (1, -1, 0)
        self.counters = [0] * 16
        self.journal = SimpleNamespace(counters=self.counters, timed={1}, issued=lambda _: 1)
        self.poller = SimpleNamespace(anchors=lambda: [(1, "0", "gloo", 1)])
        self.endpoint = SimpleNamespace(write=lambda *_: None, main_thread=0)
        ends = [(int(step * step_s * 1e9), step) for step in range(9)]
        self.tracker = SimpleNamespace(clock=SimpleNamespace(ends=ends))
        self.count_calls = lambda: None
        monkeypatch.setattr(flight, "statuses", lambda name: {"0": self.status})
        monkeypatch.setattr(recorded, "dump_with_stacks", lambda _: self.dumped.append(self.now))
        monkeypatch.setattr(recorded.time, "thread_time", lambda: 0.0)
        self.reader = recorded.RecorderReader(self, lambda: self.now)

    def call_and_wait(self, seconds, in_wait=False):
        self.counters[layout.CALLS] += 1
        for _ in range(int(4 * seconds)):
            self.reader.sample(in_wait)
            self.now += 0.25


@pytest.mark.parametrize(("step_s", "due_s"), [(0.1, 1.0), (3.0, 6.0)])
def test_a_pending_call_is_read_once_after_a_second_and_two_steps(monkeypatch, step_s, due_s):
    rank = Rank(monkeypatch, step_s)
    rank.call_and_wait(100)
    rank.reader.answer()
    assert rank.dumped == [due_s]


def test_a_rank_that_moves_is_not_read_even_on_request(monkeypatch):
    rank = Rank(monkeypatch)
    for _ in range(20):
        rank.call_and_wait(0.75)
        rank.reader.answer()
    for finished in range(40):  # Its host waits while its GPU works through a queue.
        rank.status, rank.now = (99, -1, finished), rank.now + 0.5
        rank.reader.sample(True)
    assert rank.dumped == []


def test_a_rank_without_a_pending_call_is_read_only_on_request_or_in_a_wait(monkeypatch):
    rank = Rank(monkeypatch)
    rank.status = (1, -1, 1)
    rank.call_and_wait(10)
    assert rank.dumped == []
    rank.reader.answer()
    rank.call_and_wait(10, in_wait=True)
    assert rank.dumped == [10.0, 11.0]


def test_dumps_grow_rare_in_a_job_that_keeps_going_on_and_are_forgiven_later(monkeypatch):
    rank = Rank(monkeypatch)
    for _ in range(300):
        rank.call_and_wait(2)
    assert len(rank.dumped) <= 16 and rank.dumped[-1] - rank.dumped[-2] >= 64
    rank.now += 600
    rank.call_and_wait(2)
    rank.call_and_wait(2)
    assert rank.dumped[-2:] == [1201.0, 1203.0]


def test_a_huge_buffer_is_not_read_once_it_has_filled(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "1000000")
    rank = Rank(monkeypatch)
    rank.call_and_wait(5)
    rank.counters[layout.CALLS] += recorded.MAX_ENTRIES
    rank.call_and_wait(5)
    rank.reader.answer()
    assert rank.dumped == [1.0]


KEY = "1/group/0/gloo/0"


def merged(folder, ops, hooked, calls, issued, made=None):
    """Merge gloo's entries for `ops` with `hooked`, which has places, numbers and ops."""
    frames = [{"name": "main", "filename": "/app/train.py", "line": 3}]
    entries = [
        {"profiling_name": f"gloo:{op}", "time_created_ns": 10 * i + 5, "frames": frames}
        for i, op in enumerate(ops)
    ]
    (folder / "7.0.trace").write_text(json.dumps({"version": "2", "entries": entries}))
    reading = {"calls": calls, "dumps": 1, "groups": [(1, "0", issued, 0)], "steps": [(10, 1)]}
    reading |= {"passes": [], "threads": []}
    (folder / f"7{layout.READING_SUFFIX}").write_text(json.dumps(reading))
    ordered = [(n, Call("pair" if op == "send" else KEY, seq, op)) for n, seq, op in hooked]
    builder = FrameBuilder(CodeMap(["/app/"], []))
    found = RecordedCalls(folder, 7).merged(ordered, made or calls, {1: KEY}, {}, builder)
    return found and [(call.seq, call.op, call.step) for call in found]


def test_entries_are_numbered_and_placed_around_the_hooked_calls(tmp_path):
    hooked = [(2, 1, "send"), (3, 2, "monitored_barrier"), (5, 4, "barrier")]
    assert merged(tmp_path, ["broadcast", "reduce", "barrier", "gather"], hooked, 6, 5) == [
        (1, "broadcast", 0),
        (1, "send", 0),
        (2, "monitored_barrier", 0),
        (3, "reduce", 1),
        (4, "barrier", 0),
        (5, "gather", 1),
    ]


def test_hooked_calls_from_before_a_hole_are_left_out(tmp_path):
    assert merged(tmp_path, ["reduce"], [(1, 1, "barrier")], 900, 900) == [(900, "reduce", 0)]


def test_a_reading_that_is_stale_empty_or_out_of_line_is_not_used(tmp_path):
    assert merged(tmp_path, ["reduce"], [], 1, 1, made=2) is None
    assert merged(tmp_path, [], [(1, 1, "barrier")], 2, 2) is None
    assert merged(tmp_path, ["gather", "reduce"], [(1, 1, "barrier")], 2, 2) is None


@pytest.mark.parametrize(
    ("backend", "hooked", "seen"),
    [
        ("gloo", ("broadcast", {"root": 1}), ("broadcast", {})),
        ("gloo", ("all_reduce", {"reduce_op": "max"}), ("all_reduce", {})),
        ("gloo", ("all_reduce", {"elements": None}), ("all_reduce", {})),
        ("gloo", ("reduce_scatter", {"elements": 2}), ("all_reduce", {})),
        ("nccl", ("all_gather", {"elements": None}), ("uneven_all_gather", {})),
    ],
)
def test_a_recorded_call_matches_the_same_call_hooked(backend, hooked, seen):
    group = channel([0, 1], backend=backend)
    one = state(0, [(group, hooked[0], 1, hooked[1])], in_flight=True)
    other = state(1, [(group, seen[0], 1, {**seen[1], "recorded": True})], in_flight=True)
    assert diagnose(snapshot(one, other)) is None


@pytest.mark.parametrize("odd", [("broadcast", 2, {}), ("all_reduce", 2, {"elements": 8})])
def test_a_recorded_call_that_differs_is_proven_once_the_majority_has_been_read(odd):
    group = channel([0, 1, 2], backend="nccl")
    calls = [("all_reduce", 1, {"reduce_op": "max"}), (*odd[:2], {**odd[2], "recorded": True})]
    calls.append(("all_reduce", 1, {"recorded": True}))
    states = [state(rank, [(group, *call)], in_flight=True) for rank, call in enumerate(calls)]
    verdict = diagnose(snapshot(*states))
    assert verdict.proven and blamed(verdict) == [(1, 2)]
    unread = replace(states[2], beat=beat(2, [(group, 1)], unread=True), calls=[])
    assert diagnose(snapshot(*states[:2], unread)) is None


def test_an_old_hooked_call_is_not_taken_for_the_last_one():
    found = state(0, [(channel([0, 1]), "all_reduce", 1)])
    assert in_last_call(found)
    found.beat.unread = True
    assert not in_last_call(found)


def lags(waits, steps, seed):
    """Yield the ranks found late in steps of 0.3 s. `waits` gives the chance that a rank waits."""
    dice, tracker = random.Random(seed), LatenessTracker()
    shares = [WaitingShare(lambda: {1: (3, 77)}) for _ in range(3)]
    for number in range(1, steps):
        for rank, share in enumerate(shares):
            for index in range(200 if number == 100 else 2):  # One step is a long pause.
                seen = RecorderSample(-1, dice.random() < waits(rank, number), [1])
                share.note(SampleRecord(number + index / 999, (1, number - 1), recorder=seen))
            share.note_steps([step := Step(number, 0, 0.3)])
            tracker.note(rank, step, 0.0, 0.3 * number)
        tracker.settle(0.3 * number)
        if lag := tracker.lag():
            yield lag.ranks


def test_the_rank_that_does_not_wait_is_a_straggler():
    found = list(lags(lambda rank, step: 0.8 if step > 40 and rank != 1 else 0.1, 99, seed=0))
    assert found and all(ranks == [1] for ranks in found)


@pytest.mark.parametrize("seed", range(3))
def test_neither_chance_nor_one_long_pause_makes_a_straggler(seed):
    assert not list(lags(lambda rank, step: float(rank > 0) if step == 100 else 0.5, 600, seed))
