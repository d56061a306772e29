"""From a snapshot to a verdict, in cases that are hard to stage with real processes."""

import pytest
from states import at, blamed, channel, dead, reported, snapshot, state

from hangwatch.diagnosis import diagnose, may_prove
from hangwatch.model import Count, Ending, Error, Frame
from hangwatch.report import text
from hangwatch.report.wording.advice import setting

GLOO, NCCL = channel(range(3)), channel(range(3), backend="nccl")
OPS = ("all_reduce", "all_gather", "all_reduce")


def test_the_minority_is_blamed_whichever_rank_it_is():
    for odd in range(3):
        ops = {rank: ("barrier", 7) if rank == odd else ("all_reduce", 5) for rank in range(3)}
        verdict = diagnose(snapshot(*(state(rank, [(GLOO, *ops[rank])]) for rank in range(3))))
        assert (verdict.kind, verdict.proven) == ("collective_mismatch", True)
        assert blamed(verdict) == [(odd, 7)]


def test_a_tie_names_both_sides_and_says_so():
    pair = channel(range(2))
    verdict = reported(
        snapshot(state(0, [(pair, "all_reduce", 5)]), state(1, [(pair, "barrier", 7)]))
    )
    assert blamed(verdict) == [(0, 5), (1, 7)]
    assert "neither has a majority" in verdict.unknown[0]


def test_a_mismatch_waits_for_a_member_that_could_turn_the_majority():
    states = [state(0, [(GLOO, "all_reduce", 5)]), state(1, [(GLOO, "barrier", 7)]), state(2)]
    assert diagnose(snapshot(*states)) is None
    verdict = reported(snapshot(*states, overdue=True))
    assert blamed(verdict) == [(0, 5), (1, 7)]
    assert "the call of rank 2, still to come" in verdict.unknown


def test_a_rank_that_waits_for_a_functional_collective_is_not_stuck_by_itself():
    tp, dp = channel([0, 1], "tp"), channel([0, 2], "dp")
    calls = [(dp, "all_gather", 5), (tp, "all_reduce", 6), (GLOO, "barrier", 7)]
    states = [state(rank, [call]) for rank, call in enumerate(calls)]
    states[1].process.main.stack = (
        at(8),
        Frame("/venv/torch/distributed/_functional_collectives.py", 142, "wait_tensor"),
        Frame("/venv/torch/_ops.py", 1279, "__call__"),
    )
    verdict = diagnose(snapshot(*states, overdue=True))
    assert (verdict.kind, blamed(verdict)) == ("deadlock", [(0, 5), (2, 7)])


def test_a_rank_whose_recording_failed_is_not_blamed_for_its_count():
    states = [state(rank, [(GLOO, "all_reduce", 5)] * (1 if rank == 2 else 2)) for rank in range(3)]
    states[2].beat.broken = True
    verdict = reported(snapshot(*states, overdue=True))
    assert verdict.suspects == []
    assert "some collectives of rank 2: not recorded" in verdict.unknown


def test_on_nccl_a_barrier_matches_an_all_reduce_of_one_float():
    calls = [(NCCL, "barrier", 7), *[(NCCL, "all_reduce", 5, {"elements": 1})] * 2]
    states = [state(rank, [call], in_flight=True) for rank, call in enumerate(calls)]
    assert diagnose(snapshot(*states)) is None


@pytest.mark.parametrize(("in_flight", "expected"), [(True, [(1, 7)]), (False, None), (None, None)])
def test_on_nccl_a_mismatch_is_a_hang_only_while_calls_are_in_flight(in_flight, expected):
    calls = [(NCCL, "all_reduce", 5), (NCCL, "broadcast", 7, {"root": 0}), (NCCL, "all_reduce", 5)]
    states = [state(r, [call], blocked=False, in_flight=in_flight) for r, call in enumerate(calls)]
    verdict = diagnose(snapshot(*states))
    assert (verdict and blamed(verdict)) == expected


def test_on_nccl_the_counts_decide_though_every_stack_is_in_user_code():
    states = [
        state(
            rank, [(NCCL, "all_reduce", 5)] * (1 if rank == 1 else 3), blocked=False, line=40 + rank
        )
        for rank in range(3)
    ]
    verdict = diagnose(snapshot(*states, overdue=True))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(1, 41)])


def test_a_call_that_all_made_and_none_finished_blames_nobody():
    verdict = reported(
        snapshot(*(state(r, [(GLOO, "all_reduce", 5)]) for r in range(3)), overdue=True)
    )
    assert (verdict.kind, verdict.suspects) == ("communication_stall", [])


def test_an_open_receive_does_not_excuse_a_stuck_rank():
    pair, both = channel([0, 1], "0>1", kind="pair"), channel([0, 1])
    states = [
        state(0, [(both, "barrier", 5)]),
        state(1, [(pair, "recv", 3)], blocked=False, line=8),
    ]
    assert diagnose(snapshot(*states)) is None
    verdict = diagnose(snapshot(*states, overdue=True))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(1, 8)])


