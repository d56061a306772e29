"""Verdicts on jobs in which other threads than the main one make calls."""

import pytest
from msgspec.structs import replace
from states import C10D, at, blamed, channel, on_gpu, reported, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import Error, Frame, Thread
from hangwatch.model.ranks import LocalWait, Party

THREADING = Frame("/lib/threading.py", 327, "wait")
JOIN, SAVE, STEP, READ = 30, 12, 20, 7  # lines


def by(thread, on, op="all_gather", line=SAVE, **fields):
    return on, op, line, {"thread": thread, **fields}


def with_thread(rank_state, name="saver", line=None, awaited=None):
    """Add a thread that is in its last call, or else at `line`.

    `awaited` is the main thread's wait for it. Otherwise the main thread is left as it is.
    """
    process = rank_state.process
    if line is None:
        last = next(call for call in reversed(rank_state.calls) if call.thread == name)
        stack = (*last.site, Frame(C10D, 1, last.op))
    else:
        stack = (at(line),)
    process.threads.append(Thread(name, stack))
    if awaited is not None:
        process.main.stack = (at(JOIN), THREADING)
        main = Party("thread", "MainThread", process.main.stack, replace(awaited, parties=(1,)))
        process.parties = (main, Party("thread", name, stack))
    return rank_state


def in_main_call(rank_state):
    """Put the main thread into its own last call, which need not be the rank's last."""
    last = next(call for call in reversed(rank_state.calls) if call.thread is None)
    rank_state.process.main.stack = (*last.site, Frame(C10D, 1, last.op))
    return rank_state


class Job:
    """Ranks with a default group and a group for saving."""

    def __init__(self, size, backend="gloo"):
        self.world = channel(range(size), backend=backend)
        self.side = channel(range(size), "saving")
        self.before = [(self.world, "all_reduce", STEP), by("saver", self.side)]

    def saving(self, rank, awaited=LocalWait("result", endless=True)):  # noqa: B008
        calls = [*self.before, by("saver", self.side)]
        return with_thread(state(rank, calls, blocked=False, line=JOIN), awaited=awaited)

    def in_barrier(self, rank):
        return state(rank, [*self.before, (self.world, "barrier", 40)])


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("awaited", [LocalWait("result"), LocalWait("item", inferred=True), None])
def test_a_cycle_through_a_thread_blames_the_rank_that_skipped_its_call(backend, awaited):
    job = Job(3, backend)
    ranks = job.saving(0, awaited), job.saving(1, awaited), job.in_barrier(2)
    assert diagnose(snapshot(*ranks)) is None
    incident = reported(snapshot(*ranks, overdue=True))
    assert (incident.kind, incident.proven, incident.waiting) == ("deadlock", False, [0, 1])
    assert [(suspect.rank, suspect.line) for suspect in incident.suspects] == [(2, 40)]
    assert any("ranks 0-1" in e and "train.py:30" in e and "saver" in e for e in incident.evidence)
    assert "thread saver" in incident.calls.cells[1][1].place
    assert "on all ranks or on none" in incident.advice[0]


def test_a_rank_that_alone_made_a_threads_call_is_blamed_at_that_call():
    job = Job(3)
    verdict = diagnose(snapshot(job.saving(0), *map(job.in_barrier, (1, 2)), overdue=True))
    assert (verdict.kind, blamed(verdict)) == ("deadlock", [(0, SAVE)])


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_rank_that_is_stuck_by_itself_is_not_excused_by_a_thread_in_a_call(backend):
    job = Job(3, backend)
    stuck = job.saving(0, awaited=None)
    verdict = diagnose(snapshot(stuck, *map(job.in_barrier, (1, 2)), overdue=True))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(0, JOIN)])


def test_a_stuck_thread_that_owes_a_call_is_the_end_of_the_waits():
    job = Job(2)
    owing = with_thread(job.in_barrier(1), line=READ)
    incident = reported(snapshot(job.saving(0), owing, overdue=True))
    [suspect] = incident.suspects
    assert (incident.kind, suspect.rank, suspect.line) == ("lagging_rank", 1, READ)
    assert "in its thread saver" in suspect.details


def test_threads_that_most_ranks_leave_idle_are_not_blamed():
    job = Job(3)
    idle = (with_thread(job.in_barrier(rank), line=READ) for rank in (1, 2))
    assert blamed(diagnose(snapshot(job.saving(0), *idle, overdue=True))) == [(0, SAVE)]


def test_a_thread_that_died_before_its_call_is_the_cause_even_on_most_ranks():
    job = Job(3)
    failed = [job.in_barrier(rank) for rank in (1, 2)]
    for one in failed:
        one.thread_error = ("saver", Error("OSError: no space", (at(READ),)))
    found = snapshot(job.saving(0), *failed, overdue=True)
    assert blamed(diagnose(found)) == [(1, READ), (2, READ)]
    assert "thread saver" in reported(found).headline and "OSError" in reported(found).headline


