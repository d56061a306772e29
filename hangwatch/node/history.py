"""Where a rank has spent its time over the run, in bounded memory.

Samples go into spans of about a second. Past a limit, the two smallest neighbours in the middle are
joined, so the beginning and the present stay sharp. The latest are also kept by their step.
"""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from hangwatch.agent import phases
from hangwatch.agent.places import CodeMap
from hangwatch.model import Gpu, Period, Share
from hangwatch.node.sightings import SamplesByStep, Spot
from hangwatch.probes import procfs, records
from hangwatch.probes.frames import FrameBuilder

MAX_SPANS = 96
_KEPT_ENDS = 24
_SPAN_S = 1.0
_MAX_PLACES = 48
_WORKERS_EVERY_S = 2.0
_NO_WORKERS_EVERY_S = 10.0  # To find a rank's children takes a read for each of its threads.
_MAX_WORKERS = 16
_RATES = ("faults", "disk", "collections")


@dataclass
class _Span:
    first_step: int
    began_at: float
    last_step: int = 0
    own: Counter[Spot] = field(default_factory=Counter)
    workers: Counter[Spot] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)  # of rates, over the span's seconds
    levels: dict[str, float] = field(default_factory=dict)  # as at its end

    def join(self, later: "_Span") -> None:
        self.last_step, self.levels = later.last_step, self.levels | later.levels
        self.totals += later.totals
        self.own = Counter(dict((self.own + later.own).most_common(_MAX_PLACES)))
        self.workers = Counter(dict((self.workers + later.workers).most_common(_MAX_PLACES)))


class SampleHistory:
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
        self.gpu: Gpu | None = None

    def note(self, sample: records.SampleRecord, step: int, code: CodeMap) -> None:
        if sample.at == self._sampled_at:
            return
        self._sampled_at = sample.at
        if not self.spans or sample.at - self.spans[-1].began_at >= _SPAN_S:
            self._begin_span(step, sample.at, sample.collections)
        span = self.spans[-1]
        span.last_step = step
        top = sample.place[-1][2] if sample.place else ""
        waits = phases.COMMUNICATING in sample.flags or top == "_engine_run_backward"
        row = next((row for row in sample.place if code.is_user(row[0])), None)
        fetching = phases.FETCHING in sample.flags
        span.own[row, waits, fetching] += 1
        self.by_step.note(sample.at, sample.since[1], (row, waits, fetching))
        every_s = _WORKERS_EVERY_S if self._worker_count else _NO_WORKERS_EVERY_S
        if fetching or sample.at - self._workers_at >= every_s:
            self._workers_at = sample.at
            self._note_workers(span, code)

    def _note_workers(self, span: _Span, code: CodeMap) -> None:
        count = 0
        for pid in procfs.children(self._pid)[:_MAX_WORKERS]:
            card = records.read_endpoint(self._run_dir, pid)
            starts = (
                [i for i, row in enumerate(card.place) if row[2] == "_worker_loop"] if card else []
            )
            if card is not None and (starts or len(card.place) >= 12):
                rows = card.place[starts[-1] if starts else 0 :]  # less what it inherited by fork
                row = next((row for row in reversed(rows) if code.is_user(row[0])), None)
                span.workers[row, False, True] += 1
                count += 1
                if row is not None and len(self._workers) < 4 * _MAX_PLACES:
                    self._workers[row] = pid
        self._worker_count = count

    def _begin_span(self, step: int, at: float, collections: int) -> None:
        found = procfs.usage(self._pid)
        counters = {"seconds": at, "faults": found.major_faults, "disk": found.disk_bytes}
        counters["collections"] = collections
        if self.spans:
            span, gpu = self.spans[-1], self.gpu
            span.totals.update(
                {k: round(1000 * (v - self._counters[k])) for k, v in counters.items()}
            )
            span.levels = {"memory": found.resident_bytes, "workers": self._worker_count}
            if gpu is not None:
                readings = {"gpu": gpu.utilisation, "clock": gpu.clock_mhz}
                span.levels |= {
                    name: value for name, value in readings.items() if value is not None
                }
        self._counters = dict(counters)
        self.spans.append(_Span(step, at))
        if len(self.spans) > MAX_SPANS:
            middle = range(_KEPT_ENDS, len(self.spans) - _KEPT_ENDS)
            index = min(middle, key=lambda i: self.spans[i + 2].began_at - self.spans[i].began_at)
            self.spans[index].join(self.spans.pop(index + 1))

    def period(self, first_step: int, last_step: int, framer: FrameBuilder) -> Period:
        chosen = [
            s for s in list(self.spans) if s.last_step >= first_step and s.first_step <= last_step
        ]
        # A span that reaches beyond the period is only used for want of another.
        inside = [s for s in chosen if first_step <= s.first_step and s.last_step <= last_step]
        whole = _Span(first_step, 0.0)
        for span in inside or chosen:
            whole.join(span)
        seconds = whole.totals["seconds"]
        vitals = {name: whole.totals[name] / seconds for name in _RATES if seconds}
        with_cores = {"cores": float(len(_affinity(self._pid))), "all cores": os.cpu_count() or 0}
        return Period(
            self._shares(whole.own, framer, workers=False),
            self._shares(whole.workers, framer, workers=True),
            vitals | whole.levels | with_cores,
        )

    def _shares(self, spots: Counter[Spot], framer: FrameBuilder, workers: bool) -> list[Share]:
        total = sum(spots.values())
        return [
            Share(
                framer.stack([row])[0],
                count / total,
                waits,
                fetching,
                self._workers.get(row) if workers else None,
            )
            for (row, waits, fetching), count in spots.most_common()
            if row is not None
        ]


def _affinity(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()
