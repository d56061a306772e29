"""Remembers where a rank has spent its time over the whole run, in bounded memory.

The agent's samples are counted in spans of about a second. When there are too many spans, the two
shortest neighbours in the middle are merged, so the start and the present keep their detail. The
latest samples are also kept by step, to show what a late rank did in the steps it delayed.
"""

import os
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hangwatch.agent import phases
from hangwatch.agent.places import CodeMap
from hangwatch.agent.stands import SYNCHRONISING
from hangwatch.model import Gpu, LineSamples, Period, Share, Step
from hangwatch.node.overheads import OverheadTally
from hangwatch.probes import families, procfs, records
from hangwatch.probes.frames import FrameBuilder

MAX_SPANS = 96
_KEPT_ENDS = 24  # This many spans at each end are never merged.
_SPAN_S = 1.0
_MAX_PLACES = 48
_WORKERS_INTERVAL_S = 2.0
_NO_WORKERS_INTERVAL_S = 10.0  # Finding a rank's children costs a read per thread.
_MAX_WORKERS = 16
_RATES = ("faults", "disk", "collections")
_KEPT_STEPS = 96
_MAX_PLACES_A_STEP = 16
_MAX_UNPLACED = 1024

# The user's line, whether the rank is communicating, and whether it is fetching a batch.
_Location = tuple[records.FrameRow | None, bool, bool]
_Activity = tuple[_Location, bool]  # and whether the rank is waiting for its own GPU


@dataclass
class _Span:
    """The samples and the resource use of a stretch of time."""

    first_step: int
    began_at: float
    last_step: int = 0
    own: Counter[_Activity] = field(default_factory=Counter)
    workers: Counter[_Activity] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)  # how much each counter grew, times 1000
    levels: dict[str, float] = field(default_factory=dict)  # the values at the span's end
    overheads: OverheadTally = field(default_factory=OverheadTally)

    def merge(self, later: "_Span") -> None:
        self.last_step, self.levels = later.last_step, self.levels | later.levels
        self.totals += later.totals
        self.overheads.merge(later.overheads)
        self.own = Counter(dict((self.own + later.own).most_common(_MAX_PLACES)))
        self.workers = Counter(dict((self.workers + later.workers).most_common(_MAX_PLACES)))


