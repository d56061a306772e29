"""Real jobs that slow down, or that one rank holds back. Each runs until its verdict is in."""

import os

import pytest
from jobs import KILL, WORLD, blamed, forked, summary, torchrun
from slow_jobs import lagging

DONE = 'os.path.exists("out/incident-0001.json")'
GROWS = f"""\
import gc, os, time
from tqdm import trange
history = []
for _ in trange(1000):
    pass
def log(step):
    history.append(bytes([step % 256]) * 2**22)
    time.sleep(0.004 * max(0, len(history) - 40))  # here
    if len(history) > 60:
        gc.collect()
for epoch in trange(999):
    for step in trange(20, leave=False):
        time.sleep(0.05)
        if epoch >= 4:  # by when the relay has samples of the healthy time
            log(step)
    if {DONE}:
        break
"""


def test_host_time_that_grows_under_nested_bars_and_no_framework(job):
    assert job.write(GROWS).start(options=KILL).wait() == 0
    [incident] = job.incidents()
    assert summary(incident) == ("slowdown", "train", [(0, job.line())])
    assert job.said[0].startswith("hangwatch: SLOWDOWN in train, step ")
    [moved] = [line for line in incident["evidence"] if line.startswith("What moved with it")]
    assert "memory from" in moved and "garbage collections from 0 to" in moved


@pytest.mark.skipif(
    "TEST_MINDSPORE_PYTHON" not in os.environ, reason="scripts/other-versions runs it"
)
def test_a_mindspore_fine_tune(job):
    job.write(
        f"""\
        import os, numpy, mindspore
        from tqdm import tqdm
        net = mindspore.nn.Dense(64, 64)
        optimizer = mindspore.nn.SGD(net.trainable_params(), 0.001)
        weights = net.trainable_params()
        grads_of = mindspore.value_and_grad(lambda x: net(x).square().mean(), None, weights)
        outputs = []
        with tqdm(total=99999) as bar:
            while not {DONE}:
                loss, grads = grads_of(mindspore.Tensor(numpy.ones((4096, 64), "float32")))
                optimizer(grads)
                outputs += [net(mindspore.ops.ones((4096, 64)))] * 4
                mean = sum(output.mean().asnumpy() for output in outputs)  # here
                bar.update(1)
        """
    )
    assert job.start([os.environ["TEST_MINDSPORE_PYTHON"], "train.py"], []).wait() == 0
    assert [summary(i) for i in job.incidents()] == [("slowdown", "train", [(0, job.line())])]


@pytest.mark.parametrize(
    ("since", "launcher"), [(0, torchrun), (15, forked)], ids=["from the start", "as a slowdown"]
)
def test_a_fixed_laggard_is_one_straggler_incident(job, since, launcher):
    job.write(WORLD, lagging(f"rank == 1 and step >= {since}"))
    incident = job.start(launcher(3), KILL).verdict()
    assert summary(incident) == ("straggler", "train", [(1, job.line())])
    assert "rank 1 holds the others back" in incident["headline"] and incident["waiting"] == [0, 2]


def test_a_laggard_that_rotates(job):
    """Each rank spends more of its time at the work that all share than at the cause."""
    job.write(WORLD, lagging("step % 3 == rank", work_s=0.12))
    incident = job.start(forked(3), KILL).verdict()
    assert summary(incident) == ("straggler", "train", [(rank, job.line()) for rank in range(3)])
    assert incident["headline"].startswith("a different rank each time")


def test_a_laggard_that_rotates_and_loses_its_time_after_the_collective(job):
    job.write(
        WORLD,
        """\
        for step in range(99999):
            time.sleep(0.12)
            dist.all_reduce(torch.ones(4))
            if step % 3 == rank:
                time.sleep(0.5)  # here
            hangwatch.step()
        """,
    )
    incident = job.start(forked(3), KILL).verdict()
    assert summary(incident) == ("straggler", "train", [(rank, job.line()) for rank in range(3)])


def test_stages_of_a_pipeline_differ_by_design(job):
    job.write(
        WORLD,
        """\
        for step in range(60):
            if rank == 0:
                dist.send(torch.ones(1), 1)
            else:
                dist.recv(torch.ones(1), 0)
                time.sleep(0.25)
            train(1)
        dist.destroy_process_group()
        """,
    ).start(forked(2), []).assert_healthy()


def test_warm_up_evaluation_and_checkpoints_are_no_slowdown(job):
    job.write(
        """\
        import time, hangwatch
        def save_checkpoint():
            time.sleep(0.3)
        for step in range(80):
            time.sleep(0.15 + (step < 3))
            if step >= 45:
                with hangwatch.phase("eval"):
                    time.sleep(0.1)
                save_checkpoint() if step % 2 else None
            hangwatch.step()
        """
    ).start(options=[]).assert_healthy()


def test_a_throttled_gpu_is_the_straggler_though_every_cpu_waits_alike(job, driver):
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    job.env["CUDA_VISIBLE_DEVICES"] = "GPU-aaaa,GPU-bbbb"
    job.write(
        WORLD,
        """\
        for step in range(99999):
            if step == 60:
                open("trouble", "w").write("hot")
            time.sleep(0.1 if step < 60 else 0.4)  # here
            train(1)
        """,
    )
    incident = job.start(torchrun(2), []).verdict()
    assert (incident["kind"], blamed(incident)) == ("straggler", [(1, job.line())])
    assert "clock from 1980 to 400 MHz" in " ".join(incident["evidence"])


def test_the_closing_summary(job):
    del job.env["HANGWATCH_QUIET"]
    job.write(
        WORLD,
        """\
        class Slow:
            def __len__(self):
                return 20
            def __getitem__(self, index):
                time.sleep(0.1)
                return 0
        for _ in torch.utils.data.DataLoader(Slow()):
            train(1)
        dist.destroy_process_group()
        """,
    )
    assert job.start(torchrun(2), []).wait() == 0
    first, phases, pace, waits = job.stderr.splitlines()[-4:]
    assert first.startswith("hangwatch: summary: 20 steps on 2 ranks in ")
    assert first.endswith("incidents: none") and "startup" in phases and "train" in phases
    assert "ms at the start" in pace and "% for other ranks" in waits
    assert int(waits.partition("% for data")[0].split()[-1]) > 50
    job.start(forked(2), ["--quiet"]).assert_healthy()


def test_a_rank_that_is_late_for_a_call_in_the_middle_of_the_step(job):
    job.write(
        WORLD,
        lagging("dist.barrier() or rank == 1").replace("train(1)", "dist.barrier(); train(1)"),
    )
    assert summary(job.start(forked(3), KILL).verdict()) == (
        "straggler",
        "train",
        [(1, job.line())],
    )
