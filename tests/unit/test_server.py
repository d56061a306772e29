"""The coordinator's loop around its core, with real sockets that nobody connects to."""

import os
import time

import pytest

from hangwatch.coordinator import recording
from hangwatch.coordinator.core.events import Peer
from hangwatch.coordinator.server import Server
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.runtime import clock
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import wire


class Stop(Exception):
    pass


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    run_dir = RunDir(tmp_path_factory.mktemp("run"))
    out = str(run_dir.path / "out")
    run_dir.write_plan(JobPlan(Settings(debug=True), out, "n1", os.getppid(), wrapped=True))
    monkeypatch.setattr(recording, "_CLOSE_TIMEOUT_S", 60)
    server = Server(run_dir)
    server.out = run_dir.path / "out"
    yield server
    server.sockets.close()


def feed(server, rounds):
    """Run the loop for these rounds of messages. It then ends by an exception."""
    pending = iter(rounds)

    def receive(timeout_s):
        if (messages := next(pending, None)) is None:
            raise Stop
        return [(Peer(True, b"relay"), message) for message in messages]

    server.sockets.receive = receive
    with pytest.raises(Stop):
        server.run()


def replayed_states(server):
    [path] = server.out.glob("debug-events-*")
    return [e.after for _, e in recording.replay(path.read_bytes()) if hasattr(e, "after")]


def test_the_recording_is_complete_although_the_coordinator_has_failed(server):
    feed(server, [[wire.Heartbeat("n1", "n1", [])]])
    assert replayed_states(server) == ["Active"]


def test_a_coordinator_stops_recording_when_the_head_node_takes_over(server):
    states = (False, True, False)
    feed(server, [[wire.Heartbeat("n1", "n1", [], reports_to_head=away)] for away in states])
    assert replayed_states(server) == ["Active", "Standby"]


def test_time_goes_on_for_a_coordinator_that_is_starved_of_cpu(server, monkeypatch):
    wall_s, seen = [time.monotonic()], []
    monkeypatch.setattr(clock.time, "monotonic", lambda: wall_s[0])
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    server.dispatch = lambda event, now: seen.append(now)

    def rounds():
        for _ in range(10):
            wall_s[0] += 3
            yield []

    feed(server, rounds())
    assert seen[-1] >= 18
