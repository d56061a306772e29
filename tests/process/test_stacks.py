"""Stacks from processes that cannot answer, and the names of what they await."""

import json
import subprocess
import sys

import pytest
from jobs import blamed, details, drop_ptrace_capability, summary

SOLO = "import os, re, signal, sys, threading, time, hangwatch\nhangwatch.step()\n"
BRISK = ["--timeout", "train=1s"]
HOLD_GIL = 're.match(r"(a+)+$", "a" * 99 + "!")'
# Not even its owner may ptrace a process that is not dumpable, nor its forks.
NO_PTRACE = "import ctypes\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"


def source_of(job, child=False):
    state = json.loads((job.folder / "out/snapshot-0001.json").read_text())["ranks"]["0"]
    return (state["children"][0] if child else state["process"]).get("source")


@pytest.fixture
def may_ptrace():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        try:
            open(f"/proc/{child.pid}/mem", "rb").close()
        except PermissionError:
            pytest.skip("this user may not ptrace")
        finally:
            child.kill()


def test_every_thread_is_in_the_report(job):
    job.write(
        SOLO,
        """\
        import queue
        def prefetch():
            raise OSError("no such shard")
        def log():
            time.sleep(999)
        threading.Thread(target=prefetch, name="prefetcher").start()
        threading.Thread(target=log, name="logger", daemon=True).start()
        queue.Queue().get()  # here
        """,
    )
    incident = job.start(options=BRISK).verdict()
    assert summary(incident) == ("all_stalled", "train", [(0, job.line())])
    assert "its thread prefetcher died of OSError: no such shard" in details(incident)
    assert [group["who"] for group in incident["stacks"]] == ["rank 0", "rank 0 thread logger"]
    assert source_of(job) == "agent"


def test_a_thread_that_keeps_a_finished_script_alive(job):
    job.write(
        SOLO, "def log():\n    time.sleep(999)  # here\nthreading.Thread(target=log).start()\n"
    )
    incident = job.start(options=["--timeout", "shutdown=1s"]).verdict()
    assert summary(incident) == ("all_stalled", "shutdown", [(0, job.line())])


