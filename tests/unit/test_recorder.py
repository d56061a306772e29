"""When Flight Recorder is read, how its entries become calls, and what is concluded from them."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from states import beat, blamed, channel, on_gpu, reported, snapshot, state

from hangwatch.agent import flight, layout, recorded, watchdogs
from hangwatch.agent.places import CodeMap
from hangwatch.coordinator.core.lateness import LatenessTracker
from hangwatch.diagnosis import diagnose
from hangwatch.diagnosis.reading import in_last_call
from hangwatch.model import Call, Step, gaps
from hangwatch.node.recorded import RecordedCalls
from hangwatch.node.waiting import WaitingShare
from hangwatch.probes.frames import FrameBuilder
from hangwatch.probes.records import RecorderSample, SampleRecord
from hangwatch.sources.dumps import entries, reader


class Rank:
    """A rank with one group, whose reader runs on a fake clock. `dumped` has the dumps' times."""

    def __init__(self, monkeypatch, step_s=0.1, recorder="gloo"):
        self.now, self.dumped, self.status = 0.0, [], (1, -1, 0)
        self.counters = [0] * 16
        self.journal = SimpleNamespace(counters=self.counters, timed={1}, issued=lambda _: 1)
        self.poller = SimpleNamespace(anchors=lambda: [(1, "0", recorder, 1)])
        self.endpoint = SimpleNamespace(write=lambda *_: None, main_thread=0)
        ends = [(int(step * step_s * 1e9), step) for step in range(9)]
        self.tracker = SimpleNamespace(clock=SimpleNamespace(ends=ends))
        self.count_calls = lambda: None
        monkeypatch.setattr(flight, "statuses", lambda name: {"0": self.status})
        monkeypatch.setattr(recorded, "dump_with_stacks", lambda _: self.dumped.append(self.now))
        monkeypatch.setattr(recorded.time, "thread_time", lambda: 0.0)
        groups = {"0": SimpleNamespace(recorder="nccl", row=0)} if recorder == "nccl" else {}
        monkeypatch.setattr(flight, "nccl_groups", groups)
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


def test_a_rank_that_goes_on_between_its_sample_and_a_request_is_not_read(monkeypatch):
    rank = Rank(monkeypatch)
    rank.status = (1, -1, 1)
    rank.call_and_wait(5)
    rank.counters[layout.CALLS] += 1
    rank.reader.answer()
    assert rank.dumped == []


def test_a_status_too_dear_to_refresh_does_not_pass_for_a_standstill(monkeypatch):
    rank = Rank(monkeypatch)
    monkeypatch.setattr(recorded.time, "thread_time", itertools.count(0, 0.01).__next__)
    for finished in range(80):
        rank.status, rank.now = (99, -1, finished), rank.now + 0.25
        rank.reader.sample(True)
    assert rank.dumped == []


def test_nccl_is_read_only_while_its_watchdogs_get_answers_from_the_driver(monkeypatch, tmp_path):
    def run(sleeps):
        """Let a sample pass. `sleeps` has the counts of two watchdogs and of an idle thread."""
        for thread, name in enumerate(["pt_nccl_watchdg", "pt_nccl_watchdg", "python"]):
            (folder := tmp_path / str(thread)).mkdir(exist_ok=True)
            (folder / "comm").write_text(f"{name}\n")
            status = f"Name:\t{name}\nvoluntary_ctxt_switches:\t{sleeps[thread]}\n"
            (folder / "status").write_text(f"{status}nonvoluntary_ctxt_switches:\t{sleeps[0]}\n")
        rank.reader.sample(False)
        rank.reader.answer()
        rank.now += 0.25

    monkeypatch.setattr(watchdogs, "_TASKS", str(tmp_path))
    rank = Rank(monkeypatch, recorder="nccl")
    for tick in range(1, 21):
        run([tick, 7, 7])
    assert rank.dumped == []
    run([21, 8, 7])
    assert rank.dumped == [5.0]


@pytest.mark.parametrize(("cache", "dumped"), [("1", [1.0]), ("0", [])])
def test_nccl_is_not_read_if_its_events_may_have_been_freed(monkeypatch, cache, dumped):
    monkeypatch.setenv("TORCH_NCCL_CUDA_EVENT_CACHE", cache)
    rank = Rank(monkeypatch, recorder="nccl")
    rank.call_and_wait(5)
    rank.reader.answer()
    assert rank.dumped == dumped


