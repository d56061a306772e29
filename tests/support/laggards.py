"""Seeded slow jobs without processes, played through the real history, trends and diagnosis."""

import math
import os
from pathlib import Path

import states

from hangwatch.agent import phases
from hangwatch.agent.places import CodeMap
from hangwatch.coordinator.core.trends import TrendMonitor
from hangwatch.diagnosis import explain_trend
from hangwatch.model import Step
from hangwatch.node.history import SampleHistory
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder
from hangwatch.report import render

KINDS = ("slowdown", "fixed", "rotating")
# Lines. All ranks work at 1, 2 and 3. A wait at ITEM looks like work, as on a GPU.
CAUSE, COLLECTIVE, ITEM = 7, 9, 10
_CODE = CodeMap(["/app"], [])


class Rank:
    """A simulated rank with a clock of its own, whose stack samples go into a real history."""

    def __init__(self, dice):
        self.history = SampleHistory(Path("/nowhere"), os.getpid())
        self.now = 0.0
        self._dice = dice
        self._sample_at = dice.uniform(0, 0.2)

    def work(self, line, seconds, done):
        """Spend about this many seconds at a line, with `done` steps finished."""
        self.stay(line, self.now + seconds * self._dice.uniform(0.95, 1.05), done)

    def stay(self, line, until, done):
        """Remain at a line until the given time, and record the samples that fall in between."""
        self.now = until
        while self._sample_at < until:
            flags = [phases.COMMUNICATING] if line == COLLECTIVE else []
            place = [("/app/train.py", line, "main")]
            sample = records.SampleRecord(self._sample_at, (1, done), None, flags, place)
            self.history.note(sample, done, _CODE)
            self._sample_at += self._dice.uniform(0.1, 0.3)


def play(dice, size, work_s, delay, stride=1, trailing=False, wait=COLLECTIVE, steps=2000):
    """Run steps until a trend is due, and return its verdict, or None after `steps` of them.

    `delay(rank, step)` returns a line and the seconds lost there. A `trailing` delay comes after
    the step's collective. `work_s` holds the seconds spent at lines 1, 2 and so on, and may be a
    function of the step. The step counter advances by `stride`.
    """
    ranks, trends = [Rank(dice) for _ in range(size)], TrendMonitor()
    for step in range(steps):
        done, number = step * stride, (step + 1) * stride
        began = [rank.now for rank in ranks]
        work = list(enumerate(work_s(step) if callable(work_s) else work_s, 1))
        for index, rank in enumerate(ranks):
            for line, seconds in work if trailing else [delay(index, step), *work]:
                rank.work(line, seconds, done)
        arrivals = [rank.now for rank in ranks]
        for index, rank in enumerate(ranks):
            rank.stay(wait, max(arrivals), done)
            if trailing:
                rank.work(*delay(index, step), done)
            made = [Step(number, 0, rank.now - began[index], arrivals=[(1, arrivals[index])])]
            rank.history.by_step.note_steps(made)
            trends.note(index, made, 0, True, max(arrivals))
        if trend := trends.check(max(arrivals), closing=False):
            return _judge(ranks, trend)
    return None


def _judge(ranks, trend):
    snapshot = states.snapshot(*map(states.state, range(len(ranks))), trend=trend)
    for index, rank in enumerate(ranks):
        state = snapshot.ranks[index]
        state.periods = [
            rank.history.period(*steps, FrameBuilder(_CODE)) for steps in trend.periods
        ]
        state.line_samples = rank.history.by_step.line_samples(FrameBuilder(_CODE))
    verdict = explain_trend(snapshot)
    return verdict and render(verdict, snapshot)


def play_a_fault(dice, kind, longest_s=2.0):
    """Return the verdict on a job whose ranks lose time at CAUSE, from step 0 or step 100."""
    size = dice.choice([2, 3, 4, 8, 16])
    step_s = math.exp(dice.uniform(math.log(0.08), math.log(longest_s)))
    weights = [dice.expovariate(1) for _ in range(3)]
    work_s = [step_s * weight / sum(weights) for weight in weights]
    lost_s = step_s * (dice.uniform(1.3, 4) if kind == "rotating" else dice.uniform(0.5, 2))
    since = 100 if kind == "slowdown" else dice.choice([0, 100])
    turns = [dice.randrange(size) for _ in range(2000)]

    def delay(rank, step):
        late = {"slowdown": rank, "fixed": turns[0], "rotating": turns[step]}[kind]
        return CAUSE, lost_s * (step >= since and rank == late)

    wait = dice.choice([COLLECTIVE, ITEM])
    return play(dice, size, work_s, delay, trailing=dice.random() < 0.5, wait=wait)
