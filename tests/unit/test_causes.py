"""What lies behind a hang: an exception, a loader, a pass through the model, or an earlier slip."""

import pytest
from msgspec.structs import replace
from states import at, blamed, channel, reported, snapshot, state

from hangwatch.diagnosis import may_prove
from hangwatch.model import Ending, Error, Frame
from hangwatch.model.ranks import PastError, Training

WORLD = channel(range(3))
BACKWARD = (at(20), Frame("/venv/site-packages/torch/_tensor.py", 1, "backward"))


def error(text="ValueError: bad label", **fields):
    return Error(text, (at(7),), **fields)


def ranks_in(*ops):
    """Return ranks that have made one call each, every op from a line of its own."""
    lines = {"all_reduce": 20, "barrier": 30}
    return [state(rank, [(WORLD, op, lines[op])]) for rank, op in enumerate(ops)]


def handling(states, *ranks, found=None):
    for rank in ranks:
        states[rank].process.main.handling = found or error()
    return states


def test_a_majority_that_handles_an_error_is_blamed_where_it_raised():
    incident = reported(snapshot(*handling(ranks_in("all_reduce", "barrier", "barrier"), 1, 2)))
    assert blamed(incident) == [(1, 7), (2, 7)] and incident.waiting == [0] and incident.proven
    assert incident.suspects[0].details == [
        "ValueError: bad label",
        "went on to train.py:30 in main",
    ]


@pytest.mark.parametrize(
    "harmless",
    [
        error("StopIteration"),
        error("DistBackendError: NCCL error"),
        error("ValueError: no result", causes=("RuntimeError: Connection closed by peer",)),
        error("KeyError: 'cache'", caught="in library"),
    ],
)
def test_control_flow_and_errors_that_a_peer_caused_leave_the_vote_alone(harmless):
    states = handling(ranks_in("all_reduce", "barrier", "barrier"), 1, 2, found=harmless)
    assert blamed(reported(snapshot(*states))) == [(0, 20)]


@pytest.mark.parametrize("ranks", [(0, 1, 2), (1,)], ids=["shared by all", "recovered"])
def test_an_error_that_sets_no_rank_apart_leaves_the_vote_alone(ranks):
    states = handling(ranks_in("all_reduce", "barrier", "barrier"), *ranks)
    assert blamed(reported(snapshot(*states))) == [(0, 20)]


@pytest.mark.parametrize("how", ["exception", "sys.exit"])
def test_ranks_in_an_exit_handler_after_a_failure_are_blamed(how):
    states = ranks_in("all_reduce", "barrier", "barrier")
    for failed in states[1:]:
        raised = error() if how == "exception" else None
        failed.ending = Ending(how, 9.0, "train", 1, stack=(at(7),), error=raised)
        failed.beat.left = failed.beat.failed = True
    assert blamed(reported(snapshot(*states))) == [(1, 7), (2, 7)]


@pytest.mark.parametrize(("step", "expected"), [(5, [(1, 7), (2, 7)]), (4, [(0, 20)])])
def test_a_caught_error_counts_until_the_rank_has_stepped(step, expected):
    states = ranks_in("all_reduce", "barrier", "barrier")
    states[1].last_error = states[2].last_error = PastError(error("OutOfMemoryError"), step, 1)
    assert blamed(reported(snapshot(*states))) == expected


def test_an_error_breaks_the_tie_in_a_cycle():
    one, two = channel([0, 1], "one"), channel([0, 1], "two")
    states = [state(0, [(one, "all_reduce", 20)]), state(1, [(two, "barrier", 30)])]
    incident = reported(snapshot(*handling(states, 1)))
    assert (incident.kind, blamed(incident), incident.unknown) == ("deadlock", [(1, 7)], [])


@pytest.mark.parametrize("raised", [True, False])
def test_stacks_are_taken_early_for_a_rank_that_tears_down_after_an_error(raised):
    states = [*ranks_in("all_reduce", "all_reduce"), state(2, blocked=False)]
    states[2].beat.phase = "shutdown"
    states[2].thread_error = ("MainThread", error()) if raised else None
    assert may_prove(snapshot(*states)) == raised


def rank_2_is_stuck():
    return [*ranks_in("barrier", "barrier"), state(2, blocked=False, line=50)]


@pytest.mark.parametrize(
    ("found", "line"),
    [(error(), 7), (error("KeyError: 'x'"), 7), (error("KeyError: 'x'", caught="by user"), 50)],
)
def test_a_stuck_rank_is_at_its_error_unless_it_only_fills_a_cache(found, line):
    states = handling(rank_2_is_stuck(), 2, found=found)
    assert blamed(reported(snapshot(*states, overdue=True))) == [(2, line)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("ValueError", [(0, 7), (1, 7)]), ("TimeoutError: no checkpoint", [(2, 50)])],
)
def test_waiting_ranks_are_blamed_for_an_error_that_the_stall_cannot_have_caused(text, expected):
    states = handling(rank_2_is_stuck(), 0, 1, found=error(text))
    assert blamed(reported(snapshot(*states, overdue=True))) == expected


