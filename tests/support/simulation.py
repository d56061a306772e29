"""Generates training programs for a parallel layout, and plays them out without any process.

Under the blocking rules a call holds its rank until every member has made it, as on gloo. Under
NCCL's, a call is only enqueued, each GPU runs its queue in order, and the CPU waits once a step.
"""

import random
from collections import deque
from dataclasses import dataclass, replace
from itertools import product

from msgspec import structs
from states import C10D

from hangwatch.diagnosis import diagnose, wrong_data
from hangwatch.diagnosis.reading import oldest_open
from hangwatch.model import (
    Call,
    Channel,
    Count,
    Ending,
    Frame,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    Stall,
    Thread,
)

FAULTS = ("stuck", "exit", "skip", "extra", "op", "size", "dtype", "root", "reduce op", "order")
STEPS = 4


@dataclass(frozen=True)
class Op:
    """One call in a program."""

    channel: Channel
    op: str
    line: int
    elements: int | None = 64
    dtype: str | None = "float32"
    root: int | None = None
    reduce_op: str | None = None


@dataclass(frozen=True)
class Recorder:
    """What NCCL's status tells, beyond the finished collectives."""

    start_events: bool = False
    messages: bool = False  # It tells which sends and receives have finished too.
    lagging: tuple[int, ...] = ()  # The status of these ranks is some calls old.


def site(line):
    return (Frame("/app/train.py", line, "main", user=True, code="pass"),)


class Layout:
    """A random data, tensor and pipeline parallel layout, with a healthy program for each rank."""

    def __init__(self, dice, backend):
        while True:
            self.dp, self.tp, self.pp = (
                dice.choice(c) for c in ((1, 2, 3, 4), (1, 2, 4), (1, 2, 4))
            )
            if 2 <= self.dp * self.tp * self.pp <= 32:
                break
        self.backend = backend
        self.places = list(product(range(self.pp), range(self.dp), range(self.tp)))
        self._micro = dice.randint(1, 3)
        self._interleaved = dice.random() < 0.5
        self._sharded = dice.random() < 0.5
        self._buckets = dice.randint(1, 3)
        self._varied = dice.random() < 0.3  # replicas whose sequences differ in length
        self.programs = [self._program(rank) for rank in range(len(self.places))]

    def _channel(self, kind, label, members):
        runs = tuple((rank, rank + 1, 1) for rank in sorted(members))
        return Channel(f"1/{kind}/{label}{members}", kind, label, self.backend, runs, 1, 600.0)

    def _along(self, rank, axis, label):
        own = self.places[rank]
        fixed = [i for i in range(3) if i != axis]
        members = [r for r, p in enumerate(self.places) if all(p[i] == own[i] for i in fixed)]
        return self._channel("group", label, members)

    def _program(self, rank):
        """Return a rank's program: a list of batches of calls, and the words "sync" and "step"."""
        stage, replica, _ = self.places[rank]
        tp, dp = self._along(rank, 2, "mesh_tp"), self._along(rank, 1, "mesh_dp")
        world = self._channel("group", "default", list(range(len(self.places))))
        tokens, stride = 64 + 8 * replica * self._varied, self.dp * self.tp

        def message(op, offset, line):
            peer = rank + offset * stride
            ends = [rank, peer] if op == "send" else [peer, rank]
            pair = self._channel("pair", "mesh_pp", ends)
            return [Op(pair, op, line, tokens, root=peer)] if 0 <= stage + offset < self.pp else []

        def compute(line):
            calls = [[Op(tp, "all_reduce", line + i, tokens, reduce_op="sum")] for i in (0, 1)]
            return calls if self.tp > 1 else []

        step = [[Op(tp, "broadcast", 10, tokens, "int64", tp.members[0])]] if self.tp > 1 else []
        if self._sharded and self.dp > 1:
            step.append([Op(dp, "all_gather", 11, 256)])
        # One forward and one backward in turn after a warm-up; or all forwards first.
        warm = min(self.pp - stage - 1, self._micro) if self._interleaved else self._micro
        for _ in range(warm):
            step += [message("recv", -1, 20), *compute(30), message("send", 1, 21)]
        steady = self._micro - warm
        step += [message("recv", -1, 22)] if steady else []
        for index in range(steady):
            step += [*compute(30), message("send", 1, 23) + message("recv", 1, 23), *compute(40)]
            onward = message("recv", -1, 24) if index < steady - 1 else []
            step.append(message("send", -1, 24) + onward)
        for _ in range(warm):
            step += [message("recv", 1, 25), *compute(40), message("send", -1, 26)]
        for bucket in range(self._buckets if self.dp > 1 else 0):
            op = "reduce_scatter" if self._sharded else "all_reduce"
            step.append([Op(dp, op, 50, 256 * (bucket + 1), reduce_op="sum")])
        step += [[Op(world, "all_reduce", 60, 1, reduce_op="max")], "sync", "step"]
        ending = [[Op(world, "barrier", 70, None, None)], "sync"]
        return [item for item in step * STEPS + ending if item]

    def inject_fault(self, dice):
        """Put a fault into one rank's program, after its first step. Return the fault and rank."""
        while True:
            fault, rank = dice.choice(FAULTS), dice.randrange(len(self.programs))
            program = self.programs[rank]
            index = dice.randrange(program.index("step") + 1, len(program) - 2)
            faulty = _with_fault(fault, program[index], program[index + 1])
            if faulty is not None:
                program[index : index + 2] = faulty
                return fault, rank

    def stall_a_gpu(self, dice):
        """Give one rank a kernel that never ends, after its first step. Return the rank."""
        rank = dice.randrange(len(self.programs))
        program = self.programs[rank]
        program.insert(dice.randrange(program.index("step") + 1, len(program) - 2), "kernel")
        return rank

    def log_on_one_rank(self, dice):
        """Let one rank alone wait for its GPU at one point of each step, as it would for a log."""
        program = dice.choice(self.programs)
        length = program.index("step") + 1
        offset = dice.randrange(1, length)
        for step in reversed(range(STEPS)):
            program.insert(step * length + offset, "sync")


