"""What ZeroMQ does behind a call: closing, connecting and queueing."""

import select
import socket

import pytest
import zmq
from fake_job import FakeJob
from jobs import free_port, until

from hangwatch.coordinator.sockets import MAX_MESSAGES_PER_S, Sockets
from hangwatch.model.plan import Meeting
from hangwatch.node.head_connection import HeadConnection
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import keys, link, wire


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("HANGWATCH_SECRET", "open sesame")
    monkeypatch.setattr(keys, "_ROUNDS", 1)  # A slow derivation would give a socket time to close.


@pytest.fixture
def coordinator(tmp_path_factory):
    run_dir = RunDir(tmp_path_factory.mktemp("run"))
    sockets = Sockets(run_dir)
    sockets.endpoint = run_dir.endpoint
    yield sockets
    sockets.close()


@pytest.fixture
def dial():
    """A function that returns a connection to a port, made at time 0."""
    made = []

    def connect(port, job="job"):
        made.append(connection := HeadConnection(Meeting(job, ("127.0.0.1",), False, port), "n2"))
        until(lambda: connection.tick(0.0) or connection.sockets, pause_s=0.001)
        return connection

    yield connect
    for connection in made:
        connection.close()


def test_a_fixed_port_serves_one_meeting_after_another(coordinator, dial):
    port = free_port()
    for number in range(50):
        coordinator.listen(Meeting(str(number), ("127.0.0.1",), True, port))
    relay = dial(port, "49")
    [(_, message)] = until(lambda: relay.tick(0.0) or coordinator.receive(0.01))
    assert message == wire.Hello("n2")


def redialled_at(connection):
    """Let time pass, and return when the connection replaces its socket."""
    first = connection.sockets
    return next(
        n / 10 for n in range(900) if connection.tick(n / 10) or connection.sockets != first
    )


def test_relays_that_reach_nobody_try_again_soon_and_not_all_at_once(dial):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        times = [redialled_at(dial(closed.getsockname()[1])) for _ in range(12)]
    assert len(set(times)) > 2 and max(times) < 7


def test_a_relay_keeps_its_place_in_the_queue_for_a_handshake(dial):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        connection = dial(busy.getsockname()[1])
        with busy.accept()[0] as accepted:
            select.select([accepted], [], [])  # The relay has begun its handshake.
            assert 20 < redialled_at(connection) < 60


def test_little_is_queued_for_a_coordinator_that_reads_nothing(coordinator):
    with link.dealer() as relay:
        relay.connect(coordinator.endpoint)
        until(lambda: relay.poll(10, zmq.POLLOUT))
        heartbeat, queued = wire.Heartbeat("n1", "n1" * 500, []), 0
        while relay.poll(100, zmq.POLLOUT):
            queued += link.send(relay, heartbeat)
    # Beyond this, the coordinator would take the relay for a flood, and drop its newest messages.
    assert queued < MAX_MESSAGES_PER_S


def hold_back(job, seconds):
    """Run the job while the network holds the second node's messages, and return those."""
    held, deliver = [], job.deliver

    def delayed(messages):
        held.extend(each for each in messages if not each[0].local)
        deliver([each for each in messages if each[0].local])

    job.deliver = delayed
    job.run(seconds)
    job.deliver = deliver
    return held


def test_a_late_heartbeat_counts_from_when_it_was_sent():
    job = FakeJob(size=2, nodes=2, timeout=60).run(5)
    held = [each for each in hold_back(job, 6) if isinstance(each[1], wire.Heartbeat)]
    [world] = job.core.job.worlds.all
    for peer, heartbeat in held:
        job.deliver([(peer, heartbeat)])
        member = world.members[heartbeat.beats[0].id]
        assert member.heard_at == pytest.approx(heartbeat.sent_at, abs=0.5)
    assert len(held) >= 5


@pytest.mark.parametrize("lag_s", [0, 0.3, 1])
def test_late_heartbeats_raise_no_alarm(lag_s):
    job = FakeJob(size=2, nodes=2, timeout=5).run(5)
    first, *rest = hold_back(job, 4)
    job.deliver([first])
    job.deliver(rest + hold_back(job, lag_s))
    assert not job.run(20).incidents
