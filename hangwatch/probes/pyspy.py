"""Reads the stacks of other processes with py-spy, which needs the permission to use ptrace."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from hangwatch.agent import discovery
from hangwatch.probes import procfs, records
from hangwatch.probes.mount_waits import runs_from_stalled
from hangwatch.probes.records import decode

AT_ONCE = 16
DENIED = "no right to ptrace"
LATE = "py-spy did not answer in time"
STALLED = "its code lies on a mount that does not answer"
NATIVE_WAIT_S = 10.0
_NATIVE_AT_ONCE = 4
_MAX_PAUSE_S = 5.0
# Looked up at import, because sysconfig fails if two threads are the first to use it at once.
_FOLDERS = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"))
# This script sets a timer and then becomes py-spy. The timer survives exec, and the kernel resumes
# a process whose tracer dies. So the pause ends in time, even if whoever started py-spy has been
# killed or stopped meanwhile.
_WITH_TIMER = """\
import os, signal, sys
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, ())
signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))
os.execv(sys.argv[2], sys.argv[2:])
"""


class PySpyVariable(Struct):
    """A local variable in py-spy's JSON output."""

    name: str
    addr: int
    repr: str | None = None


class PySpyFrame(Struct):
    """A Python or C frame in py-spy's JSON output."""

    name: str
    filename: str
    line: int
    module: str | None = None  # the library of a C frame
    locals: list[PySpyVariable] | None = None

    @property
    def row(self) -> records.FrameRow:
        """The frame in the form that an agent would have written."""
        if self.module is None:
            # py-spy may give qualified names, where the agent gives plain ones.
            return self.filename, self.line or None, self.name.rpartition(".")[2]
        # Angle brackets mark code that has no Python file, which never counts as the user's.
        name = os.path.basename(self.filename)
        # Name the library instead of a C++ header like `string`: `<string>` means `python -c`.
        if "." not in name:
            return f"<{os.path.basename(self.module)}>", None, self.name
        return f"<{name}>", self.line or None, self.name


class PySpyThread(Struct):
    """A thread in py-spy's JSON output."""

    thread_id: int
    frames: list[PySpyFrame]  # innermost first
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False


class PySpyDump(Struct):
    """The result of running py-spy on one process."""

    threads: list[PySpyThread] = []
    problem: str | None = None  # why there are no threads


def yama_scope() -> int:
    """Return who may use ptrace: 0 any owner, 1 only ancestors, 2 only root, 3 nobody."""
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except (OSError, ValueError):
        return 0


def remedy(problem: str) -> str:
    """Return advice on how to get the stacks that py-spy could not read because of `problem`."""
    if program() is None:
        return "Install py-spy beside hangwatch: pip install py-spy."
    if problem == LATE:
        return "The node is too busy for py-spy: try again."
    if problem == STALLED:
        return "py-spy would hang on that mount. Under hangwatch, stacks need no py-spy."
    if problem != DENIED:
        return "A newer py-spy may read this Python: pip install -U py-spy."
    if yama_scope() == 3:
        return "This kernel forbids ptrace to everyone. Under hangwatch, stacks need no ptrace."
    if os.geteuid() == 0:
        return "For stacks, start the container with --cap-add SYS_PTRACE, or attach from its host."
    sudo = 'For stacks, run it as root: sudo env "PATH=$PATH" hangwatch attach PID'
    yama = "; or as the job's user, after sysctl kernel.yama.ptrace_scope=0."
    return sudo + (yama if yama_scope() else "; or as the job's user.")


def program() -> str | None:
    """Return the path of py-spy, preferring the one installed beside hangwatch."""
    return shutil.which("py-spy", path=os.pathsep.join(_FOLDERS)) or shutil.which("py-spy")


def read(
    pids: Iterable[int], limit_s: float, at_once: int = AT_ONCE, with_locals: bool = False
) -> dict[int, PySpyDump]:
    """Read the Python stacks. This only reads memory, so the processes are not paused."""
    flags = ["--nonblocking", *(["--locals"] if with_locals else [])]
    return _dump_all(pids, at_once, limit_s, lambda pid, left_s: _dump([], pid, flags, left_s))


def read_native(pids: Iterable[int]) -> dict[int, PySpyDump]:
    """Read the stacks with their C frames, for which each process is briefly paused."""

    def dump(pid: int, left_s: float) -> PySpyDump:
        if not _can_pause(pid):
            return PySpyDump(problem="it cannot be paused")
        pause_s = min(left_s, _MAX_PAUSE_S)
        timer = [sys.executable, "-I", "-S", "-c", _WITH_TIMER, str(pause_s)]
        return _dump(timer, pid, ["--native"], pause_s)

    return _dump_all(pids, _NATIVE_AT_ONCE, NATIVE_WAIT_S, dump)


def _can_pause(pid: int) -> bool:
    """Return whether no thread is stopped or stuck in the kernel.

    py-spy would keep all other threads paused while it waited for such a one.
    """
    found = [procfs.stat(thread) for thread in procfs.thread_ids(pid)]
    return bool(found) and not any(s is not None and s.state in "TtD" for s in found)


def _dump_all(
    pids: Iterable[int], at_once: int, limit_s: float, dump: Callable[[int, float], PySpyDump]
) -> dict[int, PySpyDump]:
    """Run `dump` on the processes, `at_once` at a time, within `limit_s` in all."""
    deadline = time.monotonic() + limit_s

    def dump_in_time(pid: int) -> tuple[int, PySpyDump]:
        left_s = deadline - time.monotonic()
        return pid, dump(pid, left_s) if left_s > 0.01 else PySpyDump(problem=LATE)

    with ThreadPoolExecutor(at_once) as pool:
        return dict(pool.map(dump_in_time, pids))


def _dump(prefix: list[str], pid: int, flags: list[str], limit_s: float) -> PySpyDump:
    if (path := program()) is None:
        return PySpyDump(problem="py-spy is not installed")
    if runs_from_stalled(pid):  # py-spy looks at the folders of the files on a stack.
        return PySpyDump(problem=STALLED)
    try:
        child = subprocess.Popen(
            [*prefix, path, "dump", "--json", *flags, "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=discovery.helper_environment(),
            start_new_session=bool(prefix),  # Ctrl-Z must not stop it while its target is paused.
        )
    except OSError as error:
        return PySpyDump(problem=f"py-spy cannot be run: {error.strerror}")
    try:
        output, errors = child.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired:
        child.kill()  # Do not wait for it: it may be stuck in the kernel with its target.
        return PySpyDump(problem=LATE)
    if threads := decode(output, list[PySpyThread]):
        return PySpyDump(threads)
    message = errors.decode(errors="replace").strip()
    if "permission denied" in message.lower() or "not permitted" in message:
        return PySpyDump(problem=DENIED)
    first = message.partition("\n")[0].removeprefix("Error: ").rstrip(".")
    return PySpyDump(problem=f"py-spy says: {first}" if first else "py-spy found no thread")
