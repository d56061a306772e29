"""Slow GPUs and slow hosts on NCCL, in seeded jobs without processes."""

import random
import re

import gpu_jobs
import msgspec
import pytest
from gpu_jobs import BACKWARD, CAUSE, Job
from seeds import seeds
from states import blamed

from hangwatch.coordinator.core.gpu_lateness import GpuLatenessTracker
from hangwatch.model import Step
from hangwatch.model.steps import CALL_BITS, GpuWaits, GroupWait, channel_code
from hangwatch.node.gpu_samples import GpuSamples
from hangwatch.probes import records

WOULD_TELL = "whether one GPU is slower than the others: `--gpu-timing on` would tell"


def versions(**fields):
    """Return each version of the job's only incident."""
    found = gpu_jobs.play(random.Random(0), Job(**fields))
    assert {number for number, _ in found} <= {0}
    return [incident for _, incident in found]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("since", [0, 40])
def test_a_slow_gpu_is_named_with_the_call_that_it_reaches_late(size, since):
    [incident] = versions(size=size, fault="slow gpu", ratio=6, since=since)
    assert (incident.kind, blamed(incident)) == ("straggler", [(1, BACKWARD)])
    assert incident.headline.startswith("the GPU of rank 1 is slow, and holds the job back by 2")
    assert incident.headline.endswith("the others wait longest in all_reduce at train.py:4")
    assert not incident.bad_nodes
    assert not re.search(r"from (\d+ ms) to \1", incident.evidence[0])


@pytest.mark.parametrize("events", [True, False])
@pytest.mark.parametrize("sync", ["each step", "rarely"])
def test_a_slow_host_is_given_its_line_and_its_gpu_is_not_blamed(events, sync):
    """Hosts that rarely wait for their GPUs are seconds ahead of the slow one."""
    [incident] = versions(fault="slow host", gpu_s=0.5, ratio=3, events=events, sync=sync, steps=90)
    assert blamed(incident) == [(1, CAUSE)]
    assert incident.headline.startswith("rank 1 holds the others back")


def test_without_events_a_slow_gpu_is_a_slowdown_that_says_what_would_tell():
    [incident] = versions(fault="slow gpu", ratio=6, events=False)
    assert (incident.kind, incident.unknown) == ("slowdown", [WOULD_TELL])
    assert "waiting for the GPU at train.py:5" in incident.headline


def test_a_host_that_is_late_by_waiting_for_its_slow_gpu_is_not_given_that_line():
    [incident] = versions(fault="slow gpu", ratio=6, sync="mid-step", layout="ddp")
    assert [(s.rank, s.meaning) for s in incident.suspects] == [(1, "slow gpu")]


def test_a_slowdown_becomes_the_straggler_once_the_samples_suffice():
    job = {"size": 2, "gpu_s": 0.13, "transfer": 0.5, "since": 100, "steps": 500}
    found = versions(**job, fault="slow gpu", ratio=1.55)
    assert [incident.kind for incident in found] == ["slowdown", "straggler"]


@pytest.mark.parametrize("fault", ["slow gpu", "slow host"])
def test_a_rank_that_waits_for_the_slow_one_and_is_then_late_itself_is_not_named(fault):
    job = {"size": 4, "layout": "tp+dp", "sync": "mid-step", "layers": 3, "gpu_s": 0.2}
    [incident] = versions(**job, fault=fault, ratio=3, events=fault == "slow gpu")
    assert [suspect.rank for suspect in incident.suspects] == [1]


def test_a_host_that_was_late_at_no_cost_does_not_take_turns_with_a_slow_one():
    job = {"sync": "rank 0", "gpu_s": 0.26, "culprits": (2,), "events": False}
    [incident] = versions(**job, fault="slow host", ratio=1.8)
    assert blamed(incident) == [(2, CAUSE)]


def test_two_slow_gpus_are_named_together():
    [incident] = versions(size=6, fault="slow gpu", culprits=(2, 5), ratio=6)
    assert incident.headline.startswith("the GPUs of ranks 2,5 are slow")