def _with_fault(fault, batch, following):
    """Return what replaces two items of a program, or None if the fault does not fit there."""
    if isinstance(batch, str):
        return None
    call, group = batch[0], batch[0].channel.kind == "group"
    if fault in ("stuck", "exit"):
        return [fault, batch, following]
    if fault in ("skip", "extra"):
        return [following] if fault == "skip" else [batch, batch, following]
    if fault == "order":
        other = not isinstance(following, str) and following[0].channel != call.channel
        return [following, batch] if other else None
    changes = {
        "op": group and {"op": "gather", "root": call.channel.members[0], "line": 80},
        "size": {"elements": call.elements + 1},
        "dtype": {"dtype": "float16"},
        "root": group and call.root is not None and {"root": call.channel.members[-1]},
        "reduce op": call.reduce_op and {"reduce_op": "min"},
    }[fault]
    return [[replace(call, **changes), *batch[1:]], following] if changes else None


class Rank:
    """How far one simulated rank has come in its program."""

    def __init__(self, program):
        self.todo = deque(program)
        self.queue = deque()  # batches that are issued and not finished
        self.calls = []
        self.issued, self.started, self.finished = {}, {}, {}
        self.history = []  # `started` and `finished`, after each call that finished
        self.step = 0
        self.ending = None