def test_only_the_row_of_a_live_nccl_group_shows_a_wait_by_itself(monkeypatch):
    rank = Rank(monkeypatch, recorder="nccl")
    assert rank.reader.sample(False)["waiting"]
    flight.nccl_groups["0"].row = 1
    assert not rank.reader.sample(False)["waiting"]


KEY = "1/group/0/gloo/0"


def merged(folder, ops, hooked, calls, issued, made=None, last=None, keys=None):
    """Merge the entries for `ops` with `hooked`, which has places, numbers and ops.

    `last` is the number that torch gave to the last entry.
    """
    keys = keys or {1: KEY}
    backend, first = keys[1].split("/")[3], (last or issued) - len(ops) + 1
    frames = [{"name": "main", "filename": "/app/train.py", "line": 3}]
    listed = [
        {"profiling_name": f"{backend}:{op}", "time_created_ns": 10 * i + 5, "frames": frames}
        | {"op_id": first + i, "collective_seq_id": first + i}
        for i, op in enumerate(ops)
    ]
    (folder / "7.0.trace").write_text(json.dumps({"version": "2", "entries": listed}))
    reading = {"calls": calls, "dumps": 1, "groups": [(1, "0", issued, 0)], "steps": [(10, 1)]}
    reading |= {"passes": [], "threads": []}
    (folder / f"7{layout.READING_SUFFIX}").write_text(json.dumps(reading))
    ordered = [(n, Call("pair" if op == "send" else KEY, seq, op)) for n, seq, op in hooked]
    builder = FrameBuilder(CodeMap(["/app/"], []))
    found = RecordedCalls(folder, 7).merged(ordered, made or calls, keys, {}, builder)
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


def test_gloo_is_not_misnumbered_by_a_call_that_has_no_entry_yet(tmp_path):
    assert merged(tmp_path, ["gather", "reduce"], [], 3, 3, last=2) is None
    # Here a message has taken the last number.
    keys = {1: KEY, 2: "1/pair/0:0>1/gloo/0"}
    assert merged(tmp_path, ["reduce"], [], 3, 3, last=2, keys=keys) == [(3, "reduce", 0)]


def test_a_first_call_that_connects_is_not_taken_from_an_earlier_world(tmp_path):
    keys = {1: "2/group/0/nccl/0"}
    assert merged(tmp_path, ["gather", "reduce"], [], 3, 1, last=2, keys=keys) is None
    assert merged(tmp_path, ["gather"], [], 3, 1, keys=keys) == [(1, "gather", 0)]


@pytest.mark.parametrize(
    ("recorded_as", "hooked_as"),
    [("Float8_e4m3fn", "float8_e4m3fn"), ("UInt16", "uint16"), ("ComplexFloat", "complex64")],
)
def test_a_recorded_type_has_the_name_that_the_hook_gives_it(recorded_as, hooked_as):
    entry = reader.RecorderEntry("nccl:broadcast", input_sizes=((4,),), input_dtypes=(recorded_as,))
    [call] = entries.collectives(reader.RecorderDump("2", [entry], pg_status={}), {})
    assert call.dtype == hooked_as