def test_a_victim_that_was_noticed_first_is_still_a_victim():
    reset = Error("RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    victim = Ending("exception", 1.2, "train", 1, stack=(at(5),), error=reset)
    states = [
        dead(state(0, [(GLOO, "all_reduce", 5)]), victim),
        dead(state(1), Ending("signal", 0.9, "train", signal=9)),
        dead(state(2, [(GLOO, "all_reduce", 5)]), Ending("signal", 0.8, "train", signal=15)),
    ]
    verdict = reported(snapshot(*states))
    assert (verdict.kind, verdict.crashed, blamed(verdict)) == ("rank_exited", True, [(1, None)])
    assert "out-of-memory" in verdict.advice[0]


def test_ranks_that_nccls_watchdog_aborted_are_victims():
    aborted = Ending("signal", 3.0, "train", signal=6)
    states = [dead(state(rank, [(NCCL, "all_reduce", 5)]), aborted) for rank in (0, 1)]
    states.append(dead(state(2), Ending("signal", 2.5, "train", signal=15)))
    states[2].process.last_place = (at(30),)
    verdict = diagnose(snapshot(*states))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(2, 30)])


def test_advice_names_the_outermost_framework():
    assert "ddp_timeout" in setting(["torch", "accelerate", "transformers.trainer"], "timeout")
    assert "InitProcessGroupKwargs" in setting(["torch", "accelerate", "transformers"], "timeout")
    assert "DDPStrategy" in setting(["lightning", "deepspeed"], "timeout")
    assert setting(["deepspeed"], "workers") == "DataLoader(num_workers=0)"


def test_the_verdict_fits_a_screen_at_4000_ranks():
    world = channel(range(4000))
    states = [
        state(rank, [] if rank % 7 == 3 else [(world, "all_reduce", 5)], line=rank)
        for rank in range(4000)
    ]
    verdict = reported(snapshot(*states, overdue=True))
    assert len(verdict.suspects) == 571
    lines = text.render(verdict).splitlines()
    assert len(lines) <= 40 and max(map(len, lines[1:])) <= 100


def test_of_4000_waiting_ranks_in_many_groups_the_one_is_named():
    tp = [channel(range(start, start + 8), f"tp{start}", "nccl") for start in range(0, 4000, 8)]
    dp = [channel(range(index, 4000, 8), f"dp{index}", "nccl") for index in range(8)]
    calls = {r: [(tp[r // 8], "all_reduce", 5), (dp[r % 8], "all_reduce", 6)] for r in range(4000)}
    calls |= {rank: calls[rank][:1] for rank in range(2344, 2352)} | {2345: []}
    states = [state(rank, made, blocked=False, line=7) for rank, made in calls.items()]
    verdict = diagnose(snapshot(*states, overdue=True))
    assert (verdict.kind, blamed(verdict), len(verdict.waiting)) == (
        "lagging_rank",
        [(2345, 7)],
        3999,
    )


def test_a_group_with_a_captured_call_proves_nothing():
    states = [state(rank, [(NCCL, op, 5)], in_flight=True) for rank, op in enumerate(OPS)]
    assert diagnose(snapshot(*states)).proven
    states[0].beat.counts = [Count(NCCL, 1, distrusted=True)]
    assert diagnose(snapshot(*states)) is None


def test_a_job_whose_last_rank_is_still_on_its_way_out_does_not_hang():
    pair, reset = channel(range(2)), Error("RuntimeError: Connection closed by peer")
    victim = state(0, [(pair, "all_reduce", 5)], blocked=False)
    victim.beat.left = victim.beat.failed = True
    victim.ending = Ending("exception", 0.5, "train", 1, stack=(at(5),), error=reset)
    left = dead(state(1), Ending("sys.exit", 1.0, "train", 0, stack=(at(9),)))
    assert diagnose(snapshot(victim, left)) is None
    verdict = diagnose(snapshot(dead(victim, victim.ending), left))
    assert (verdict.crashed, blamed(verdict)) == (True, [(1, 9)])


@pytest.mark.parametrize(("age_s", "hangs"), [(2.0, False), (9.0, True)])
def test_a_rank_that_is_slow_to_exit_after_its_exception_is_a_crash_and_no_hang(age_s, hangs):
    pair, exiting = channel(range(2)), state(1)
    exiting.beat.left = exiting.beat.failed = True
    exiting.process.main.stack = ()
    exiting.ending = Ending("exception", age_s, "train", 1, stack=(at(9),), error=Error("KeyError"))
    verdict = diagnose(snapshot(state(0, [(pair, "all_reduce", 5)]), exiting))
    assert (verdict and blamed(verdict)) == ([(1, 9)] if hangs else None)


@pytest.mark.parametrize("exited", [True, False])
def test_gloo_may_let_a_rank_through_a_group_that_it_has_misnumbered(exited):
    making = channel(range(3), kind="setup")
    ranks = [
        state(r, [(making, "new_group", 5, {"elements": 1 + (r < 2)})], blocked=r < 2)
        for r in range(3)
    ]
    if exited:
        dead(ranks[2], Ending("return", 1.0, "train", status=0))
    else:
        assert diagnose(snapshot(*ranks)) is None  # It may yet make the group again.
    verdict = diagnose(snapshot(*ranks, overdue=not exited))
    assert (verdict.kind, verdict.proven, blamed(verdict)) == ("deadlock", exited, [(2, 5)])


def test_a_rank_that_was_let_through_and_waits_for_the_others_completes_the_proof():
    making, made = channel(range(3), kind="setup"), channel(range(3), "1")
    ranks = [state(r, [(making, "new_group", 5, {"elements": 2})]) for r in range(2)]
    ahead = state(2, [(making, "new_group", 5, {"elements": 1}), (made, "barrier", 6)])
    assert may_prove(snapshot(*ranks, ahead))
    verdict = diagnose(snapshot(*ranks, ahead))
    assert (verdict.kind, verdict.proven, blamed(verdict)) == ("deadlock", True, [(2, 5)])
