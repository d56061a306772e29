"""Transfers on sockets and a child's output are activity, but only if the rank waits for them."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from jobs import until

from hangwatch.node.activity import Activity
from hangwatch.node.traffic import TrafficMeter
from hangwatch.node.transfers import TransferWatch
from hangwatch.probes import records

TOOLS = """\
import os, socket, subprocess, sys, threading, time
TICKER = "while :; do echo part; sleep 0.1; done"
def background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
def connect(reply=b""):
    listener = socket.create_server(("127.0.0.1", 0))
    def serve():
        peer = listener.accept()[0]
        while peer.recv(2**20):
            peer.sendall(reply)
    background(serve)
    return socket.create_connection(listener.getsockname())
def send(size, reply=b"", rounds=10**6):
    link = connect(reply)
    for _ in range(rounds):
        link.sendall(bytes(size))
        reply and link.recv(len(reply))
        time.sleep(0.1)
def ready():
    print("ready", flush=True)
    sys.stdin.readline()
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
"""
UPLOADER = [sys.executable, "-c", TOOLS + "send(2**16)"]
PINGER = [
    *(sys.executable, "-c"),
    TOOLS + "link = connect()\nwhile os.write(link.fileno(), b'ping'): time.sleep(0.3)",
]
WAKER = [
    *(sys.executable, "-c"),
    TOOLS + "loop = os.eventfd(0)\nwhile True: os.eventfd_write(loop, 1); time.sleep(0.3)",
]
WORK = {
    "an upload": "send(2**16)",
    "an upload by a thread": "background(send, 2**16).join()",
    "an upload by a child": f"subprocess.run({UPLOADER})",
    "output to a file": "os.system(TICKER)",
    "lines as long as an event loop's wake-up": "os.system(TICKER.replace('part', 'shard 1'))",
    "output to a terminal": "subprocess.run(TICKER, shell=True, stdout=os.openpty()[1])",
    "output that is read": "[*subprocess.Popen(TICKER, shell=True, stdout=-1).stdout]",
    "a child that is polled": "child = subprocess.Popen(TICKER, shell=True)\n"
    "while child.poll() is None: time.sleep(0.2)",
    "a child that a thread waits for": "background(os.system, TICKER).join()",
}
# These run before the stall begins.
NOISE = """\
background(send, 20)
background(send, 100, bytes(4000))
subprocess.Popen(TICKER, shell=True, stdout=open("monitor", "w"))
time.sleep(1)
"""
HANGS = {
    "a sleep beside an upload": "background(send, 2**16)\ntime.sleep(999)",
    "polling": "while True: time.sleep(0.05)",
    "a lock": "subprocess.Popen(TICKER, shell=True)\nthreading.Event().wait()",
    "a child that only sends keep-alives": f"subprocess.run({PINGER})",
    "a child that only wakes its event loop": f"subprocess.run({WAKER})",
}


@contextlib.contextmanager
def stalled(folder, code, before=""):
    """Start a process, and yield a function that tells whether it is active in `code`."""
    argv = [sys.executable, "-c", f"{TOOLS}{before}ready()\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=folder, start_new_session=True, **pipes) as rank:
        try:
            rank.stdout.readline()
            meter = TrafficMeter(folder, rank.pid, TransferWatch(), time.monotonic())
            rank.stdin.close()
            known = (SimpleNamespace(asked=None), records.SampleRecord(), frozenset())
            yield lambda: meter.add_to(Activity(), time.monotonic(), *known).busy
        finally:
            os.killpg(rank.pid, signal.SIGKILL)


@pytest.mark.parametrize("work", WORK)
def test_work_that_moves_is_activity(tmp_path, work):
    with stalled(tmp_path, WORK[work]) as is_active:
        until(is_active, "activity", pause_s=0.3)


@pytest.mark.parametrize("hang", HANGS)
def test_what_goes_on_beside_a_hang_is_not(tmp_path, hang):
    with stalled(tmp_path, HANGS[hang], before=NOISE) as is_active:

        def stays_idle():
            return not any(time.sleep(0.45) or is_active() for _ in range(5))

        until(stays_idle, "five readings in a row without activity", limit_s=60)


def test_a_job_may_upload_and_wait_for_a_tool_for_longer_than_its_timeout(job):
    job.write(
        TOOLS,
        """\
        import hangwatch
        hangwatch.step()
        send(2**16, rounds=65)
        hangwatch.step()
        os.system("for part in $(seq 26); do echo $part; sleep 0.25; done")
        """,
    ).start(options=["--timeout=4s", "--timeout=startup=2m", "--on-hang=kill"]).assert_healthy()