class Play:
    """One run of a layout's programs, in which the ranks move in a random order."""

    def __init__(self, layout, dice, recorder=None):
        self._dice, self._recorder = dice, recorder or Recorder()
        self._blocking = layout.backend == "gloo"
        self._has_status = dice.random() < 0.75  # Before torch 2.5 NCCL has none.
        self.ranks = [Rank(program) for program in layout.programs]
        self._arrived = {}  # by channel and number: each member's call, once its GPU has come to it
        self.crashed = False

    def run(self):
        """Run until no rank can move, and yield after each move."""
        moved = True
        while moved and not self.crashed:
            moved = False
            for number in self._dice.sample(range(len(self.ranks)), len(self.ranks)):
                for _ in range(self._dice.randint(1, 4)):
                    if not self.crashed and self._issue(number) | self._execute(number):
                        moved = True
                        yield

    def _waits(self, rank):
        return bool(rank.queue) and (self._blocking or not rank.todo or rank.todo[0] == "sync")

    def _issue(self, number):
        rank = self.ranks[number]
        if rank.ending or self._waits(rank) or (rank.todo and rank.todo[0] == "stuck"):
            return False
        if rank.todo and rank.todo[0] == "exit" and rank.queue:
            return False
        item = rank.todo.popleft() if rank.todo else "return"
        if item in ("exit", "return"):
            how = "sys.exit" if item == "exit" else "return"
            rank.ending = Ending(how, 1.0, "train", 0, stack=site(90))
        elif item == "step":
            rank.step += 1
        elif item == "kernel":
            rank.queue.append(item)
        elif item != "sync":
            batch = []
            for op in item:
                seq = rank.issued[op.channel] = rank.issued.get(op.channel, 0) + 1
                shape = (op.elements, op.dtype, op.root, op.reduce_op)
                rank.calls.append(
                    Call(op.channel.key, seq, op.op, rank.step, site(op.line), *shape)
                )
                batch.append((op, seq))
            rank.queue.append(batch)
        return True

    def _execute(self, number):
        rank = self.ranks[number]
        if not rank.queue or rank.queue[0] == "kernel":
            return False
        rank.started |= {op.channel: seq for op, seq in rank.queue[0]}
        meetings = [
            (op, self._arrived.setdefault((op.channel, seq), {})) for op, seq in rank.queue[0]
        ]
        news = any(number not in arrived for _, arrived in meetings)
        for op, arrived in meetings:
            arrived[number] = op
        if not all(self._completes(op, arrived) for op, arrived in meetings):
            return news
        for op, seq in rank.queue.popleft():
            rank.finished[op.channel] = seq
        rank.history.append((dict(rank.started), dict(rank.finished)))
        return True

    def _completes(self, op, arrived):
        if len(arrived) < len(op.channel.runs):
            return False
        routes = {(o.op, o.root) for o in arrived.values() if op.channel.kind == "group"}
        if not self._blocking:  # NCCL's barrier is an all_reduce of one float32.
            routes = {("all_reduce" if name == "barrier" else name, root) for name, root in routes}
        sizes = {r: (o.elements or 1) * int((o.dtype or "32")[-2:]) for r, o in arrived.items()}
        if len(routes) > 1:
            return False
        if len(set(sizes.values())) > 1 and self._blocking:
            # Gloo aborts the rank that expects the least, whoever is at fault.
            self.crashed = True
            for number, rank in enumerate(self.ranks):
                aborts = number == min(sizes, key=sizes.get)
                signal, age_s = (6, 1.0) if aborts else (15, 0.5)
                rank.ending = rank.ending or Ending("signal", age_s, "train", signal=signal)
        return len(set(sizes.values())) == 1

    @property
    def hung(self):
        return any(rank.ending is None for rank in self.ranks)

    def snapshot(self, overdue=False):
        states = {number: self._state(number, rank) for number, rank in enumerate(self.ranks)}
        stall = Stall(tuple(states), 31.0, 30.0) if overdue else None
        return Snapshot(0, len(states), states, stall)

    def _state(self, number, rank):
        dead = rank.ending is not None
        beat = RankHeartbeat(
            id=str(number),
            host=f"n{number // 8}",
            pid=100 + number,
            key="a",
            rank=number,
            size=len(self.ranks),
            asked=("a", number),
            epoch=1,
            step=rank.step,
            phase="train",
            counts=[Count(channel, issued) for channel, issued in rank.issued.items()],
            dead=dead,
            left=dead and rank.ending.how != "signal",
            failed=dead and rank.ending.how == "signal",
        )
        stack = site(99)  # computing, or in .item()
        if self._waits(rank) and (self._blocking or rank.calls[-1].op == "barrier"):
            stack = (*rank.calls[-1].site, Frame(C10D, 1, rank.calls[-1].op))
        else:
            beat.awaits_gpu = self._waits(rank)
        threads = [] if dead else [Thread("MainThread", stack, main=True)]
        process = Process(
            beat.pid, state="dead" if dead else "sleeping", source="agent", threads=threads
        )
        state = RankState(beat, process, list(rank.calls), ending=rank.ending)
        if self._has_status and not (self._blocking or dead):
            self._add_status(state, rank)
        return state

    def _add_status(self, state, rank):
        started, finished = rank.started, rank.finished
        if state.beat.rank in self._recorder.lagging and rank.history:
            started, finished = self._dice.choice(rank.history[-4:])
        for channel, issued in rank.issued.items():
            told = channel.kind == "group" or self._recorder.messages
            state.outstanding[channel.key] = issued - finished.get(channel, 0) if told else None
            if self._recorder.start_events and channel.kind == "group":
                state.unstarted[channel.key] = issued - started.get(channel, 0)


def abridged(snapshot, keep):
    """Return the snapshot as a large world's would be: only the ranks in `keep` are in full."""
    ranks = {}
    for number, state in snapshot.ranks.items():
        oldest = oldest_open(state)
        short = structs.replace(
            state, calls=state.calls[-1:], oldest_open=oldest and oldest[0], abridged=True
        )
        ranks[number] = state if number in keep else short
    return structs.replace(snapshot, ranks=ranks)


def play_a_stuck_gpu(seed):
    """Run a program in which one GPU sticks. Return the layout, recorder, rank and snapshot.

    Another rank may be alone in waiting for its GPU, and the stuck rank's status may lag, as it
    does after a CUDA error.
    """
    dice = random.Random(seed)
    layout = Layout(dice, "nccl")
    if dice.random() < 0.5:
        layout.log_on_one_rank(dice)
    rank = layout.stall_a_gpu(dice)
    recorder = Recorder(dice.random() < 0.5, dice.random() < 0.5, (rank,) * (dice.random() < 0.3))
    play = Play(layout, dice, recorder)
    for _ in play.run():
        pass
    return layout, recorder, rank, play.snapshot(overdue=True)


def play_a_fault(seed):
    """Run a program with a random fault. Return the layout, fault, faulty rank and suspects.

    The suspects are None if the fault changed nothing.
    """
    dice = random.Random(seed)
    layout = Layout(dice, dice.choice(["gloo", "nccl"]))
    fault, rank = layout.inject_fault(dice)
    play = Play(layout, dice)
    for _ in play.run():
        pass
    snapshot = play.snapshot(overdue=play.hung)
    verdicts = [diagnose(snapshot)] if play.hung or play.crashed else wrong_data(snapshot)
    if not verdicts and fault == "order":
        return layout, fault, rank, None
    suspects = (s for verdict in verdicts if verdict is not None for s in verdict.suspects)
    return layout, fault, rank, {suspect.rank for suspect in suspects}
