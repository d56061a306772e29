"""Real jobs on two nodes that slow down, or that one node holds back."""

from jobs import KILL, WORLD, hosts, summary
from launchers import static
from slow_jobs import lagging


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
                time.sleep(min(0.8, 0.06 * max(0, index - 60)))  # worker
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


def test_a_whole_node_that_lags_is_found_although_its_clock_differs(network):
    network.write(WORLD, lagging("rank < 2"))
    for index, host in enumerate(network.hosts):
        host.start(static(index, ranks=2), KILL)
    incident = network.alpha.verdict()
    assert (incident["kind"], hosts(incident)) == ("straggler", ["alpha"] * 2)
    assert incident["headline"].startswith("node alpha (ranks 0-1) holds the others back")