def trained(rank, steps, last=None, **training):
    """Return a rank that has reduced in each of `steps`, and has then called the op `last`."""
    calls = [(WORLD, "all_reduce", 20, {"step": step}) for step in steps]
    found = state(rank, calls + ([(WORLD, last, 30)] if last else []))
    found.calls[: len(steps)] = [replace(c, site=BACKWARD) for c in found.calls[: len(steps)]]
    found.training = Training(**{"passes": 6, "pass_step": 5, "batches": 6, **training})
    return found


def advice_when_rank_2(**training):
    odd = trained(2, range(5), "barrier", **training)
    incident = reported(snapshot(trained(0, range(6)), trained(1, range(6)), odd))
    assert [suspect.rank for suspect in incident.suspects] == [2]
    return " ".join(incident.advice)


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        ({"passes": 5, "pass_step": 4, "batches": 5, "ran_out": True}, "drop_last"),
        ({"passes": 5, "pass_step": 4, "ran_out": True}, "Skip a batch on all ranks"),
        ({"passes": 5, "pass_step": 4, "batches": 5}, "Decide to stop"),
        ({}, "find_unused_parameters"),
    ],
)
def test_each_way_to_miss_a_reduction_has_advice_of_its_own(training, expected):
    advice = advice_when_rank_2(**training)
    assert expected in advice and ("drop_last" in advice) == (expected == "drop_last")


def test_a_majority_whose_pass_reduced_nothing_is_blamed_at_that_pass():
    odd = [trained(rank, range(5), "barrier") for rank in (1, 2)]
    assert blamed(reported(snapshot(trained(0, range(6)), *odd))) == [(1, 20), (2, 20)]


def under_zero(rank, last_step):
    """Return a rank whose steps each gather twice in forward (f), and reduce in backward (b)."""
    made = [(step, kind) for step in (3, 4) for kind in "ffb"] + [(5, kind) for kind in last_step]
    ops = {"f": "all_gather", "b": "reduce_scatter", "s": "all_gather"}
    found = state(rank, [(WORLD, ops[kind], 1, {"step": step}) for step, kind in made])
    via = Frame("/venv/site-packages/deepspeed/comm/torch.py", 1, "call")
    sites = {"f": at(10), "b": replace(at(20), code="engine.backward(loss)"), "s": at(40)}
    found.calls[:] = [
        replace(call, site=(sites[kind], via))
        for call, (_, kind) in zip(found.calls, made, strict=True)
    ]
    return found


@pytest.mark.parametrize(
    ("usual", "odd", "named"),
    [("ff", "fb", True), ("ffb", "fff", False), ("ffb", "ffs", False)],
    ids=["an expert is left out", "backward is left out", "one rank saves"],
)
def test_only_modules_that_differ_under_zero_3_are_named_so(usual, odd, named):
    incident = reported(snapshot(under_zero(0, usual), under_zero(1, odd), under_zero(2, usual)))
    assert ("set_z3_leaf_modules" in incident.advice[0]) == named


def from_lines(rank, lines):
    """Return a rank without steps that has made all_reduces from these lines. 90 is a barrier."""
    ops = [(WORLD, "barrier" if line == 90 else "all_reduce", line, {"step": 0}) for line in lines]
    found = state(rank, ops)
    found.beat.step = 0
    return found


@pytest.mark.parametrize(
    ("usual", "odd", "line"),
    [
        ([1, 1, 1, 90], [1, 5, 1, 1], 5),
        ([1, 2, 1, 2, 1, 2], [1, 2, 2, 1, 2, 90], 2),
        ([3, 1, 3, 1, 90], [4, 1, 5, 4, 1], 5),
        ([3, 1, 3, 1, 1], [4, 1, 4, 1, 90], 90),
        ([1, 2, 1, 2, 1], [2, 1, 1, 2, 90], 90),
    ],
    ids=["extra", "skipped", "extra among own lines", "own lines", "a swap that healed"],
)
def test_the_place_is_where_the_ranks_parted_only_if_the_hang_follows(usual, odd, line):
    incident = reported(snapshot(from_lines(0, odd), from_lines(1, usual), from_lines(2, usual)))
    assert blamed(incident) == [(0, line)] and (incident.parting is None) == (line == 90)


def test_a_slip_is_found_in_a_row_where_rank_0_has_a_line_of_its_own():
    lines = [[3, 1, 3, 1, 90], [4, 1, 4, 1, 90], [4, 1, 5, 4, 1]]
    assert blamed(reported(snapshot(*map(from_lines, range(3), lines)))) == [(2, 5)]


@pytest.mark.parametrize(("active_age_s", "advised"), [(1.0, True), (29.0, False), (None, False)])
def test_more_time_is_advised_only_for_a_rank_at_work(active_age_s, advised):
    states = rank_2_is_stuck()
    states[2].beat.progress_age_s, states[2].beat.active_age_s = 31.0, active_age_s
    advice = reported(snapshot(*states, overdue=True)).advice
    assert len(advice) == advised and all("--timeout train=" in line for line in advice)
