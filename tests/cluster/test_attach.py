"""`hangwatch attach`, on real jobs that run without hangwatch."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import WAIT_LIMIT_S, blamed, details, needs, torchrun, until

from hangwatch.cli.unwatched import examine
from hangwatch.model.saved import read_snapshot
from hangwatch.probes import procfs, pyspy
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.attach import ranks, snapshots

# Importing torch is most of a small job's cost, so most of these ranks only stand in its frames.
C10D = """\
import threading
def _never():
    lock = threading.Lock()
    lock.acquire()
    return lock.acquire
def barrier(): _never()()
def all_reduce(): _never()()
def recv(): _never()()
def init_process_group(): _never()()
"""
LAUNCHER = """\
import os, subprocess, sys
count, size = sys.argv[1:]
env = dict(os.environ, WORLD_SIZE=size, LOCAL_WORLD_SIZE=count, MASTER_PORT=str(os.getpid()))
ranks = [
    subprocess.Popen([sys.executable, "train.py"], env=dict(env, RANK=n, LOCAL_RANK=n))
    for n in map(str, range(int(count)))
]
for rank in ranks[::-1]:
    rank.wait()
"""
RANK = """\
import ctypes, fcntl, multiprocessing, os, re, subprocess, sys, threading, time
from torch.distributed import distributed_c10d as dist
rank = int(os.environ.get("RANK", 0))
def ready():
    os.write(1, b"ready\\n")
def name_a_thread(name):
    def run():
        ctypes.CDLL(None).prctl(15, name)
        named.set()
        time.sleep(9999)
    named = threading.Event()
    threading.Thread(target=run, daemon=True).start()
    named.wait()
