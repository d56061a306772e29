"""Seeded NCCL jobs without processes, played through the real samples, trends and diagnosis.

Each rank has a host that queues work and may run ahead, a stream that computes, and a stream for
collectives. A watchdog looks at the streams every 100 ms, the agent reads what it last saw, and the
relay sees most of the agent's samples.
"""

import math
import os
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import states

from hangwatch.agent.places import CodeMap
from hangwatch.agent.stands import SYNCHRONISING
from hangwatch.coordinator.core.effects import SaveIncident
from hangwatch.coordinator.core.incidents import Incidents
from hangwatch.coordinator.core.trends import TrendMonitor
from hangwatch.model import Call, Gpu, GpuReading, Process, RankState, Step
from hangwatch.model.steps import CALL_BITS, channel_code
from hangwatch.node.gpu_samples import GpuSamples
from hangwatch.node.history import SampleHistory
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder
from hangwatch.report import render

LOAD, CAUSE, FORWARD, BACKWARD, ITEM, OTHER_ROLE = 1, 2, 3, 4, 5, 6  # lines
LAYOUTS = ("one call", "ddp", "fsdp", "tp+dp")
SYNCS = ("each step", "mid-step", "rank 0", "rarely")
FAULTS = ("slow gpu", "slow host", "all gpus", "network", "healthy")
_CODE = CodeMap(["/app"], [])
_MOST_AHEAD = 3  # steps, after which the launch queue is full


@dataclass
class Job:
    """What a simulated job is like. Times are those of a healthy step."""

    size: int = 3
    layout: str = "one call"
    sync: str = "each step"
    gpu_s: float = 0.05
    launch: float = 0.1  # the host's time, as a share of the GPU's
    transfer: float = 0.02  # the collectives' time, likewise
    layers: int = 8
    spread: float = 0.0  # by how much healthy GPUs differ
    jitter: float = 0.01
    hidden: float = 0.0  # rank 0's host works this long, while its GPU is busy
    hiccups: float = 0.0  # the chance that a host loses most of a step on loading
    pause_every: int = 0  # Rank 0's GPU then works alone for 20 steps' time.
    events: bool = True
    nvml: bool = False
    own_role: bool = False  # The culprits make their calls from another line.
    fault: str = "healthy"
    culprits: tuple = (1,)
    ratio: float = 1.0
    since: int = 40
    until: float = math.inf
    steps: int = 140


@dataclass
class _Stream:
    """When each of a rank's calls in one group was issued, started and finished."""

    channel: object
    issued: list = field(default_factory=list)
    started: list = field(default_factory=list)
    finished: list = field(default_factory=list)


class _Rank:
    """One rank's timeline, and the agent and relay that watch it."""

    def __init__(self, dice, job, number, channels):
        self.number, self._dice, self._job = number, dice, job
        self.streams = [_Stream(on) for on in channels if number in on.members]
        self.pace = 1 + dice.uniform(0, job.spread)
        self.host_at = self.gpu_at = 0.0
        self.step_ends = deque([0.0] * _MOST_AHEAD, maxlen=_MOST_AHEAD)  # on the GPU
        self.calls, self.arrivals = deque(maxlen=512), []
        self._stays = deque()  # the end, line, step and flags of what the host has done
        self._steps = deque()
        self._idle = deque(maxlen=256)
        self._began = 0.0
        self._looks = [(dice.uniform(0, 0.1), dice.uniform(0.1001, 0.1008)) for _ in self.streams]
        self._sample_at, self._next_at = 0.0, dice.uniform(0, 0.2)
        self._poll_at = dice.uniform(0, 0.2)
        self.history = SampleHistory(Path("/nowhere"), os.getpid())
        keys = {index: stream.channel.key for index, stream in enumerate(self.streams)}
        self._samples = GpuSamples(lambda: keys)

    def stay(self, line, until, step, flags=()):
        if until > self.host_at:
            self.host_at = until
            self._stays.append((until, line, step, flags))

    def compute(self, line, host_s, gpu_s, step):
        """Launch kernels, which the GPU can run as soon as the first has been launched."""
        if self.host_at > self.gpu_at:
            self._idle.append((self.gpu_at, self.host_at))
        began = max(self.gpu_at, self.host_at)
        self.stay(line, self.host_at + host_s, step)
        self.gpu_at = max(began + gpu_s, self.host_at)

    def end_step(self, step):
        calls = self.arrivals[:7] + self.arrivals[7:][-1:]
        made = Step(step + 1, 0, self.host_at - self._began, arrivals=calls)
        self._steps.append((self.host_at, made))
        self._began, self.arrivals = self.host_at, []
        self.step_ends.append(self.gpu_at)

    def heartbeat(self, now):
        """Take the samples up to `now`, and return the steps that have ended."""
        if self._job.nvml:
            idle_s = sum(max(0, min(b, now) - max(a, now - 1)) for a, b in self._idle)
            self.history.gpu = Gpu(f"GPU-{self.number}", 0, utilisation=round(100 * (1 - idle_s)))
        while self._poll_at < now:
            while self._next_at < self._poll_at:
                self._sample_at = self._next_at
                self._next_at += self._dice.uniform(0.1, 0.2)
            self._take(self._sample_at)
            self._poll_at += 0.2
        steps = []
        while self._steps and self._steps[0][0] < now:
            steps.append(self._steps.popleft()[1])
        self.history.by_step.note_steps(steps)
        self._samples.note_steps(steps)
        return steps

    def _take(self, at):
        while self._stays[0][0] < at:
            self._stays.popleft()
        _, line, step, flags = self._stays[0]
        rows = []
        for index, stream in enumerate(self.streams if self._job.events else ()):
            first, period = self._looks[index]
            look = at - (at - first) % period
            started, finished = (bisect_right(t, look) for t in (stream.started, stream.finished))
            rows.append(records.QueueRow(index, bisect_right(stream.issued, at), finished, started))
        place, queues = [("/app/train.py", line, "main")], records.QueuesRecord(at, rows=rows)
        sample = records.SampleRecord(at, (1, step), None, flags, place, queues=queues)
        self.history.note(sample, step, _CODE)
        self._samples.note(sample)

    def state(self, trend):
        counts = [(stream.channel, len(stream.issued)) for stream in self.streams]
        state = RankState(states.beat(self.number, counts), Process(100 + self.number))
        state.calls = [
            Call(key, seq, "all_reduce", step, (states.at(line),))
            for key, seq, step, line in self.calls
        ]
        frames = FrameBuilder(_CODE)
        state.periods = [self.history.period(*steps, frames) for steps in trend.periods]
        state.line_samples = self.history.by_step.line_samples(frames)
        return state


