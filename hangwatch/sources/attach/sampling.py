"""Looks at a job's processes again and again. It only reads: /proc, and their memory."""

import os
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from hangwatch.probes import procfs, records, spy
from hangwatch.sources.attach.processes import Entry
from hangwatch.sources.attach.seen import Use

_INTERVAL_S = 0.35
_MIN_LOOKS = 6
_MAX_LOOKS = 60
_FEWEST_STACKS = 3  # in fewer, any process seems to stand still
_AT_ONCE = 4
_LOOK_WAIT_S = 10.0
_NUMBERS = re.compile(r"^(\w+):\s*(\d+)$", re.MULTILINE)


class Counters(NamedTuple):
    name: str
    cpu_s: float
    moved: int
    written: int
    wakes: int


class Look(NamedTuple):
    """A thread at one moment. Of its variables only digests are kept, and a lock's path."""

    name: str
    os_id: int | None
    rows: list[records.Row]  # outermost first
    values: tuple[int, ...]
    owns_gil: bool
    lock: str | None


@dataclass
class Series:
    """All that was read of one process. In the counters, 0 stands for the whole of it."""

    entry: Entry
    first: dict[int, Counters]
    last: dict[int, Counters] = field(default_factory=dict)
    growth: int = 0
    states: str = ""
    looks: dict[int, list[Look]] = field(default_factory=dict)  # by Python's id of the thread
    main: int | None = None
    problem: str | None = None

    def use(self, thread: int | None, duration_s: float) -> Use:
        if thread not in self.last or thread is None:
            return Use()
        before = self.first.get(thread, Counters("", 0, 0, 0, 0))
        after = self.last[thread]
        return Use(
            (after.cpu_s - before.cpu_s) / duration_s,
            (after.moved - before.moved) / duration_s,
            after.written > before.written,
            after.wakes - before.wakes,
        )


def sample(entries: list[Entry], duration_s: float) -> tuple[dict[int, Series], float]:
    """By pid, and the time that it took: longer than asked where looks are slow."""
    began = time.monotonic()
    found = {e.pid: Series(e, _counters(e.pid), growth=-_resident(e.pid)) for e in entries}
    interval_s = max(min(_INTERVAL_S, duration_s / _MIN_LOOKS), duration_s / _MAX_LOOKS)
    looks = 0
    while True:
        # Unevenly, or a job whose steps take just as long would seem to stand still.
        due = time.monotonic() + interval_s * random.uniform(0.5, 1.5)
        _look(found)
        looks += 1
        elapsed_s = time.monotonic() - began
        if elapsed_s >= duration_s and (looks >= _MIN_LOOKS or elapsed_s > duration_s + 30):
            break
        time.sleep(max(0.0, min(due, began + duration_s) - time.monotonic()))
    for pid, series in found.items():
        series.last = _counters(pid)
        series.growth += _resident(pid)
        if series.main is not None and len(series.looks[series.main]) < _FEWEST_STACKS:
            series.looks, series.main = {}, None
            series.problem = series.problem or spy.LATE
    return found, time.monotonic() - began


def _resident(pid: int) -> int:
    return procfs.usage(pid).resident_bytes


def _counters(pid: int) -> dict[int, Counters]:
    found = {}
    for thread, folder in {0: "", **{t: f"task/{t}/" for t in spy.thread_ids(pid)}}.items():
        head, _, tail = procfs.read(pid, f"{folder}stat").rpartition(") ")
        text = procfs.read(pid, f"{folder}io") + procfs.read(pid, f"{folder}status")
        numbers = Counter({name: int(value) for name, value in _NUMBERS.findall(text)})
        if ticks := tail.split()[11 : 13 if thread else 15]:
            read = max(numbers["rchar"], numbers["read_bytes"])
            found[thread] = Counters(
                head.partition("(")[2],
                sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"),
                read + max(numbers["wchar"], numbers["write_bytes"]),
                numbers["wchar"],
                numbers["voluntary_ctxt_switches"],
            )
    return found


def _look(found: dict[int, Series]) -> None:
    for pid, series in found.items():
        stat = procfs.stat(pid)
        same = stat is not None and not stat.dead and stat.started == series.entry.stat.started
        series.states += stat.state.replace("Z", "S") if stat and same else "X"
    pids = [pid for pid, s in found.items() if s.entry.python and s.states[-1] != "X"]
    # Those with the fewest stacks first, should the time not do for all.
    pids.sort(key=lambda pid: max(map(len, found[pid].looks.values()), default=0))
    dumps = spy.read(pids, _LOOK_WAIT_S, _AT_ONCE, with_locals=True)
    # A variable may change as it is read, which spoils the whole dump.
    again = [pid for pid, dump in dumps.items() if dump.problem not in (None, spy.DENIED, spy.LATE)]
    for pid, dump in (dumps | spy.read(again, _LOOK_WAIT_S, _AT_ONCE)).items():
        series = found[pid]
        series.problem = dump.problem or series.problem
        for thread in dump.threads:
            series.looks.setdefault(thread.thread_id, []).append(_of_thread(thread, pid in again))
        if dump.threads and series.main is None:
            mains = (
                t for t in dump.threads if t.os_thread_id == pid or t.thread_name == "MainThread"
            )
            series.main = next(mains, dump.threads[-1]).thread_id  # The oldest comes last.


def _of_thread(thread: spy.Thread, without_values: bool) -> Look:
    frames = [f for f in thread.frames[::-1] if "/hangwatch/agent/" not in f.filename]
    locks = (
        local.repr.strip('"')
        for frame in frames
        if "/filelock/" in frame.filename
        for local in frame.locals or ()
        if local.name == "lock_filename" and local.repr and local.repr.startswith('"/')
    )
    return Look(
        thread.thread_name or str(thread.os_thread_id or thread.thread_id),
        thread.os_thread_id,
        [frame.row for frame in frames],
        () if without_values else tuple(map(_digest, frames)),
        thread.owns_gil,
        next((path for path in locks if not path.endswith("...")), None),
    )


def _digest(frame: spy.Frame) -> int:
    """Without what containers hold, since another thread may be filling them."""
    return hash(
        tuple(
            (local.addr, None if (local.repr or "[")[0] in "[{(" else local.repr)
            for local in frame.locals or ()
        )
    )
