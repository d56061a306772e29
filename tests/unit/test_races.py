"""Orders of events that real jobs only sometimes take, played out by hand."""

import os

import msgspec
import pytest
from msgspec.structs import replace
from states import at, beat, blamed, channel, snapshot, state

from hangwatch.coordinator.core.events import Peer
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.monitor import WorldMonitor
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.requests import SnapshotRequest
from hangwatch.coordinator.core.schedule import CheckSchedule
from hangwatch.coordinator.core.states import Checking, Done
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


def test_a_crash_is_reported_although_the_end_overtakes_a_snapshot():
    job, pair = Job(PLAN), channel(range(2))
    waiting, exiting = state(0, [(pair, "all_reduce", 5)]), state(1)
    waiting.beat = replace(waiting.beat, size=2, progress_age_s=1.0)
    exiting.beat = replace(exiting.beat, size=2, left=True, failed=True)
    exiting.process.threads = []
    exiting.ending = Ending("exception", 1.0, "train", 1, stack=(at(9),), error=Error("KeyError"))
    job.worlds.update("n1", [waiting.beat, exiting.beat], 0.0)
    monitor = WorldMonitor(job, job.worlds.all[0])
    monitor.check(1.0)
    assert isinstance(monitor.state, Checking)
    early = snapshot(waiting, exiting)

    dead = [replace(one, beat=replace(one.beat, dead=True)) for one in (waiting, exiting)]
    job.worlds.update("n1", [one.beat for one in dead], 2.0)
    monitor.take_snapshot(SnapshotRequest(monitor.world, "proof"), early, 1.0, 2.0)
    assert not isinstance(monitor.state, Done)
    monitor.check(2.1)
    assert (monitor.request.purpose, monitor.request.stacks) == ("final", True)
    monitor.take_snapshot(monitor.request, snapshot(*dead), 2.1, 2.2)
    assert isinstance(monitor.state, Done)
    assert [blamed(incident.verdict) for incident in job.incidents.all] == [[(1, 9)]]


@pytest.mark.parametrize(
    ("size", "quiet_s", "taken_s", "settled"),
    [(2**17, 11, 5, True), (2**17, 4, 1, False), (2**17, 11, 13, False), (512, 60, 1, False)],
)
def test_one_snapshot_proves_in_a_huge_world_that_has_stood(size, quiet_s, taken_s, settled):
    beats = {0: beat(0, progress_age_s=60.0), 1: beat(1, progress_age_s=quiet_s)}
    schedule = CheckSchedule(World("a", size), Nodes())
    assert schedule.one_snapshot_proves(beats, [0, 1], taken_s) is settled


def test_the_search_for_wrong_data_gives_way_for_a_while_when_a_huge_world_stands():
    job, pair = Job(PLAN), channel(range(2))
    beats = [beat(rank, [(pair, 1)], size=2**13) for rank in range(2)]
    for one in beats:
        one.counts[0].marks = (2**32 + one.rank,)
    job.nodes.update(Peer(True, b""), Heartbeat("n1", "n1", beats), 0.0)
    job.worlds.update("n1", beats, 0.0)
    monitor = WorldMonitor(job, job.worlds.all[0])
    job.nodes.quiet.add("n1")
    monitor.check(0.1)
    assert monitor.request is None
    job.worlds.update("n1", beats, 31.0)
    monitor.check(31.0)
    assert (monitor.request.purpose, monitor.request.stacks) == ("audit", False)
