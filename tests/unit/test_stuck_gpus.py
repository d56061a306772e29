"""Verdicts on jobs whose hosts wait for their GPUs, so that the stacks show little."""

import pytest
from msgspec.structs import replace
from states import C10D, at, blamed, channel, dead, on_gpu, reported, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import Ending, Frame

WORLD = channel(range(3), backend="nccl")
CALLS = [(WORLD, "all_gather", 12), (WORLD, "all_reduce", 19)]


def overdue(*states):
    return snapshot(*states, overdue=True)


def suggests_timing(incident):
    return any("`--gpu-timing on` would tell" in text for text in incident.unknown)


def test_a_gpu_that_has_not_started_the_call_of_its_peers_is_stuck():
    states = [on_gpu(rank, CALLS, [1], [1] * (rank == 1)) for rank in range(3)]
    assert diagnose(snapshot(*states)) is None
    incident = reported(overdue(*states))
    assert (incident.kind, incident.proven, blamed(incident)) == ("lagging_rank", False, [(1, 12)])
    assert incident.headline == (
        "rank 1 is stuck on its GPU, after call #1 at train.py:12; "
        "ranks 0,2 wait for it in all_reduce #2"
    )


def test_an_abridged_rank_takes_the_line_from_its_peers():
    states = [on_gpu(rank, CALLS, [1], [1] * (rank == 1)) for rank in range(3)]
    states[1] = replace(states[1], calls=states[1].calls[-1:], abridged=True)
    assert blamed(diagnose(overdue(*states))) == [(1, 12)]


def test_a_call_that_every_gpu_has_started_is_a_stall_of_communication():
    incident = reported(overdue(*(on_gpu(rank, CALLS, [1], []) for rank in range(3))))
    assert (incident.kind, incident.suspects) == ("communication_stall", [])
    assert not suggests_timing(incident)


def test_gpus_that_all_stand_before_the_call_wait_for_nobody():
    verdict = diagnose(overdue(*(on_gpu(rank, CALLS, [1], [1]) for rank in range(3))))
    assert (verdict.kind, len(verdict.suspects)) == ("all_stalled", 3)


@pytest.mark.parametrize(("backend", "would_tell"), [("nccl", True), ("nccl2", False)])
def test_without_start_events_nobody_is_named(backend, would_tell):
    calls = [(channel(range(3), backend=backend), "all_reduce", 19)] * 2
    incident = reported(overdue(*(on_gpu(rank, calls, [1]) for rank in range(3))))
    assert (incident.kind, incident.suspects) == ("communication_stall", [])
    assert suggests_timing(incident) == would_tell


def test_a_rank_that_has_not_finished_what_its_peers_have_is_the_suspect():
    calls = [*CALLS, CALLS[0]]
    states = [on_gpu(rank, calls, [1, 2] if rank == 1 else [2]) for rank in range(3)]
    incident = reported(overdue(*states))
    assert (blamed(incident), incident.waiting) == ([(1, 19)], [0, 2])
    assert incident.headline.startswith("rank 1 has not finished all_reduce f32[4] #2, which ranks")


@pytest.mark.parametrize(("events", "expected"), [(False, [2, 3]), (True, [3])])
def test_the_order_of_waits_across_groups_leads_to_the_stuck_gpu(events, expected):
    states = []
    for rank in range(4):
        tp = channel([rank & 2, rank | 1], f"tp{rank // 2}", "nccl")
        dp = channel([rank % 2, rank % 2 + 2], f"dp{rank % 2}", "nccl")
        calls = [(tp, "all_reduce", 5), (dp, "all_reduce", 6)] * 2
        unstarted = [[], [], [3], [2, 3]][rank] if events else None
        states.append(on_gpu(rank, calls, [3] if rank < 2 else [2, 3], unstarted))
    assert [suspect.rank for suspect in diagnose(overdue(*states)).suspects] == expected


@pytest.mark.parametrize("left", [False, True])
def test_a_rank_waits_too_if_its_peer_has_queued_their_call_behind_one_that_waits(left):
    def calls(rank):
        tp = channel([rank & 2, rank | 1], f"tp{rank // 2}", "nccl")
        dp = channel([rank % 2, rank % 2 + 2], f"dp{rank % 2}", "nccl")
        return [(tp, "all_reduce", 5), (dp, "all_reduce", 6)] * 2

    behind = state(3, calls(3)[:2], blocked=False, line=8, in_flight=False)
    if left:
        dead(behind, Ending("sys.exit", 1.0, "train", 0, stack=(at(8),)))
    waiting = [on_gpu(rank, calls(rank), [3] if rank < 2 else [2, 3]) for rank in range(3)]
    incident = reported(overdue(*waiting, behind))
    assert (blamed(incident), incident.waiting) == ([(3, 8)], [0, 1, 2])
    assert "ranks 0-2 wait for it" in incident.headline


def leaving(rank):
    found = state(rank, CALLS, in_flight=False)
    found.process.main.stack = (at(25), Frame(C10D, 1, "destroy_process_group"))
    return found


