"""Captures the stacks of many processes at once, each by the least intrusive means that works.

1. The agent's thread, which needs the GIL.
2. py-spy, without pausing the process, which needs the permission to use ptrace.
3. faulthandler, through a signal, which needs a process that is not stopped.
"""

import contextlib
import ctypes
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Set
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

log = logging.getLogger(__name__)

# These add up to less than the 2 s that a verdict waits for a rank that does not answer.
AGENT_WAIT_S = 0.35
PYSPY_WAIT_S = 0.7
DUMP_WAIT_S = 0.3
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250, "s390x": 241}
_DUMP_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_DUMP_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")

_Endpoints = dict[int, records.EndpointRecord]  # by pid


@dataclass
class CapturedStacks:
    """The threads of one process, and the means by which they were read."""

    source: Literal["agent", "py-spy", "faulthandler"]
    record: records.StacksRecord
    native: bool = False  # The stacks include C frames.


def capture(
    run_dir: Path, endpoints: _Endpoints, stopped: set[int], native: bool = False
) -> dict[int, CapturedStacks]:
    """Return the stacks of the processes in `endpoints`, leaving out any that yields none.

    With `native`, each process is also paused for its C frames, which may take 10 s more. If that
    fails, its Python stacks are returned.
    """
    captured = _python_stacks(run_dir, endpoints, stopped)
    if native:
        for pid, dump in pyspy.read_native(pid for pid in endpoints if pid not in stopped).items():
            if not dump.threads:
                log.info("pid %d: no C frames: %s", pid, dump.problem)
            else:
                captured[pid] = _with_c_frames(
                    captured.get(pid), _convert_pyspy(pid, endpoints[pid], dump)
                )
    for pid in endpoints:
        if found := captured.get(pid):
            log.info("pid %d: stacks from %s; C frames: %s", pid, found.source, found.native)
        else:
            log.info("pid %d: no stacks by any means; stopped: %s", pid, pid in stopped)
    return captured


def _with_c_frames(
    python_stacks: CapturedStacks | None, native_stacks: CapturedStacks
) -> CapturedStacks:
    """Swap in the native stacks, and keep what only an agent knows, such as an awaited lock."""
    if python_stacks is None:
        return CapturedStacks(native_stacks.source, native_stacks.record, native=True)
    known = list(python_stacks.record.threads)
    threads = []
    for thread in native_stacks.record.threads:
        same = (t for t in known if t.main == thread.main and (t.main or t.name == thread.name))
        if (match := next(same, None)) is not None:
            known.remove(match)
        threads.append(thread if match is None else replace(match, stack=thread.stack))
    return CapturedStacks(
        python_stacks.source, replace(python_stacks.record, threads=threads), native=True
    )


def _python_stacks(
    run_dir: Path, endpoints: _Endpoints, stopped: set[int]
) -> dict[int, CapturedStacks]:
    """Try the three means in order, each on the processes that the earlier ones missed."""

    def all_but(pids: Set[int]) -> _Endpoints:
        return {pid: endpoint for pid, endpoint in endpoints.items() if pid not in pids}

    captured = _from_agents(run_dir, all_but(stopped))
    answered = set(captured)
    captured |= _from_pyspy(all_but(answered))
    # On a busy node an agent may just have been slow, and its answer is the most detailed.
    late = {pid: _read_answer(run_dir, pid) for pid in endpoints.keys() - stopped - answered}
    captured |= {pid: answer for pid, answer in late.items() if answer is not None}
    return captured | _from_faulthandler(run_dir, all_but(captured.keys() | stopped))


def _signal_thread(pid: int, thread_id: int, number: int) -> bool:
    """Send a signal to one thread of another process, which Python has no function for."""
    call = _TGKILL.get(os.uname().machine)
    return call is not None and ctypes.CDLL(None).syscall(call, pid, thread_id, number) == 0


def _wait_for(
    pids: Iterable[int], fetch: Callable[[int], CapturedStacks | None], limit_s: float
) -> dict[int, CapturedStacks]:
    """Poll `fetch` for each process until all have answered, for at most `limit_s`."""
    pending, captured = set(pids), {}
    deadline = time.monotonic() + limit_s
    while pending and time.monotonic() < deadline:
        time.sleep(0.01)
        for pid in list(pending):
            if (found := fetch(pid)) is not None:
                captured[pid] = found
                pending.remove(pid)
    return captured


