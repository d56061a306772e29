"""Phases and steps under each framework, with no annotation."""

import pytest
from jobs import details, forked, summary

# Each script hangs once for every phase. The test frees it, and the next hang follows.
STICK = """\
import os, time, torch
def stick(name):
    while os.environ.get("RANK", "1") == "1" and not os.path.exists(name): time.sleep(0.2)  # here
class Sticky:
    def __init__(self, name):
        self.name = name
    def __reduce__(self):
        stick(self.name)
        return int, ()
"""
OPTIONS = ["--timeout", "3s", "--timeout", "startup=3m", "--timeout", "shutdown=1m"]

PLAIN = """\
model = torch.nn.Linear(2, 1)
teacher = torch.nn.Linear(2, 1).requires_grad_(False)
class Twice(torch.optim.SGD):
    def step(self):
        super().step()
torch.optim.SGD(model.parameters())
optimizer = Twice(model.parameters())
for step in range(4):
    teacher.eval()
    if step == 2:
        stick("train")
    model(torch.ones(2)).backward()
    optimizer.step()
model.eval()
stick("eval")
model.train()
torch.save(Sticky("checkpoint"), "model.pt")
"""
DATASETS = """\
import datasets
datasets.Dataset.from_dict({"x": [1, 2]}).filter(lambda row: stick("data"))
"""
ACCELERATE = """\
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(2, 1)
loader = torch.utils.data.DataLoader(torch.ones(8, 2))
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).sum())
        optimizer.step()
stick("train")
class State:
    def state_dict(self):
        stick("checkpoint")
    def load_state_dict(self, state):
        pass
accelerator.register_for_checkpointing(State())
accelerator.save_state("state")
"""
TRAINER = """\
from transformers import Trainer, TrainerCallback, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        if not self.training:
            stick("eval")
        return {"loss": super().forward(x).sum()}
    def state_dict(self, *args, **kwargs):
        if trainer.state.global_step:
            stick("checkpoint")
        return super().state_dict(*args, **kwargs)
class Late(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 3:
            stick("train")
rows = [{"x": torch.ones(2), "labels": 0}] * 64
args = TrainingArguments(
    "run", max_steps=4, eval_strategy="steps", eval_steps=2, save_steps=2, use_cpu=True,
    gradient_accumulation_steps=2, report_to=[],
)
trainer = Trainer(Model(2, 1), args, train_dataset=rows, eval_dataset=rows, callbacks=[Late()])
trainer.train()
"""
LIGHTNING = """\
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        if self.global_step == 3:
            stick("train")
        return self.layer(batch).sum()
    def validation_step(self, batch, index):
        stick("eval")
    def on_save_checkpoint(self, checkpoint):
        stick("checkpoint")
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
loader = torch.utils.data.DataLoader(torch.ones(2, 2))
trainer = lightning.Trainer(max_epochs=2, num_sanity_val_steps=0, logger=False, accelerator="cpu")
trainer.fit(Model(), loader, loader)
"""


def follow(job, expected):
    """Checks each incident's phase and step in turn."""
    for count, (phase, step) in enumerate(expected, 1):
        incident = job.until(lambda n=count: job.incidents()[n - 1 :], f"incident {count}")[0]
        assert (incident["phase"], incident["step"]) == (phase, step)
        assert incident["suspects"][0]["line"] == job.line()
        (job.folder / phase).touch()
    assert job.wait() == 0
    assert [incident["resolved"] for incident in job.incidents()] == [True] * len(expected)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param(PLAIN, [("train", 2), ("eval", 4), ("checkpoint", 4)], id="torch"),
        pytest.param(DATASETS, [("data", None)], id="datasets"),
        pytest.param(ACCELERATE, [("train", 4), ("checkpoint", 4)], id="accelerate"),
        pytest.param(TRAINER, [("eval", 2), ("checkpoint", 2), ("train", 3)], id="trainer"),
        pytest.param(LIGHTNING, [("eval", 2), ("checkpoint", 2), ("train", 3)], id="lightning"),
    ],
)
def test_phases_and_steps(job, script, expected):
    follow(job.write(STICK, script).start(options=OPTIONS), expected)


def test_deepspeed_steps_are_the_engines_own(job):
    job.write(
        STICK,
        """\
        import deepspeed
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # no build on the CPU
        deepspeed.init_distributed("gloo")
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW([{"params": [p]} for p in model.parameters()])
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": 2},
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for index in range(8):
            if index == 6:
                stick("train")
            engine.backward(engine(torch.ones(1, 4)).sum())
            engine.step()
        engine.optimizer.state_dict = lambda: stick("checkpoint") or {}
        engine.save_checkpoint("run")
        """,
    )
    follow(job.start(forked(2, "deepspeed"), OPTIONS), [("train", 3), ("checkpoint", 4)])


def test_map_workers_that_wait_for_their_own_ranks_lock(job):
    job.write(
        """\
        import fcntl, datasets, torch.distributed as dist
        from accelerate import PartialState
        def tokenize(row):
            fcntl.flock(open("vocab.lock"), fcntl.LOCK_EX)  # worker
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            with PartialState(cpu=True).main_process_first(), open("vocab.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                datasets.Dataset.from_dict({"x": range(8)}).map(tokenize, num_proc=2)  # here
        """
    )
    incident = job.start(forked(2, "accelerate", "datasets"), OPTIONS).verdict()
    places = [(0, job.line()), (0, job.line("worker")), (0, job.line("worker"))]
    assert summary(incident) == ("lagging_rank", "data", places)
    assert "vocab.lock, held by rank 0" in details(incident, 1)
    assert "num_proc" in " ".join(incident["advice"])
