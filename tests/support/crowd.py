"""A very large job: the real coordinator, fed over real CURVE connections by simulated relays.

Each node has 8 ranks in a tensor-parallel group, and each rank is in one of 8 data-parallel groups,
all on NCCL. A step takes a second. The ranks' states are made up; what a relay sends of them is
decided by its own code, except for keepalives and the answers that are alike on thousands of nodes.
"""

import contextlib
import multiprocessing
import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time

import zmq
from msgspec.structs import replace

from hangwatch.agent.discovery import helper_command, scratch_root
from hangwatch.model import (
    Call,
    Channel,
    Count,
    Frame,
    Gpu,
    GpuReading,
    Process,
    RankHeartbeat,
    RankState,
    Step,
    Thread,
    evidence,
)
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.model.settings import Settings
from hangwatch.node.abridging import abridge
from hangwatch.node.pacing import HeartbeatPacer
from hangwatch.node.recorded import open_mark
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import keys, link, wire

PER_NODE = 8
_NODES_A_PROCESS = 4096  # A connection takes two descriptors on this side.
_CONNECTS_A_SECOND = 80  # of each process; with more, its own half of the handshakes falls behind
_SITE = "/venv/lib/python3.11/site-packages/torch/"


def _line(number, function, code):
    return Frame("/app/train.py", number, function, True, code)


_OUTER = (
    _line(90, "<module>", "main()"),
    _line(81, "main", "train_epoch(model, loader)"),
)
_LIBRARY = tuple(Frame(f"{_SITE}nn/modules/module.py", 1700 + i, "_call_impl") for i in range(12))
LOADING = _line(52, "train_epoch", "batch = read_shard(index)")
TENSOR = _line(55, "train_epoch", "dist.all_reduce(hidden, group=tensor_group)")
DATA = _line(58, "train_epoch", "dist.all_reduce(grads, group=data_group)")
ODD = _line(64, "train_epoch", "dist.broadcast(grads, 0, group=data_group)")
_SYNC = _line(60, "train_epoch", "losses.append(loss.item())")