@pytest.mark.parametrize("on_its_gpu", [False, True])
def test_ranks_that_wait_in_destroy_process_group_are_not_blamed_for_a_stuck_one(on_its_gpu):
    stuck = on_gpu(1, CALLS, line=22) if on_its_gpu else state(1, CALLS, False, 22, False)
    incident = reported(overdue(leaving(0), stuck, leaving(2)))
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(1, 22)])


def test_one_that_has_left_its_peers_in_their_replays_is():
    others = [replace(on_gpu(rank, CALLS), replays=7) for rank in (0, 2)]
    assert blamed(diagnose(overdue(replace(leaving(1), replays=6), *others))) == [(1, 25)]


def test_a_host_that_waits_for_its_gpu_before_the_call_is_behind():
    states = [on_gpu(0, CALLS, [1]), on_gpu(1, CALLS[:1], line=15), on_gpu(2, CALLS, [1])]
    incident = reported(overdue(*states))
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(1, 15)])
    assert incident.headline.startswith("rank 1 is stuck at train.py:15, waiting for its GPU;")


@pytest.mark.parametrize(("launching", "expected"), [(True, [1]), (False, [])])
def test_a_host_that_blocks_first_is_a_suspect_unless_it_reads_a_result(launching, expected):
    states = [on_gpu(rank, CALLS * 2, [1, 2, 3]) for rank in range(3)]
    states[1] = on_gpu(1, CALLS, [1])
    if launching:
        states[1].process.main.stack = (at(17), Frame("/torch/nn/modules/linear.py", 1, "forward"))
    incident = reported(overdue(*states))
    assert [suspect.rank for suspect in incident.suspects] == expected
    assert incident.evidence[0].startswith("Rank 1 has issued fewer calls than the rest.")


@pytest.mark.parametrize(("asleep", "kind"), [(True, "lagging_rank"), (False, "deadlock")])
def test_a_receive_that_was_posted_early_does_not_excuse_a_host_that_is_stuck(asleep, kind):
    there, back = (channel([0, 1], name, "nccl", "pair") for name in ("0>1", "1>0"))
    posted = [(there, "recv", 3)]
    own = state(1, posted, False, 8, in_flight=True) if asleep else on_gpu(1, posted, [0])
    verdict = diagnose(overdue(on_gpu(0, [(back, "recv", 5)], [0]), own))
    assert verdict.kind == kind and (blamed(verdict) == [(1, 8)]) == asleep


def without_calls(counter, counts, on_host=(1,)):
    """Return ranks whose communication is not recorded, and at most counted."""
    states = [state(r, line=8) if r in on_host else on_gpu(r, []) for r in range(3)]
    return overdue(*(replace(one, **{counter: n}) for one, n in zip(states, counts, strict=True)))


@pytest.mark.parametrize(
    ("counter", "counts", "evidence"),
    [
        (
            "replays",
            (7, 6, 7),
            ["Rank 1 made 6 replays of CUDA graphs, and the others at least 7."],
        ),
        (
            "direct_calls",
            (9, 6, 7),
            ["Rank 1 made 6 direct calls to NCCL, and the others at least 7."],
        ),
        ("replays", (0, 0, 0), []),
    ],
)
def test_a_rank_in_host_code_is_the_suspect_while_its_peers_wait_for_gpus(
    counter, counts, evidence
):
    incident = reported(without_calls(counter, counts))
    assert (incident.kind, incident.proven, blamed(incident)) == ("lagging_rank", False, [(1, 8)])
    assert (incident.waiting, incident.evidence[1:]) == ([0, 2], evidence)


@pytest.mark.parametrize("own", [7, 8])
def test_it_is_not_singled_out_if_it_has_replayed_as_often_as_they_have(own):
    assert diagnose(without_calls("replays", (7, own, 7))).kind == "all_stalled"


def test_a_majority_in_host_code_is_not_blamed_for_the_one_rank_that_waits_for_its_gpu():
    assert diagnose(without_calls("replays", (0, 0, 0), on_host=(0, 2))).kind == "all_stalled"
    assert blamed(diagnose(without_calls("replays", (6, 7, 6), (0, 2)))) == [(0, 8), (2, 8)]


def test_nor_if_it_spins_on_their_line():
    found = without_calls("replays", (0, 0, 0), on_host=())
    found.ranks[1].beat.awaits_gpu = False
    assert diagnose(found).kind == "all_stalled"


def test_ranks_that_all_wait_for_their_replays_name_nobody():
    incident = reported(without_calls("replays", (7, 7, 7), on_host=()))
    assert (incident.headline, incident.suspects) == ("ranks 0-2 all wait for their GPUs", [])


def test_a_lone_process_is_said_to_wait_for_its_gpu():
    incident = reported(overdue(on_gpu(0, [], line=14)))
    assert (incident.kind, blamed(incident)) == ("all_stalled", [(0, 14)])
    assert incident.headline == "rank 0 is stuck at train.py:14, waiting for its GPU"
    assert incident.suspects[0].details == ["waiting for its GPU"]
