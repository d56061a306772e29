"""Keys, and who may speak to a coordinator."""

import os
import socket

import pytest
import zmq
from jobs import free_port, until

from hangwatch.coordinator.sockets import Sockets
from hangwatch.model.plan import Meeting
from hangwatch.node.uplink import Uplink
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import keys, link, wire


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HANGWATCH_SECRET", raising=False)
    return tmp_path / ".config/hangwatch/secret"


def test_the_secret_is_made_once_and_is_private_and_each_job_has_its_own_key(home):
    assert keys.derive("a") == keys.derive("a") != keys.derive("b")
    assert (home.stat().st_mode & 0o777, os.listdir(home.parent)) == (0o600, ["secret"])


def test_a_secret_as_windows_saves_it_is_the_same_secret(home, monkeypatch):
    keys.derive("a")
    home.write_bytes(b"\xef\xbb\xbfopen sesame\r\n\r\n")
    from_file = keys.derive("a")
    monkeypatch.setenv("HANGWATCH_SECRET", "open sesame")
    assert keys.derive("a") == from_file


@pytest.mark.parametrize(
    ("mode", "text", "remedy"), [(0o644, "x", "chmod"), (0o600, "\n", "delete")]
)
def test_a_secret_that_is_none_is_refused(home, mode, text, remedy):
    keys.derive("a")
    home.write_text(text)
    home.chmod(mode)
    with pytest.raises(HangwatchError, match=remedy):
        keys.derive("a")


@pytest.fixture
def coordinator(home, tmp_path_factory):
    sockets = Sockets(RunDir(tmp_path_factory.mktemp("run")))
    sockets.port = free_port()
    sockets.listen(Meeting("job", ("127.0.0.1",), True, sockets.port))
    yield sockets
    sockets.close()


@pytest.mark.parametrize(
    ("server_key", "own_key", "admitted"),
    [("job", "job", True), ("job", "other", False), ("other", "other", False), (None, None, False)],
    ids=["the job's key", "the coordinator's public key", "another job's key", "plain text"],
)
def test_only_the_jobs_key_is_admitted(coordinator, server_key, own_key, admitted):
    heard = []
    with link.dealer() as peer:
        if server_key is not None:
            peer.curve_serverkey = link.key_pair(keys.derive(server_key), "coordinator")[0]
            peer.curve_publickey, peer.curve_secretkey = link.key_pair(
                keys.derive(own_key), "relay"
            )
        peer.connect(link.endpoint("127.0.0.1", coordinator.port))

        def settled():
            link.send(peer, wire.Hello("n2"))
            heard.extend(message for _, message in coordinator.receive(0.05))
            return heard or coordinator.any_handshake_refused()

        until(settled)
    assert bool(heard) == admitted


def test_nothing_crosses_the_wire_in_the_clear(coordinator):
    key, seen = keys.derive("job"), b""
    with socket.create_server(("127.0.0.1", 0)) as tap, link.dealer() as peer:
        peer.curve_serverkey = link.key_pair(key, "coordinator")[0]
        peer.curve_publickey, peer.curve_secretkey = link.key_pair(key, "relay")
        peer.connect(link.endpoint("127.0.0.1", tap.getsockname()[1]))
        with (
            tap.accept()[0] as near,
            socket.create_connection(("127.0.0.1", coordinator.port)) as far,
        ):
            while not (messages := coordinator.receive(0.01)):
                link.send(peer, wire.Hello("a-telling-name"))
                for source, sink in ((near, far), (far, near)):
                    if zmq.select([source.fileno()], [], [], 0)[0]:
                        data = source.recv(65536)
                        seen += data
                        sink.sendall(data)
    assert messages[0][1] == wire.Hello("a-telling-name")
    assert b"CURVE" in seen and b"telling" not in seen


def test_after_the_head_node_is_lost_the_nodes_own_coordinator_has_its_full_time(
    coordinator, tmp_path
):
    uplink = Uplink(RunDir(tmp_path), "n2/run", "n2")
    uplink.connect(Meeting("job", ("127.0.0.1",), False, coordinator.port), now=0.0)

    def answered():
        uplink.tick(1.0, joined=False)
        for peer, _ in coordinator.receive(0.05):
            coordinator.send(peer, wire.Ack())
        return uplink.receive(1.0)

    until(answered)
    assert (uplink.reports_to_head, uplink.heard_at) == (True, 1.0)
    lost_at = 1.0 + wire.LOST_S
    uplink.tick(lost_at, joined=True)
    # The relay leaves a few seconds after `heard_at`, once its command has ended.
    assert (uplink.reports_to_head, uplink.heard_at) == (False, lost_at)
    uplink._head.close()
    uplink.sockets[0].close()