def test_ranks_that_report_few_of_their_steps_are_compared_too():
    job = Job(fault="slow gpu", ratio=6, steps=200)
    assert gpu_jobs.outcome(job, gpu_jobs.play(random.Random(0), job, stride=8)) == "right"


@pytest.mark.parametrize(("fault", "ratio"), [("all gpus", 3), ("network", 8)])
def test_what_slows_every_rank_is_not_put_down_to_the_least_quick(fault, ratio):
    job = {"layout": "fsdp", "gpu_s": 0.2, "spread": 0.06, "transfer": 0.4}
    [incident] = versions(**job, fault=fault, ratio=ratio)
    assert (incident.kind, incident.unknown) == ("slowdown", [])


HEALTHY = {
    "only rank 0 reads the loss": {"sync": "rank 0", "events": False},
    "the same with events": {"sync": "rank 0"},
    "rank 0 works while its GPU does": {
        "hidden": 0.29,
        "launch": 0.02,
        "nvml": True,
        "events": False,
    },
    "queues absorb the loaders' hiccups": {
        "size": 6,
        "sync": "rarely",
        "hiccups": 0.3,
        "events": False,
    },
    "waits overlap with work": {"layout": "ddp", "layers": 24, "spread": 0.1, "size": 2},
    "rank 0's GPU validates now and then": {"pause_every": 15},
    "a short spell": {"fault": "slow gpu", "ratio": 1.9, "until": 50},
    "another role": {"fault": "slow gpu", "ratio": 3, "since": 0, "own_role": True},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm(name):
    assert not versions(gpu_s=0.35, **HEALTHY[name])


def test_steps_that_keep_time_with_the_watchdog_raise_no_alarm():
    """torch then sees the same point of every step, inside the collective on some ranks only."""
    job = Job(size=2, gpu_s=0.1004 / 1.52, transfer=0.5, jitter=0.0005, steps=300)
    assert not any(gpu_jobs.play(random.Random(seed), job) for seed in range(8))


@pytest.mark.parametrize("fault", gpu_jobs.FAULTS)
def test_generated_jobs_never_blame_a_wrong_rank(fault):
    for seed in seeds(10):
        dice = random.Random(seed)
        job = gpu_jobs.generate(dice, fault, events=not seed % 2, nvml=seed % 4 < 2)
        assert gpu_jobs.outcome(job, gpu_jobs.play(dice, job)) != "wrong rank", seed


def test_a_slow_gpu_is_found_in_a_group_of_which_only_some_members_are_compared():
    tracker = GpuLatenessTracker(lambda ranks, step: 0.0)
    for turn in range(1, 5):
        for rank in range(3000):
            samples = 200 * turn
            inside = samples // (20 if rank == 1777 else 2)
            totals = GpuWaits(samples, inside, samples, (GroupWait(1, inside, inside, 0),))
            tracker.note(rank, Step(20 * turn, 0, 1.0, gpu=totals), turn)
        tracker.settle(turn, closing=True)
    steps = [Step(number, 0, 1.0 + number % 7 / 100) for number in range(1, 81)]
    assert tracker.lag(steps, None).ranks == [1777]


def sampled_steps(started, role=""):
    samples = GpuSamples(lambda: {1: "key"})
    for done in range(8):
        queues = records.QueuesRecord(done + 1, rows=(records.QueueRow(1, 1, 0, started),))
        samples.note(records.SampleRecord(since=(1, done), queues=queues))
    code = channel_code("key", role) << CALL_BITS
    steps = [Step(number, 0, 1.0, arrivals=[(code ^ number, 0.0)]) for number in range(1, 9)]
    samples.note_steps(steps)
    return steps


def test_one_step_of_a_heartbeat_carries_the_totals_in_a_few_bytes():
    *others, last = sampled_steps(started=1)
    assert (last.gpu.samples, last.gpu.inside) == (8, 8)
    assert len(msgspec.msgpack.encode(last.gpu)) < 24
    assert not any(step.gpu for step in others)


def test_nothing_is_sent_without_events_or_from_a_pipeline():
    assert not any(step.gpu for step in (*sampled_steps(None), *sampled_steps(1, role="0 1")))
