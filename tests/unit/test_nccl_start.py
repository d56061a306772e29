"""Verdicts on the start of a job on NCCL, where the ranks only meet in their first call."""

import pytest
from msgspec.structs import replace
from states import at, blamed, channel, dead, on_gpu, reported, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import Count, Ending, Error

WORLD, INIT = channel(range(3), backend="nccl"), channel(range(3), "init", "", "init")
FIRST = (WORLD, "all_gather", 5, {"step": 0})


def connecting(rank, calls=(FIRST,)):
    """Return a rank inside its last call, of which the recorder's status knows nothing yet."""
    found = state(rank, calls, in_flight=False)
    found.process.state = "running"
    return found


def of_three(*states, **fields):
    return replace(snapshot(*states, overdue=True), size=3, **fields)


def test_a_rank_that_never_started_is_named_although_the_others_have_passed_init():
    incident = reported(of_three(connecting(0), connecting(1)))
    assert (incident.kind, incident.proven) == ("missing_rank", False)
    assert incident.headline == "rank 2 never started; ranks 0-1 wait for it in all_gather #1"
    assert "whether rank 2 did start, but without hangwatch's agent" in incident.unknown


def test_a_node_that_never_started_is_named_while_rank_0_still_hosts_the_store():
    host = state(0, [(INIT, "init_process_group", 3)])
    host.beat.epoch = 0
    verdict = diagnose(of_three(host, connecting(1), homes={2: "n2"}))
    assert (verdict.kind, blamed(verdict)) == ("missing_rank", [(2, None)])
    assert (verdict.bad_nodes, verdict.waiting) == (["n2"], {0, 1})


def test_a_rank_that_never_started_is_named_after_the_others_have_timed_out():
    error = Error("DistBackendError: [1] is setting up NCCL communicator: wait timeout")
    ending = Ending("exception", 1.0, "startup", 1, stack=(at(5),), error=error)
    verdict = diagnose(of_three(*(dead(connecting(rank), ending) for rank in (0, 1))))
    assert (verdict.kind, verdict.crashed, blamed(verdict)) == ("missing_rank", True, [(2, None)])


def test_a_rank_that_is_stuck_before_init_is_missing():
    early = state(2, line=2)
    early.beat.epoch, early.beat.asked = 0, None
    incident = reported(of_three(connecting(0), connecting(1), early))
    assert (incident.kind, blamed(incident)) == ("missing_rank", [(2, 2)])
    assert incident.evidence[0] == "Rank 2 has not got through init_process_group."


SETUP = channel(range(3), "new", "", "setup")


@pytest.mark.parametrize("op", ["new_group", "split_group"])
def test_a_rank_that_never_started_is_named_while_the_others_make_a_group(op):
    incident = reported(of_three(*(state(rank, [(SETUP, op, 4)]) for rank in (0, 1))))
    assert incident.headline == f"rank 2 never started; ranks 0-1 wait for it in {op}"


def test_an_unheard_rank_is_not_blamed_along_with_one_that_is_seen_to_be_stuck():
    verdict = diagnose(of_three(connecting(0), state(1, line=4)))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(1, 4)])


def test_a_split_has_no_number_to_differ_from_that_of_a_new_group():
    states = [state(rank, [(SETUP, "split_group", 4, {"elements": None})]) for rank in (0, 1)]
    assert diagnose(snapshot(*states, state(2, [(SETUP, "new_group", 6)]))) is None


@pytest.mark.parametrize("op", ["new_group", "split_group", "shrink_group"])
def test_the_advice_names_the_call_that_makes_the_group(op):
    states = [state(rank, [(SETUP, op, 4)]) for rank in (0, 1)]
    incident = reported(of_three(*states, connecting(2)))
    assert incident.kind == "deadlock" and incident.advice[0].startswith(f"Call {op} on every")


NEW = (channel(range(3), "new", "nccl"), "all_reduce", 8)
UNWATCHED = {
    "a second call": lambda rank: connecting(rank, [FIRST, FIRST]),
    "another group before": lambda rank: connecting(rank, [FIRST, NEW]),
    "the host has left the call": lambda rank: on_gpu(rank, [FIRST], unfinished=[0]),
    "gloo": lambda rank: state(rank, [(channel(range(3)), "all_gather", 5)]),
}


@pytest.mark.parametrize("evidence", UNWATCHED)
def test_an_unheard_rank_that_has_taken_part_is_not_blamed(evidence):
    assert diagnose(of_three(*map(UNWATCHED[evidence], (0, 1)))) is None


def test_an_unheard_rank_is_not_blamed_if_its_node_runs_and_cannot_be_heard():
    assert diagnose(of_three(connecting(0), connecting(1), blind=True)) is None


def test_a_call_that_blocks_while_nccl_connects_has_not_finished():
    incident = reported(of_three(*map(connecting, range(3))))
    assert incident.headline == "ranks 0-2 are all in all_gather f32[4] #1, which does not finish"
    assert incident.suspects == [] and not any("gpu-timing" in text for text in incident.unknown)


def test_ranks_that_connect_to_different_calls_are_a_proven_mismatch():
    odd = connecting(1, [(WORLD, "broadcast", 7, {"root": 0})])
    verdict = diagnose(snapshot(connecting(0), odd, connecting(2)))
    assert (verdict.kind, verdict.proven) == ("collective_mismatch", True)
    assert blamed(verdict) == [(1, 7)]


def test_hosts_that_block_in_later_calls_on_two_groups_are_a_proven_deadlock():
    groups = [channel(range(3), name, "nccl") for name in "ab"]
    states = []
    for rank in range(3):
        mine = groups[rank == 1]
        one = on_gpu(rank, [(on, "all_reduce", 5) for on in (*groups, mine)], unfinished=[2])
        one.blocked_in = (mine.key, 2)
        states.append(one)
    verdict = diagnose(snapshot(*states))
    assert (verdict.kind, verdict.proven, blamed(verdict)) == ("deadlock", True, [(1, 5)])


def test_a_backend_without_a_row_proves_no_more_than_nccl():
    def verdict(backend):
        on = channel(range(3), backend=backend)
        states = [state(r, [(on, "barrier" if r == 1 else "gather", 5)], False) for r in range(3)]
        for one in states:
            one.process.state, one.beat.counts = "running", [Count(on, 1)]
        return reported(snapshot(*states, overdue=True))

    other = verdict("xccl")
    assert (other.kind, other.proven, blamed(other)) == ("collective_mismatch", False, [(1, 5)])
    assert other.unknown == verdict("nccl").unknown != []