@pytest.mark.parametrize(
    ("statement", "condition"),
    [(HOLD_GIL, "holding the GIL"), ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped")],
)
def test_py_spy_reads_a_rank_that_cannot_answer(job, may_ptrace, statement, condition):
    job.write(SOLO, f"import ctypes; time.sleep(0.5)\n{statement}  # here\n")
    incident = job.start(options=["--timeout", "train=2s"]).verdict()
    assert (blamed(incident), source_of(job)) == ([(0, job.line())], "py-spy")
    assert condition in details(incident)


def test_without_ptrace_a_rank_that_holds_the_gil_still_has_a_stack(job):
    job.write(SOLO, NO_PTRACE, f"def größe():\n    {HOLD_GIL}  # here\ngröße()\n")
    incident = job.start(options=BRISK, preexec_fn=drop_ptrace_capability).verdict()
    assert (blamed(incident), source_of(job)) == ([(0, job.line())], "faulthandler")
    assert incident["suspects"][0]["function"] == "größe"


def test_without_ptrace_a_stopped_rank_has_its_last_place(job):
    job.write(
        SOLO,
        NO_PTRACE,
        "threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGSTOP)).start()\n",
        "time.sleep(999)  # here\n",
    )
    incident = job.start(preexec_fn=drop_ptrace_capability).verdict()
    assert (blamed(incident), source_of(job)) == ([(0, job.line())], None)
    assert incident["suspects"][0]["verb"] == "was last seen at"
    assert "py-spy could not read it" in incident["unknown"][0]


@pytest.mark.parametrize(
    ("statement", "source"),
    [
        ("time.sleep(999)", "agent"),
        (HOLD_GIL, "faulthandler"),
        ("threading.Timer(2.5, os.kill, (os.getpid(), 19)).start(); time.sleep(999)", None),
    ],
)
def test_without_ptrace_workers_have_places_too(job, statement, source):
    job.write(
        SOLO,
        NO_PTRACE,
        f"""\
        import multiprocessing
        def convert():
            {statement}  # worker
        worker = multiprocessing.get_context("fork").Process(target=convert)
        worker.start()
        worker.join()  # here
        """,
    )
    options = ["--timeout", "train=5s" if source is None else "train=1s"]
    incident = job.start(options=options, preexec_fn=drop_ptrace_capability).verdict()
    assert blamed(incident) == [(0, job.line()), (0, job.line("worker"))]
    assert source_of(job, child=True) == source


def test_a_child_that_inherits_rank_is_no_rank(job):
    job.env |= {"RANK": "0", "WORLD_SIZE": "1"}
    job.write("import time\ntime.sleep(999)\n", name="tool.py")
    job.write(SOLO, 'import subprocess\nsubprocess.run([sys.executable, "tool.py"])  # here\n')
    incident = job.start(options=["--timeout", "2s"]).verdict()
    assert blamed(incident) == [(0, job.line()), (0, 2)]
    assert incident["suspects"][1]["file"].endswith("tool.py")


HOLDER = """\
import fcntl, subprocess
code = "import fcntl, time; fcntl.flock(f := open('a.lock', 'w'), 2); print(); time.sleep(999)"
holder = subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE)
holder.stdout.readline()
print(holder.pid, flush=True)
"""
SERVER = """\
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
"""
AWAITS = {
    "flock": (
        HOLDER + "fcntl.flock(open('a.lock'), 2)",
        "{dir}/a.lock, held by a child of rank 0 (pid {out})",
    ),
    "filelock": (
        HOLDER + "import filelock; filelock.FileLock('a.lock').acquire()",
        "{dir}/a.lock, held by a child of rank 0 (pid {out})",
    ),
    "build": (
        "from torch.utils.cpp_extension import load_inline\nopen('lock', 'w').close()\n"
        "hangwatch.step(); load_inline('op', '', build_directory='.')",
        "the stale lock file {dir}/lock",
    ),
    "stdin": ("input()", "standard input"),
    "pipe": ("os.read(os.pipe()[0], 1)", "data from a pipe (no other process has it open)"),
    "full pipe": ("os.write(os.pipe()[1], bytes(2**20))", "room in a pipe, which is full"),
    "fifo": ("os.mkfifo('queue'); open('queue')", "the pipe {dir}/queue to be opened"),
    "socket": (
        SERVER + "socket.create_connection(server.getsockname()).recv(1)",
        "data from 127.0.0.1:{out}",
    ),
    "socket with a timeout": (
        SERVER + "socket.create_connection(server.getsockname(), 999).recv(1)",
        "data from 127.0.0.1:{out}",
    ),
    "accept": (SERVER + "server.accept()", "a connection on 127.0.0.1:{out}"),
}


@pytest.mark.parametrize("kind", AWAITS)
def test_what_a_rank_awaits_is_named(job, kind):
    source, expected = AWAITS[kind]
    *setup, last = source.splitlines()
    job.write(
        "import os, sys, hangwatch\n",
        *(f"{line}\n" for line in setup),
        f"with hangwatch.phase('data', timeout=2):\n    {last}  # here\n",
    )
    incident = job.start(options=[]).verdict()
    assert summary(incident) == ("all_stalled", "data", [(0, job.line())])
    assert expected.format(dir=job.folder, out=job.stdout.strip()) in details(incident)


def test_the_package_of_the_entry_script_is_user_code_even_in_site_packages(job):
    job.write("import time\ndef wait():\n    time.sleep(999)\n", name="site-packages/other.py")
    job.write("", name="site-packages/app/__init__.py")
    job.write("import other\n\ndef load():\n    other.wait()\n", name="site-packages/app/data.py")
    job.write("from app import data\ndata.load()\n", name="site-packages/app/__main__.py")
    job.env["PYTHONPATH"] = str(job.folder / "site-packages")
    incident = job.start(["python", "-m", "app"], ["--timeout", "2s"]).verdict()
    assert summary(incident) == ("all_stalled", "startup", [(0, 4)])
    assert "app/data.py:4" in incident["headline"] and "in wait (other.py:3)" in details(incident)


def test_the_users_text_cannot_steer_the_terminal(job):
    job.write(SOLO, "time.sleep(999)  # \x1b[2J 训练\n", name="a\x1b[31m.py")
    job.start(["python", "a\x1b[31m.py"], BRISK).verdict()
    assert "\x1b" not in job.stderr + (job.folder / "out/incident-0001.txt").read_text()
    assert "a\\x1b[31m.py:3" in job.stderr and "\\x1b[2J 训练" in job.stderr
