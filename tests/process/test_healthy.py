"""Jobs that look hung and are not, and jobs that must not notice the agent."""

import os
import re
import subprocess
import time

import pytest
from jobs import KILL, PACED_WORLD, WAIT_LIMIT_S, WORLD, forked, on_both_backends, torchrun, until

from hangwatch.node.activity import ActivityMeter

SOLO = "import os, sys, time, hangwatch\nhangwatch.step()\n"


def test_training_is_bit_identical_also_when_compiled(job):
    job.write(
        """\
        import hashlib, torch, torch.distributed as dist
        import torch.distributed._functional_collectives as collectives
        dist.init_process_group("gloo")
        if torch.__version__ < "2.4":  # It cannot compile these.
            torch.compile = lambda **options: lambda function: function
        torch.manual_seed(dist.get_rank())
        net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.AdamW(model.parameters())
        @torch.compile(backend="aot_eager", fullgraph=True)
        def mean(x):
            return collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) / 2
        @torch.compile(backend="eager")
        def update(loss):
            loss.backward()
            optimizer.step()
            net[0].eval()
        for batch in torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4, num_workers=1):
            update(model(mean(batch)).square().mean())
        try:
            dist.broadcast(torch.ones(2), src=7)
        except (RuntimeError, ValueError) as error:
            rejected = type(error).__name__
        weights = b"".join(p.detach().numpy().tobytes() for p in net.parameters())
        if dist.get_rank() == 0:
            counters = torch._dynamo.utils.counters
            print(hashlib.sha256(weights).hexdigest(), rejected, counters["stats"]["unique_graphs"])
            print(sum(counters["graph_break"].values()), counters["frames"]["total"])
        dist.barrier()
        dist.destroy_process_group()
        """
    )
    assert job.launch(torchrun(2)).wait() == 0
    alone = job.stdout
    job.start(torchrun(2), []).assert_healthy()
    *results, frames = job.stdout.split()
    *expected, frames_alone = alone.split()
    assert results == expected and int(frames) <= int(frames_alone)


@on_both_backends
def test_waiting_for_a_rank_that_progresses(job):
    job.write(
        PACED_WORLD,
        """\
        from tqdm import trange
        train()
        if rank == 0:
            for _ in trange(40):
                time.sleep(0.2)
            open("ready", "w").close()
        while rank == 1 and not os.path.exists("ready"):
            time.sleep(0.5)
        dist.barrier()
        dist.destroy_process_group()
        """,
    ).start(forked(3), KILL).assert_healthy()