@pytest.mark.parametrize("awaited", [LocalWait("end"), None])
def test_calls_that_differ_in_awaited_threads_are_reported_at_the_deadline(awaited):
    side = channel(range(3), "saving")
    ranks = [
        with_thread(state(rank, [by("saver", side, op)], blocked=False), awaited=awaited)
        for rank, op in enumerate(["all_gather", "broadcast", "all_gather"])
    ]
    assert diagnose(snapshot(*ranks)) is None
    verdict = diagnose(snapshot(*ranks, overdue=True))
    assert (verdict.kind, verdict.proven) == ("collective_mismatch", False)
    assert blamed(verdict) == [(1, SAVE)]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_thread_that_goes_on_reducing_metrics_does_not_hide_a_stuck_rank(ahead):
    job = Job(2)

    def metrics(rank):
        return [by("metrics", job.side, "all_reduce")] * (3 + (rank == ahead))

    step = (job.world, "all_reduce", STEP)
    waiting = in_main_call(state(0, [step, step, *metrics(0)]))
    stuck = state(1, [step, *metrics(1)], blocked=False, line=READ)
    found = snapshot(with_thread(waiting, "metrics"), with_thread(stuck, "metrics"), overdue=True)
    verdict = diagnose(replace(found, stall=replace(found.stall, looping=True)))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(1, READ)])


def racing(world, rank, main_first, both=True):
    calls = [by("saver", world), (world, "barrier", 40)][:: -1 if main_first else 1]
    found = state(rank, [(world, "all_reduce", STEP), *calls[: 1 + both]], blocked=False)
    found = in_main_call(found) if both or main_first else found
    return with_thread(found) if both or not main_first else found


@pytest.mark.parametrize("both", [True, False])
def test_two_threads_on_one_group_are_named_as_a_race(both):
    world = channel(range(3))
    incident = reported(snapshot(*(racing(world, rank, rank > 0, both) for rank in range(3))))
    assert incident.kind == "collective_mismatch" and "two threads race" in incident.headline
    assert [(suspect.rank, suspect.line) for suspect in incident.suspects] == [(0, SAVE)]
    [advice] = incident.advice
    assert "thread saver a group of its own" in advice


def test_a_race_is_found_behind_calls_that_paired_silently():
    world = channel(range(2))
    metric, loss = by("metrics", world, "all_reduce"), (world, "all_reduce", STEP)
    barrier = (world, "barrier", 40)
    first = with_thread(state(0, [metric, loss, barrier]), "metrics", line=READ)
    second = with_thread(in_main_call(state(1, [loss, barrier, metric])), "metrics")
    assert "two threads race" in reported(snapshot(first, second)).headline


def test_two_threads_of_one_pool_can_race():
    world = channel(range(2))
    calls = [by("pool_0", world), by("pool_1", world, "broadcast", READ)]
    ranks = [
        with_thread(with_thread(state(r, made, blocked=False), "pool_0"), "pool_1")
        for r, made in enumerate((calls, calls[::-1]))
    ]
    assert "two threads race" in reported(snapshot(*ranks, overdue=True)).headline


@pytest.mark.parametrize("thread", ["fetch", None])
def test_two_threads_with_calls_open_on_one_gpu_may_have_raced(thread):
    world, side = (channel(range(2), name, "nccl") for name in ("default", "side"))
    calls = [(world, "all_reduce", STEP), by(thread, side)]
    ranks = (on_gpu(rank, calls, unfinished=(0, 1)) for rank in range(2))
    incident = reported(snapshot(*ranks, overdue=True))
    assert incident.kind == "communication_stall"
    assert ("Two threads" in incident.advice[0]) == (thread is not None)


def test_threads_that_take_turns_on_a_group_do_not_race():
    job = Job(3)
    job.side, job.before = job.world, [(job.world, "all_reduce", STEP)]
    incident = reported(snapshot(job.saving(0), job.saving(1), job.in_barrier(2), overdue=True))
    assert (incident.kind, incident.suspects[0].rank) == ("collective_mismatch", 2)
    assert "race" not in incident.headline


@pytest.mark.parametrize(("late_by", "skipped"), [(1, False), (5, True)])
def test_a_background_call_that_is_one_step_late_was_not_skipped(late_by, skipped):
    job = Job(3)
    ranks = []
    for rank in range(3):
        saves = [by("saver", job.side, step=step) for step in (5, 10, 15 + late_by * (rank == 2))]
        job.before = [(job.world, "all_reduce", STEP), *saves]
        ranks.append(job.in_barrier(rank) if rank == 2 else job.saving(rank))
    incident = reported(snapshot(*ranks, overdue=True))
    assert any("Rank 2 skipped" in line for line in incident.evidence) == skipped
