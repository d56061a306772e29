"""Whatever comes to the coordinator is refused or taken, and it goes on watching."""

import contextlib
import copy
import math
import os
import random
import socket

import msgspec
import pytest
from jobs import free_port
from states import channel, state

from hangwatch.coordinator.core.events import Peer, Received, Tick, TickMeasured
from hangwatch.coordinator.server import Server
from hangwatch.coordinator.sockets import Sockets
from hangwatch.model import Step
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.model.settings import Settings
from hangwatch.node.abridging import abridge
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import link, wire

ODD_VALUES = (
    *(None, True, -1, 0, 1, 7, 2**16, 2**63, -(2**63), 0.0, 1e300, -5.0, math.nan, math.inf),
    *("", "x", "\x1b[2J\n", "train", "nccl", [], {}, [[0, 2**40, 0]]),
)


def messages(question):
    group = channel(range(3))
    states = [state(r, [(group, "barrier" if r == 2 else "all_reduce", 5)]) for r in range(3)]
    for one in states:
        one.beat.size, one.beat.progress_age_s, one.beat.call_age_s = 3, 99.0, 99.0
        one.beat.last_call, one.beat.gpu = (group.key, "all_reduce", 1), (0, 50)
    steps = {states[0].beat.id: [Step(question, 0, 1.0, arrivals=[(1, 2.0)])]}
    launch = wire.LauncherInfo(1, "torchrun", min_nodes=2, ranks_per_host=[("n1", 2), ("n2", 1)])
    return [
        wire.Heartbeat("n1", "n1", [one.beat for one in states], launcher=launch, steps=steps),
        wire.Keepalive("n1", 0, (0, 0, 1), True, 5, "train", 1.0, steps),
        wire.StateReply("n1", question, states),
        wire.StateReply("n1", question, *abridge(states, [], {})),
        wire.StateReply("n1", None, states),
        *map(wire.Query, wire.TOPICS),
    ]


def mutated(value, chance):
    """The same plain data, with one part of it replaced."""
    keys = list(value) if isinstance(value, dict) else []
    keys = list(range(len(value))) if isinstance(value, list) else keys
    if not keys or chance.random() < 0.05:
        return copy.deepcopy(chance.choice(ODD_VALUES))
    key = chance.choice(keys)
    value[key] = mutated(value[key], chance)
    return value


def test_the_decoder_takes_any_bytes():
    chance, taken = random.Random(1), 0
    samples = [wire.encode(message) for message in messages(1)]
    for _ in range(20_000):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.randint(0, 3)] = chance.randbytes(chance.randint(0, 3))
        message = wire.decode(bytes(data))
        assert message is None or isinstance(message, wire.Message)
        taken += message is not None
    assert 0 < taken < 20_000
    assert wire.decode(samples[0][:1] + b"\x91" * 10**6) is None  # nested without end


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_FUZZ_SEEDS", "4"))))
def test_no_message_with_absurd_content_ends_the_coordinator(seed, tmp_path_factory, capfd):
    chance, incidents = random.Random(seed), 0
    for _ in range(10):
        folder = tmp_path_factory.mktemp("run")
        run_dir = RunDir(folder)
        settings = Settings(timeout={"default": 5.0})
        run_dir.write_plan(JobPlan(settings, str(folder / "out"), "n1", os.getpid(), True))
        server = Server(run_dir)
        peer = Peer(True, b"relay")
        for turn in range(1, 20):
            for message in messages(server.core._requests._last_id):
                plain = msgspec.msgpack.decode(wire.encode(message)[1:])
                plain = mutated(plain, chance) if chance.random() < 0.5 else plain
                if taken := wire.decode(bytes([wire.VERSION]) + msgspec.msgpack.encode(plain)):
                    server.dispatch(Received([(peer, taken)], float(turn)), float(turn))
            for event in (Received([], float(turn)), Tick(), TickMeasured(0.0)):
                server.dispatch(event, float(turn))
        server._flush(60)
        server.sockets.close()
        incidents += len(server.core.job.incidents.all)
    assert incidents and "could not be made" not in capfd.readouterr().err


def test_a_stranger_may_send_no_large_frame(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HANGWATCH_SECRET", "s")
    sockets, port = Sockets(RunDir(tmp_path_factory.mktemp("run"))), free_port()
    sockets.listen(Meeting("job", ("127.0.0.1",), True, port))
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(52, b"\0")
    with socket.create_connection(("127.0.0.1", port), timeout=10) as stranger:
        stranger.sendall(greeting + b"\x06" + (link.MAX_FRAME_BYTES + 1).to_bytes(8, "big"))
        with contextlib.suppress(ConnectionResetError):
            while stranger.recv(4096):  # It is cut off, long before the handshake's own limit.
                pass
    assert sockets.receive(0) == []
    sockets.close()
