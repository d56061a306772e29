"""Takes the stacks of many processes at once, each by the gentlest means that works.

1. The agent's thread. It needs the GIL.
2. py-spy, without pausing the process. It needs the right to ptrace.
3. faulthandler, through a signal. It needs a process that is not stopped.
"""

import contextlib
import ctypes
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from hangwatch.agent import layout, syscalls
from hangwatch.agent.places import AGENT_DIR
from hangwatch.probes import procfs, pyspy, records
from hangwatch.probes.records import read_file
from hangwatch.runtime.rundir import discard

# Together they stay under the 2 s by which a silent rank may delay a verdict.
AGENT_WAIT_S = 0.35
SPY_WAIT_S = 0.7
DUMP_WAIT_S = 0.3
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250, "s390x": 241}
_DUMP_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_DUMP_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


@dataclass
class CapturedStacks:
    source: Literal["agent", "py-spy", "faulthandler"]
    answer: records.StacksRecord
    native: bool = False  # its stacks have their C frames


def take(
    run_dir: Path, cards: dict[int, records.EndpointRecord], stopped: set[int], native: bool = False
) -> dict[int, CapturedStacks]:
    """`cards` has the processes that hold an agent. One that yields no stack is left out.

    `native` pauses each process for its C frames, and may take 10 s more. Where they cannot be
    had, the Python stack stands.
    """
    taken = _in_python(run_dir, cards, stopped)
    if native:
        for pid, dump in pyspy.read_native(pid for pid in cards if pid not in stopped).items():
            if dump.threads:
                taken[pid] = _with_c_frames(taken.get(pid), _from_spy(pid, cards[pid], dump))
    return taken


def _with_c_frames(usual: CapturedStacks | None, spied: CapturedStacks) -> CapturedStacks:
    """Keeps what only an agent can tell, such as the lock that a thread awaits."""
    if usual is None:
        return CapturedStacks(spied.source, spied.answer, native=True)
    known = list(usual.answer.threads)
    threads = []
    for thread in spied.answer.threads:
        alike = (t for t in known if t.main == thread.main and (t.main or t.name == thread.name))
        if (twin := next(alike, None)) is not None:
            known.remove(twin)
        threads.append(thread if twin is None else replace(twin, stack=thread.stack))
    return CapturedStacks(usual.source, replace(usual.answer, threads=threads), native=True)


def _in_python(
    run_dir: Path, cards: dict[int, records.EndpointRecord], stopped: set[int]
) -> dict[int, CapturedStacks]:
    taken = _from_agents(run_dir, {pid: c for pid, c in cards.items() if pid not in stopped})
    prompt = set(taken)
    taken |= _from_spies({pid: card for pid, card in cards.items() if pid not in taken})
    # On a busy node an agent may only have been slow, and its answer tells more.
    late = {pid: _agents_answer(run_dir, pid) for pid in cards.keys() - stopped - prompt}
    taken |= {pid: answer for pid, answer in late.items() if answer is not None}
    rest = {pid: card for pid, card in cards.items() if pid not in taken and pid not in stopped}
    return taken | _from_dumps(run_dir, rest)


def _signal_thread(pid: int, thread_id: int, number: int) -> bool:
    call = _TGKILL.get(os.uname().machine)
    return call is not None and ctypes.CDLL(None).syscall(call, pid, thread_id, number) == 0


def _gather(
    pids: Iterable[int], fetch: Callable[[int], CapturedStacks | None], limit_s: float
) -> dict[int, CapturedStacks]:
    pending, taken = set(pids), {}
    deadline = time.monotonic() + limit_s
    while pending and time.monotonic() < deadline:
        time.sleep(0.01)
        for pid in list(pending):
            if (found := fetch(pid)) is not None:
                taken[pid] = found
                pending.remove(pid)
    return taken


def _from_agents(
    run_dir: Path, cards: dict[int, records.EndpointRecord]
) -> dict[int, CapturedStacks]:
    asked = []
    for pid, card in cards.items():
        discard(run_dir / f"{pid}.answer")
        # The thread blocks this signal to wait for it, so it can do no harm.
        if _is_current(run_dir, pid, card) and card.thread_id is not None:
            asked += [pid] if _signal_thread(pid, card.thread_id, layout.ASK_SIGNAL) else []

    return _gather(asked, lambda pid: _agents_answer(run_dir, pid), AGENT_WAIT_S)


