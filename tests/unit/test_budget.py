"""When `--collectives auto` gives up the hook, on an imitation of torch and of the hook."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from hangwatch.agent import flight
from hangwatch.agent.hooks import budget, dispatcher
from hangwatch.agent.hooks.collectives import RARE
from hangwatch.agent.hooks.polling import TorchPoller
from hangwatch.agent.identity import RankIdentity
from hangwatch.agent.progress import ProgressTracker
from hangwatch.agent.rank import RankAgent


class Group:
    group_name = "0"
    calls = 0

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self.calls


class Hook:
    def __init__(self):
        self.poller, self.pinned, self.removed, self.tally = None, set(), set(), {}

    def take_tally(self):
        return self.tally, 25e-6

    def removable(self):
        return [name for name in self.tally if name not in {*RARE, *self.pinned}]

    def remove(self, names, moment):
        self.removed.update(names)

    def unhooked(self):
        return self.removed


class Training:
    """A rank of one NCCL group, whose steps each take 2 s."""

    def __init__(self, folder):
        self.now, self.group, self.hook = 100.0, Group(), Hook()
        world = SimpleNamespace(pg_backend_config={0: "cuda:nccl"})
        world.pg_map = world.pg_group_ranks = {self.group: {0: 0, 1: 1}}
        self.c10d = SimpleNamespace(
            _world=world,
            GroupMember=SimpleNamespace(WORLD=None),
            DebugLevel=SimpleNamespace(DETAIL=2),
            get_debug_level=lambda: 0,
            is_initialized=lambda: True,
            get_backend_config=lambda handle: "cuda:nccl",
        )
        endpoint = SimpleNamespace(main_thread=threading.get_ident())
        self.rank = RankAgent(str(folder), ProgressTracker(), endpoint, RankIdentity("job", 0, 2))
        self.budget = budget.Budget(self.c10d, self.rank, self.hook)

    def steps(self, count, **calls):
        self.hook.tally = calls
        for _ in range(count):
            self.now += 2
            self.budget.stepped()


@pytest.fixture
def job(tmp_path, monkeypatch):
    torch = SimpleNamespace(
        __version__="2.13.0",
        device=lambda name: SimpleNamespace(type=name),
        library=SimpleNamespace(get_kernel=None),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(dispatcher, "quiet_moment", dict)
    training = Training(tmp_path)
    monkeypatch.setattr(budget, "monotonic", lambda: training.now)
    training.steps(1)
    yield training
    flight.forget()


def test_frequent_calls_go_over_at_the_second_look_in_a_row(job):
    job.steps(1, allreduce_=4000)
    job.steps(1, allreduce_=300)
    job.steps(1, allreduce_=4000, broadcast_=2, send=100)
    assert not job.hook.removed
    job.steps(1, allreduce_=4000, broadcast_=2, send=100)
    assert (job.rank.unhooked, job.rank.over_budget) == (["allreduce_"], None)


def test_a_failed_trial_keeps_the_hook_for_good_and_costs_nothing_more(job):
    job.steps(1, allreduce_=4000)
    job.group.calls += 1  # No hooked call accounts for this number.
    job.steps(1, allreduce_=4000)
    job.steps(1, allreduce_=0)
    job.steps(8, allreduce_=4000)
    assert (job.hook.removed, job.hook.poller) == (set(), None)
    assert job.rank.over_budget == (0.09, "numbering")


def test_the_cost_that_is_told_is_that_of_the_whole_job(job):
    job.steps(2, send=4000)
    assert job.rank.over_budget == (0.1, "kinds")
    job.steps(2, send=0)
    assert job.rank.over_budget == (0.05, "kinds")
    job.steps(99, send=0)
    assert job.rank.over_budget is None


@pytest.mark.parametrize(("pinned", "why"), [("gather_", "kinds"), ("allreduce_", "threads")])
def test_other_threads_are_the_reason_only_if_their_calls_are_frequent(job, pinned, why):
    job.hook.pinned.add(pinned)
    job.steps(3, send=4000, gather_=1, allreduce_=4000 * (pinned == "allreduce_"))
    assert job.rank.over_budget[1] == why


def test_a_job_that_steps_in_another_thread_keeps_the_hook_and_is_told_its_cost(job):
    job.rank.endpoint.main_thread += 1
    job.steps(5, allreduce_=4000)
    assert (job.hook.removed, job.rank.over_budget) == (set(), (0.1, "threads"))


def test_a_job_that_looks_for_a_slow_gpu_keeps_the_hook(job):
    os.environ["_HANGWATCH_GPU_TIMING"] = "on"
    flight.add_group(1, "0", job.group)
    job.steps(5, allreduce_=4000)
    assert (job.hook.removed, job.rank.over_budget) == (set(), (0.1, "timing"))


def test_a_group_that_reuses_a_name_goes_on_from_its_channels_count(job):
    poller = job.rank.poller = TorchPoller(job.c10d, alone=True)
    job.group.calls = 5
    poller.release(job.rank, "0")
    flight.forget("0")
    job.group.calls = 2
    poller.forget_groups()
    poller.poll(job.rank)
    [(channel, group)] = flight.by_channel.items()
    assert group.rows({"None": (2, -1, 1)}) == [(channel, 7, 6, None)]
