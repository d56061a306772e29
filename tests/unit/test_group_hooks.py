"""The hooks on torch's groups that the stand-in for NCCL cannot reach, on an imitation of torch."""

import os
import sys
from types import SimpleNamespace

import pytest

from hangwatch.agent import discovery, flight, process
from hangwatch.agent.hooks import groups
from hangwatch.agent.identity import RankIdentity
from hangwatch.agent.progress import ProgressTracker
from hangwatch.agent.rank import RankAgent
from hangwatch.node.journal import JournalReader


@pytest.fixture
def c10d(monkeypatch):
    """Return a `distributed_c10d` with a default group, and a subgroup of ranks 1 to 3."""

    class ProcessGroup:
        def __init__(self, name):
            self.group_name, self.timed = name, False

        def _enable_collectives_timing(self):
            self.timed = True

        def _get_backend(self, device):
            return SimpleNamespace(_enable_collectives_timing=lambda: setattr(self, "timed", True))

        def _get_sequence_number_for_group(self):
            return 0

    world, subgroup = ProcessGroup("0"), ProcessGroup("1")
    places = {world: {rank: rank for rank in range(4)}, subgroup: {1: 0, 2: 1, 3: 2}}
    module = SimpleNamespace(
        ProcessGroup=ProcessGroup,
        GroupMember=SimpleNamespace(WORLD=world),
        FlightRecorderHook=SimpleNamespace(attach=lambda group, global_ranks=(): None),
        _world=SimpleNamespace(pg_group_ranks=places, pg_map=places),
        is_initialized=lambda: False,
        subgroup=subgroup,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__="2.16.0", device=str))
    monkeypatch.setitem(sys.modules, "torch.distributed", SimpleNamespace())
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(groups._GroupHooks, "default_changed", lambda self, group: None)
    yield module
    flight.forget()


@pytest.mark.parametrize(
    ("own", "in_subgroup", "expected"),
    [(1, False, [1, 2, 3]), (2, True, [2, 3]), (1, True, None), (0, False, None)],
)
def test_shrink_group_waits_for_the_ranks_that_stay(
    c10d, tmp_path, monkeypatch, own, in_subgroup, expected
):
    endpoint = SimpleNamespace(main_thread=0)
    rank = RankAgent(str(tmp_path), ProgressTracker(), endpoint, RankIdentity("job", own, 4))
    monkeypatch.setattr(process, "rank", rank)
    journal = JournalReader(next(tmp_path.glob("*.journal")))

    def open_calls():
        counts = (count for count in journal.counts("job", 0) if not count.settled)
        return [(count.channel.members, count.issued) for count in counts]

    c10d.shrink_group = lambda ranks_to_exclude, group=None: open_calls()
    groups.watch_groups(c10d)
    during = c10d.shrink_group([0], group=c10d.subgroup if in_subgroup else None)
    assert (during, open_calls()) == ([(expected, 1)] if expected else [], [])
    journal.close()


def test_timing_that_the_job_enables_is_noted_for_that_group_alone(c10d):
    groups.watch_groups(c10d)
    c10d.subgroup._enable_collectives_timing()
    assert c10d.subgroup.timed
    assert [flight.options_of(name).timed for name in "01"] == [False, True]


@pytest.mark.parametrize("gpu_timing", [False, True])
def test_gpu_timing_reaches_the_groups_that_were_made_before_start(c10d, gpu_timing):
    discovery.apply_settings(discovery.pack_settings("auto", gpu_timing))
    c10d.is_initialized = lambda: True
    groups.watch_groups(c10d)
    for group in c10d._world.pg_map:
        assert group.timed == flight.options_of(group.group_name).timed == gpu_timing


@pytest.mark.parametrize(("started_late", "row"), [(False, 0), (True, None)])
def test_a_hooks_row_is_known_only_if_every_hook_was_seen(c10d, monkeypatch, started_late, row):
    monkeypatch.setattr(flight, "_hooks_attached", 0)
    c10d.is_initialized = lambda: started_late
    groups.watch_groups(c10d)
    c10d.FlightRecorderHook.attach(c10d.subgroup, global_ranks=[1, 2, 3])
    assert flight.options_of("1").row == row
