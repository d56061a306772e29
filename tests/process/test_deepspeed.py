"""`hangwatch deepspeed`, with DeepSpeed's real runner and launcher."""

from jobs import forked, free_port, summary
from launchers import ZERO


def test_steps_are_the_engines_own_in_every_zero_stage(job):
    job.write(
        ZERO, "for stage in range(4):\n    train(stage, lambda: not os.path.exists(str(stage)))"
    )
    port = f"--master_port={free_port()}"
    options = ["--out=out", "--timeout=train=6s"]
    job.launch(["hangwatch", *options, "deepspeed", "--num_gpus=2", port, "train.py"])
    for stage in range(4):
        incident = job.until(lambda n=stage: job.incidents()[n:], f"stage {stage}")[0]
        assert (*summary(incident), incident["step"]) == (
            "lagging_rank",
            "train",
            [(1, job.line())],
            3,
        )
        (job.folder / str(stage)).touch()
    assert job.wait() == 0


def test_the_pipeline_engine(job):
    job.write(
        ZERO,
        """\
        class Layer(torch.nn.Linear):
            def forward(self, x):
                if engine.global_rank == 1 and engine.global_steps == 3:
                    time.sleep(999)  # stage
                return super().forward(x)
        model = deepspeed.PipelineModule([Layer(4, 4), Layer(4, 4)], 2, loss_fn=torch.nn.MSELoss())
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4}
        optimizer = torch.optim.SGD(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        batches = iter(lambda: (torch.ones(1, 4), torch.ones(1, 4)), None)
        for _ in range(9):
            engine.train_batch(batches)
        """,
    )
    incident = job.start(forked(2, "deepspeed"), ["--timeout=train=6s"]).verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line("stage"))])
    assert incident["step"] == 3
