"""From torch's three numbers to the calls that are open, in the agent and then in the relay."""

import pickle
import random
from types import SimpleNamespace

import msgspec
import pytest
from seeds import seeds
from states import channel as channel_of
from states import state

from hangwatch.agent import flight, layout, queue_watch
from hangwatch.agent.journal import Journal
from hangwatch.agent.queues import CallQueue
from hangwatch.node import queues
from hangwatch.node.abridging import abridge
from hangwatch.probes.records import QueueRow, QueuesRecord
from hangwatch.sources.live import SnapshotBuilder
from hangwatch.transport import wire

GROUP, TO_1, FROM_1, TO_2 = 1, 2, 3, 4
PEERS = {TO_1: 1, FROM_1: 1, TO_2: 2}


class Rank:
    """A queue, and the journal's counts that go with it."""

    def __init__(self, **options):
        self.queue = CallQueue(GROUP, **options)
        self.counts = dict.fromkeys((GROUP, *PEERS), 0)

    def enter(self, channel, capturing=False):
        if channel in PEERS:
            self.queue.add_pair(channel, PEERS[channel])
        self.counts[channel] += 1
        self.queue.enter(channel, self.counts[channel], capturing)
        return self

    def call(self, *channels, capturing=False):
        for channel in channels:
            self.enter(channel, capturing).queue.inside = None
        return self

    def batch(self, *channels, returns=True):
        self.queue.open_batch()
        self.call(*channels).queue.submit_batch()
        if returns:
            self.queue.close_batch()
        return self

    def finished(self, enqueued, completed):
        rows = self.queue.rows((enqueued, -1, completed))
        return {channel: finished for channel, _, finished, _ in rows}

    def started(self, *status):
        return self.queue.rows(status)[0][3]


@pytest.mark.parametrize(("completed", "finished"), [(-1, 0), (1, 1), (3, 3)])
def test_collectives_finish_in_order(completed, finished):
    assert Rank().call(GROUP, GROUP, GROUP).finished(3, completed) == {GROUP: finished}


@pytest.mark.parametrize(("enqueued", "completed"), [(1, 1), (2, 1), (2, 2)])
def test_the_call_in_which_the_host_stands_has_not_finished(enqueued, completed):
    assert Rank().call(GROUP).enter(GROUP).finished(enqueued, completed) == {GROUP: 1}


def test_a_first_call_has_not_finished_although_torch_has_no_status_yet():
    rank = Rank().enter(GROUP)
    assert rank.queue.rows(None) == [(GROUP, 1, 0, None)]


def test_a_batch_has_one_number():
    rank = Rank().call(GROUP).batch(GROUP, GROUP, GROUP).call(GROUP)
    assert [rank.finished(3, completed)[GROUP] for completed in (1, 3)] == [1, 5]


@pytest.mark.parametrize("batch", [2, 3])
def test_a_batch_of_collectives_may_seem_to_finish_before_the_call_ahead_of_it(batch):
    rank = Rank(timed=True).call(GROUP).batch(GROUP, GROUP).batch(GROUP).call(GROUP)
    assert rank.queue.rows((4, batch, batch)) == [(GROUP, 5, None, None)]


def test_a_first_message_during_a_reading_raises_nothing_unexpected(monkeypatch):
    rank = Rank(eager=True).call(GROUP, GROUP)
    held = rank.queue._held
    monkeypatch.setattr(rank.queue, "_held", lambda: (held(), rank.call(TO_1))[0])
    assert rank.finished(2, 2) == {GROUP: 2}


def test_a_pipeline_of_batches_is_known_exactly():
    rank = Rank().call(GROUP).batch(TO_1, FROM_1).batch(TO_1, TO_2).batch(FROM_1, TO_2)
    assert rank.finished(3, 2) == {GROUP: 1, TO_1: 2, FROM_1: 1, TO_2: 1}
    rank.batch(TO_1, returns=False)
    assert rank.finished(3, 3) == {GROUP: 1, TO_1: 2, FROM_1: 2, TO_2: 2}
    assert rank.queue.inside == (TO_1, 3)