class _World:
    """Runs the steps of all ranks."""

    def __init__(self, dice, job):
        self._dice, self._job = dice, job
        everyone = range(job.size)
        self._data, self._tensor = [everyone], []
        if job.layout == "tp+dp":
            self._data = [everyone[0::2], everyone[1::2]]
            self._tensor = [everyone[first : first + 2] for first in everyone[::2]]
        groups = self._data + self._tensor
        channels = [states.channel(g, f"g{index}", "nccl") for index, g in enumerate(groups)]
        self.ranks = [_Rank(dice, job, number, channels) for number in everyone]

    def _factor(self, fault, step, rank=None):
        job = self._job
        hit = job.fault == fault and job.since <= step < job.until
        return job.ratio if hit and (rank is None or rank.number in job.culprits) else 1.0

    def step(self, step):
        job, dice = self._job, self._dice
        gpu_s = {}
        for rank in self.ranks:
            slower = self._factor("slow gpu", step, rank) * self._factor("all gpus", step)
            gpu_s[rank] = job.gpu_s * rank.pace * slower * math.exp(dice.gauss(0, job.jitter))
            rank.stay(FORWARD, rank.step_ends[0], step)
            lost = 0.02 + 0.8 * (dice.random() < job.hiccups)
            rank.stay(LOAD, rank.host_at + lost * job.gpu_s, step)
            if (ratio := self._factor("slow host", step, rank)) > 1:
                # A host that does not wait for its GPU must first use up its lead.
                ahead = job.sync == "rarely" or (job.sync == "rank 0" and rank.number)
                lost = (ratio - 1 + bool(ahead or job.sync == "mid-step")) * (1 + job.transfer)
                rank.stay(CAUSE, rank.host_at + lost * job.gpu_s, step)
            if job.pause_every and not rank.number and not (step + 1) % job.pause_every:
                gpu_s[rank] += 20 * job.gpu_s
        self._pass(FORWARD, 1 / 3, gpu_s, step)
        self.ranks[0].stay(LOAD, self.ranks[0].host_at + job.hidden * job.gpu_s, step)
        if job.sync == "mid-step":
            self._synchronise(self.ranks, step)
        self._pass(BACKWARD, 2 / 3, gpu_s, step)
        for rank in self.ranks:
            rank.gpu_at = max(rank.gpu_at, rank.streams[0].finished[-1])
            rank.end_step(step)
        if job.sync == "each step" or (job.sync == "rarely" and not step % 50):
            self._synchronise(self.ranks, step + 1)
        elif job.sync == "rank 0":
            self._synchronise(self.ranks[:1], step + 1)

    def _synchronise(self, ranks, step):
        for rank in ranks:
            rank.stay(ITEM, rank.gpu_at, step, [SYNCHRONISING])

    def _pass(self, line, part, gpu_s, step):
        """Run the forward or the backward pass, layer by layer."""
        job = self._job
        layers = 1 if job.layout == "one call" else job.layers
        reduces = line == BACKWARD or job.layout == "fsdp"
        moved_s = job.transfer * job.gpu_s * self._factor("network", step) / layers
        moved_s /= 2 if job.layout in ("fsdp", "tp+dp") else 1
        for _ in range(layers):
            if job.layout == "fsdp":  # The next layer's weights are gathered during this one.
                self._collectives(self._data, 0, moved_s, line, step)
            for rank in self.ranks:
                share = part / layers
                rank.compute(line, job.launch * job.gpu_s * share, gpu_s[rank] * share, step)
            if self._tensor:
                self._collectives(self._tensor, 1, moved_s / 2, line, step)
            if reduces and job.layout != "fsdp":
                self._collectives(self._data, 0, moved_s, line, step)
            if self._tensor or job.layout == "fsdp":
                for rank in self.ranks:
                    rank.gpu_at = max(rank.gpu_at, rank.streams[-1].finished[-1])
        if job.layout == "fsdp" and line == BACKWARD:
            self._collectives(self._data, 0, moved_s, line, step)

    def _collectives(self, groups, index, moved_s, line, step):
        job = self._job
        for group in groups:
            members = [(self.ranks[number], self.ranks[number].streams[index]) for number in group]
            for rank, stream in members:
                stream.issued.append(rank.host_at)
                stream.started.append(max(rank.host_at, rank.gpu_at, *stream.finished[-1:]))
                key, seq = stream.channel.key, len(stream.issued)
                apart = job.own_role and rank.number in job.culprits
                rank.calls.append((key, seq, step, OTHER_ROLE if apart else line))
                rank.arrivals.append((channel_code(key) << CALL_BITS ^ seq, rank.host_at))
            end = max(stream.started[-1] for _, stream in members) + moved_s
            for _, stream in members:
                stream.finished.append(end)