"""
HOLD_GIL = 'PATTERN.match("a" * 99 + "!")'
PATTERN = 'PATTERN = re.compile(r"(a+)+$")\n'
NOBODY = 65534


@pytest.fixture(autouse=True)
def may_ptrace():
    needs(root=True)


def start(job, *source, count=3, size=None, readies=None, prefix=(), **popen):
    job.write(C10D, name="site-packages/torch/distributed/distributed_c10d.py")
    job.write("", name="site-packages/torch/__init__.py")
    job.write(LAUNCHER, name="torchrun").write(RANK, *source)
    job.env["PYTHONPATH"] = str(job.folder / "site-packages")
    job.launch([*prefix, sys.executable, "torchrun", str(count), str(size or count)], **popen)
    job.until(lambda: job.stdout.count("ready") >= (readies or count), "the ranks")
    return job.process.pid


def settle(job, busy=0):
    """Until the processes have come from their `ready()` to where they stay."""

    def settled():
        stats = [procfs.stat(pid) for pid in job.processes()]
        return sum(s is not None and s.state in "RD" for s in stats) <= busy

    for _ in range(3):
        until(settled, "the job to stand")


def attach(pid, duration_s, as_json=False):
    return examine(snapshots.read(pid, duration_s, if_watched=lambda: None), None, as_json)


def hang(pid):
    """A rank that was starved just after its `ready()` does move, so this may look again."""
    return until(lambda: whole(attach(pid, 1, as_json=True)), "a verdict")


def whole(printed):
    """The incident, unless py-spy was starved."""
    return None if pyspy.LATE in printed else json.loads(printed)


def no_hang(pid, headline):
    """A rank that is starved throughout one look does stand still."""
    return until(lambda: headline in (text := attach(pid, 1.5)) and text)


def run(job, *args, **options):
    return subprocess.run(
        ["hangwatch", *map(str, args)],
        cwd=job.folder,
        env=job.env,
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT_S,
        **options,
    )


def pid_of(job, rank):
    return ranks.find(job.process.pid).ranks[rank].pid


def test_a_stuck_loader_worker_under_real_torchrun_from_any_pid(job):
    job.write("""\
        import os, threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        lock = threading.Lock()
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 1
            def __getitem__(self, index):
                os.write(1, b"ready %d\\n" % os.getpid())
                with lock:  # worker
                    return 0
        if dist.get_rank() == 1:
            lock.acquire()
            list(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork"))  # here
        os.write(1, b"waits\\n")
        dist.barrier()
        """)  # noqa: E501
    job.launch(["bash", "-c", '"$@"; true', "bash", *torchrun(2)]).printed("ready")
    job.printed("waits")
    worker = int(job.stdout.partition("ready ")[2].split()[0])
    found = [ranks.find(pid) for pid in (worker, *job.processes())]
    assert len({tuple(entry.pid for entry in one.ranks.values()) for one in found}) == 1
    assert [*found[0].ranks] == [0, 1] and found[0].ranks[1].pid == procfs.stat(worker).parent

    settle(job)
    incident = hang(worker)
    assert blamed(incident) == [(1, job.line()), (1, job.line("worker"))]
    assert (incident["kind"], incident["waiting"]) == ("lagging_rank", [0])
    assert "rank 0 waits for it in barrier" in incident["headline"] and not incident["proven"]


def test_the_ranks_of_mp_spawn_have_no_variables(job):
    job.write("""\
        import os, time, torch.multiprocessing as mp, torch.distributed as dist
        def main(rank):
            os.write(1, b"ready\\n")
            if rank == 1:
                time.sleep(9999)  # here
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0, world_size=2)
        mp.start_processes(main, nprocs=2, start_method="fork")
        """)  # noqa: E501
    job.launch([sys.executable, "train.py"]).until(lambda: job.stdout.count("ready") == 2)
    settle(job)
    incident = hang(pid_of(job, 0))
    assert (incident["kind"], blamed(incident)) == ("missing_rank", [(1, job.line())])


def test_the_command_names_a_rank_that_holds_the_gil_and_changes_nothing(job):
    pid = start(
        job,
        PATTERN,
        "import signal\n",
        "for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:\n"
        "    signal.signal(number, lambda *_: os._exit(1))\n",
        f"ready()\nif rank == 2:\n    {HOLD_GIL}  # \x1b[2J 训练 # here\ndist.all_reduce()\n",
    )
    settle(job, busy=1)
    waiter = pid_of(job, 0)
    until(lambda: "futex" in procfs.read(waiter, "wchan"))
    before = procfs.read(waiter, "status").partition("voluntary")[2], set(job.folder.rglob("*"))

    def look():
        done = run(job, "attach", "--duration=1", pid)
        return "HANG" in done.stdout and pyspy.LATE not in done.stdout and done

    done = until(look)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"rank 2 is stuck at train.py:{job.line()}, holding the GIL; ranks 0-1" in done.stdout
    assert "Not proven" in done.stdout and "sequence numbers" in done.stdout
    assert "\x1b" not in done.stdout and "\\x1b[2J 训练" in done.stdout
    # A signal or a pause would have woken it.
    after = procfs.read(waiter, "status").partition("voluntary")[2], set(job.folder.rglob("*"))
    assert after == before

    def saved():
        done = run(job, "--out=out", "attach", "--json", "--duration=1", pid)
        return pyspy.LATE not in done.stdout and json.loads(done.stdout)

    printed = until(saved)
    assert job.incidents()[-1] == printed and blamed(printed) == [(2, job.line())]
    snapshot = read_snapshot(max(job.folder.glob("out/snapshot-*.json")).read_bytes())
    assert json.loads(examine(snapshot, None, as_json=True)) == printed


HANGS = {
    "polls": (
        "tries = 0\n    while not os.path.exists('never'):\n        tries += 1\n"
        "        time.sleep(0.2)  # here",
        "only waits or tries again",
    ),
    "retries": (
        "def fetch(tries=0):\n        while True:\n            try:\n"
        "                return open('never')\n            except OSError:\n"
        "                tries += 1; print(tries, flush=True)\n"
        "                time.sleep(0.2)  # here\n    fetch()",
        "only waits or tries again",
    ),
    "a pipe": ("os.read(os.pipe()[0], 1)  # here", "data from a pipe"),
    "stopped": ("os.kill(os.getpid(), 19)  # here", "stopped"),
    "beside a heartbeat": (
        "def beat():\n        while not time.sleep(0.1): print('alive', flush=True)\n"
        "    threading.Thread(target=beat).start()\n    threading.Event().wait()  # here",
        "its thread",
    ),
    "a thread with the GIL": (
        "def hold():\n        time.sleep(0.1)\n        ctypes.PyDLL(None).sleep(9999)  # here\n"
        "    threading.Thread(target=hold, name='scorer').start()\n"
        "    for _ in range(9999): time.sleep(0.05)",
        "in its thread scorer",
    ),
}


@pytest.mark.parametrize("kind", HANGS)
def test_a_rank_that_is_stuck_while_others_wait(job, kind):
    source, detail = HANGS[kind]
    pid = start(job, f"ready()\nif rank == 1:\n    {source}\ndist.barrier()\n", count=2)
    settle(job)
    incident = hang(pid)
    assert (incident["kind"], blamed(incident)) == ("lagging_rank", [(1, job.line())])
    assert detail in details(incident)


def test_a_pools_worker_awaits_a_lock_and_a_rank_that_polls_is_not_blamed(job):
    pid = start(
        job,
        """\
        def convert(_):
            ready()
            fcntl.flock(open("a.lock"), fcntl.LOCK_EX)  # worker
        if rank == 0:
            pool = multiprocessing.get_context("fork").Pool(2)
            fcntl.flock(held := open("a.lock", "w"), fcntl.LOCK_EX)
            pool.map(convert, [0])  # here
        ready()
        while rank == 1 and not os.path.exists("done"):
            time.sleep(0.1)
        dist.barrier()
        """,
    )
    settle(job)
    incident = hang(pid)
    assert blamed(incident) == [(0, job.line()), (0, job.line("worker"))]
    assert "a.lock, held by rank 0" in details(incident, 1)


WORK = {
    "in a function": "def work():\n        for n in range(9999): time.sleep(0.3)\n    work()",
    "at the top level": "for n in range(9999): time.sleep(0.1)",
    "by a counter": "n = 0\n    while n < 9999: n += 1; print(n, flush=True); time.sleep(0.1)",
    "writing": "out = open(os.devnull, 'wb', 0)\n"
    "    while out.write(bytes(2**18)): time.sleep(0.1)",
    "in a child": "subprocess.run([sys.executable, '-c', "
    "'import time\\ndef f():\\n for n in range(9999): time.sleep(.1)\\nf()'])",
    "in a thread": "def work():\n        for n in range(9999): time.sleep(0.1)\n"
    "    (thread := threading.Thread(target=work)).start(); thread.join()",
}


@pytest.mark.parametrize("kind", WORK)
def test_a_rank_that_works_while_others_wait_is_no_hang(job, kind):
    source = f"ready()\nif rank == 0:\n    {WORK[kind]}\ndist.barrier()  # here\n"
    pid = start(job, source, count=2)
    settle(job)
    text = no_hang(pid, "no hang: rank 0 works while rank 1 waits")
    assert f"train.py:{job.line()} <module>" in text and "waits in barrier" in text


@pytest.mark.parametrize(
    ("calls", "size", "kind", "suspects"),
    [
        ("all_reduce barrier all_reduce", 3, "collective_mismatch", [1]),
        ("recv barrier", 2, "deadlock", [0, 1]),
        ("barrier barrier", 2, "communication_stall", []),
        ("all_reduce barrier all_reduce", 8, "communication_stall", []),
    ],
)
def test_ranks_that_all_wait(job, calls, size, kind, suspects):
    source = f"ready()\ngetattr(dist, {calls.split()}[rank])()\n"
    pid = start(job, source, count=len(calls.split()), size=size)
    settle(job)
    incident = hang(pid)
    assert (incident["kind"], [rank for rank, _ in blamed(incident)]) == (kind, suspects)
    assert any("ranks 3-7: not found on this node" in u for u in incident["unknown"]) == (size == 8)


@pytest.mark.parametrize(("odd", "suspects"), [("dist.barrier()", []), ("time.sleep(9999)", [2])])
def test_ranks_that_wait_for_their_gpus_are_never_blamed(job, driver, odd, suspects):
    (job.folder / "trouble").write_text("hot")
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    pid = start(
        job,
        "name_a_thread(b'pt_nccl_watchdg')\nclass loss: item = time.sleep\nready()\n",
        f"if rank == 2:\n    {odd}\nloss.item(9999)\n",
    )
    settle(job)
    incident = until(lambda: whole(run(job, "attach", "--json", "--duration=1", pid).stdout))
    assert [rank for rank, _ in blamed(incident)] == suspects
    assert any(".item()" in line for line in incident["unknown"]) == (not suspects)
    # A starved reader of NVML is said to be silent.
    told = "\n".join(incident["evidence"] + incident["unknown"])
    assert "Throttled: rank 1." in told or "NVML does not answer" in told


def test_a_rank_that_has_exited_and_one_that_a_thread_keeps_alive(job):
    pid = start(
        job,
        """\
        import traceback
        def hook(*error):
            lines = "".join(traceback.format_exception(*error)).splitlines()
            print("\\n".join(f"[rank{rank}]: {line}" for line in lines), file=sys.stderr)
        sys.excepthook = hook
        ready()
        if rank == 2:
            sys.exit()
        if rank == 1:
            threading.Thread(target=lambda: time.sleep(9999)).start()
            raise IndexError("no such label")  # here
        dist.barrier()
        """,
    )
    until(lambda: ranks.find(pid).exited and "no such label" in job.stderr)
    settle(job)
    incident = hang(pid)
    assert (incident["kind"], blamed(incident)) == ("rank_exited", [(2, None), (1, job.line())])
    assert "IndexError: no such label" in details(incident, 1)


def become_nobody():
    """It may still read any file, since Python itself may lie in root's home folder."""
    libc = ctypes.CDLL(None)
    assert libc.prctl(8, 1, 0, 0, 0) == 0  # PR_SET_KEEPCAPS
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(4, 4, 4)
    assert libc.capset(header, sets) == 0  # CAP_DAC_READ_SEARCH alone
    assert libc.prctl(47, 2, 2, 0, 0) == 0  # which is raised to outlast exec