def test_a_message_and_a_collective_of_the_same_number_prove_nothing():
    assert Rank().batch(TO_1).call(GROUP, GROUP).batch(TO_1).finished(2, 2) == {
        GROUP: 2,
        TO_1: None,
    }


@pytest.mark.parametrize(("eager", "first"), [(False, None), (True, 1)])
def test_a_message_that_has_finished_speaks_only_for_its_own_communicator(eager, first):
    assert Rank(eager=eager).call(FROM_1, TO_2).finished(2, 2) == {FROM_1: first, TO_2: 1}


def test_with_a_captured_call_a_group_is_never_known_to_be_idle():
    rank = Rank().call(GROUP).call(GROUP, capturing=True)
    assert rank.finished(1, 1) == {GROUP: None}
    assert rank.call(GROUP).finished(3, 1) == {GROUP: 2}


@pytest.mark.parametrize("numbered", [0, 1])
def test_a_rejected_collective_may_have_taken_a_number(numbered):
    rank = Rank().call(GROUP).enter(GROUP)
    rank.counts[GROUP] -= 1
    rank.queue.reject(GROUP, 1 + numbered)
    assert rank.call(GROUP).finished(2 + numbered, 1) == {GROUP: 1}


def test_numbers_that_are_not_the_expected_ones_show_only_that_all_has_finished():
    rank = Rank().call(GROUP, GROUP, GROUP)
    assert (rank.finished(9, 2), rank.finished(9, 9)) == ({GROUP: None}, {GROUP: 3})


def test_start_events():
    calls = (GROUP, GROUP, GROUP)
    assert Rank().call(*calls).started(3, 2, 1) == 2
    assert Rank().call(*calls).started(3, 1, 2) == 2  # Call 2 ended between torch's two looks.
    assert Rank(timed=True).call(*calls).started(3, -1, -1) == 0
    assert Rank().call(*calls).started(3, -1, -1) is None  # They are off, or were at first.
    assert Rank(timed=True).call(*calls).started(3, -1, 1) is None
    assert Rank().call(*calls).enter(GROUP).started(3, 3, 3) is None
    assert Rank().call(TO_1, *calls).started(3, 2, 1) == 2
    assert Rank().call(TO_1, TO_1, *calls).started(3, 2, 1) is None