def _agents_answer(run_dir: Path, pid: int) -> CapturedStacks | None:
    answer = read_file(run_dir / f"{pid}.answer", records.StacksRecord)
    return CapturedStacks("agent", answer) if answer else None


def _is_current(run_dir: Path, pid: int, card: records.EndpointRecord) -> bool:
    """Whether the process still has the handler and the file that its card tells of.

    It may have run exec, or closed every descriptor. The signal would then kill it, or send the
    dump into one of the job's files.
    """
    if not procfs.has_signal(pid, "SigCgt", layout.DUMP_SIGNAL):
        return False
    try:
        return os.readlink(f"/proc/{pid}/fd/{card.dump_fd}") == f"{run_dir}/{pid}.dump"
    except OSError as error:
        return isinstance(error, PermissionError)


def _from_spies(cards: dict[int, records.EndpointRecord]) -> dict[int, CapturedStacks]:
    dumps = pyspy.read(list(cards)[: pyspy.AT_ONCE], SPY_WAIT_S)
    return {pid: _from_spy(pid, cards[pid], dump) for pid, dump in dumps.items() if dump.threads}


def _from_spy(pid: int, card: records.EndpointRecord, dump: pyspy.PySpyDump) -> CapturedStacks:
    threads = [
        _thread(
            pid,
            thread.thread_name or str(thread.thread_id),
            [frame.row for frame in thread.frames],
            main=thread.thread_id == card.main_thread,
        )
        for thread in dump.threads
        if thread.thread_id != card.agent_thread
    ]
    return CapturedStacks("py-spy", records.StacksRecord(threads))


def _thread(
    pid: int, name: str, innermost_first: list[records.FrameRow], main: bool
) -> records.ThreadRecord:
    stack = [row for row in innermost_first[::-1] if not row[0].startswith(AGENT_DIR)]
    syscall = (
        msgspec.convert(syscalls.describe(pid, pid), records.SyscallRecord | None) if main else None
    )
    return records.ThreadRecord("MainThread" if main else name, stack, main, syscall=syscall)


def _from_dumps(
    run_dir: Path, cards: dict[int, records.EndpointRecord]
) -> dict[int, CapturedStacks]:
    sizes = {}
    for pid, card in cards.items():
        with contextlib.suppress(OSError):
            if _is_current(run_dir, pid, card):
                os.truncate(run_dir / f"{pid}.dump", 0)
                # To the agent's thread where there is one: no call of the job's is interrupted.
                if _signal_thread(pid, card.thread_id or pid, layout.DUMP_SIGNAL):
                    sizes[pid] = 0

    def fetch(pid: int) -> CapturedStacks | None:
        text = read_dump(run_dir, pid)
        if not text or len(text) != sizes[pid]:
            sizes[pid] = len(text)  # It may still be growing.
            return None
        threads = [
            _thread(pid, str(ident), rows, main=ident == cards[pid].main_thread)
            for ident, _, rows in parse_dump(text)
            if ident != cards[pid].agent_thread
        ]
        return CapturedStacks("faulthandler", records.StacksRecord(threads))

    return _gather(sizes, fetch, DUMP_WAIT_S)


def read_dump(run_dir: Path, pid: int) -> str:
    try:
        return (run_dir / f"{pid}.dump").read_text(errors="replace")
    except OSError:
        return ""


def parse_dump(text: str) -> list[tuple[int, bool, list[records.FrameRow]]]:
    """Each thread of a faulthandler dump: its id, whether it was the current one, its frames."""
    threads: list[tuple[int, bool, list[records.FrameRow]]] = []
    for line in text.splitlines():
        line = _DUMP_ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), line)
        if head := _DUMP_THREAD.match(line):
            threads.append((int(head[2], 16), head[1] != "Thread", []))
        elif (frame := _DUMP_FRAME.fullmatch(line)) and threads:
            threads[-1][2].append(
                (frame[1], int(frame[2]) if frame[2].isdigit() else None, frame[3])
            )
    return threads