def test_without_ptrace_it_tells_what_proc_shows_and_how_to_get_the_rest(job):
    pid = start(
        job,
        "name_a_thread(b'pt_gloo_runloop')\n",
        "if rank == 1:\n    fcntl.flock(held := open('a.lock', 'w'), fcntl.LOCK_EX)\n"
        "    ready()\n    fcntl.flock(open('a.lock'), fcntl.LOCK_EX)\nready()\ndist.barrier()\n",
        count=2,
    )
    stuck = pid_of(job, 1)
    until(lambda: f" {stuck} " in Path("/proc/locks").read_text().partition("->")[2])
    settle(job)

    def look(*flags):
        done = run(job, "attach", "--duration=1", *flags, pid, preexec_fn=become_nobody)
        assert done.returncode == 0, done.stderr
        return done.stdout

    incident = until(lambda: json.loads(look("--json")))
    assert [(s["pid"], s["line"]) for s in incident["suspects"]] == [(stuck, None)]
    assert "the file lock" in details(incident)
    assert "the stacks of ranks 0-1" in incident["unknown"][1]
    assert "the order of starting" in incident["unknown"][2]
    assert any("sudo" in line for line in incident["advice"])


def test_without_stacks_a_busy_rank_is_neither_blamed_nor_called_healthy(job):
    source = "ready()\nwhile rank == 1: pass\ndist.barrier()\n"
    pid = start(job, source, count=2)
    settle(job, busy=1)
    done = run(job, "attach", "--duration=1", pid, preexec_fn=become_nobody)
    assert done.stdout.startswith("hangwatch: cannot tell without stacks: rank"), done
    assert "sudo" in done.stdout and f"pid {pid_of(job, 1)}" in done.stdout


