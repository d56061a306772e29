"""C frames, for which py-spy pauses a process."""

import json
import os
import signal
import subprocess
import sys

from jobs import needs, until

from hangwatch.agent.places import CodeMap
from hangwatch.probes import procfs, pyspy, records, stacks

SLEEPER = """\
import threading, time
print(threading.get_ident(), flush=True)
time.sleep(999)  # here
"""
# Holds its target as py-spy does, and never lets go.
STUCK_SPY = """\
import ctypes, sys, time
for request in (0x4206, 0x4207):  # PTRACE_SEIZE, PTRACE_INTERRUPT
    assert ctypes.CDLL(None).ptrace(request, int(sys.argv[-1]), None, None) == 0
time.sleep(999)
"""


def sleeper(job):
    needs(root=True)
    job.write(SLEEPER).launch([sys.executable, "train.py"]).printed("\n")
    until(lambda: "nanosleep" in procfs.read(job.process.pid, "wchan"), "its sleep")
    return job.process.pid


def test_c_frames_are_never_the_users_and_a_stopped_process_keeps_its_python_stack(job):
    pid = sleeper(job)
    cards = {pid: records.EndpointRecord(None, int(job.stdout), None, 99, 0, [])}

    def take(native):
        found = stacks.capture(job.folder, cards, set(), native=True).get(pid)
        return found if found and found.native == native else None

    [thread] = until(lambda: take(native=True)).record.threads
    code = CodeMap(["<string>"], [])
    assert [row[1] for row in thread.stack if code.is_user(row[0])] == [job.line()]
    assert thread.main and "sleep" in thread.stack[-1][2] and thread.stack[-1][0].startswith("<")
    assert not procfs.stat(pid).stopped

    os.kill(pid, signal.SIGSTOP)
    until(lambda: procfs.stat(pid).stopped)
    [thread] = until(lambda: take(native=False)).record.threads
    assert [row[1] for row in thread.stack] == [job.line()]
    assert pyspy.read_native([pid])[pid].problem == "it cannot be paused"
    assert procfs.stat(pid).state == "T"


def test_a_pause_ends_though_py_spy_is_stuck_and_its_caller_is_killed(job):
    pid = sleeper(job)
    job.write(f"#!{sys.executable}\n", STUCK_SPY, name="py-spy")
    (job.folder / "py-spy").chmod(0o700)
    code = (
        "from hangwatch.probes import pyspy\n"
        f"pyspy.program = lambda: {json.dumps(str(job.folder / 'py-spy'))}\n"
        f"while True: pyspy.read_native([{pid}])"
    )
    with subprocess.Popen([sys.executable, "-c", code], env=job.env) as caller:
        try:
            until(lambda: procfs.stat(pid).state == "t", "the pause")
        finally:
            caller.kill()
    until(lambda: procfs.stat(pid).state == "S", "the end of the pause")