def _from_agents(run_dir: Path, endpoints: _Endpoints) -> dict[int, CapturedStacks]:
    asked = []
    for pid, endpoint in endpoints.items():
        discard(run_dir / f"{pid}.answer")
        # The agent's thread blocks this signal in order to wait for it, so it is harmless.
        if _is_safe_to_signal(run_dir, pid, endpoint) and endpoint.thread_id is not None:
            asked += [pid] if _signal_thread(pid, endpoint.thread_id, layout.ASK_SIGNAL) else []

    return _wait_for(asked, lambda pid: _read_answer(run_dir, pid), AGENT_WAIT_S)


def _read_answer(run_dir: Path, pid: int) -> CapturedStacks | None:
    answer = read_file(run_dir / f"{pid}.answer", records.StacksRecord)
    return CapturedStacks("agent", answer) if answer else None


def _is_safe_to_signal(run_dir: Path, pid: int, endpoint: records.EndpointRecord) -> bool:
    """Return whether the process still has the signal handler and the file of its endpoint.

    It may have run exec, or closed every descriptor. The signal would then kill it, or send the
    dump into one of the job's files.
    """
    if not procfs.has_signal(pid, "SigCgt", layout.DUMP_SIGNAL):
        return False
    try:
        return os.readlink(f"/proc/{pid}/fd/{endpoint.dump_fd}") == f"{run_dir}/{pid}.dump"
    except OSError as error:
        return isinstance(error, PermissionError)


def _from_pyspy(endpoints: _Endpoints) -> dict[int, CapturedStacks]:
    dumps = pyspy.read(list(endpoints)[: pyspy.AT_ONCE], PYSPY_WAIT_S)
    for pid, dump in dumps.items():
        if not dump.threads:
            log.info("pid %d: no stacks from py-spy: %s", pid, dump.problem)
    return {
        pid: _convert_pyspy(pid, endpoints[pid], dump)
        for pid, dump in dumps.items()
        if dump.threads
    }


def _convert_pyspy(
    pid: int, endpoint: records.EndpointRecord, dump: pyspy.PySpyDump
) -> CapturedStacks:
    threads = [
        _thread(
            pid,
            thread.thread_name or str(thread.thread_id),
            [frame.row for frame in thread.frames],
            main=thread.thread_id == endpoint.main_thread,
        )
        for thread in dump.threads
        if thread.thread_id != endpoint.agent_thread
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


def _from_faulthandler(run_dir: Path, endpoints: _Endpoints) -> dict[int, CapturedStacks]:
    sizes = {}
    for pid, endpoint in endpoints.items():
        with contextlib.suppress(OSError):
            if _is_safe_to_signal(run_dir, pid, endpoint):
                os.truncate(run_dir / f"{pid}.dump", 0)
                # Signal the agent's thread if there is one, so as to interrupt no call of the job.
                if _signal_thread(pid, endpoint.thread_id or pid, layout.DUMP_SIGNAL):
                    sizes[pid] = 0

    def fetch(pid: int) -> CapturedStacks | None:
        text = read_dump(run_dir, pid)
        if not text or len(text) != sizes[pid]:
            sizes[pid] = len(text)  # The dump may still be growing.
            return None
        threads = [
            _thread(pid, str(ident), rows, main=ident == endpoints[pid].main_thread)
            for ident, _, rows in parse_dump(text)
            if ident != endpoints[pid].agent_thread
        ]
        return CapturedStacks("faulthandler", records.StacksRecord(threads))

    return _wait_for(sizes, fetch, DUMP_WAIT_S)


def read_dump(run_dir: Path, pid: int) -> str:
    """Return what faulthandler has written for the process, or "" if that cannot be read."""
    try:
        return (run_dir / f"{pid}.dump").read_text(errors="replace")
    except OSError:
        return ""


def parse_dump(text: str) -> list[tuple[int, bool, list[records.FrameRow]]]:
    """Return each thread of a faulthandler dump: its id, whether it was running, its frames."""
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