@on_both_backends
def test_legal_differences_prove_nothing(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        a, b = dist.new_group(), dist.new_group()
        mine, other = (a, b) if rank else (b, a)
        def reduce_other():
            if dist.get_backend() == "nccl":  # On one stream, the two calls would deadlock.
                torch.cuda.set_stream(torch.cuda.Stream())
            dist.all_reduce(torch.ones(1), group=other)
        helper = threading.Timer(3, reduce_other)
        helper.start()
        dist.all_reduce(torch.ones(1), group=mine)
        helper.join()
        dist.all_gather_object([None, None], "x" * 99 * rank)
        dist.all_to_all_single(torch.empty(3), torch.ones(2 + 2 * rank), [1, 2], [1 + rank] * 2)
        if rank == 0:
            try:
                dist.broadcast(torch.ones(1), src=7)
            except (RuntimeError, ValueError):
                dist.recv(torch.ones(1), None if dist.get_backend() == "gloo" else 1)
        else:
            time.sleep(2)
            dist.send(torch.ones(1), 0)
        time.sleep(2 * rank)
        dist.barrier()
        dist.destroy_process_group()
        """,
    ).start(forked(2), []).assert_healthy()


def test_a_shell_may_run_other_scripts_before_the_rank(job):
    job.write(WORLD, "train()\ndist.destroy_process_group()\n")
    script = 'python -c pass; [ "$RANK" = 0 ] || sleep 8; python train.py; true'
    command = ["torchrun", "--standalone", "--nproc-per-node=2", "--no-python", "sh", "-c", script]
    job.start(command, []).assert_healthy()


SLOW_WORK = {
    "a bar that is disabled": """\
        from tqdm import trange
        for _ in trange(35, disable=True):
            time.sleep(0.2)
        """,
    "a bar that is set": """\
        from tqdm import tqdm
        bar = tqdm(total=35)
        for bar.n in range(35):
            time.sleep(0.2)
        """,
    "a bar in a child": """\
        import subprocess
        code = "import time, tqdm\\nfor _ in tqdm.trange(35): time.sleep(0.2)"
        subprocess.run([sys.executable, "-c", code], check=True)
        """,
    "a loader that skips batches": """\
        import torch
        for _ in torch.utils.data.DataLoader(range(35)):
            time.sleep(0.2)
        """,
    "a checkpoint whose bytes flow": """\
        def save_checkpoint():
            with open("weights", "wb", buffering=0) as file:
                for _ in range(90):
                    file.write(bytes(8192))
                    time.sleep(0.2)
        save_checkpoint()
        """,
    "computation": """\
        end = time.monotonic() + 6
        while time.monotonic() < end:
            pass
        """,
    "a declared timeout": """\
        with hangwatch.phase("eval", timeout=600):
            time.sleep(6)
        """,
}


@pytest.mark.parametrize("work", SLOW_WORK)
def test_slow_work_is_no_hang(job, work):
    job.write(SOLO, SLOW_WORK[work]).start(options=KILL).assert_healthy()


def test_an_idle_helper_beside_the_job_is_no_hang(job):
    job.write(SOLO, "for _ in range(40):\n    time.sleep(0.2)\n    hangwatch.step()\n")
    script = "python -c 'import time; time.sleep(99)' & python train.py; kill $!"
    job.start(["sh", "-c", script], ["--timeout", "3s"]).assert_healthy()


@on_both_backends
def test_a_timeout_that_healthy_work_will_overrun_is_foretold(job):
    job.write(
        PACED_WORLD.replace(
            '"gloo"', '"gloo", timeout=__import__("datetime").timedelta(seconds=40)'
        ),
        """\
        from tqdm import trange
        train()
        for _ in trange(999 if rank == 0 else 0, desc="Tokenizing"):
            time.sleep(0.2)
        dist.barrier()
        """,
    ).start(forked(2))
    job.until(lambda: "WARNING" in job.stderr)
    assert re.search(r"rank 0 needs about [3-9] min more \(Tokenizing", job.stderr)
    assert "timeout of 40 s. Raise init_process_group(timeout=...)." in job.stderr
    assert job.incidents() == []


def test_a_rank_starts_without_the_agents_modules_for_gpus(job):
    job.env |= {"RANK": "0", "WORLD_SIZE": "1"}
    job.write("import sys\nprint(*(m for m in sys.modules if m.startswith('_hangwatch_agent.')))")
    job.start().assert_healthy()
    loaded = {name.partition(".")[2] for name in job.stdout.split()}
    assert "sampler" in loaded
    assert loaded.isdisjoint({"flight", "queues", "queue_watch", "stands", "instructions"})


def test_the_interpreter_looks_as_it_does_alone(job):
    job.write(
        """\
        import os, pickle, signal, sys, threading, time
        time.sleep(0.5)
        print(sys.path, threading.enumerate()[1:], sys.excepthook is sys.__excepthook__)
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), *map(signal.getsignal, (1, 13, 15)))
        print(pickle.loads(pickle.dumps(sys.exit)) is sys.exit, input())
        print([m for m in sys.modules if m.split(".")[0] in ("zmq", "torch", "json", "ctypes")])
        if os.fork() == 0:
            sys.exit(3)
        print(os.wait()[1], flush=True)
        class Holder:
            leave = sys.exit
        Holder().leave("the end")
        """
    )
    alone, watched = (
        subprocess.run(
            [*prefix, "python", "train.py"],
            input="typed\n",
            env=job.env,
            cwd=job.folder,
            capture_output=True,
            text=True,
            timeout=WAIT_LIMIT_S,
        )
        for prefix in ([], ["hangwatch", "run", "--"])
    )
    assert (watched.returncode, watched.stdout, watched.stderr) == (1, alone.stdout, "the end\n")
    assert [path.name for path in job.folder.iterdir()] == ["train.py"]


def test_an_existing_sitecustomize_still_runs(job):
    job.write("MARK = 7\n", name="site/sitecustomize.py").env["PYTHONPATH"] = "site"
    job.write(
        "import sys, sitecustomize\nprint(sitecustomize.MARK, '_hangwatch_agent' in sys.modules)"
    )
    job.start().assert_healthy()
    assert job.stdout == "7 True\n"


def test_the_python_calls_are_harmless_when_nothing_watches(job):
    job.write(SOLO, 'with hangwatch.phase("eval", timeout=1):\n    print("done")\n')
    assert job.launch(["python", "train.py"]).wait() == 0
    assert (job.stdout, job.stderr) == ("done\n", "")


def test_a_rank_that_cannot_have_a_journal_runs_on_with_one_warning(job):
    job.write(SOLO, "print('done')")
    assert job.start(["sh", "-c", "trap '' XFSZ; ulimit -f 8; exec python train.py"]).wait() == 0
    assert job.stdout == "done\n"
    assert len(job.said) == 1 and "runs unwatched" in job.said[0]


def test_an_idle_helper_is_no_hang_while_the_script_is_still_staging(job):
    script = "python -c 'import time; time.sleep(99)' & sleep 7; kill $!"
    job.start(["sh", "-c", script], ["--timeout=2s", "--on-hang=kill"]).assert_healthy()


def test_work_that_gets_little_of_an_overloaded_core_is_activity(tmp_path):
    core = {min(os.sched_getaffinity(0))}
    spin = ["sh", "-c", "while :; do :; done"]
    with subprocess.Popen(spin) as spinner, subprocess.Popen(["nice", "-n19", *spin]) as starved:
        try:
            for process in (spinner, starved):
                os.sched_setaffinity(process.pid, core)
            meter = ActivityMeter(tmp_path, starved.pid)
            until(lambda: meter.read(time.monotonic(), frozenset()).busy, "activity")
        finally:
            spinner.kill()
            starved.kill()


@on_both_backends
def test_a_rank_that_is_busy_after_its_script_is_no_longer_in_its_last_call(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        class Tidy:
            def __del__(self, now=time.monotonic):
                until = now() + 5
                while now() < until:
                    pass
        sys.tidy = Tidy() if rank == 1 else time.sleep(1)
        dist.barrier()
        """,
    ).start(torchrun(2), KILL).assert_healthy()
