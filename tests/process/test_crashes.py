"""A rank that crashes or leaves is named, and not the peers that fail because of it."""

import re

import pytest
from jobs import PACED_WORLD, WORLD, details, on_both_backends, summary, torch_release, torchrun


@pytest.mark.parametrize(
    ("statement", "fate"),
    [
        ("raise ValueError('bad label')", "raised ValueError"),
        ("sys.exit(0)", "called sys.exit(0)"),
        ("os._exit(3)", "called os._exit(3)"),
        ("import ctypes; ctypes.string_at(0)", "died of SIGSEGV"),
    ],
)
@on_both_backends
def test_the_first_to_fail_is_named(job, statement, fate):
    job.write(PACED_WORLD, f"train()\nif rank == 1:\n    {statement}  # here\ntrain()\n")
    # On NCCL the peer does not notice, and torchrun lets a rank end with status 0.
    status = 124 if (job.backend, statement) == ("nccl", "sys.exit(0)") else 1
    assert job.start(torchrun(2), ["--on-hang", "kill"]).wait() == status
    [incident] = job.incidents()
    assert summary(incident) == ("rank_exited", "train", [(1, job.line())])
    # It is a hang for as long as the peer has not noticed.
    assert re.match(
        f"hangwatch: (CRASH|HANG) in train, step 3: rank 1 {re.escape(fate)}", job.said[0]
    )


@on_both_backends
def test_a_rank_killed_outright_has_its_last_place(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        if rank == 1:
            threading.Timer(2, os.kill, (os.getpid(), 9)).start()
            time.sleep(999)  # here
        train()
        """,
    )
    assert job.start(torchrun(2), []).wait() == 1
    [incident] = job.incidents()
    assert summary(incident) == ("rank_exited", "train", [(1, job.line())])
    assert incident["suspects"][0]["verb"] == "was last seen at"


def test_a_culprit_that_outlives_its_victims(job):
    job.write(
        WORLD,
        """\
        try:
            train()
            if rank == 1:
                raise KeyError("column")  # here
            train()
        finally:
            dist.destroy_process_group()
            if rank == 1:
                time.sleep(999)
            __import__("atexit").register(time.sleep, 3)  # so the launcher's signal comes late
        """,
    )
    assert job.start(torchrun(2), []).wait() == 1
    [incident] = job.incidents()
    assert (incident["kind"], incident["suspects"][0]["line"]) == ("rank_exited", job.line())
    assert [suspect["rank"] for suspect in incident["suspects"]] == [1]


@on_both_backends
def test_a_crash_that_a_thread_keeps_alive_is_proven_whatever_the_excepthook(job):
    job.write(
        PACED_WORLD,
        """\
        sys.excepthook = lambda *args: None
        threading.Thread(target=time.sleep, args=(999,), name="writer").start()
        train()
        if rank == 1:
            [][1]  # here
        train()
        """,
    )
    incident = job.start(torchrun(2), []).verdict()
    assert summary(incident) == ("rank_exited", "train", [(1, job.line())])
    assert incident["proven"]
    assert "IndexError" in details(incident) and "writer" in details(incident)


@pytest.mark.parametrize("statement", ["sys.exit()", "exit(0)", "raise SystemExit"])
def test_leaving_before_init_with_status_0(job, statement):
    job.write(
        f"""\
        import os, sys, time
        if os.environ["RANK"] == "1":
            time.sleep(0.5)
            {statement}  # here
        import torch.distributed as dist
        dist.init_process_group("gloo")
        """
    )
    incident = job.start(torchrun(2), []).verdict()
    assert summary(incident) == ("rank_exited", "startup", [(1, job.line())])
    assert incident["proven"]


def test_a_size_mismatch_that_aborts_an_innocent_rank(job):
    job.write(WORLD, "train()\ndist.all_reduce(torch.ones(4096 if rank == 1 else 1024))  # here\n")
    assert job.start(torchrun(3), []).wait() == 1
    [incident] = job.incidents()
    assert summary(incident) == ("collective_mismatch", "train", [(1, job.line())])


@on_both_backends
def test_the_groups_own_timeout_blames_the_rank_that_was_waited_for(job):
    job.write(
        PACED_WORLD,
        """\
        from datetime import timedelta
        group = dist.new_group(timeout=timedelta(seconds=4))
        train()
        dist.barrier(group)  # NCCL has no timeout while it connects.
        if rank == 1:
            time.sleep(999)  # here
        dist.barrier(group)
        """,
    ).env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    assert job.start(torchrun(2), []).wait() == 1
    [incident] = job.incidents()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])


@pytest.mark.skipif(torch_release() < (2, 4), reason="its torchrun --standalone never restarts")
def test_a_restarted_job_is_a_new_world(job):
    job.write(
        """\
        import os
        run, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        store = "file://" + os.path.abspath("store" + run)
        """,
        WORLD.replace('"gloo"', '"gloo", store, rank=rank, world_size=2'),
        """\
        train()
        if rank == 1 and run == "0":
            raise OSError("flaky disk")  # first
        if rank == 0 and run == "1":
            time.sleep(999)  # second
        train()
        """,
    ).start(torchrun(2, "--max-restarts=1"))
    first, second = job.until(lambda: len(job.incidents()) == 2 and job.incidents())
    assert (first["world"], *summary(first)) == (
        0,
        "rank_exited",
        "train",
        [(1, job.line("first"))],
    )
    assert (second["world"], second["suspects"][0]["line"]) == (1, job.line("second"))


def test_a_script_on_its_own_that_raises_needs_no_report(job):
    assert job.write("raise KeyError(1)\n").start().wait() == 1
    assert (job.incidents(), job.said) == ([], [])


def test_an_exception_counts_although_the_output_is_slow_to_flush_before_it(job):
    job.write(
        WORLD,
        """\
        train()
        exits = sys.modules["_hangwatch_agent"].process.rank.exits
        while exits.script is None:
            time.sleep(0.01)
        class Slow:
            def flush(self):
                while not exits.over:
                    time.sleep(0.01)
        if rank == 1:
            sys.stdout = Slow()
            raise OSError("flaky disk")  # here
        train()
        """,
    ).start(torchrun(2))
    incident = job.verdict()
    assert summary(incident) == ("rank_exited", "train", [(1, job.line())])
    assert "raised OSError" in incident["headline"]
