"""Orders of events that real jobs only sometimes take, played out by hand."""

import os
from unittest.mock import Mock

import msgspec
import pytest
from msgspec.structs import replace
from states import at, beat, blamed, channel, snapshot, state

from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.monitor import Watch
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.schedule import Looks
from hangwatch.coordinator.core.worlds import World
from hangwatch.model import Ending, Error
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.node.head_finder import HeadFinder
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport.wire import Heartbeat, LauncherInfo

PLAN = JobPlan(Settings(), "out", "n1", os.getpid(), wrapped=True)


def test_a_runner_leads_although_its_launcher_is_seen_at_once_with_a_lower_pid(tmp_path):
    launches = {
        "1.launch": LauncherInfo(os.getppid(), "deepspeed", "n1:1", "n1:1", 2, True, node_rank=0),
        "2.launch": LauncherInfo(os.getpid(), "runner"),
    }
    for name, launch in launches.items():
        (tmp_path / name).write_bytes(msgspec.json.encode(launch))
    meeting = HeadFinder(RunDir(tmp_path), PLAN).current([], 0.0)
    assert (meeting.id, meeting.exported) == (tmp_path.name, True)


def test_a_crash_is_reported_although_the_end_overtakes_a_snapshot(monkeypatch):
    filed = []
    monkeypatch.setattr(
        "hangwatch.coordinator.core.incidents.Case.record", lambda _, v, *rest: filed.append(v)
    )
    job, pair = Job(PLAN, Mock(), Mock()), channel(range(2))
    waiting, exiting = state(0, [(pair, "all_reduce", 5)]), state(1)
    waiting.beat = replace(waiting.beat, size=2)
    exiting.beat = replace(exiting.beat, size=2, left=True, failed=True)
    exiting.process.threads = []
    exiting.ending = Ending("exception", 1.0, "train", 1, stack=(at(9),), error=Error("KeyError"))
    job.worlds.hear("n1", [waiting.beat, exiting.beat], 0.0)
    watch = Watch(job, job.worlds.all[0])
    watch.wants(1.0)
    early = snapshot(waiting, exiting)

    dead = [replace(one, beat=replace(one.beat, dead=True)) for one in (waiting, exiting)]
    job.worlds.hear("n1", [one.beat for one in dead], 2.0)
    watch.examine(early, True, 1.0, 2.0)
    assert not watch.finished and watch.wants(2.1).stacks
    watch.examine(snapshot(*dead), True, 2.1, 2.2)
    assert watch.finished and [blamed(verdict) for verdict in filed] == [[(1, 9)]]


@pytest.mark.parametrize(
    ("size", "quiet_s", "taken_s", "settled"),
    [(2**17, 11, 5, True), (2**17, 4, 1, False), (2**17, 11, 13, False), (512, 60, 1, False)],
)
def test_one_snapshot_proves_in_a_huge_world_that_has_stood(size, quiet_s, taken_s, settled):
    beats = {0: beat(0, progress_age_s=60.0), 1: beat(1, progress_age_s=quiet_s)}
    assert Looks(World("a", size), Nodes()).have_settled(beats, [0, 1], taken_s) is settled


def test_the_search_for_wrong_data_gives_way_for_a_while_when_a_huge_world_stands():
    job, pair = Job(PLAN, Mock(), Mock()), channel(range(2))
    beats = [beat(rank, [(pair, 1)], size=2**13) for rank in range(2)]
    for one in beats:
        one.counts[0].marks = (2**32 + one.rank,)
    job.nodes.hear(None, Heartbeat("n1", "n1", beats), 0.0, at_home=True)
    job.worlds.hear("n1", beats, 0.0)
    watch = Watch(job, job.worlds.all[0])
    job.nodes.quiet.add("n1")
    assert watch.wants(0.1) is None
    job.worlds.hear("n1", beats, 31.0)
    assert watch.wants(31.0).stacks is False
