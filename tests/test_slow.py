"""Real jobs that slow down, or that one rank holds back. Each runs until its verdict is in."""

import os
import random

import pytest
import series
from jobs import KILL, WORLD, blamed, hosts, summary, torchrun
from test_nodes import static

from hangwatch.agent.places import CodeMap
from hangwatch.coordinator.core.lateness import LatenessTracker
from hangwatch.coordinator.core.slowdown import SlowdownDetector
from hangwatch.model import Step
from hangwatch.node.history import MAX_SPANS, SampleHistory
from hangwatch.probes import records
from hangwatch.probes.frames import FrameBuilder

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


def test_deepspeed_under_sbatch_whose_loader_workers_grow_slower(job, slurm):
    job.write(
        """\
        import os, time, torch, deepspeed
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # no build on the CPU
        os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE="2", LOCAL_RANK="0")
        deepspeed.init_distributed("gloo")
        class Records:
            def __len__(self):
                return 99999
            def __getitem__(self, index):
                time.sleep(0.02)
                time.sleep(min(0.8, 0.02 * max(0, index - 60)))  # worker
                return torch.ones(4)
        model = torch.nn.Linear(4, 4)
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for batch in torch.utils.data.DataLoader(Records(), num_workers=2):  # here
            time.sleep(0.1)
            engine.backward(engine(batch).sum())
            engine.step()
        """
    )
    slurm.submit("-N2", "--wrap", "srun python train.py")
    [incident] = slurm.verdicts()
    places = [(rank, job.line(mark)) for rank in (0, 1) for mark in ("here", "worker")]
    assert summary(incident) == ("slowdown", "train", places)
    assert f"waiting for data at train.py:{job.line('worker')}" in incident["headline"]


def lagging(late, work_s=0.05):
    return f"""\
        for step in range(99999):
            time.sleep({work_s})
            if {late}:
                time.sleep(0.3)  # here
            train(1)
        """


@pytest.mark.parametrize("since", [0, 15], ids=["from the start", "as a slowdown"])
def test_a_fixed_laggard_is_one_straggler_incident(job, since):
    job.write(WORLD, lagging(f"rank == 1 and step >= {since}"))
    incident = job.start(torchrun(3), KILL).verdict()
    assert summary(incident) == ("straggler", "train", [(1, job.line())])
    assert "rank 1 holds the others back" in incident["headline"] and incident["waiting"] == [0, 2]


@pytest.mark.parametrize("slow_steps", [14, 18, 25])
def test_the_steps_before_a_lag_do_not_make_a_fixed_laggard_rotate(slow_steps):
    lateness = LatenessTracker()
    for number in range(40 + slow_steps):
        last, late_s = (1, 0.24) if number >= 40 else (number % 2 * 2, 0.001)
        for rank in range(3):
            arrivals = [(number, number + late_s * (rank == last))]
            lateness.note(rank, Step(number, 0, 0.06 + late_s, arrivals=arrivals), 0, now=0)
    lateness.settle(0, closing=True)
    lag = lateness.lag(growth_s=0.24)
    assert (lag.ranks, lag.fixed) == ([1], True)


def test_a_laggard_that_rotates(job):
    """Each rank spends more of its time at the work that all share than at the cause."""
    job.write(WORLD, lagging("step % 3 == rank", work_s=0.12))
    incident = job.start(torchrun(3), KILL).verdict()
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
    incident = job.start(torchrun(3), KILL).verdict()
    assert summary(incident) == ("straggler", "train", [(rank, job.line()) for rank in range(3)])


def test_a_whole_node_that_lags_is_found_although_its_clock_differs(network):
    network.write(WORLD, lagging("rank < 2"))
    for index, host in enumerate(network.hosts):
        host.start(static(index, ranks=2), KILL)
    incident = network.alpha.verdict()
    assert (incident["kind"], hosts(incident)) == ("straggler", ["alpha"] * 2)
    assert incident["headline"].startswith("node alpha (ranks 0-1) holds the others back")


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
    ).start(torchrun(2), []).assert_healthy()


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


def test_seeded_series_of_step_times():
    assert not any(series.false_alarm(random.Random(seed), 2000) for seed in range(50))
    delays = [series.delay(random.Random(seed), 1.5, limit=50) for seed in range(100)]
    assert delays.count(None) <= 1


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
    job.start(torchrun(2), ["--quiet"]).assert_healthy()


def test_history_stays_bounded_and_keeps_the_beginning(tmp_path):
    history, code = SampleHistory(tmp_path, os.getpid()), CodeMap(["/app"], [])
    for second in range(1, 3000):
        sample = records.SampleRecord(
            second, place=[("/app/train.py", min(second // 20, 99), "main")]
        )
        history.note(sample, second, code)
    assert len(history.spans) == MAX_SPANS
    identity = records.IdentityRecord(1, None, None, 0, 1, None, None, 0, False, ["/app"], [], [])
    [share] = history.period(1, 19, FrameBuilder(identity)).own
    assert (share.frame.line, share.share) == (0, 1.0)


def test_a_steep_drift_from_the_first_step_is_not_taken_for_noise():
    detector = SlowdownDetector()
    changes = [detector.add(Step(number, 0, 0.1 * number)) for number in range(1, 50)]
    assert changes[-1].since.number < 20


def alarms(steps):
    detector = SlowdownDetector()
    return any(detector.add(Step(number, 0, *step)) for number, step in enumerate(steps))


def test_two_kinds_of_step_are_no_slowdown():
    dice = random.Random(0)
    assert not alarms((0.3 if number % 2 else 0.1,) for number in range(3000))
    assert not any(alarms((dice.choice([0.1, 0.3]),) for _ in range(2000)) for _ in range(20))


def test_workers_that_deliver_in_bursts_are_averaged_and_an_epochs_start_is_not_a_slowdown():
    def steps(wait_s):
        return ((0.2 + wait_s(number), wait_s(number), 8) for number in range(300))

    assert alarms(steps(lambda number: 2.0 * (number > 100 and number % 8 == 0)))
    assert not alarms(steps(lambda number: 30.0 * (number % 100 == 0)))


def test_a_rank_that_is_late_for_a_call_in_the_middle_of_the_step(job):
    job.write(
        WORLD,
        lagging("dist.barrier() or rank == 1").replace("train(1)", "dist.barrier(); train(1)"),
    )
    assert summary(job.start(torchrun(3), KILL).verdict()) == (
        "straggler",
        "train",
        [(1, job.line())],
    )
