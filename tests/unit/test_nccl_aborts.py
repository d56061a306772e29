"""Verdicts on jobs in which a rank dies of SIGABRT, which NCCL's watchdog sends too."""

import signal

import pytest
from msgspec.structs import replace
from states import C10D, at, blamed, channel, dead, on_gpu, reported, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import Ending, Error, Frame

WORLD = channel(range(3), backend="nccl")
CALLS = [(WORLD, "all_reduce", 19)] * 2


def ended(states, waited_s, first=0, **ending):
    """End a job whose rank `first` aborts `waited_s` after the last call."""
    for one in states:
        one.beat.call_age_s = waited_s + 1.0
        if one.beat.rank == first:
            dead(one, Ending("signal", 1.0, "train", signal=signal.SIGABRT, **ending))
        else:
            dead(one, Ending("signal", 0.8, "train", signal=signal.SIGTERM))
    return snapshot(*states)


def level(stuck=None):
    """Return three ranks with their last call unfinished. With `stuck`, start events are on."""
    unstarted = [None if stuck is None else [1] * (rank == stuck) for rank in range(3)]
    return [on_gpu(rank, CALLS, [1], unstarted[rank]) for rank in range(3)]


def test_the_rank_that_times_out_first_is_no_suspect():
    incident = reported(ended(level(), waited_s=660))
    assert (incident.kind, incident.proven, incident.suspects) == ("communication_stall", False, [])
    assert "watchdog aborted rank 0" in incident.headline
    assert any("`--gpu-timing on` would tell" in text for text in incident.unknown)


def test_the_members_may_have_given_the_group_different_timeouts():
    states = level()
    states[2].beat.counts[0].channel = replace(WORLD, timeout_s=60.0)
    assert diagnose(ended(states, waited_s=120, first=2)).suspects == ()


def test_it_is_no_suspect_either_where_the_status_is_unknown():
    states = level()
    for one in states:
        one.outstanding = {}
    assert diagnose(ended(states, waited_s=660)).suspects == ()


@pytest.mark.parametrize("first", range(3))
def test_the_last_start_events_name_the_stuck_gpu_whichever_rank_is_aborted(first):
    incident = reported(ended(level(stuck=1), waited_s=4, first=first))
    assert (incident.kind, incident.crashed, blamed(incident)) == ("lagging_rank", True, [(1, 19)])
    assert incident.headline.startswith("rank 1 was stuck on its GPU, after call #1 at train.py:19")
    assert any("gave up waiting" in line for line in incident.evidence) == (first != 1)


@pytest.mark.parametrize("has_status", [True, False])
@pytest.mark.parametrize(("stuck", "expected"), [(None, []), (1, [(1, 19)])])
def test_a_host_that_the_watchdog_has_freed_may_run_on_before_it_ends(stuck, expected, has_status):
    freed = on_gpu(0, [*CALLS, CALLS[0]], [1, 2], None if stuck is None else [2])
    if not has_status:
        freed.outstanding, freed.unstarted = {WORLD.key: None}, {}
    found = ended([freed, *level(stuck)[1:]], waited_s=4)
    freed.beat.call_age_s = 1.1
    assert blamed(diagnose(found)) == expected


@pytest.mark.parametrize(("stuck", "expected"), [(None, []), (1, [(1, 19)])])
def test_nor_is_it_a_suspect_while_the_others_live_on(stuck, expected):
    states = level(stuck)
    ended(states[:1], waited_s=660)
    assert diagnose(snapshot(*states)) is None
    assert blamed(diagnose(snapshot(*states, overdue=True))) == expected


def test_an_abort_at_once_is_for_an_error_of_the_ranks_own_gpu():
    incident = reported(ended(level(), waited_s=0.2, first=1, thread="native"))
    assert (incident.kind, blamed(incident)) == ("rank_exited", [(1, None)])
    assert "after a CUDA error" in incident.advice[0]


def test_so_it_is_when_the_others_are_still_busy_before_the_call():
    states = [on_gpu(0, CALLS[:1]), on_gpu(1, CALLS, [1]), on_gpu(2, CALLS[:1])]
    found = ended(states, waited_s=20, first=1)
    states[1].beat.call_age_s = 1.2
    assert blamed(diagnose(found)) == [(1, None)]


def test_an_abort_in_a_python_thread_is_the_cause_however_long_a_call_was_pending():
    verdict = diagnose(ended(level(), waited_s=660, first=1, thread="python", stack=(at(30),)))
    assert (verdict.kind, blamed(verdict)) == ("rank_exited", [(1, 30)])


@pytest.mark.parametrize(("outstanding", "waited_s"), [(0, 660), (None, 100)])
def test_an_abort_with_nothing_pending_is_the_cause(outstanding, waited_s):
    states = level()
    states[1] = on_gpu(1, CALLS[:1])
    states[1].outstanding[WORLD.key] = outstanding
    verdict = diagnose(ended(states, waited_s, first=1))
    assert (verdict.kind, blamed(verdict)) == ("rank_exited", [(1, None)])


def test_without_a_status_a_rank_that_is_behind_may_have_timed_out_in_an_earlier_call():
    """It alone reads the loss, so its host stops first, whichever GPU is stuck."""
    states = [on_gpu(0, CALLS[:1]), *level()[1:]]
    for one in states:
        one.outstanding = {}
    verdict = diagnose(ended(states, waited_s=600))
    assert (verdict.kind, verdict.suspects) == ("communication_stall", ())


def test_a_device_side_assert_is_the_ranks_own_error_even_if_nccl_reports_it():
    states = level()
    found = ended(states, waited_s=30, first=1)
    error = Error("DistBackendError: NCCL error: Cuda failure 'device-side assert triggered'")
    states[1].ending = Ending("exception", 1.0, "train", 1, signal.SIGABRT, (at(19),), error)
    verdict = diagnose(found)
    assert (verdict.kind, blamed(verdict)) == ("rank_exited", [(1, 19)])


@pytest.mark.parametrize(
    ("raised", "kind", "line"), [(True, "rank_exited", 17), (False, "lagging_rank", 25)]
)
def test_a_rank_that_blocks_while_it_destroys_its_group_is_the_cause(raised, kind, line):
    states = level()
    states[1] = leaving = state(1, CALLS[:1], in_flight=False)
    leaving.process.main.stack = (at(25), Frame(C10D, 1, "destroy_process_group"))
    if raised:
        leaving.thread_error = ("MainThread", Error("ValueError: bad record", (at(17),)))
    verdict = diagnose(snapshot(*states, overdue=True))
    assert (verdict.kind, blamed(verdict)) == (kind, [(1, line)])