class SampleHistory:
    """The samples of one rank and of its loader workers."""

    def __init__(self, run_dir: Path, pid: int) -> None:
        self._run_dir = run_dir
        self._pid = pid
        self.spans: list[_Span] = []
        self.by_step = SamplesByStep()
        self._sampled_at = 0.0
        self._workers_at = 0.0
        self._workers: dict[records.FrameRow, int] = {}  # a worker that was seen at each line
        self._worker_count = 0
        self._counters: dict[str, float] = {}
        self.gpu: Gpu | None = None  # the latest reading, set by the relay

    def note(self, sample: records.SampleRecord, step: int, code: CodeMap) -> None:
        """Count the sample, unless it is the same one as last time."""
        if sample.at == self._sampled_at:
            return
        self._sampled_at = sample.at
        if not self.spans or sample.at - self.spans[-1].began_at >= _SPAN_S:
            self._begin_span(step, sample.at, sample.collections)
        span = self.spans[-1]
        span.last_step = step
        span.overheads.note(sample)
        top = sample.place[-1][2] if sample.place else ""
        waits = phases.COMMUNICATING in sample.flags or top == "_engine_run_backward"
        row = next((row for row in sample.place if code.is_user(row[0])), None)
        fetching = phases.FETCHING in sample.flags
        awaits_gpu = SYNCHRONISING in sample.flags or bool(sample.stand and sample.stand.on_gpu)
        span.own[(row, waits, fetching), awaits_gpu] += 1
        self.by_step.note(sample.at, sample.since[1], (row, waits, fetching))
        interval_s = _WORKERS_INTERVAL_S if self._worker_count else _NO_WORKERS_INTERVAL_S
        if fetching or sample.at - self._workers_at >= interval_s:
            self._workers_at = sample.at
            self._note_workers(span, code)

    def _note_workers(self, span: _Span, code: CodeMap) -> None:
        """Count the line at which each loader worker last said it was."""
        count = 0
        for pid in families.children(self._pid)[:_MAX_WORKERS]:
            endpoint = records.read_endpoint(self._run_dir, pid)
            starts = (
                [i for i, row in enumerate(endpoint.place) if row[2] == "_worker_loop"]
                if endpoint
                else []
            )
            if endpoint is not None and (starts or len(endpoint.place) >= 12):
                # Skip the frames inherited by fork.
                rows = endpoint.place[starts[-1] if starts else 0 :]
                row = next((row for row in reversed(rows) if code.is_user(row[0])), None)
                span.workers[(row, False, True), False] += 1
                count += 1
                if row is not None and len(self._workers) < 4 * _MAX_PLACES:
                    self._workers[row] = pid
        self._worker_count = count

    def _begin_span(self, step: int, at: float, collections: int) -> None:
        """Close the current span with its resource use, and open a new one."""
        found = procfs.usage(self._pid)
        counters = {"seconds": at, "faults": found.major_faults, "disk": found.disk_bytes}
        counters["collections"] = collections
        if self.spans:
            span, gpu = self.spans[-1], self.gpu
            span.totals.update(
                {k: round(1000 * (v - self._counters[k])) for k, v in counters.items()}
            )
            span.levels = {"memory": found.resident_bytes, "workers": self._worker_count}
            if gpu is not None and gpu.clock_mhz is not None:
                span.levels["clock"] = gpu.clock_mhz
            if gpu is not None and gpu.utilisation is not None:
                span.totals.update({"gpu": gpu.utilisation, "gpu readings": 1})
        self._counters = dict(counters)
        self.spans.append(_Span(step, at))
        if len(self.spans) > MAX_SPANS:
            middle = range(_KEPT_ENDS, len(self.spans) - _KEPT_ENDS)
            index = min(middle, key=lambda i: self.spans[i + 2].began_at - self.spans[i].began_at)
            self.spans[index].merge(self.spans.pop(index + 1))

    def period(self, first_step: int, last_step: int, frames: FrameBuilder) -> Period:
        """Return the profile of a range of steps: the share of each line, and the resource use."""
        chosen = [
            s for s in list(self.spans) if s.last_step >= first_step and s.first_step <= last_step
        ]
        # Spans that reach beyond the period are used only if none lies inside it.
        inside = [s for s in chosen if first_step <= s.first_step and s.last_step <= last_step]
        merged = _Span(first_step, 0.0)
        for span in inside or chosen:
            merged.merge(span)
        seconds = merged.totals["seconds"]
        vitals = {name: merged.totals[name] / seconds for name in _RATES if seconds}
        if readings := merged.totals["gpu readings"]:
            vitals["gpu"] = merged.totals["gpu"] / readings  # One reading may fall between steps.
        with_cores = {"cores": float(len(_affinity(self._pid))), "all cores": os.cpu_count() or 0}
        return Period(
            self._shares(merged.own, frames, workers=False),
            self._shares(merged.workers, frames, workers=True),
            vitals | merged.levels | with_cores,
            merged.overheads.summary(frames),
        )

    def _shares(
        self, locations: Counter[_Activity], frames: FrameBuilder, workers: bool
    ) -> list[Share]:
        total = sum(locations.values())
        return [
            Share(
                frames.stack([row])[0],
                count / total,
                waits,
                fetching,
                self._workers.get(row) if workers else None,
                awaits_gpu,
            )
            for ((row, waits, fetching), awaits_gpu), count in locations.most_common()
            if row is not None
        ]


class _UnplacedSample(NamedTuple):
    at: float
    after: int  # the last finished step; a script may count steps in any stride
    location: _Location
    trailing: bool = False  # It was taken after the last collective of its step.


class SamplesByStep:
    """A rank's latest samples, each filed under the step that it may have made late.

    What a rank does after a step's last collective delays it in the next step, so such samples
    count for the next one.
    """

    def __init__(self) -> None:
        self._unplaced: deque[_UnplacedSample] = deque(maxlen=_MAX_UNPLACED)
        self._steps: deque[tuple[int, list[tuple[tuple[_Location, bool], int]]]] = deque(
            maxlen=_KEPT_STEPS
        )

    def note(self, at: float, after: int, location: _Location) -> None:
        """Keep a sample until the step that it belongs to has finished."""
        self._unplaced.append(_UnplacedSample(at, after, location))

    def note_steps(self, steps: list[Step]) -> None:
        """File the waiting samples under these finished steps."""
        for step in steps:
            samples = []
            while self._unplaced and self._unplaced[0].after < step.number:
                samples.append(self._unplaced.popleft())
            if step.arrivals:
                last_call_at = max(at for _, at in step.arrivals)
                while samples and samples[-1].at > last_call_at:
                    self._unplaced.appendleft(samples.pop()._replace(trailing=True))
                # Older samples belong to a step that was left out, as for a checkpoint.
                samples = [s for s in samples if s.trailing or s.at >= last_call_at - step.length_s]
            if samples:
                counts = Counter((sample.location, sample.trailing) for sample in samples)
                self._steps.append((step.number, counts.most_common(_MAX_PLACES_A_STEP)))

    def line_samples(self, frames: FrameBuilder) -> list[LineSamples]:
        """Return, for each location, the steps in which the rank was sampled there."""
        steps: dict[tuple[_Location, bool], list[tuple[int, int]]] = {}
        for number, counts in list(self._steps):
            for place, count in counts:
                steps.setdefault(place, []).append((number, count))
        return [
            LineSamples(
                frames.stack([row])[0] if row else None, waits, fetching, tuple(seen), trails
            )
            for ((row, waits, fetching), trails), seen in steps.items()
        ]


def _affinity(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()
