"""Jobs of any size for the report page, and a browser to open it in."""

import math
import random
import shutil
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace
from states import C10D, at, channel, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import (
    Call,
    Channel,
    Count,
    Frame,
    Gpu,
    GpuReading,
    Incident,
    Parts,
    Period,
    Process,
    RankHeartbeat,
    RankState,
    ReportedSuspect,
    Share,
    Snapshot,
    Stall,
    Thread,
    Trend,
)
from hangwatch.model.record import Point, Record
from hangwatch.report import render

PER_NODE = 8
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def incident_of(snapshot, **fields):
    """Diagnose the snapshot and return its incident, with these fields replaced."""
    return replace(render(diagnose(snapshot), snapshot), **fields)


def node(rank):
    return f"gpu-{rank // PER_NODE:04}"


def record_of(size, steps=412, gpu=True, slow_from=None, **fields):
    """Return the record of a job of this size, whose input slows down from step `slow_from`."""
    dice, points = random.Random(0), []
    every = math.ceil(steps / 512)
    for step in range(every, steps + 1, every):
        data_s = 0.04 + 0.01 * dice.random() + 0.002 * max(0, step - (slow_from or steps))
        waiting_s = 0.05 + 0.02 * dice.random()
        length_s = 0.41 + data_s + waiting_s
        points.append(Point(step, length_s, data_s, waiting_s, 46 / length_s if gpu else None))
    starts = range(0, size, PER_NODE)
    defaults = {
        "name": "48211",
        "host": node(0),
        "slurm": True,
        "started": "2026-03-02T02:51:07+00:00",
        "size": size,
        "steps": steps,
        "nodes": {node(r): [(r, min(size, r + PER_NODE), 1)] for r in starts},
        "points": points,
        "phases_s": {"startup": 48.0, "train": 0.5 * steps},
        "setup": {"python": "3.11.7", "torch": "2.9.1", "NCCL_SOCKET_IFNAME": "ib0"},
    }
    return Record(**{**defaults, **fields})


def _user(line, function, code, file="train.py"):
    return Frame(f"/app/{file}", line, function, True, code)


def stuck_job(size, stuck, scattered=False):
    """One rank reads a file. Its node waits for it, and the others for their peers on that node.

    Most ranks are abridged, as in a large job. With `scattered`, no two stacks are alike.
    """
    outer = (_user(140, "<module>", "main()"), _user(131, "main", "train(model, loader)"))
    forward = _user(52, "forward", "dist.all_reduce(hidden, group=self.tp)", "model.py")
    sync = _user(97, "train", "dist.all_reduce(grads, group=dp)")
    reading = _user(88, "__getitem__", "record = self.shard.read(length)", "data.py")
    library = (Frame(C10D, 81, "wrapper"), Frame(C10D, 2935, "all_reduce"))

    def group(label, *run):
        return Channel(f"1/{label}/{run[0]}", "group", label, "gloo", (run,), 1, 600.0)

    def history(on, issued, frame, elements):
        return [
            Call(on.key, seq, "all_reduce", seq - 1, (frame,), elements, "bfloat16")
            for seq in range(issued - 11, issued + 1)
        ]

    dps = [group("mesh_dp", first, size, PER_NODE) for first in range(PER_NODE)]
    ranks = {}
    for rank in range(size):
        first = rank - rank % PER_NODE
        tp, dp = group("mesh_tp", first, first + PER_NODE, 1), dps[rank % PER_NODE]
        near = first <= stuck < first + PER_NODE
        counts = [Count(tp, 412 + (rank != stuck)), Count(dp, 412 + (not near))]
        abridged = not near and rank >= 4 * PER_NODE
        if abridged:
            calls = [Call(dp.key, 413, "all_reduce", 412, (sync,), 2**24, "bfloat16")]
        else:
            calls = history(tp, counts[0].issued, forward, 2**20)
            calls += history(dp, counts[1].issued, sync, 2**24)
            calls.sort(key=lambda call: call.seq)
        if rank == stuck:
            inner = (_user(92, "train", "batch = next(batches)"), reading)
        elif near:
            inner = (_user(94, "train", "loss = model(batch)"), forward, *library)
        else:
            inner = (sync, *library)
        if scattered:
            layers = (_user(rank + n, f"layer_{n}", f"x = block_{rank}(x)") for n in range(40))
            inner = (*layers, *inner)
        beat = RankHeartbeat(
            id=str(rank),
            host=node(rank),
            pid=4100 + rank % PER_NODE,
            rank=rank,
            size=size,
            epoch=1,
            step=412,
            phase="train",
            counts=counts,
        )
        process = Process(beat.pid, source="agent", threads=[Thread("main", outer + inner, True)])
        ranks[rank] = RankState(beat, process, calls, abridged=abridged)
    return Snapshot(0, size, ranks, Stall(tuple(ranks), 31.0, 30.0))


LIMIT = 5_000_000


def mismatch():
    """Return the snapshot of three ranks, the last of which calls barrier for all_reduce."""
    world = channel(range(3))
    usual = [(world, "all_reduce", 10)] * 9
    ends = [(world, "all_reduce", 10), (world, "all_reduce", 10), (world, "barrier", 20)]
    return snapshot(*(state(rank, [*usual, end]) for rank, end in enumerate(ends)))


def slowdown():
    """Return the incident, snapshot and record of a job whose steps have grown longer."""
    trend = Trend(Parts(90, 110, 1.0, 0.8), Parts(5, 25, 0.4, 0.1), 30, None)
    gpu = Gpu("GPU-1", 2, clock_mhz=1410, xids=[79], throttled=["heat"])
    found = msgspec.structs.replace(mismatch(), trend=trend, evidence=(GpuReading(2, gpu),))
    found.ranks[2].periods = [
        Period([Share(at(7), s, False, True, None)], [], {}) for s in (0.25, 0.8)
    ]
    incident = Incident(
        format=1,
        world=0,
        kind="slowdown",
        phase="train",
        step=110,
        advisory=True,
        headline="steps have grown",
        suspects=[ReportedSuspect(rank=2, host="n1", file="/app/train.py", line=7, code="pass")],
    )
    record = record_of(3, 120, slow_from=30)
    for point in record.points[40:60]:
        point.gpu = None
    return incident, found, record


def hang(found):
    """Return the incident, snapshot and record for the snapshot of a hang."""
    return incident_of(found), found, record_of(found.size)


def with_suffix(value, text):
    """Return a copy with `text` added to every string that a user can choose."""
    if isinstance(value, msgspec.Struct):
        kept = ("kind", "backend", "state", "key", "source", "columns", "who", "rows", "title")
        fields = msgspec.structs.asdict(value)
        kept += ("cells", "shape", "role", "meaning")
        if isinstance(value, ReportedSuspect):
            value = replace(value, role="child")  # Only a child's `process` is shown.
        kept += ("channel",) if isinstance(fields.get("channel"), str) else ()
        return replace(
            value, **{k: with_suffix(v, text) for k, v in fields.items() if k not in kept}
        )
    if isinstance(value, dict):
        return {with_suffix(k, text): with_suffix(v, text) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(with_suffix(item, text) for item in value)
    return value + text if isinstance(value, str) else value