class _Relay:
    """A simulated relay with its 8 ranks.

    `fault` holds the time of the fault, its step, its rank, and whether it is a mismatch.
    `recorded` says that the ranks have left their calls to Flight Recorder.
    """

    def __init__(self, index, size, fault, recorded):
        self.recorded = recorded
        self.name, self.size, self.fault = f"n{index:05}", size, fault
        self.ranks = range(index * PER_NODE, (index + 1) * PER_NODE)
        self.spread = index * 0.618 % 1
        self.pacer = HeartbeatPacer(self.spread)
        self.socket, self.serial, self.round = None, 0, None
        self.turn, self.sent_step, self.sent_quiet = index, 0, False

    def _channel(self, name, label, members, kind="group"):
        runs = ((members.start, members.stop, members.step),)
        return Channel(f"1/{kind}/{name}/nccl/0badc0de", kind, label, "nccl", runs, 1, 600.0)

    def _position(self, rank, step, stopped):
        """Return a rank's call count by channel, the channel of its last call, and its place."""
        tensor = self._channel(f"t{self.name}", "mesh_tp", self.ranks)
        data = self._channel(f"d{rank % 8}", "mesh_dp", range(rank % 8, self.size, 8))
        _, _, culprit, mismatch = self.fault
        if not stopped or (rank == culprit and not mismatch):
            return {tensor: step, data: step}, data, LOADING
        if culprit in self.ranks and not mismatch:
            return {tensor: step + 1, data: step}, tensor, _SYNC
        return {tensor: step + 1, data: step + 1}, data, _SYNC

    def _beat(self, rank, step, age_s, stopped):
        issued, last, place = self._position(rank, step, stopped)
        odd = stopped and bool(self.fault[3]) and rank == self.fault[2]
        world = range(self.size)
        counts = [Count(self._channel("", "default", world, "init"), 1, True)]
        counts.append(Count(self._channel("0", "default", world), 3, marks=(3 << 32,)))
        for channel, count in issued.items():
            marks = (count << 32 | (odd and channel is last), count // 8 * 8 << 32)
            counts.append(Count(channel, count, marks=() if self.recorded else marks))
        op, open_marks = "broadcast" if odd else "all_reduce", ()
        if self.recorded and stopped and place is _SYNC:
            call = Call(last.key, issued[last], op, elements=4096, dtype="bfloat16")
            open_marks = (open_mark(call.channel, call.seq, call),)
        return RankHeartbeat(
            id=f"{self.name}/{1000 + rank % 8}-4711000000000",
            host=self.name,
            pid=1000 + rank % 8,
            key="head:29500",
            rank=rank,
            size=self.size,
            asked=("head:29500", rank),
            epoch=1,
            step=step,
            phase="train",
            progress_age_s=age_s,
            call_age_s=age_s,
            active_age_s=0.3 if stopped and place is _SYNC else None,  # CUDA spins as it waits.
            counts=counts,
            place=replace(place, code=None),
            last_call=(last.key, op, issued[last]),
            unread=self.recorded and not stopped,
            open_marks=open_marks,
            gpu=(rank % 8, 0 if stopped and place is LOADING else 100),
            frameworks=["torch"],
        )

    def _clock(self, now):
        """Return the step, the time since the last progress, and whether the fault has happened."""
        fault_at, fault_step, _, _ = self.fault
        if fault_at and now >= fault_at:
            return int(fault_step), now - fault_at, True
        return int(now - self.began), 0.05, False

    def heartbeat(self, now):
        step, age_s, stopped = self._clock(now)
        policy, made = self.pacer.policy, range(self.sent_step + 1, step + 1)
        made = [number for number in made if not number % policy.stride]
        self.sent_step, quiet = step, age_s >= policy.quiet_s
        this_round = int(now / policy.heartbeat_s + self.spread)
        steps = {
            f"{self.name}/{1000 + rank % 8}-4711000000000": [
                Step(n, 0, 1.0, 0.01, 0, [(rank % 8 << 20 ^ n, self.began + n)]) for n in made
            ]
            for rank in (self.ranks if made else ())
        }
        if this_round == self.round and quiet == self.sent_quiet and policy.heartbeat_s > 1:
            signs = (0, 0, 0xFF) if age_s > policy.keepalive_s else (0xFF, 0xFF, 0)
            if age_s > policy.keepalive_s and self.fault[2] in self.ranks:
                signs = (0, 0, 0xFF ^ wire.rank_bit(int(self.fault[2]) % 8))
            return wire.Keepalive(self.name, self.serial, signs, quiet, step, "train", now, steps)
        beats = [self._beat(rank, step, age_s, stopped) for rank in self.ranks]
        whole = wire.Heartbeat(self.name, self.name, beats, steps=steps, sent_at=now, clock_s=now)
        message = self.pacer.choose(whole, True, now)
        self.serial, self.round, self.sent_quiet = message.serial, this_round, quiet
        return message

    def _state(self, rank, now, request):
        step, age_s, stopped = self._clock(now)
        beat = self._beat(rank, step, age_s, stopped)
        issued, last, place = self._position(rank, step, stopped)
        depth = request.calls if request.full_ids is None or beat.id in request.full_ids else 1
        calls = [
            Call(channel.key, seq, "all_reduce", seq - 1, (site,), 4096, "bfloat16")
            for seq in range(max(1, step - depth), step + 2)
            for channel, site in zip(issued, (TENSOR, DATA), strict=True)
            if seq <= issued[channel]
        ][-depth:]
        if beat.last_call[1] == "broadcast":
            calls[-1] = replace(calls[-1], op="broadcast", root=rank % 8, site=(ODD,))
        if self.recorded:
            calls = [replace(call, root=None, recorded=True) for call in calls]
        state = RankState(beat, Process(beat.pid), calls)
        if request.stacks:
            main = Thread("MainThread", (*_OUTER, *_LIBRARY, place), main=True)
            state.process = Process(beat.pid, "python", source="agent", threads=[main])
            state.outstanding = {c.key: int(place is _SYNC and c is last) for c in issued}
        return state

    def answer(self, request, now, cache):
        """Answer a request for states. `cache` keeps the state that all ordinary nodes share."""
        step, _, stopped = self._clock(now)
        ordinary = request.full_ids == [] and self.sent_quiet and stopped and request.stacks
        ordinary = ordinary and self.fault[2] not in self.ranks
        if ordinary and "shared" in cache:
            deltas = []
            for one in request.ids:
                tensor, data = (c.channel.key for c in self.pacer.last_sent[one].counts[2:])
                deltas.append(wire.RankDelta(one, None, (data, step + 1), {tensor: 0, data: 1}))
            gpus = evidence.pack([_gpu(rank, 100) for rank in self.ranks])
            return wire.StateReply(
                self.name,
                request.request_id,
                [],
                [wire.SimilarRanks(cache["shared"], deltas)],
                gpus,
            )
        ranks = [self.ranks[int(one.partition("/")[2][:4]) - 1000] for one in request.ids]
        answer = wire.StateReply(
            self.name, request.request_id, [self._state(r, now, request) for r in ranks]
        )
        if request.stacks:
            answer.evidence = evidence.pack(
                [_gpu(s.beat.rank, s.beat.gpu[1]) for s in answer.states]
            )
        if request.full_ids is not None:
            answer.states, answer.similar = abridge(
                answer.states, request.full_ids, self.pacer.last_sent
            )
        if ordinary:
            cache["shared"] = answer.similar[0].shared
        return answer


def _gpu(rank, utilisation):
    gpu = Gpu(f"GPU-{rank:032x}", rank % 8, utilisation=utilisation, power_w=310.0)
    return GpuReading(rank, gpu)


def _connect(relays, key, port):
    """Connect the relays, and yield after each few."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, len(relays) + 16)
    pair, server = link.key_pair(key, "relay"), link.key_pair(key, "coordinator")[0]
    for count, relay in enumerate(relays, 1):
        relay.socket = context.socket(zmq.DEALER)
        relay.socket.curve_publickey, relay.socket.curve_secretkey = pair
        relay.socket.curve_serverkey = server
        relay.socket.setsockopt(zmq.IMMEDIATE, 1)
        relay.socket.connect(link.endpoint("127.0.0.1", port))
        if count % _CONNECTS_A_SECOND == 0:
            yield


def _simulate(indexes, size, recorded, key, port, began, shared_fault, connected, messages):
    """Run these relays in one process. Once a second, each reads its messages and sends one."""
    fault, cache, parent = [0.0] * 4, {}, os.getppid()
    relays = [_Relay(index, size, fault, recorded) for index in indexes]
    _Relay.began = began
    connecting, acked = _connect(relays, key, port), set()
    while os.getppid() == parent:
        next(connecting, None)
        round_at, sent = time.monotonic(), 0
        fault[:] = shared_fault[:]
        for turn, relay in enumerate(relays):
            if (early_s := round_at + turn / len(relays) - time.monotonic()) > 0.002:
                time.sleep(early_s)
            sent += _serve(relay, time.monotonic(), cache, acked, connected)
        with messages.get_lock():
            messages.value += sent
        time.sleep(max(0.0, round_at + 1 - time.monotonic()))


def _serve(relay, now, cache, acked, connected):
    if (peer := relay.socket) is None:
        return 0
    with contextlib.suppress(zmq.Again):
        while peer.get(zmq.EVENTS) & 1:
            message = wire.decode(peer.recv())
            if isinstance(message, wire.StateRequest):
                peer.send_multipart(wire.frames(relay.answer(message, now, cache)))
            elif isinstance(message, wire.Ack):
                relay.pacer.on_ack(message)
                relay.round = None if message.resend else relay.round
                if relay.name not in acked:
                    acked.add(relay.name)
                    with connected.get_lock():
                        connected.value += 1
        relay.turn += 1
        if relay.name in acked and not relay.turn % relay.pacer.policy.keepalive_s:
            peer.send(wire.encode(relay.heartbeat(now)), 1)
            return 1
        if relay.name not in acked and peer.get(zmq.EVENTS) & 2 and relay.round is None:
            peer.send(wire.encode(wire.Hello(relay.name)), 1)
            relay.round = -1
    return 0


class Crowd:
    """A real coordinator process, and the processes that simulate the relays of `size` ranks."""

    def __init__(self, size, out, timeout=None, recorded=False):
        self.size, self.nodes, self.recorded = size, size // PER_NODE, recorded
        folder = tempfile.mkdtemp(prefix=f"hangwatch-{os.getuid()}-", dir=scratch_root())
        self.run_dir = RunDir(folder)
        timeouts = {"train": timeout} if timeout else {}
        settings = Settings(out=str(out), timeout=timeouts, history="off")
        name = str(os.getpid())
        self.run_dir.write_plan(JobPlan(settings, str(out), "head", os.getpid(), True, name=name))
        self._claim = self.run_dir.claim()
        self._processes = multiprocessing.get_context("spawn")
        self._fault = self._processes.Array("d", [0, 0, -1, 0], lock=False)
        self.connected = self._processes.Value("i", 0)
        self.messages = self._processes.Value("q", 0)
        self.workers = []
        self.coordinator = None

    def start(self, stderr=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        meeting = Meeting("crowd", ("127.0.0.1",), True, port, exported=True)
        key = os.urandom(32)
        (self.run_dir.path / "key").write_bytes(key)
        assert keys.of_wrapper(self.run_dir.path, meeting.id) == key
        command = helper_command("hangwatch.coordinator.server", str(self.run_dir.path))
        self.coordinator = subprocess.Popen(command, stderr=stderr)
        self.began = time.monotonic()
        self._start(_head_relay, self.run_dir.endpoint, meeting)
        for first in range(0, self.nodes, _NODES_A_PROCESS):
            indexes = range(first, min(first + _NODES_A_PROCESS, self.nodes))
            shared = (self.began, self._fault, self.connected, self.messages)
            self._start(_simulate, indexes, self.size, self.recorded, key, port, *shared)
        return self

    def _start(self, function, *args):
        self.workers.append(self._processes.Process(target=function, args=args, daemon=True))
        self.workers[-1].start()

    def hang(self, rank, mismatch=False):
        """Schedule a fault 3 s ahead, so that every relay learns of it first. Return its time."""
        at = time.monotonic() + 3
        self._fault[1:] = [int(at - self.began), rank, mismatch]
        self._fault[0] = at
        return at

    def end(self):
        for process in (self.coordinator, *self.workers):
            if process is not None:
                process.kill()
                process.wait() if process is self.coordinator else process.join()
        os.close(self._claim[0])
        shutil.rmtree(self.run_dir.path)


def _head_relay(endpoint, meeting):
    """Act as the head node's relay, which has no rank."""
    peer, parent = link.dealer(), os.getppid()
    peer.connect(endpoint)
    while os.getppid() == parent:
        setup = {"script": "train.py", "torch": "2.13.0"}
        link.send(peer, wire.Heartbeat("head", "head", [], listen_at=meeting, setup=setup))
        link.receive(peer)
        time.sleep(0.5)