def play(dice, job, stride=1):
    """Run a job, and return the number and the wording of each version of each incident.

    All ranks but the first report only the steps whose number is a multiple of `stride`.
    """
    world, trends, saved, now = _World(dice, job), TrendMonitor(), [], 1.0
    incidents, trends.stride = Incidents(saved.append), stride
    for step in range(job.steps):
        world.step(step)
        while now < min(rank.host_at for rank in world.ranks):
            for rank in world.ranks:
                made = [s for s in rank.heartbeat(now) if not (rank.number and s.number % stride)]
                trends.note(rank.number, made, 0, True, now)
            if trend := trends.check(now, closing=False):
                readings = [GpuReading(r.number, r.history.gpu) for r in world.ranks if job.nvml]
                found = [rank.state(trend) for rank in world.ranks]
                trends.examine(trend, states.snapshot(*found, evidence=readings), incidents, now)
            now += 1
    versions = (one for one in saved if isinstance(one, SaveIncident))
    return [(one.incident, render(one.verdict, one.snapshot)) for one in versions]


def generate(dice, fault, seconds=30, **fixed):
    """Return a random job with this fault, which lasts for about that many healthy seconds."""
    layout = fixed.pop("layout", None) or dice.choice(LAYOUTS)
    size = dice.choice([4, 6] if layout == "tp+dp" else [2, 2, 3, 4])
    gpu_s = math.exp(dice.uniform(math.log(0.04), math.log(1.0)))
    sync = dice.choice(SYNCS)
    since = dice.choice([0, 60]) if fault in ("slow gpu", "slow host") else 60
    job = Job(
        size=size,
        layout=layout,
        sync=sync,
        gpu_s=gpu_s,
        launch=dice.uniform(0.05, 0.5),
        transfer=dice.uniform(0.02, 0.6),
        layers=dice.choice([3, 6, 12]),
        spread=dice.choice([0.01, 0.03, 0.06]),
        jitter=dice.choice([0.001, 0.01, 0.05]),
        pause_every=dice.choice([0, 0, 0, 40]),
        fault=fault,
        culprits=(dice.randrange(size),),
        ratio=dice.uniform(1.5, 3) * (3 if fault == "network" else 1),
        since=since,
        steps=since + max(60, round(seconds / gpu_s)),
    )
    if sync == "each step" and layout in ("one call", "ddp"):
        job.hidden = dice.choice([0, (1 - job.launch) / 3])
    if sync == "rarely":
        job.hiccups = dice.choice([0, 0.3])
    vars(job).update(fixed)
    return job


def outcome(job, versions):
    """Say how a job came out: "right", "wrong rank", "wrong cause", "slowdown" or "nothing"."""
    stragglers = [incident for _, incident in versions if incident.kind == "straggler"]
    guilty = set(job.culprits) if job.fault in ("slow gpu", "slow host") else set()
    if any({suspect.rank for suspect in found.suspects} != guilty for found in stragglers):
        return "wrong rank"
    for suspect in (suspect for found in stragglers for suspect in found.suspects):
        if job.fault == "slow gpu" and suspect.meaning != "slow gpu":
            return "wrong cause"
        if job.fault == "slow host" and (suspect.meaning, suspect.line) != ("slow", CAUSE):
            return "wrong cause"
    return "right" if stragglers else "slowdown" if versions else "nothing"
