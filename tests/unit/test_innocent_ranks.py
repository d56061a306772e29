"""Evidence that looks like a cause and is none: a foreseen error, an old one, or half a journal."""

import pytest
from msgspec.structs import replace
from states import at, blamed, channel, on_gpu, reported, snapshot, state

from hangwatch.model import Error, Frame, Thread
from hangwatch.model.ranks import PastError, Training
from hangwatch.node.abridging import abridge
from hangwatch.sources.live import SnapshotBuilder
from hangwatch.transport import wire

WORLD = channel(range(3))
RAISED, STUCK = 7, 50  # lines


def error(caught=None):
    return Error("OSError: not there", (at(RAISED),), caught=caught)


@pytest.mark.parametrize(
    ("caught", "expected"), [("as foreseen", [(1, STUCK)]), ("by user", [(0, RAISED)])]
)
def test_a_rank_that_waits_in_a_fallback_does_not_outrank_the_stuck_one(caught, expected):
    waiting = state(0, [(channel(range(2)), "barrier", 30)])
    waiting.process.main.handling = error(caught)
    found = snapshot(waiting, state(1, blocked=False, line=STUCK), overdue=True)
    assert blamed(reported(found)) == expected


def test_a_rank_that_tries_again_does_not_clear_the_one_that_it_cannot_reach():
    retrying, server = (state(rank, blocked=False, line=STUCK + rank) for rank in range(2))
    retrying.process.main.handling = error("as foreseen")
    incident = reported(snapshot(retrying, server, overdue=True))
    assert blamed(incident) == [(0, STUCK), (1, STUCK + 1)]
    assert "while handling OSError" in incident.suspects[0].details[0]


def test_a_lone_rank_that_keeps_trying_again_is_at_its_error():
    retrying = state(1, blocked=False, line=STUCK)
    retrying.process.main.handling = error("as foreseen")
    waiting = state(0, [(channel(range(2)), "barrier", 30)])
    incident = reported(snapshot(waiting, retrying, overdue=True))
    assert blamed(incident) == [(1, RAISED)] and "number of tries" in incident.advice[0]


def rank_0_is_odd():
    return [state(0, [(WORLD, "all_reduce", 20)])] + [
        state(rank, [(WORLD, "barrier", 30)]) for rank in (1, 2)
    ]


@pytest.mark.parametrize(
    ("calls_since", "expected"), [(3, [(0, 20)]), (2, [(1, RAISED), (2, RAISED)])]
)
def test_a_fallback_that_is_over_counts_only_if_it_made_the_odd_call(calls_since, expected):
    nccl = channel(range(3), backend="nccl")
    states = []
    for rank in range(3):
        odd = (nccl, "broadcast", 30) if rank else (nccl, "all_reduce", 20)
        states.append(on_gpu(rank, [(nccl, "barrier", 9), odd, (nccl, "all_reduce", 40)], (1, 2)))
    for one in states[1:]:
        one.last_error = PastError(error("as foreseen"), 5, calls_since, in_handler=True)
    assert blamed(reported(snapshot(*states, overdue=True))) == expected


def test_a_rank_that_recovered_and_kept_to_its_pattern_is_not_singled_out():
    pair = channel(range(2))
    steps = [(pair, "all_reduce", 20, {"step": step}) for step in range(6)]
    recovered, odd = state(0, steps), state(1, [*steps[:-1], (pair, "barrier", 30)])
    recovered.last_error = PastError(error(), 5, 1)
    assert (1, 30) in blamed(reported(snapshot(recovered, odd)))


def as_in_a_large_job(states, full):
    """Return the states as the coordinator gets them, if it asks only for some in full."""
    reply = wire.StateReply("n1", 1, *abridge(states, [states[r].beat.id for r in full], {}))
    builder = SnapshotBuilder()
    builder.add_reply(wire.decode(wire.encode(reply)), {s.beat.id: s.beat for s in states}.get)
    return snapshot(*(builder.states[rank] for rank in sorted(builder.states)))


@pytest.mark.parametrize(
    ("failed", "expected"), [((0, 1, 2), [(0, 20)]), ((1, 2), [(1, RAISED), (2, RAISED)])]
)
def test_the_caught_error_of_an_abridged_rank_counts_too(failed, expected):
    states = rank_0_is_odd()
    for rank in failed:
        states[rank].last_error = PastError(error(), 5, 1)
    assert blamed(reported(as_in_a_large_job(states, full=(0, 1)))) == expected


def test_an_abridged_rank_shares_the_blame_for_a_pass_that_reduced_nothing():
    backward = (at(20), Frame("/venv/site-packages/torch/_tensor.py", 1, "backward"))
    states = []
    for rank in range(3):
        passes = [(WORLD, "all_reduce", 20, {"step": step}) for step in range(5 + (rank == 0))]
        found = state(rank, passes + [(WORLD, "barrier", 30)] * (rank > 0))
        found.calls[: len(passes)] = [replace(c, site=backward) for c in found.calls[: len(passes)]]
        found.training = Training(passes=6, pass_step=5, batches=6)
        states.append(found)
    incident = reported(as_in_a_large_job(states, full=(0, 1)))
    assert (blamed(incident), incident.waiting) == ([(1, 20), (2, 20)], [0])


def test_a_thread_that_always_broadcasts_to_main_threads_is_in_no_race():
    start = (WORLD, "barrier", 5)
    sends = [(WORLD, "broadcast", 12, {"thread": "engine", "elements": n}) for n in (4, 9)]
    sender = state(0, [start, *sends])
    sender.process.threads.append(Thread("engine", sender.process.main.stack))
    receivers = [state(rank, [start, *[(WORLD, "broadcast", 40)] * 2]) for rank in (1, 2)]
    incident = reported(snapshot(sender, *receivers, overdue=True))
    assert incident.kind == "collective_mismatch" and "race" not in incident.headline


@pytest.mark.parametrize(("age_s", "old"), [(35.0, False), (7231.0, True)])
def test_a_thread_that_died_long_before_the_stall_is_said_to_have(age_s, old):
    stuck = state(1, blocked=False, line=STUCK)
    stuck.thread_error, stuck.thread_error_age_s = ("telemetry", error()), age_s
    stuck.beat.progress_age_s, stuck.beat.active_age_s = 31.0, 1.0
    waiting = state(0, [(channel(range(2)), "barrier", 30)])
    incident = reported(snapshot(waiting, stuck, overdue=True))
    assert ("but the rank went on for" in incident.suspects[0].details[-1]) == old
    assert any("--timeout" in line for line in incident.advice) == old


def test_lightning_is_advised_on_its_log_only_if_one_side_syncs_one():
    states = rank_0_is_odd()
    assert "sync_dist" not in reported(snapshot(*states)).advice[0]
    syncs = Frame("/venv/site-packages/lightning/fabric/utilities/distributed.py", 1, "_sync_ddp")
    for one in states[1:]:
        one.calls[0] = replace(one.calls[0], site=(at(30), syncs))
    assert "sync_dist" in reported(snapshot(*states)).advice[0]