@pytest.mark.parametrize("seed", seeds(50))
def test_what_is_said_of_a_random_run_is_true(seed):
    """Works run in order on each communicator, and the status follows as in `ProcessGroupNCCL`."""
    dice = random.Random(seed)
    channels = dice.choice([[GROUP], [GROUP, TO_1], [GROUP, *PEERS], [*PEERS]])
    rank, numbers, status, lines = Rank(timed=True), [0, 0], [-1, -1, -1], {}
    finished, started, known = dict.fromkeys(channels, 0), 0, 0
    for _ in range(300):
        if dice.random() < 0.45:
            calls = [dice.choice(channels)]
            series, batched = calls != [GROUP], dice.random() < seed % 3 / 2
            if batched:
                calls += [dice.choice([c for c in channels if (c != GROUP) == series])]
            (rank.batch if batched else rank.call)(*calls)
            status[0] = numbers[series] = numbers[series] + 1
            work = (numbers[series], [(channel, rank.counts[channel]) for channel in calls])
            lines.setdefault(None if batched else PEERS.get(calls[0]), []).append(work)
        elif busy := [line for line in lines.values() if line]:
            line = dice.choice(busy)
            number, calls = line[0]
            status[1] = max(status[1], number)
            started = calls[-1][1] if calls[-1][0] == GROUP else started
            if dice.random() < 0.8:
                status[2] = line.pop(0)[0]
                for channel, _ in calls:
                    finished[channel] += 1
        for channel, _, said, reached in rank.queue.rows(tuple(status)):
            assert said in (None, finished[channel]) and reached in (None, started)
            known += said is not None
    assert known


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"TORCH_NCCL_X": "false"}, False),
        ({"TORCH_NCCL_X": "N"}, False),
        ({"TORCH_NCCL_X": "Yes"}, True),
        ({"NCCL_X": "t"}, True),
        ({"TORCH_NCCL_X": "0", "NCCL_X": "1"}, False),
    ],
)
def test_a_switch_is_read_as_torch_reads_it(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert flight.is_on("X") is expected


class Watched:
    """A rank with one NCCL group, whose status and clocks the test sets."""

    def __init__(self, folder, patch, recorder="nccl"):
        self.journal = Journal(str(folder / "1-1.journal"), {})
        self.watch = queue_watch.QueueWatch(self.journal)
        self.now = self.cpu_s = self.cost_s = self.dumps = 0
        self.enqueued = self.completed = -1
        patch.setattr(flight, "dump", self._dump)
        patch.setattr(queue_watch, "monotonic", lambda: self.now)
        patch.setattr(queue_watch, "thread_time", lambda: self.cpu_s)
        flight.options_of("g").row = 0
        flight.add_group(GROUP, "g", SimpleNamespace(uid=0, name=lambda: recorder))
        self.group, self._first = flight.nccl_groups["g"], int(recorder == "nccl")

    def _dump(self, recorder, entries):
        self.dumps, self.cpu_s = self.dumps + 1, self.cpu_s + self.cost_s
        ends = {"enqueued": self.enqueued, "completed": self.completed}
        return pickle.dumps(
            {"pg_status": {0: {f"last_{k}_collective": n for k, n in ends.items()}}}
        )

    def call(self, count=1):
        for _ in range(count):
            self.journal.issue(GROUP, 0, 0)
            self.group.queue.enter(GROUP, self.journal.issued(GROUP))
            self.group.queue.inside = None
        self.enqueued = self.journal.issued(GROUP) - 1 + self._first

    def tick(self, count=1):
        for _ in range(count):
            self.now += 0.25
            reading = self.watch.sample()
        return reading and msgspec.convert(reading, QueuesRecord)

    @property
    def progress(self):
        return self.journal.counters[layout.PROGRESS]


@pytest.fixture
def watched(tmp_path, monkeypatch):
    yield lambda **options: Watched(tmp_path, monkeypatch, **options)
    flight.forget()


def test_a_rank_is_read_only_while_it_is_quiet_and_has_open_calls(watched):
    rank = watched()
    for _ in range(20):
        rank.call()
        assert rank.tick() is None
    rank.completed = 19
    assert rank.tick(4).rows == (QueueRow(GROUP, 20, 19, None),) and rank.watch.waiting
    rank.completed = 20
    rank.tick()
    dumps = rank.dumps
    assert rank.tick(20).at == rank.now and rank.dumps == dumps and not rank.watch.waiting


@pytest.mark.parametrize(("cost_s", "dumps"), [(0.0001, 40), (0.005, 6)])
def test_with_start_events_each_tick_reads_within_a_share_of_a_core(watched, cost_s, dumps):
    rank = watched()
    rank.cost_s, rank.group.options.timed = cost_s, True
    for _ in range(40):
        rank.call()
        rank.tick()
    assert rank.dumps == dumps


def test_one_reading_that_meets_a_garbage_collection_does_not_delay_the_next(watched):
    rank = watched()
    rank.call()
    rank.tick(4)
    rank.cost_s = 0.5
    rank.tick()
    rank.cost_s, rank.completed = 0, 1
    assert rank.tick().rows[0].finished == 1 and not rank.watch.waiting


def test_a_queue_that_the_gpu_works_through_is_progress_but_a_loop_of_queues_is_not(watched):
    rank = watched()

    def work_through_a_queue():
        before = rank.progress
        rank.call(5)
        rank.tick(4)
        for left in (4, 3, 2, 1, 0):
            rank.completed = rank.enqueued - left
            rank.tick()
        return rank.progress - before

    assert [work_through_a_queue() for _ in range(3)] == [5, 0, 0]
    rank.journal.counters[layout.PROGRESS] += 1
    assert work_through_a_queue() == 5


def test_a_message_that_was_seen_to_finish_stays_finished(watched):
    rank = watched()
    rank.group.queue.add_pair(TO_1, 1)
    rank.journal.issue(TO_1, 0, 0)
    rank.group.queue.enter(TO_1, 1)
    rank.group.queue.inside, rank.enqueued, rank.completed = None, 1, 1
    rank.tick(4)
    rank.call(2)
    rank.completed = 2
    assert rank.tick(4).rows == (QueueRow(GROUP, 2, 2, None), QueueRow(TO_1, 1, 1, None))


def test_a_status_from_before_the_last_call_is_dropped(watched, monkeypatch):
    rank = watched()
    rank.call()
    rank.completed, dump = 1, flight.dump
    monkeypatch.setattr(flight, "dump", lambda *args, **kw: (dump(*args, **kw), rank.call())[0])
    assert rank.watch.answer() is None


def test_in_blocking_wait_mode_the_status_is_not_believed(watched, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "true")
    rank = watched()
    rank.call()
    rank.completed = 1
    assert rank.tick(4).rows == (QueueRow(GROUP, 1, None, None),)


def test_the_newer_recorder_counts_from_zero_and_is_not_believed_after_a_batch(watched):
    rank = watched(recorder="nccl2")
    rank.call(3)
    assert rank.tick(4).rows[0].finished == 0
    rank.completed = 1
    assert rank.tick().rows[0].finished == 2
    rank.group.queue.open_batch()
    assert rank.tick().rows[0].finished is None


@pytest.mark.parametrize(("completed", "finished"), [(8, None), (11, 10)])
def test_the_newer_recorder_also_numbers_the_groups_calls_on_gloo(watched, completed, finished):
    rank = watched(recorder="nccl2")
    rank.call(10)
    rank.enqueued, rank.completed = 11, completed  # Numbers 9 and 10 went to calls on the CPU.
    assert rank.tick(4).rows[0].finished == finished


def test_without_the_hook_a_number_that_is_not_enqueued_is_a_call_that_blocks(watched):
    rank = watched()
    rank.enqueued, rank.completed = 4, 4
    rank.journal.skip(GROUP, 5)
    rank.group.queue.catch_up(5)
    reading = rank.tick(4)
    assert (reading.rows[0].finished, reading.blocked_in) == (4, (GROUP, 5))


NCCL = channel_of(range(3), backend="nccl")


def filled(row, holds, rank=0):
    found = state(rank, [(NCCL, "all_reduce", 5)] * 5)
    reading = QueuesRecord(rows=(QueueRow(GROUP, *row),), blocked_in=(GROUP, row[0]))
    queues.fill(found, reading, {GROUP: NCCL.key}, holds)
    found.oldest_open = queues.oldest_open(found, found.calls)
    return found


@pytest.mark.parametrize(
    ("row", "holds", "outstanding", "unstarted"),
    [
        ((5, 3, 4), True, 2, 1),
        ((5, 3, 4), False, None, None),  # They may have finished since.
        ((5, 3, 5), False, None, 0),
        ((5, 5, None), False, 0, None),
        ((4, 3, 3), True, 2, 2),  # The watchdog's abort let the host make one more call.
        ((4, 4, 4), True, None, None),
    ],
)
def test_what_an_older_reading_says_of_a_rank(row, holds, outstanding, unstarted):
    found = filled(row, holds)
    assert (found.outstanding, found.unstarted.get(NCCL.key)) == (
        {NCCL.key: outstanding},
        unstarted,
    )
    assert found.blocked_in == ((NCCL.key, 5) if holds and row[0] == 5 else None)
    assert found.oldest_open == (NCCL.key if outstanding else None)


def test_abridged_states_keep_what_is_known_of_each_gpu():
    states = [filled((5, 2 + rank, 3 + rank), True, rank) for rank in range(2)]
    states[0].replays, states[1].direct_calls = 7, 8
    reply = wire.StateReply("n1", 1, *abridge(states, [], {}))
    builder = SnapshotBuilder()
    builder.add_reply(wire.decode(wire.encode(reply)), {s.beat.id: s.beat for s in states}.get)
    assert not reply.states
    for name in (
        "outstanding",
        "unstarted",
        "blocked_in",
        "oldest_open",
        "replays",
        "direct_calls",
    ):
        assert [getattr(s, name) for s in builder.states.values()] == [
            getattr(s, name) for s in states
        ]