@pytest.mark.parametrize(
    ("backend", "hooked", "seen"),
    [
        ("gloo", ("broadcast", {"root": 1}), ("broadcast", {})),
        ("gloo", ("all_reduce", {"reduce_op": "max"}), ("all_reduce", {})),
        ("gloo", ("all_reduce", {"elements": None}), ("all_reduce", {})),
        ("gloo", ("reduce_scatter", {"elements": 2}), ("all_reduce", {})),
        ("nccl", ("all_gather", {"elements": None}), ("uneven_all_gather", {})),
        ("nccl", ("gather", {}), ("gather_into_tensor", {})),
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


@pytest.mark.parametrize("handed_over", [(5, 9, 9, 9), (5, 5, 9, 9), (9, 5, 5, 4)])
def test_replicas_break_a_tie_whenever_each_rank_has_left_the_hook(handed_over):
    def rank_state(rank):
        pair = channel([rank & 2, rank | 1], f"pair{rank & 2}", "nccl")
        calls = []
        for step in range(3, 7):
            seen = {"recorded": True} if step >= handed_over[rank] else {"reduce_op": "sum"}
            op = "all_gather" if (rank, step) == (1, 6) else "all_reduce"
            calls.append((pair, op, 1, {"step": step, **seen}))
        found = on_gpu(rank, calls, [3] if rank < 2 else [])
        found.beat.step, found.beat.unhooked = 6, ["all_reduce"] * (handed_over[rank] < 7)
        return found

    assert blamed(diagnose(snapshot(*map(rank_state, range(4))))) == [(1, 1)]


def test_on_gloo_a_recorded_reduce_scatter_is_like_a_replicas_hooked_one():
    def rank_state(rank):
        pair = channel([rank & 2, rank | 1], f"pair{rank & 2}")
        recorded = (pair, "all_reduce", 1, {"recorded": True, "elements": 8})
        calls = [(pair, "reduce_scatter", 1)] * 2 + [recorded] * (rank == 0)
        calls += [(pair, "reduce_scatter", 1)] * (rank != 0)
        calls.append((pair, "broadcast" if rank == 1 else "all_gather", 2))
        found = state(rank, calls)
        found.calls = [replace(call, step=call.seq) for call in found.calls]
        found.beat.step, found.beat.unhooked = 4, ["reduce_scatter"] * (rank == 0)
        return found

    assert blamed(diagnose(snapshot(*map(rank_state, range(4))))) == [(1, 2)]


def behind_a_stale_count(issued):
    """Return the verdict on a group whose rank 0 holds the GIL, and was last counted at 2 calls.

    The other ranks have `issued` so many, and have finished 5.
    """
    call = (channel(range(len(issued) + 1), backend="nccl"), "all_reduce", 1)
    stale = state(0, [call] * 2, blocked=False, line=7)
    stale.beat.unhooked, stale.beat.unread = ["all_reduce"], True
    stale.calls, stale.process.holds_gil = [], True
    others = [
        on_gpu(rank, [call] * count, [5]) if count > 5 else state(rank, [call] * 5, False, 8, False)
        for rank, count in enumerate(issued, 1)
    ]
    return reported(snapshot(stale, *others, overdue=True))


def test_a_rank_that_could_not_count_its_last_calls_is_not_taken_for_the_only_laggard():
    assert [suspect.rank for suspect in behind_a_stale_count([5, 6, 6]).suspects] == [0, 1]
    alone = behind_a_stale_count([6, 6])
    assert [suspect.rank for suspect in alone.suspects] == [0] and "#6" in alone.headline


@pytest.mark.parametrize(
    ("op", "unread", "expected"),
    [
        ("broadcast", False, [gaps.SameRoot()]),
        ("all_reduce", True, [gaps.CallsUnread((1,))]),
        ("all_reduce", False, []),
    ],
)
def test_a_stall_in_recorded_calls_says_what_was_not_compared(op, unread, expected):
    call = (channel([0, 1], backend="nccl"), op, 1, {"recorded": True})
    states = [on_gpu(rank, [call], [0]) for rank in (0, 1)]
    states[1].beat.unread = unread
    [finding] = diagnose(snapshot(*states, overdue=True)).findings
    assert finding.kind == "communication_stall"
    assert [g for g in finding.gaps if isinstance(g, gaps.SameRoot | gaps.CallsUnread)] == expected


def lags(waits, steps, seed, pauses=(100,)):
    """Yield the ranks found late in steps of 0.3 s. `waits` gives the chance that a rank waits."""
    dice, tracker = random.Random(seed), LatenessTracker()
    shares = [WaitingShare(lambda: {1: (3, 77)}) for _ in range(3)]
    for number in range(1, steps):
        samples = 200 if number in pauses else 2
        for rank, share in enumerate(shares):
            for index in range(samples):
                seen = RecorderSample(-1, dice.random() < waits(rank, number), [1])
                share.note(SampleRecord(number + index / 999, (1, number - 1), recorder=seen))
            share.note_steps([step := Step(number, 0, 0.15 * samples)])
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


def test_a_rank_that_pauses_on_a_schedule_is_no_straggler():
    pauses = range(6, 300, 6)
    assert not list(lags(lambda rank, step: float(rank and step in pauses), 300, 0, pauses))