def test_a_watched_job_gets_a_pointer_to_status(job):
    job.write("import time\nprint('ready', flush=True)\ntime.sleep(9999)  # here\n")
    job.start(options=["--timeout=off"]).printed("ready")

    def look():
        done = run(job, "attach", "--json", "--duration=1", job.process.pid)
        assert "`hangwatch status`" in done.stderr
        return whole(done.stdout)

    assert blamed(until(look)) == [(0, job.line())]


def test_two_jobs_are_kept_apart_and_a_helper_leads_to_its_rank(job):
    twice = ("bash", "-c", '"$@" & "$@"; wait', "bash")
    source = "tool = subprocess.Popen(['sleep', '9999'])\nready()\ndist.barrier()\n"
    pid = start(job, source, count=2, readies=4, prefix=twice)
    with pytest.raises(HangwatchError, match="2 jobs run under pid"):
        ranks.find(pid)
    for launcher in procfs.children(pid):
        own = procfs.children(launcher)
        for given in (launcher, *procfs.descendants(launcher)):
            assert {entry.pid for entry in ranks.find(given).ranks.values()} == set(own)


def test_bad_pids_and_durations(job):
    job.launch(["sleep", "9999"])
    with subprocess.Popen(["true"]) as zombie:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        for args, message in (
            ([job.process.pid], "(sleep) runs no Python"),
            ([zombie.pid], "has exited"),
            ([2**22 + 1], "no process has pid"),
            (["12\n13"], "is no pid"),
            (["--duration=off", 1], "give from 1s to 10m"),
        ):
            done = run(job, "attach", *args)
            assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
            assert message in done.stderr
